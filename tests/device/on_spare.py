"""The tests on the second device. test_spare.py runs this file; so does naming it to pytest."""

import copy

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F

import trainprep
from tests.device.spare import DEVICE, Strategy
from tests.helpers import findings, record
from tests.pipeline import guard_parts
from tests.pipeline import lightning_parts as parts
from tests.pipeline.lightning_parts import assert_same, loader, recipe
from tests.pipeline.training_parts import FIT, HERE, Result, net
from tests.zoo import ZOO
from trainprep.core import Batch
from trainprep.core._random import isolated_rng
from trainprep.core._trace.probe import probe
from trainprep.stages._verify.statistics import Reading, read
from trainprep.tasks import CausalLM, Classification

counters = torch.ops.spare
ON_DEVICE = {"accelerator": "auto", "strategy": {"_target_": "tests.device.spare.Strategy"}}


def init(**rule):
    return {"init": {"rules": {"all": {"type": "linear", **rule}}}}


def stages(stem=""):
    """Each stage, and each scheme that runs a forward, for a `net` at `stem`."""
    wider = {"_target_": "torch.nn.Linear", "in_features": 16, "out_features": 4}
    return {
        "verify": {"verify": {}},
        "verify first": {"verify": {}, **init(scheme="xavier_uniform")},
        "auto": init(scheme="kaiming_normal", activation="auto"),
        "lsuv": init(scheme="lsuv"),
        "setattr": {"setattr": {"rules": {"a": {"path": f"{stem}act", "set": {"inplace": True}}}}},
        "replace": {"replace": {"rules": {"a": {"path": f"{stem}fc", "with": wider}}}},
        "prune": {"prune": {"fetch": f"{stem}drop"}, "verify": {}},
        "head": {"head": {"out_features": 3}},
    }


def on_host(model):
    return {key: value.cpu() for key, value in model.state_dict().items()}


def fit(module, chosen, **options):
    callbacks = trainprep.callbacks(recipe(**chosen), **options) if chosen else []
    trainer = parts.trainer(callbacks, accelerator="auto", strategy=Strategy())
    trainer.fit(module, loader())
    assert trainer.global_step == 4
    return callbacks[0].manifest if chosen else None


def test_the_device_is_strict():
    here = torch.ones(2, device=DEVICE)
    with pytest.raises(RuntimeError, match="same device"):
        here + torch.ones(2)
    with pytest.raises(TypeError, match="float64"):
        here.double()
    before = counters.lazy_copies(), counters.reads()
    torch._lazy_clone(here).add_(1).sum().item()
    assert (counters.lazy_copies(), counters.reads()) == (before[0] + 1, before[1] + 1)
    state = torch.get_rng_state()
    assert not torch.equal(here.uniform_().cpu(), here.uniform_().cpu())
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", stages())
def test_a_stage_gives_what_it_gives_on_the_cpu(name):
    model, batch = net(), torch.randn(16, 4)
    there = trainprep.prepare(recipe(**stages()[name]), copy.deepcopy(model).to(DEVICE), batch)
    here = trainprep.prepare(recipe(**stages()[name]), model, batch)
    assert {tensor.device for tensor in there.model.state_dict().values()} == {DEVICE}
    torch.testing.assert_close(on_host(there.model), on_host(here.model))
    torch.testing.assert_close(there.model(batch.to(DEVICE)).cpu(), here.model(batch))
    assert findings(there.manifest) == findings(here.manifest)
    assert there.manifest["metrics"] == pytest.approx(here.manifest["metrics"], rel=1e-4)


@pytest.mark.parametrize("name", ["lstm", "transformer_encoder"])
def test_a_model_of_the_zoo_is_verified_and_cut(name):
    entry = ZOO[name]
    cut = {"feed": entry.feed, "fetch": entry.fetches[0]}
    model = entry.make().to(DEVICE)
    done = trainprep.prepare(recipe(verify={}, prune=cut), model, entry.batch())
    assert {found["check"] for found in findings(done.manifest)} <= {"stale_verify", "unobserved"}
    assert done.manifest["parameters"]["after"] < done.manifest["parameters"]["before"]


def test_build_loads_weights_into_a_model_on_the_device(tmp_path):
    source, path = net(), tmp_path / "weights.pt"
    torch.save(source.state_dict(), path)
    built = trainprep.prepare(recipe(build={"weights": str(path)}), net().to(DEVICE)).model
    assert built.fc.weight.device == DEVICE
    assert_same(on_host(built), source.state_dict())


def test_init_writes_from_the_calling_thread():
    before = counters.threaded_writes()
    trainprep.prepare(recipe(**init(scheme="orthogonal")), net().to(DEVICE))
    drawn = trainprep.init_tensor(torch.empty(9, 9, device=DEVICE), "normal", seed=1)
    assert counters.threaded_writes() == before
    assert torch.equal(drawn.cpu(), trainprep.init_tensor(torch.empty(9, 9), "normal", seed=1))


def test_a_probe_takes_back_a_write_to_a_large_weight_without_a_lazy_copy():
    model = nn.Linear(2049, 2048, device=DEVICE)
    before, copies = on_host(model), counters.lazy_copies()
    with probe(model):
        model.weight.data.zero_()
    assert torch.equal(model.weight.cpu(), before["weight"])
    assert counters.lazy_copies() == copies


@pytest.mark.parametrize("size", [1000, 50_000])
def test_a_spread_far_below_the_mean_is_measured_without_float64(size):
    values = 1000 + 0.01 * torch.randn(size, 1)
    quick, exact = (Reading(values.to(DEVICE), 1, exact) for exact in (False, True))
    read([quick, exact])
    assert quick.is_unreliable
    assert exact.moments.std == pytest.approx(values.double().std(correction=0).item(), rel=1e-3)


def test_the_devices_generator_is_seeded_and_restored():
    def draw(seed):
        with isolated_rng(seed):
            return torch.rand(4, device=DEVICE).tolist()

    state = torch.spare.get_rng_state()
    assert draw(1) == draw(1) != draw(2)
    assert torch.equal(state, torch.spare.get_rng_state())


def test_a_cut_through_dropout_is_no_mismatch():
    model = nn.Sequential(nn.Dropout(0.5), *net(dropout=0.5)).to(DEVICE)
    cut = trainprep.prepare(recipe(prune={"feed": "1", "fetch": "4"}), model, torch.randn(8, 4))
    assert findings(cut.manifest) == []


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.mid, self.fc = nn.GRUCell(4, 8), nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.fc(self.mid(self.cell(x)))


@pytest.mark.parametrize("cut_on", ["cpu", DEVICE])
def test_a_kernel_without_a_meta_kernel_may_come_before_a_feed(cut_on):
    model = Recurrent().to(cut_on)
    trainprep.prepare(recipe(prune={"feed": "mid"}), model, torch.randn(2, 4))
    model.to(DEVICE)
    x, fed = torch.randn(5, 4, device=DEVICE), torch.randn(5, 8, device=DEVICE)
    assert set(model.state_dict()) == {"fc.weight", "fc.bias"}
    assert torch.equal(model(x, feed={"mid": fed}).cpu(), model.fc(fed).cpu())


class Plain(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net(dropout=0.5)

    def forward(self, x):
        return self.net(x - self.shift(x))

    def shift(self, x):
        return 0

    def training_step(self, batch, index):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class HookWithBuffer(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.ones(4))

    def on_after_batch_transfer(self, batch, index):
        return batch[0] - self.mean, batch[1]


class HookWithDevice(Plain):
    def on_after_batch_transfer(self, batch, index):
        return batch[0] - torch.ones(4, device=self.device), batch[1]


class HookNamingDevice(Plain):
    def transfer_batch_to_device(self, batch, device, index):
        return batch[0].to(device) - torch.ones(4, device=DEVICE), batch[1].to(device)


class OwnDevice(Plain):
    def shift(self, x):
        return torch.ones(4, device=self.device)


class NamedDevice(Plain):
    def shift(self, x):
        return torch.ones(4, device=DEVICE)


class MadeInSetup(Plain):
    def setup(self, stage):
        self.mean = torch.ones(4, device=self.device)

    def shift(self, x):
        return self.mean


class MovedAtFitStart(Plain):
    def __init__(self):
        super().__init__()
        self.mean = torch.ones(4)

    def on_fit_start(self):
        assert self.mean.is_cpu
        self.mean = self.mean.to(self.device)

    def shift(self, x):
        return self.mean


class MovedAtTrainStart(MovedAtFitStart):
    on_train_start, on_fit_start = MovedAtFitStart.on_fit_start, pl.LightningModule.on_fit_start

    def shift(self, x):
        return self.mean + torch.ones(4, device=DEVICE)


class KeptOnHost(Plain):
    def __init__(self):
        super().__init__()
        self.mean = torch.ones(4)

    def shift(self, x):
        return torch.tensor(self.mean.numpy(), device=DEVICE)


HOOKS = [HookWithBuffer, HookWithDevice, HookNamingDevice]
FORWARDS = [OwnDevice, NamedDevice, MadeInSetup, MovedAtFitStart, MovedAtTrainStart, KeptOnHost]


@pytest.mark.parametrize("name", stages())
@pytest.mark.parametrize("cls", [Plain, *HOOKS, *FORWARDS])
def test_stages_work_wherever_the_module_trains(cls, name):
    manifest = fit(cls(), stages("net.")[name])
    assert manifest["status"] == "passed"


@pytest.mark.parametrize("cls", HOOKS)
def test_transfer_hooks_feed_a_network_inside_the_module(cls):
    chosen = {"first": {"kind": "verify"}, **init(scheme="lsuv"), "verify": {}}
    assert fit(cls(), chosen, root="net")["status"] == "passed"


@pytest.mark.parametrize("cls", [OwnDevice, NamedDevice, MovedAtTrainStart])
def test_a_lazy_layer_takes_its_shape_wherever_the_module_trains(cls):
    module = cls()
    module.net.stem = nn.LazyLinear(16)
    assert fit(module, stages("net.")["verify first"])["parameters"]["after"] == 163


def test_verify_sees_a_tensor_that_on_fit_start_makes():
    class Late(Plain):
        on_fit_start, shift = lambda self: MadeInSetup.setup(self, "fit"), MadeInSetup.shift

    assert record(fit(Late(), {"verify": {}}), "verify")["status"] == "passed"


def test_a_wrong_batch_is_named_and_the_module_is_left_where_it_was():
    module = NamedDevice()
    with pytest.raises(trainprep.RecipeError, match=r"failed on this batch[\s\S]*size of tensor"):
        fit(module, {"head": {"out_features": 3}}, inputs=torch.ones(2, 5))
    assert module.net.fc.weight.is_cpu


def test_verify_does_not_change_training():
    trained = []
    for chosen in ({}, {"verify": {}}):
        torch.manual_seed(0)
        fit(module := Plain(), chosen)
        trained.append(on_host(module))
    assert_same(*trained)


def test_a_guard_does_not_change_training():
    trained = []
    for chosen in ({}, {"guard": {"every": 2}}):
        torch.manual_seed(0)
        manifest = fit(module := Plain(), chosen)
        trained.append(on_host(module))
    assert_same(*trained)
    assert not findings(manifest)


def test_a_guard_replays_saves_and_drops_a_batch(tmp_path):
    job = guard_parts.recipe("rooted", {"on_fail": "skip"}, ON_DEVICE, bad=[3], by=0)
    (found,) = findings(Result(tmp_path, job).job())
    (again,) = findings(Result(tmp_path, job, found["override"]).job())
    assert (found["severity"], found["operation"], again["operation"]) == (
        "warning",
        "sqrt",
        "sqrt",
    )


def test_the_command_repeats_a_fit_and_resumes_it(tmp_path):
    model = {"_target_": f"{HERE}.net", "dropout": 0.3}
    job = {**FIT, "model": model, "stages": {**init(scheme="lsuv"), "verify": {}}}

    def run(epochs, **keys):
        torch.seed()
        return Result(tmp_path, {**job, "trainer": {**ON_DEVICE, "max_epochs": epochs}, **keys})

    whole, half = run(2), run(1)
    resumed = run(2, ckpt_path=str(half.directory / "checkpoints/last.ckpt"))
    assert whole.metrics == resumed.metrics != half.metrics
    assert_same(whole.weights(), resumed.weights())
    assert_same(trainprep.load(whole.directory, trust=True).state_dict(), whole.weights())


def test_a_fit_checks_labels_without_waiting_for_the_device(tmp_path):
    def reads(samples):
        before, data = counters.reads(), {"_target_": f"{HERE}.points", "samples": samples}
        job = {**FIT, "data": data, "batch": {"size": 4}, "optimizer": {"name": "sgd", "lr": 0.1}}
        assert Result(tmp_path, {**job, "trainer": {**ON_DEVICE, "logger": False}}).metrics
        return counters.reads() - before

    assert reads(8) == reads(64)
    narrow = {**FIT, "model": {"_target_": f"{HERE}.net", "outputs": 2}, "trainer": ON_DEVICE}
    assert "2 classes, but labels include 2" in Result(tmp_path, narrow).mistake


@pytest.mark.parametrize("known", [False, True])
def test_labels_out_of_range_do_not_reach_the_loss(known):
    tokens, logits = torch.tensor([[0, 1, 7]]), torch.randn(1, 3, 5, device=DEVICE)
    for task, host in ((Classification(), Batch(target=tokens)), (CausalLM(), Batch((tokens,)))):
        moved = host.to(DEVICE)
        batch = Batch(moved.args, target=moved.target, on_host=host if known else None)
        with pytest.raises(trainprep.RecipeError, match="5 classes, but labels include 7"):
            task.loss(logits, batch)


def test_a_generator_that_cannot_be_restored_starts_over_from_the_callers_seed(monkeypatch):
    monkeypatch.delattr(torch.spare, "get_rng_state")
    trained = []
    for chosen in ({}, {"verify": {}}):
        torch.manual_seed(3)
        fit(module := Plain(), chosen)
        trained.append(on_host(module))
    assert_same(*trained)


WRONG = {"_target_": "torch.nn.Linear", "in_features": 5, "out_features": 3}
BREAKING = {
    "replace": {"path": "net.fc", "with": WRONG},
    "setattr": {"path": "net.flat", "set": {"start_dim": 5}},
}


@pytest.mark.parametrize("kind", BREAKING)
@pytest.mark.parametrize("cls", [Plain, NamedDevice, HookNamingDevice])
def test_a_trial_runs_wherever_the_module_trains(cls, kind):
    module = cls()
    module.net.add_module("flat", nn.Flatten())
    callbacks = trainprep.callbacks(recipe(**{kind: {"rules": {"a": BREAKING[kind]}}}))
    with pytest.raises((RuntimeError, IndexError)):
        parts.trainer(callbacks, accelerator="auto", strategy=Strategy()).fit(module, loader())
    assert "breaks_forward" in {found["check"] for found in findings(callbacks[0].manifest)}
