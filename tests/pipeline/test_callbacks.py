"""The callbacks in a user's own Trainer: when stages run, and when they must not."""

import copy
import csv
import pickle

import lightning.pytorch as unified
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import WeightAveraging
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader

import trainprep
from tests.helpers import findings, record
from tests.pipeline.lightning_parts import (
    FULL,
    INIT,
    REPLACE,
    WITNESS,
    Lit,
    Net,
    Steps,
    Witness,
    assert_same,
    fit,
    loader,
    recipe,
    statuses,
    trainer,
    weights,
)
from trainprep import CheckFailed, RecipeError, TrainprepError

pytestmark = pytest.mark.filterwarnings("ignore:::(pytorch_)?lightning")
NAN = {"rules": {"bad": {"path": "stem", "scheme": "constant", "value": 1e38}}}


def prepared(stages=FULL):
    return weights(trainprep.prepare(stages, Net(), torch.randn(4, 4)).model)


class InSetup:
    def construct(self):
        pass

    def setup(self, stage):
        if not hasattr(self, "net"):
            self.net = Net()


class InConfigureModel:
    def construct(self):
        self.net = None

    def configure_model(self):
        if self.net is None:
            self.net = Net()


class HalfInSetup:
    def construct(self):
        self.net = Net()
        del self.net.fc

    def setup(self, stage):
        if not hasattr(self.net, "fc"):
            self.net.fc = nn.Linear(8, 5)


@pytest.mark.parametrize("package", [pl, unified])
@pytest.mark.parametrize("place", [(), (InSetup,), (InConfigureModel,), (HalfInSetup,)])
def test_stages_run_wherever_the_network_is_built(package, place, tmp_path):
    cls = type("Module", (*place, Steps, package.LightningModule), {})
    module, first = fit(module=cls(), package=package)
    assert_same(module.start, prepared())
    assert set(statuses(first.callbacks[0].manifest).values()) == {"passed"}
    assert all(isinstance(each, package.Callback) for each in first.callbacks)
    assert not {"setup", "configure_model"} & vars(module).keys()

    first.save_checkpoint(tmp_path / "a.ckpt")
    resumed, _ = fit(module=cls(), package=package, ckpt_path=tmp_path / "a.ckpt", max_epochs=2)
    assert_same(resumed.start, weights(module.net))


def test_one_callback_for_each_stage_or_one_for_all():
    each = trainprep.callbacks(FULL, root="net")
    assert [one.stages for one in each] == [[name] for name in ["build", *FULL["stages"]]]
    assert len({one.state_key for one in each}) == len(each)
    module = Lit()
    trainer(trainprep.Callback(FULL, root="net", overrides=["seed=5"])).fit(module, loader())
    assert_same(module.start, prepared({**FULL, "seed": 5}))


def test_a_stage_whose_callback_is_left_out_does_not_run():
    kept = trainprep.callbacks(recipe(init=INIT, verify={}), root="net")[::2]
    module = Lit()
    before = weights(module.net)
    trainer(kept).fit(module, loader())
    assert_same(module.start, before)
    assert statuses(kept[0].manifest)["init"] == "skipped"


def test_the_root_is_the_module_itself_by_default():
    class Whole(Lit):
        def forward(self, x):
            return self.net(x)

    rules = {"fc": {"path": "net.fc", "scheme": "constant", "value": 0.5}}
    module = Whole()
    stages = recipe(init={"rules": rules}, verify={})
    trainer(trainprep.callbacks(stages)).fit(module, loader())
    assert (module.start["fc.weight"] == 0.5).all()
    with pytest.raises(RecipeError, match="root='net'"):
        trainer(trainprep.callbacks(stages)).fit(Lit(), loader())


def test_mistakes_are_named():
    with pytest.raises(RecipeError, match=r"(?s)root: Lit has no module at 'nett'.*'net'"):
        trainer(trainprep.callbacks(FULL, root="nett")).fit(Lit(), loader())
    with pytest.raises(RecipeError, match="root: should be the network's path"):
        trainprep.Callback(FULL, root=Net())
    with pytest.raises(RecipeError, match=r"stages\.inti"):
        trainprep.callbacks(recipe(inti={}))
    with pytest.raises(RecipeError, match="mode: `plan` is for the command"):
        trainprep.callbacks({**FULL, "mode": "plan"})


def test_an_omitted_seed_is_the_hosts():
    starts = []
    for seed in (3, 3, 4):
        callback = trainprep.Callback(recipe(None, init=INIT), root="net")
        torch.manual_seed(seed)
        trainer(callback).fit(module := Lit(), loader())
        assert callback.manifest["seed"] == seed
        starts.append(module.start["fc.weight"])
    assert torch.equal(starts[0], starts[1]) and not torch.equal(starts[0], starts[2])


def test_trained_weights_survive_every_later_call():
    module, first = fit()
    trained = weights(module.net)
    assert not torch.equal(trained["fc.weight"], module.start["fc.weight"])
    for used in (first, trainer(trainprep.callbacks(FULL, root="net"))):
        assert used.validate(module, loader(), verbose=False) == [{"width": 3}]
        assert used.test(module, loader(), verbose=False) == [{"width": 3}]
        assert used.predict(module, loader())[0].shape == (4, 3)
        assert_same(weights(module.net), trained)
    assert statuses(first.callbacks[0].manifest)["init"] == "passed"

    first.fit_loop.max_epochs = 2
    first.fit(module, loader())
    assert_same(module.start, trained)
    for again in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        _, second = fit(module=again)
        assert_same(again.start, weights(module.net))
        assert not again.net.norm.training
        assert statuses(second.callbacks[0].manifest)["verify"] == "passed"


def test_another_init_leaves_a_trained_network_and_says_so(caplog):
    module, _ = fit(recipe(init=INIT))
    trained = weights(module.net)
    fit(recipe(init={"rules": {"all": {"type": "linear", "scheme": "zeros"}}}), module)
    assert_same(module.start, trained)
    assert "stages.init: did not run, as the network is trained" in caplog.text


def test_a_new_head_on_a_trained_network_is_the_only_part_initialised():
    module, _ = fit(recipe(init=INIT))
    trained = weights(module.net)
    init = {"rules": {"all": {"type": "linear", "scheme": "constant", "value": 0.25}}}
    fit(recipe(replace=REPLACE, init=init), module)
    assert torch.equal(module.start["stem.weight"], trained["stem.weight"])
    assert (module.start["fc.weight"] == 0.25).all()


def test_evaluation_writes_no_weights_and_the_first_fit_still_does():
    module = Lit()
    loaded = weights(module.net)
    used = trainer(trainprep.callbacks(FULL, root="net"))
    assert used.validate(module, loader(), verbose=False) == [{"width": 3}]
    assert torch.equal(module.net.stem.weight, loaded["stem.weight"])
    used.fit(module, loader())
    assert_same(module.start, prepared())
    assert "order" in [found["check"] for found in findings(used.callbacks[0].manifest)]


def test_a_prepared_network_is_not_prepared_again():
    module = Lit()
    trainprep.prepare(FULL, module.net, torch.randn(4, 4))
    with torch.no_grad():
        module.net.fc.weight.mul_(0.5)  # as a plain loop's training would
    before, head = weights(module.net), module.net.fc
    fit(module=module)
    assert_same(module.start, before)
    assert module.net.fc is head


def test_a_recipe_that_only_checks_leaves_no_mark():
    net = Net()
    before = set(vars(net))
    trainprep.prepare(recipe(verify={}), net, torch.randn(4, 4))
    assert set(vars(net)) == before


def test_lr_find_then_fit_starts_from_the_prepared_weights(tmp_path):
    module = Lit()
    used = trainer(trainprep.callbacks(FULL, root="net"), default_root_dir=tmp_path)
    Tuner(used).lr_find(module, loader(), num_training=3, update_attr=False)
    assert len(module.batches) == 3
    used.fit(module, loader())
    assert_same(module.start, prepared())
    assert statuses(used.callbacks[0].manifest)["verify"] == "passed"


class EarlyOptimizer(Lit):
    def construct(self):
        self.net = Net()
        self.made = torch.optim.SGD(self.parameters(), 0.1)

    def configure_optimizers(self):
        return self.made


@pytest.mark.parametrize("cls", [Lit, EarlyOptimizer])
def test_the_optimizer_holds_every_trainable_parameter_and_no_stale_one(cls):
    module, used = fit(module=cls())
    held = {p for group in used.optimizers[0].param_groups for p in group["params"]}
    assert {p for p in module.parameters() if p.requires_grad} <= held <= set(module.parameters())
    assert not torch.equal(module.net.fc.weight, module.start["fc.weight"])


def test_parameters_listed_before_the_stages_are_caught(caplog):
    class Listed(Lit):
        def __init__(self, pick):
            super().__init__()
            self.make = lambda held=list(pick(self.net).parameters()): torch.optim.SGD(held, 0.1)  # noqa: B008

        def configure_optimizers(self):
            return self.make()

    with pytest.raises(TrainprepError, match=r"parameters that stages removed: fc\.weight"):
        fit(module=Listed(lambda net: net))
    fit(module=Listed(lambda net: net.stem))
    assert "no optimizer holds the new fc.weight" in caplog.text


def test_a_head_that_the_step_bypasses_is_reported(caplog):
    class Bypassing(Lit):
        def forward(self, x):
            return self.net(x)

    stages = recipe(head={"out_features": 3})
    fit(stages, Bypassing())
    assert "no gradient" not in caplog.text
    trainer(callback := trainprep.Callback(stages)).fit(Bypassing(), loader())
    assert "no gradient to the new task_head.weight" in caplog.text
    assert callback.manifest["stages"][0]["findings"][0]["check"] == "unused_layer"


def test_a_second_name_for_a_replaced_layer_is_reported(caplog):
    fit()
    assert "still holds" not in caplog.text
    module = Lit()
    module.classifier = module.net.fc
    fit(module=module)
    assert "still holds classifier.weight" in caplog.text


def test_weight_averaging_copies_the_prepared_network():
    module, _ = fit(more=[averaging := WeightAveraging()])
    copied = averaging._average_model.module.net
    assert copied is not module.net and copied.fc.weight.shape == (3, 8)
    assert_same(weights(copied), weights(module.net))


def test_checks_see_the_network_as_it_is_at_their_place():
    Witness.SEEN.clear()
    module = Lit()
    before = weights(module.net)
    fit(recipe(early=WITNESS, init=INIT, late=WITNESS), module)
    early, late = Witness.SEEN
    assert_same(early["weights"], before)
    assert_same(late["weights"], module.start)


@pytest.mark.parametrize(
    ("precision", "dtype", "autocast"),
    [("bf16-mixed", None, True), ("bf16-true", torch.bfloat16, False), (64, torch.float64, False)],
)
def test_checks_get_the_trainers_device_and_precision(precision, dtype, autocast):
    Witness.SEEN.clear()
    fit(recipe(early=WITNESS, **FULL["stages"], late=WITNESS), precision=precision)
    seen = [(each["device"], each["dtype"], each["autocast"]) for each in Witness.SEEN]
    assert seen == [(torch.device("cpu"), dtype, autocast)] * 2


@pytest.mark.parametrize("after", [{}, {"replace": REPLACE}])
def test_verify_finds_an_overflow_that_only_the_trainers_precision_has(after):
    def run(precision):
        module = Lit()
        nn.init.constant_(module.net.stem.bias, 1e5)
        _, used = fit(recipe(verify={"on_fail": "warn"}, **after), module, precision=precision)
        layers = record(used.callbacks[0].manifest, "verify")["details"]["layers"]
        return layers[0]["non_finite"]

    assert run("16-true") > 0 == run("32-true")


def test_a_failed_check_stops_before_the_first_step_and_a_mended_recipe_runs():
    module = Lit()
    with pytest.raises(CheckFailed) as caught:
        fit(recipe(init=NAN, verify={}), module)
    assert caught.value.manifest["status"] == "failed" and not module.batches
    fit(recipe(init=INIT, verify={}), module)
    assert_same(module.start, prepared(recipe(init=INIT)))


def test_loaded_weights_stay_protected_when_a_mended_recipe_runs(tmp_path):
    torch.save(loaded := {"stem.weight": torch.randn(8, 4)}, tmp_path / "stem.pt")
    build, module = {"weights": str(tmp_path / "stem.pt")}, Lit()
    typo = {"rules": {"all": {"type": "Linaer", "scheme": "zeros"}}}
    with pytest.raises(RecipeError, match="Linaer"):
        fit(recipe(build=build, init=typo), module)
    fit(recipe(build=build, init=INIT), module)
    assert torch.equal(module.start["stem.weight"], loaded["stem.weight"])


def test_a_feed_only_cut_is_verified_on_features_at_every_fit():
    stages = recipe(prune={"feed": "stem", "fetch": "fc", "feed_only": True}, verify={})
    features = DataLoader([(row, 0) for row in torch.randn(8, 8)], batch_size=4)
    module = Lit()
    for _ in range(2):
        callback = trainprep.Callback(stages, root="net", inputs=torch.randn(4, 4))
        trainer(callback).fit(module, features)
        assert statuses(callback.manifest)["verify"] == "passed"


def test_on_fail_warn_is_logged_and_training_goes_on(caplog):
    module, _ = fit(recipe(verify={"on_fail": "warn", "rules": {"r": {"path": "fc", "max": -9}}}))
    assert len(module.batches) == 4
    assert "stages.verify: fc: " in caplog.text


def test_verify_sends_its_metrics_to_the_logger(tmp_path):
    _, used = fit(logger=CSVLogger(tmp_path, "", ""))
    metrics = record(used.callbacks[0].manifest, "verify")["metrics"]
    with (tmp_path / "metrics.csv").open() as file:
        (row,) = csv.DictReader(file)
    assert metrics and {k: float(row[f"verify/{k}"]) for k in metrics} == pytest.approx(metrics)


def test_verify_uses_the_given_loss():
    def loss(output, target):
        return output.sum() * 0 + target.sum()

    callback = trainprep.Callback(recipe(verify={"on_fail": "warn"}), root="net", loss=loss)
    trainer(callback).fit(Lit(), loader())
    metrics = record(callback.manifest, "verify")["metrics"]
    assert metrics["loss"] == next(iter(loader()))[1].sum()


def test_verify_uses_the_recipes_task_in_callbacks_and_in_prepare():
    stages = {**recipe(verify={}), "task": {"_target_": "trainprep.tasks.Classification"}}
    data = {"_target_": "tests.pipeline.lightning_parts.dataset"}
    alone = trainprep.prepare({**stages, "data": data}, Net())
    for manifest in (fit(stages)[1].callbacks[0].manifest, alone.manifest):
        assert record(manifest, "verify")["details"]["loss"] == "task"


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_on_a_gpu(precision):
    Witness.SEEN.clear()
    module, _ = fit(recipe(**FULL["stages"], late=WITNESS), accelerator="gpu", precision=precision)
    assert Witness.SEEN[0]["batch"].args[0].is_cuda
    assert_same({key: value.cpu() for key, value in module.start.items()}, prepared())
