"""Checkpoints of prepared networks, and resuming from them."""

import json

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint

import trainprep
from tests.helpers import findings
from tests.pipeline.lightning_parts import (
    FREEZE,
    FULL,
    INIT,
    REPLACE,
    WITNESS,
    Lit,
    Loadable,
    Net,
    Witness,
    assert_same,
    fit,
    loader,
    recipe,
    statuses,
    trainer,
    weights,
)
from trainprep import CheckFailed, RecipeError

pytestmark = pytest.mark.filterwarnings("ignore:::(pytorch_)?lightning")


def changed(**stages):
    return recipe(**{**FULL["stages"], **stages})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A checkpoint after one epoch, and its weights."""
    path = tmp_path_factory.mktemp("saved") / "one.ckpt"
    module, used = fit()
    used.save_checkpoint(path)
    return path, weights(module.net)


@pytest.mark.parametrize("only_weights", [False, True])
def test_a_checkpoint_carries_the_run_as_plain_data(tmp_path, only_weights):
    saver = ModelCheckpoint(tmp_path, save_weights_only=only_weights)
    fit(more=[saver], enable_checkpointing=True)
    run = torch.load(saver.best_model_path, weights_only=True)["trainprep"]
    assert json.loads(json.dumps(run, allow_nan=False)) == run
    assert (run["format"], run["root"], run["manifest"]["status"]) == (1, "net", "passed")
    assert run["recipe"]["stages"] == {"build": {}, **FULL["stages"]}


def test_a_resume_replays_without_a_forward_and_keeps_the_values(saved):
    module, calls = Lit(), []
    module.net.stem.register_forward_hook(lambda *_: calls.append(len(module.batches)))
    _, used = fit(changed(verify=None), module, ckpt_path=saved[0], max_epochs=2)
    assert calls == [1, 2, 3, 4]
    assert_same(module.start, saved[1])
    assert not module.net.train().norm.training and not module.net.norm.weight.requires_grad
    ran = statuses(used.callbacks[0].manifest)
    assert (ran["init"], ran["prune"]) == ("skipped", "passed")


def test_the_checkpoint_of_a_resumed_run_resumes(saved, tmp_path):
    second, used = fit(ckpt_path=saved[0], max_epochs=2)
    used.save_checkpoint(tmp_path / "two.ckpt")
    third, _ = fit(ckpt_path=tmp_path / "two.ckpt", max_epochs=3)
    assert_same(third.start, weights(second.net))


def test_checks_judge_the_restored_weights_only(saved):
    Witness.SEEN.clear()
    fit(recipe(early=WITNESS, **FULL["stages"], late=WITNESS), ckpt_path=saved[0])
    (seen,) = Witness.SEEN
    assert seen["name"] == "late"
    assert_same(seen["weights"], saved[1])


def test_verify_fails_on_a_broken_checkpoint(saved, tmp_path):
    checkpoint = torch.load(saved[0])
    checkpoint["state_dict"]["net.fc.weight"][0, 0] = float("nan")
    torch.save(checkpoint, tmp_path / "nan.ckpt")
    with pytest.raises(CheckFailed, match="fc"):
        fit(ckpt_path=tmp_path / "nan.ckpt", max_epochs=2)


@pytest.mark.parametrize(
    ("prune", "difference"),
    [
        ({"fetch": "norm"}, '- stages.prune.fetch: "fc"\n  + stages.prune.fetch: "norm"'),
        (None, '- stages.prune.fetch: "fc"\n  Resume'),
    ],
)
def test_a_resume_under_another_structure_shows_the_difference(saved, prune, difference):
    module = Lit()
    before = weights(module.net)
    with pytest.raises(RecipeError, match="another structure") as caught:
        fit(changed(prune=prune), module, ckpt_path=saved[0])
    assert difference in str(caught.value)
    assert_same(weights(module.net), before)


def test_a_resume_with_other_attributes_follows_the_recipe_and_says_so(saved):
    rules = {"drop": {"path": "drop", "set": {"p": 0.4}}}
    stages = changed(freeze={"kind": "setattr", "rules": rules})
    module, used = fit(stages, ckpt_path=saved[0], max_epochs=2)
    assert module.net.drop.p == 0.4 and module.net.norm.training
    assert [f["check"] for f in findings(used.callbacks[0].manifest)].count("resume") == 2


def test_a_checkpoint_cannot_name_code_that_the_recipe_does_not(saved, tmp_path):
    checkpoint = torch.load(saved[0])
    text = json.dumps(checkpoint["trainprep"]["manifest"])
    checkpoint["trainprep"]["manifest"] = json.loads(text.replace("nn.Linear", "nn.Identity"))
    torch.save(checkpoint, tmp_path / "edited.ckpt")
    with pytest.raises(RecipeError, match=r"would run torch\.nn\.Identity"):
        fit(ckpt_path=tmp_path / "edited.ckpt")


def test_a_newer_format_is_refused(saved, tmp_path):
    checkpoint = torch.load(saved[0])
    checkpoint["trainprep"]["format"] = 2
    torch.save(checkpoint, tmp_path / "new.ckpt")
    with pytest.raises(RecipeError, match="format 2"):
        fit(ckpt_path=tmp_path / "new.ckpt")


def test_a_checkpoint_from_before_trainprep_keeps_its_weights(tmp_path):
    plain = trainer([])
    plain.fit(module := Lit(), loader())
    plain.save_checkpoint(tmp_path / "old.ckpt")
    stages = recipe(init=INIT, freeze=FREEZE, verify={})
    resumed, _ = fit(stages, ckpt_path=tmp_path / "old.ckpt", max_epochs=2)
    assert_same(resumed.start, weights(module.net))
    assert not resumed.net.norm.training


def test_evaluating_a_checkpoint_then_fitting_keeps_its_weights(saved):
    module, used = Lit(), trainer(trainprep.callbacks(FULL, root="net"))
    assert used.test(module, loader(), ckpt_path=saved[0], verbose=False) == [{"width": 3}]
    fit(module=module)
    assert_same(module.start, saved[1])


def test_a_loaded_model_is_never_wiped(saved):
    module = Lit()
    module.net = trainprep.load(saved[0], model=Net(), trust=True)
    trainer(trainprep.callbacks(FULL, root="net")).validate(module, loader(), verbose=False)
    fit(module=module)
    assert_same(module.start, saved[1])


def test_a_loaded_part_of_a_larger_network_is_kept(saved):
    module = Lit()
    backbone = trainprep.load(saved[0], model=Net(), trust=True)
    module.net = torch.nn.Sequential(backbone, torch.nn.Linear(3, 3))
    fit(recipe(init=INIT), module)
    assert torch.equal(module.start["0.stem.weight"], saved[1]["stem.weight"])
    assert (module.start["1.bias"] == 0.125).all()


def test_load_from_checkpoint(saved):
    module = Loadable.load_from_checkpoint(saved[0])
    assert module.net(torch.ones(2, 4)).shape == (2, 3) and not module.train().net.norm.training
    fit(module=module)
    assert_same(module.start, saved[1])
    resumed, _ = fit(module=Loadable(), ckpt_path=saved[0], max_epochs=2)
    assert_same(resumed.start, saved[1])
    with pytest.raises(RecipeError, match=r"(?s)torch\.nn\.Linear.*trust=True"):
        trainprep.replay(torch.load(saved[0]), Lit())


def test_load_applies_no_stage_twice(tmp_path):
    module, used = fit(recipe(prune={"fetch": "drop"}, head={"out_features": 3}))
    used.save_checkpoint(tmp_path / "a.ckpt")
    at_save = weights(module)
    torch.nn.init.zeros_(module.net.task_head.weight)
    assert_same(weights(trainprep.load(tmp_path / "a.ckpt", model=module)), at_save)


def test_load_refuses_a_model_that_was_given_another_structure(saved):
    other = trainprep.prepare(recipe(prune={"fetch": "stem"}), Net(), torch.ones(2, 4)).model
    with pytest.raises(RecipeError, match=r'(?s)another structure.*\+ stages.prune.fetch: "stem"'):
        trainprep.load(saved[0], model=other, trust=True)


def test_load_into_a_module_that_builds_its_network_later(saved):
    class Unbuilt(Lit):
        def construct(self):
            self.net = None

    class Configured(Unbuilt):
        def configure_model(self):
            self.net = Net()

    assert_same(weights(trainprep.load(saved[0], model=Configured(), trust=True).net), saved[1])
    with pytest.raises(RecipeError, match=r"(?s)has no layers yet.*`setup`"):
        trainprep.load(saved[0], model=Unbuilt(), trust=True)


def test_a_network_with_lazy_layers_resumes(tmp_path):
    class Lazy(Loadable):
        def construct(self):
            self.net = Net()
            self.net.stem, self.net.aux[0] = torch.nn.LazyLinear(8), torch.nn.LazyLinear(8)

    module, used = fit(module=Lazy())
    used.save_checkpoint(tmp_path / "a.ckpt")
    resumed, _ = fit(module=Lazy(), ckpt_path=tmp_path / "a.ckpt", max_epochs=2)
    assert_same(resumed.start, weights(module.net))
    assert_same(weights(Lazy.load_from_checkpoint(tmp_path / "a.ckpt")), weights(module))


def test_two_init_stages_run_save_and_resume(tmp_path):
    second = {"kind": "init", "rules": {"fc": {"path": "fc", "scheme": "constant", "value": 0.5}}}
    stages = recipe(init=INIT, again=second)
    module, used = fit(stages)
    assert (module.start["fc.weight"] == 0.5).all() and (module.start["stem.bias"] == 0.125).all()
    used.save_checkpoint(tmp_path / "a.ckpt")
    resumed, _ = fit(stages, ckpt_path=tmp_path / "a.ckpt", max_epochs=2)
    assert_same(resumed.start, weights(module.net))


def test_a_checkpoint_has_the_stages_of_an_earlier_prepare_too(tmp_path):
    class Prepared(Loadable):
        def construct(self):
            self.net = trainprep.prepare(recipe(replace=REPLACE), Net()).model

    relu = {"rules": {"drop": {"path": "drop", "with": {"_target_": "torch.nn.ReLU"}}}}
    stages, path, x = recipe(replace=relu, verify={}), tmp_path / "a.ckpt", torch.randn(2, 4)
    module, used = fit(stages, Prepared())
    used.save_checkpoint(path)
    for net in (
        trainprep.load(path, model=Net(), trust=True),
        trainprep.load(path, model=Prepared(), trust=True).net,
        Prepared.load_from_checkpoint(path).net,
        fit(stages, Prepared(), ckpt_path=path)[0].net,
    ):
        assert torch.equal(net.eval()(x), module.net.eval()(x))


def test_two_networks_with_a_recipe_each(tmp_path):
    class Pair(Loadable):
        def construct(self):
            self.net, self.critic = Net(), Net()

    def run(**options):
        critic = trainprep.callbacks(recipe(prune={"fetch": "stem"}), root="critic")
        return fit(module=Pair(), more=critic, **options)

    module, used = run()
    used.save_checkpoint(tmp_path / "a.ckpt")
    for again in (
        Pair.load_from_checkpoint(tmp_path / "a.ckpt"),
        trainprep.load(tmp_path / "a.ckpt", model=Pair(), trust=True),
        run(ckpt_path=tmp_path / "a.ckpt")[0],
    ):
        assert_same(weights(again), weights(module))
        assert again.critic(torch.ones(2, 4)).shape == (2, 8)
