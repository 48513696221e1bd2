"""The zeros hold, whatever trains the model and wherever it goes."""

import copy
import gc
import io
import json
import pickle
import sys
import weakref

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.utils.data import DataLoader, TensorDataset

import trainprep
from tests.helpers import findings, python
from tests.pipeline.lightning_parts import trainer
from tests.stages.test_sparsify import checks, is_two_of_four, mlp, sparsify
from trainprep._cli import main

SPARSE = {"sparsify": {"rules": {"all": {"type": "linear", "pattern": "2:4"}}}}


def dataset():
    x = torch.randn(32, 8, generator=torch.Generator().manual_seed(0))
    return TensorDataset(x, x[:, :4].argmax(1))


def weights(model):
    return [each for each in model.parameters() if each.ndim == 2]


def zeros(model):
    return torch.cat([each.flatten() == 0 for each in weights(model)])


class Noisy(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure):
        closure()
        for each in self.param_groups[0]["params"]:
            each.add_(torch.randn_like(each), alpha=0.01)


class ByHand:
    def __init__(self, parameters):
        self.parameters = parameters

    def step(self, closure):
        closure()
        for each in self.parameters:
            each.data -= 0.1 * each.grad


def assert_holds(model, make=Noisy, optimizer=None):
    before, (x, y) = copy.deepcopy(model.state_dict()), dataset().tensors
    held, optimizer = zeros(model), optimizer or make(weights(model))

    @torch.enable_grad()
    def closure():
        model.zero_grad()
        loss = F.cross_entropy(model(x.to(weights(model)[0].dtype)), y)
        loss.backward()
        return loss

    for _ in range(3):
        optimizer.step(closure)
    assert held.any() and torch.equal(zeros(model), held)
    assert not all(map(torch.equal, before.values(), model.state_dict().values()))
    assert not torch.cat([each.grad.flatten() for each in weights(model)])[held].any()


@pytest.fixture
def model():
    return trainprep.prepare({"stages": SPARSE}, mlp()).model


@pytest.mark.parametrize("name", ["AdamW", "SGD", "Muon", "Adafactor", "LBFGS", "Noisy", "ByHand"])
def test_the_zeros_hold_under_any_optimizer(model, name):
    kind = globals().get(name) or getattr(torch.optim, name, None) or pytest.skip("a newer torch's")
    decay = {"weight_decay": 0.1} if name in ("AdamW", "SGD", "Muon") else {}
    assert_holds(model, lambda parameters: kind(parameters, **decay))


def test_the_zeros_hold_against_momentum_from_before():
    model, (x, y) = mlp(), dataset().tensors
    optimizer = torch.optim.Adam(model.parameters())
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
    trainprep.prepare({"stages": SPARSE}, model, optimizer=optimizer)
    assert_holds(model, optimizer=optimizer)


def test_adam_takes_the_steps_that_it_takes_under_torchs_masks(model):
    theirs, (x, y) = mlp(), dataset().tensors
    theirs.load_state_dict(model.state_dict())
    for layer in theirs[::2]:
        prune.custom_from_mask(layer, "weight", layer.weight != 0)
    for each in (model, theirs):
        optimizer = torch.optim.AdamW(each.parameters(), 0.01)
        for _ in range(4):
            optimizer.zero_grad()
            F.cross_entropy(each(x), y).backward()
            nn.utils.clip_grad_norm_(each.parameters(), 0.01)
            optimizer.step()
    torch.testing.assert_close(model(x), theirs(x))


def test_a_weight_that_is_masked_in_pieces_holds():
    model = nn.Sequential(nn.Linear(8, 600), nn.Linear(600, 600))
    sparsify(model, amount=0.5)
    assert_holds(model)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def with_other_zeros(model, assign=False):
    assert_holds(model)
    model.load_state_dict(
        trainprep.prepare({"stages": SPARSE}, mlp()).model.state_dict(), assign=assign
    )
    return model


MOVES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "save": saved_and_loaded,
    "cast": lambda model: assert_holds(model) or model.double(),
    "thaw": lambda model: copy.deepcopy(model.requires_grad_(False)).requires_grad_(),
    "state": with_other_zeros,
    "assign": lambda model: with_other_zeros(model, assign=True),
}


@pytest.mark.parametrize("make", [Noisy, ByHand])
@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_the_zeros_go_with_the_model(model, move, make):
    assert_holds(move(model), make)


def test_a_sparse_model_is_freed_at_once_and_others_train_as_ever(model):
    sparse, dense = copy.deepcopy(model), mlp()
    assert_holds(sparse)
    dense.load_state_dict(sparse.state_dict())
    Noisy(dense.parameters()).step(lambda: None)
    assert not zeros(dense).any()
    gc.disable()
    try:
        gone = weakref.ref(sparse[0]), weakref.ref(sparse[0].weight)
        del sparse
        assert [each() for each in gone] == [None, None]
    finally:
        gc.enable()


def test_dense_values_from_a_state_dict_are_a_warning(model):
    model.load_state_dict(mlp().state_dict())
    with pytest.warns(UserWarning, match="zeros are lost"):
        model(dataset().tensors[0]).sum().backward()


LINEAR = {"_target_": "torch.nn.Linear", "in_features": 16, "out_features": 16}
LATER = {
    "replace": {"rules": {"one": {"path": "2", "with": LINEAR, "carry_weights": True}}},
    "narrow": {"rules": {"all": {"keep": 0.75, "by": "magnitude"}}},
    "verify": {},
}


@pytest.mark.parametrize("kind", LATER)
def test_the_zeros_follow_a_later_stage(kind):
    model = mlp()
    manifest = sparsify(model, torch.randn(16, 8), amount=0.5, later={kind: LATER[kind]})
    assert checks(manifest) == []
    assert_holds(model, ByHand)


@pytest.mark.parametrize("scheme", ["kaiming_normal", "eye", "zeros"])
def test_a_later_stage_that_writes_over_the_zeros_says_so_and_all_values_train(scheme):
    model, init = mlp(), {"rules": {"one": {"path": "2", "param": "weight", "scheme": scheme}}}
    assert checks(sparsify(model, amount=0.5, later={"init": init})) == ["zeros_lost"]
    for each in (copy.deepcopy(model), model):
        each(dataset().tensors[0]).sum().backward()
        Noisy(each.parameters()).step(lambda: None)
        assert each[2].weight.all() and each[0].weight.count_nonzero() == 64


def test_a_kept_value_that_passes_through_zero_trains_on(model):
    assert_holds(model)
    held = zeros(model)
    model[0].weight.data[0] = 0
    model(dataset().tensors[0]).sum().backward()
    Noisy(model.parameters()).step(lambda: None)
    assert torch.equal(zeros(model), held)


@pytest.mark.parametrize(("amount", "found"), [(0.3, ["more_zeros"]), (0.9, []), (0, [])])
def test_earlier_zeros_beyond_the_amount_are_a_warning(amount, found):
    model = mlp()
    model[2].weight.data = torch.eye(16)
    assert checks(sparsify(model, amount=amount)) == found


@pytest.mark.parametrize("apart", [False, True])
def test_a_later_stage_that_breaks_a_pattern_says_so_once(apart):
    torch.manual_seed(0)
    model, x, later = mlp(), torch.randn(16, 8), {key: LATER[key] for key in ("narrow", "verify")}
    if apart:
        model = saved_and_loaded(trainprep.prepare({"stages": SPARSE}, model).model)
    manifest = trainprep.prepare({"stages": later if apart else SPARSE | later}, model, x).manifest
    (found,) = findings(manifest)
    assert found["check"] == "pattern_lost" and found["paths"] == ["2.weight", "4.weight"]
    assert is_two_of_four(model[0].weight, 1)  # it lost only outputs
    assert_holds(model)


def command(folder, stages, *overrides):
    recipe = {
        "mode": "fit",
        "model": {"_target_": "tests.stages.test_sparsify.mlp"},
        "data": {"_target_": f"{__name__}.dataset"},
        "batch": {"size": 16},
        "task": "classification",
        "optimizer": {"lr": 0.01},
        "trainer": {"max_epochs": 1, "logger": False},
        "stages": stages,
    }
    (folder / "fit.yaml").write_text(json.dumps(recipe))
    assert main([str(folder / "fit.yaml"), f"hydra.run.dir={folder}/run", *overrides]) == 0
    return json.loads((folder / "run/manifest.json").read_text())


def test_the_zeros_hold_under_the_command_a_resume_and_load(tmp_path):
    command(tmp_path, SPARSE)
    first = trainprep.load(tmp_path / "run", model=mlp())
    assert all(is_two_of_four(weight, 1) for weight in weights(first))
    manifest = command(tmp_path, SPARSE, "trainer.max_epochs=2", f"ckpt_path={tmp_path}/run")
    second = trainprep.load(tmp_path / "run", trust=True)
    assert manifest["training"]["steps"] == 4 and checks(manifest) == []
    assert torch.equal(zeros(second), zeros(first))
    assert not torch.equal(second[0].weight, first[0].weight)
    assert_holds(second)


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return Noisy(self.parameters())


def fit(folder, stages, epochs=1, checkpoint=None):
    module, callback = Module(), trainprep.Callback({"stages": stages}, root="net")
    fitter = trainer([callback], max_epochs=epochs, default_root_dir=folder)
    fitter.fit(module, DataLoader(dataset(), batch_size=16), ckpt_path=checkpoint)
    fitter.save_checkpoint(folder / "last.ckpt")
    return module.net, checks(callback.manifest)


def test_the_zeros_hold_under_the_callbacks_and_their_resume(tmp_path):
    first, _ = fit(tmp_path, SPARSE)
    second, found = fit(tmp_path, SPARSE, 2, tmp_path / "last.ckpt")
    assert zeros(first).sum() == 224 and torch.equal(zeros(second), zeros(first))
    assert not torch.equal(second[0].weight, first[0].weight) and found == []


def test_the_zeros_hold_in_a_resume_with_a_new_setting(tmp_path):
    first, _ = fit(tmp_path, SPARSE)
    freeze = {"rules": {"one": {"path": "0", "param": "bias", "set": {"requires_grad": False}}}}
    second, found = fit(tmp_path, {**SPARSE, "setattr": freeze}, 2, tmp_path / "last.ckpt")
    assert torch.equal(zeros(second), zeros(first)) and found == ["resume"]


def test_sparse_weights_from_a_file_are_held_or_the_fit_warns(model, tmp_path):
    torch.save(model.state_dict(), tmp_path / "sparse.pt")
    build = {"build": {"weights": str(tmp_path / "sparse.pt")}}
    assert checks(command(tmp_path, build)) == ["fills_in"]
    assert checks(trainprep.prepare({"stages": build}, mlp()).manifest) == []
    net, found = fit(tmp_path, {**build, "sparsify": {"rules": {"held": {"amount": 0}}}})
    assert torch.equal(zeros(net), zeros(model)) and found == []


def test_padding_rows_unused_inputs_and_an_identity_are_not_sparse():
    model = mlp()
    model[0].weight.data[:8] = 0
    model[2].weight.data = torch.eye(16)
    model[4].weight.data[:, :8] = 0
    optimizer = torch.optim.SGD(model.parameters())
    result = trainprep.prepare({"stages": {"build": {"loaded": True}}}, model, optimizer=optimizer)
    assert checks(result.manifest) == []


@pytest.mark.slow
def test_the_zeros_hold_under_ddp_and_sharding_and_no_measure_hangs(tmp_path):
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = python("-m", "tests.stages.sparsify_ddp_script", cwd=tmp_path, env=loopback, timeout=120)
    assert done.returncode == 0, done.stdout[-300:] + done.stderr[-4000:]


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Dynamo")
def test_the_zeros_hold_under_a_compiled_step(model):
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), zeros(model)
    torch.compile(model, backend="eager", fullgraph=True)(dataset().tensors[0]).sum().backward()
    model[0].weight.grad += 1
    torch.compile(optimizer.step, backend="eager")()
    assert torch.equal(zeros(model), before)
