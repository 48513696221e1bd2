"""Setattr stages with `at`."""

import copy
import functools
import pickle
import sys

import pytest
import pytorch_lightning as pl
import torch
from torch import nn

import trainprep
from tests.helpers import findings, python, record
from tests.pipeline.lightning_parts import loader, trainer, weights
from tests.pipeline.training_parts import FIT, HERE, SPLITS, Backwards, Result, net, points, same
from trainprep.core._timed import ever_trainable
from trainprep.core._walk import Tree


def setting(path, at=None, **values):
    return {"kind": "setattr", "at": at, "rules": {"it": {"path": path, "set": values}}}


BODY = ["stem", "norm"]
FREEZE = setting(BODY, requires_grad=False, training=False)
THAW = setting(BODY, {"epoch": 1}, requires_grad=True, training=True)
STAGES = {"freeze": FREEZE, "thaw": THAW}


class Module(pl.LightningModule):
    def __init__(self, takes="all"):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.takes, self.stems = net(), takes, []

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def on_train_batch_end(self, *args):
        self.stems.append(self.net.stem.weight.detach().clone())

    def configure_optimizers(self):
        parameters = {
            "all": self.parameters(),
            "trainable": (each for each in self.parameters() if each.requires_grad),
            "head": self.net.fc.parameters(),
        }[self.takes]
        optimizer = torch.optim.AdamW(parameters, 0.05)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)]

    @property
    def moved(self):
        """For each batch, whether it changed the stem."""
        before = [Module().net.stem.weight, *self.stems]
        return [not torch.equal(*pair) for pair in zip(before, self.stems, strict=False)]


def fit(stages, module=None, ckpt_path=None, more=(), **options):
    module = module or Module()
    callback = trainprep.Callback({"seed": 0, "task": "classification", "stages": stages}, "net")
    made = trainer([callback, *more], **{"max_epochs": 2, **options})
    made.fit(module, loader(), ckpt_path=ckpt_path)
    return module, made, callback.manifest


def checks(manifest):
    return [each["check"] for each in findings(manifest)]


@pytest.mark.parametrize("takes", ["all", "trainable", "head"])
def test_layers_thaw_at_their_epoch_whatever_the_optimizer_was_made_from(takes):
    module, _, manifest = fit({**STAGES, "verify": {}, "guard": {}}, Module(takes))
    assert module.moved == [False] * 4 + [True] * 4
    assert module.net.norm.num_batches_tracked == 4
    assert record(manifest, "thaw")["details"]["reached"] == {"epoch": 1, "step": 4, "order": 0}
    assert not checks(manifest)


def test_steps_are_the_optimizers_and_a_frozen_layer_stops_at_once():
    class Zeroing(Module):
        def optimizer_zero_grad(self, epoch, index, optimizer):
            optimizer.zero_grad(set_to_none=False)

    stages = {
        "freeze": FREEZE,
        "stop": setting("stem", {"step": 3}, requires_grad=False),
        "thaw": setting("stem", {"step": 1}, requires_grad=True),
    }
    module, *_ = fit(stages, Zeroing(), accumulate_grad_batches=2, gradient_clip_val=0.1)
    assert module.moved == [False, False, False, True, False, True, False, False]
    trains = {node.path for node in ever_trainable(Tree(module))}
    assert trains == {"net.stem.weight", "net.stem.bias", "net.fc.weight", "net.fc.bias"}


@pytest.mark.parametrize("at", [{"epoch": 2}, {"step": 5}])
def test_a_resume_on_either_side_ends_with_the_bits_of_an_unbroken_run(tmp_path, at):
    run = functools.partial(Result, tmp_path)
    saver = {"_target_": "pytorch_lightning.callbacks.ModelCheckpoint", "save_top_k": -1}
    recipe = FIT | {
        "model": {"_target_": f"{HERE}.net", "dropout": 0.5},
        "stages": {"thaw": THAW | {"at": at}, "freeze": FREEZE, "calm": setting("drop", at, p=0.1)},
        "optimizer": {"lr": 0.05, "groups": {"stem": {"path": "stem", "lr": 0.01}}},
        "scheduler": "cosine",
        "trainer": {"max_epochs": 4, "callbacks": [saver | {"filename": "{epoch}"}]},
    }
    whole = run(recipe)
    assert whole.metrics and not whole.job()["training"]["warnings"]
    for epoch, has_thawed in ((0, False), (2, True)):
        (file,) = whole.directory.rglob(f"epoch_{epoch}.ckpt")
        resumed = run(recipe, f"ckpt_path={file}")
        assert same(resumed.weights(), whole.weights()) and not findings(resumed.job())
        loaded = trainprep.load(file, trust=True).train()
        assert loaded.stem.weight.requires_grad == loaded.norm.training == has_thawed
        assert loaded.drop.p == (0.1 if has_thawed else 0.5)
    assert trainprep.load(resumed.directory, trust=True).drop.p == 0.1


def test_a_network_that_has_thawed_goes_back_for_an_earlier_checkpoint(tmp_path):
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    stages = {**STAGES, "thaw": THAW | {"at": {"epoch": 2}}}
    options = {"max_epochs": 3, "enable_checkpointing": True, "default_root_dir": tmp_path}
    module, *_ = fit(stages, Module("trainable"), more=[saver], **options)
    whole = weights(module)
    fit(stages, module, tmp_path / "epoch=0.ckpt", max_epochs=3)
    assert same(weights(module), whole)
    assert pickle.loads(pickle.dumps(module.net)).stem.weight.requires_grad


def test_a_copy_says_that_it_cannot_go_back(tmp_path):
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    module, *_ = fit(STAGES, more=[saver], enable_checkpointing=True, default_root_dir=tmp_path)
    copied = Module()
    copied.net = copy.deepcopy(module.net)
    assert checks(fit(STAGES, copied, tmp_path / "epoch=0.ckpt")[2]) == ["resume"]


@pytest.mark.parametrize("resumes", [False, True])
def test_the_best_weights_are_saved_with_the_attributes_of_their_time(tmp_path, resumes):
    recipe = FIT | {"data": SPLITS, "save": {"best": True}}
    first = Result(tmp_path, recipe, "trainer.max_epochs=1") if resumes else None
    recipe["stages"] = {"spoil": setting("norm", {"epoch": 1}, eps=1e4)}
    result = Result(tmp_path, recipe, *([f"ckpt_path={first.directory}"] if first else []))
    model, (x, y) = trainprep.load(result.directory, trust=True).eval(), points().tensors
    loss = nn.functional.cross_entropy(model(x), y).item()
    assert loss == pytest.approx(result.metrics["val_loss"], rel=1e-5)
    assert "not in the saved model" in record(result.job(), "spoil")["summary"][-1]
    assert trainprep.load(result.directory / "checkpoints/last.ckpt", trust=True).norm.eps == 1e4


def test_a_later_run_overrides_what_training_changed(tmp_path):
    module, *_ = fit({**STAGES, "calm": setting("drop", {"step": 1}, p=0.3)})
    stages = {"freeze": setting("stem", requires_grad=False), "calm": setting("drop", p=0.1)}
    _, made, _ = fit(stages | {"late": setting("act", {"step": 1}, inplace=True)}, module)
    made.save_checkpoint(tmp_path / "last.ckpt")
    for model in (module.net, trainprep.load(tmp_path / "last.ckpt", net())):
        assert model.drop.p == 0.1 and model.act.inplace
        assert {node.owner.path for node in ever_trainable(Tree(model))} == {"norm", "fc"}


def test_stages_of_one_moment_keep_their_order():
    stages = {"a": setting("drop", {"step": 4}, p=0.3), "b": setting("drop", {"epoch": 1}, p=0.1)}
    assert fit(stages)[0].net.drop.p == 0.1


def test_a_moment_that_never_comes_is_said_until_a_resume_reaches_it(tmp_path, caplog):
    stages = {**STAGES, "late": setting("drop", {"step": 4}, p=0.2)}
    _, made, manifest = fit(stages, max_epochs=1)
    assert checks(manifest) == ["never_reached"] * 2
    assert "ends before epoch 1" in caplog.text and "step 4, after 4 steps" in caplog.text
    made.save_checkpoint(tmp_path / "last.ckpt")
    module, _, manifest = fit(stages, ckpt_path=tmp_path / "last.ckpt")
    assert not checks(manifest) and module.net.drop.p == 0.2 and all(module.moved)


def test_prepare_says_that_it_cannot_act_and_callbacks_then_do():
    module = Module()
    manifest = trainprep.prepare({"stages": STAGES}, module.net).manifest
    assert checks(manifest) == ["not_applied"] and not module.net.stem.weight.requires_grad
    assert len(ever_trainable(Tree(copy.deepcopy(module.net)))) == 6
    _, made, _ = fit(STAGES, module)
    assert module.moved == [False] * 4 + [True] * 4
    saved = made.callbacks[0].session.saved["manifest"]
    assert "reached" in record(saved, "thaw")["details"] and not checks(saved)


@pytest.mark.parametrize(("stages", "found"), [({}, ["not_applied"]), (STAGES, [])])
def test_a_fit_says_that_it_leaves_out_an_earlier_recipes_thaw(stages, found):
    module = Module()
    trainprep.prepare({"stages": STAGES}, module.net)
    assert checks(fit(stages, module)[2]) == found and any(module.moved) == bool(stages)


def test_a_thaw_that_none_of_several_optimizers_holds_is_said():
    class Two(Module):
        def training_step(self, batch, index):
            self.manual_backward(super().training_step(batch, index))
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD([each], 0.1) for each in self.net.fc.parameters()]

    module = Two()
    module.automatic_optimization = False
    assert checks(fit(STAGES, module)[2]) == ["optimizer"] and not any(module.moved)


def test_a_plan_shows_the_moment():
    recipe = {"model": FIT["model"], "stages": STAGES, "mode": "plan"}
    manifest = trainprep.prepare(recipe).manifest
    assert record(manifest, "thaw")["details"]["at"] == {"epoch": 1} and not checks(manifest)
    assert "after 1 epoch" in record(manifest, "thaw")["summary"][0]
    assert manifest["parameters"]["trainable"] == 51


def test_the_changes_follow_later_stages():
    linear = {"_target_": "torch.nn.Linear", "in_features": 4, "out_features": 16}
    rules = {
        "stem": {"path": "stem", "with": linear},
        "drop": {"path": "drop", "with": {"_target_": "torch.nn.Identity"}},
    }
    stages = {**STAGES, "calm": setting("drop", {"step": 1}, p=0.2), "replace": {"rules": rules}}
    module, _, manifest = fit(stages)
    assert module.net.stem.weight.requires_grad and module.net.norm.weight.requires_grad
    assert checks(manifest) == ["removed"]


@pytest.mark.parametrize("kind", ["lora", "replace"])
def test_a_thaw_unpins_the_layers_that_took_over_a_pin(kind):
    rule = {"path": "stem"}
    if kind == "lora":
        pytest.importorskip("peft")
    else:
        rule["with"] = {"_target_": f"{HERE}.net", "outputs": 16}
    module = Module()
    module.on_train_batch_end = lambda *_: None
    _, _, manifest = fit({**STAGES, kind: {"rules": {"it": rule}}}, module)
    assert "reached" in record(manifest, "thaw")["details"]
    assert all(each.training for each in module.net.train().modules())


def test_zeros_hold_in_a_layer_that_thaws():
    sparsify = {"rules": {"stem": {"path": "stem", "amount": 0.5, "by": "magnitude"}}}
    module, *_ = fit({**STAGES, "sparsify": sparsify})
    assert module.moved[-1] and torch.equal(module.stems[0] == 0, module.stems[-1] == 0)
    assert int((module.stems[-1] == 0).sum()) == 32


def test_verify_checks_what_will_thaw():
    model = Backwards()
    model.spare = nn.Linear(2, 2)
    thaw = setting(["stem", "spare"], {"epoch": 1}, requires_grad=True)
    stages = {"freeze": setting(["stem", "spare"], requires_grad=False), "thaw": thaw, "verify": {}}
    manifest = trainprep.prepare({"stages": stages}, model, torch.randn(8, 4)).manifest
    found = {each["check"]: each["path"] for each in record(manifest, "verify")["findings"]}
    assert found["no_gradient"].startswith("spare")
    assert not model.stem.weight.requires_grad


def test_a_thaw_that_no_gradient_reaches_is_said():
    class Detached(Module):
        def training_step(self, batch, index):
            logits = self.net.fc(self.net[:-1](batch[0]).detach())
            return nn.functional.cross_entropy(logits, batch[1])

    module, _, manifest = fit(STAGES, Detached())
    assert not any(module.moved) and checks(manifest) == ["no_gradient"]


def test_an_attribute_that_no_forward_reads_is_found_before_training():
    model = net()
    model.fc.gain = 1.0
    recipe = {"stages": {"later": setting("fc", {"step": 9}, gain=2.0)}}
    assert "unread" in checks(trainprep.prepare(recipe, model, torch.ones(2, 4)).manifest)
    assert model.fc.gain == 1.0


@pytest.mark.parametrize(
    ("stages", "text"),
    [
        ({"thaw": THAW | {"at": 1}}, "thaw.at: should be a mapping"),
        ({"thaw": THAW | {"at": {"epoch": 1, "step": 2}}}, "exactly one of"),
        ({"thaw": THAW | {"at": {"epochs": 1}}}, "Did you mean 'epoch'"),
        ({"thaw": THAW | {"at": {"epoch": -1}}}, "thaw.at.epoch"),
        ({"thaw": setting("stme", {"epoch": 1}, requires_grad=True)}, "'stme'"),
        ({"all": setting("**", requires_grad=False), "thaw": THAW}, "nothing trains before"),
        ({"all": setting("**", {"step": 2}, requires_grad=False)}, "nothing to train from step 2"),
    ],
)
def test_mistakes_are_found_before_training(stages, text):
    module = Module()
    with pytest.raises(trainprep.RecipeError, match=text):
        fit(stages, module)
    assert not module.stems


@pytest.mark.slow
def test_ranks_stay_equal(tmp_path):
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = python("-m", "tests.pipeline.timed_ddp_script", cwd=tmp_path, env=loopback, timeout=200)
    assert done.returncode == 0, done.stdout[-300:] + done.stderr[-4000:]
