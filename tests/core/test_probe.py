import copy
import random
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import trainprep
from trainprep._protocol import Context
from trainprep.core import Batch, probe
from trainprep.stages._verify import Verify


class Stateful(nn.Module):
    """Everything that a forward can leave behind."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8, max_norm=0.5)
        self.rnn = nn.LSTM(8, 8, 2, batch_first=True, dropout=0.3)
        self.spectral = parametrizations.spectral_norm(nn.Linear(8, 8))
        self.old_spectral = nn.utils.spectral_norm(nn.Linear(8, 8))
        self.normed = parametrizations.weight_norm(nn.Linear(8, 8))
        self.norm = nn.BatchNorm1d(8, momentum=None)
        self.lazy = nn.LazyLinear(8)
        self.out = nn.Linear(8, 3)
        self.out.register_forward_hook(lambda module, args, output: output + torch.rand(()))
        self.register_buffer("average", torch.zeros(8))
        self.generator = torch.Generator().manual_seed(1)
        self.others = (random.Random(2), np.random.default_rng(3), np.random.RandomState(4))
        self.history = {"recent": deque(maxlen=4), "all": [[]]}
        self.steps, self.cache = 0, None

    def forward(self, ids):
        x = self.rnn(self.embed(ids))[0][:, -1]
        if self.cache is None:
            self.cache = torch.randn(8)
            self.register_buffer("first", x.detach().mean())
            self.normed.register_forward_hook(lambda module, args, output: output * 1.1)
        self.steps += 1
        self.history["recent"].append(1)
        self.history["all"][0].append(1)
        self.average = 0.9 * self.average + 0.1 * x.detach().mean(0)
        self.out.weight.data.clamp_(-0.3, 0.3)
        noise = sum(each.random() for each in (*self.others, random, np.random))
        noise += self.steps + len(self.history["recent"]) + len(self.history["all"][0])
        x = self.norm(self.normed(self.old_spectral(self.spectral(x))))
        x = x + self.cache + self.average + self.first + torch.rand(8, generator=self.generator)
        return self.out(checkpoint(self.lazy, x, use_reentrant=True) + 0.01 * noise)


IDS = torch.arange(30).view(6, 5) % 20


def trained(before):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    model = Stateful()
    before(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        model(IDS).square().mean().backward()
        optimizer.step()
    return model.state_dict()


def errors(model, **options):
    """Verify alone: through a recipe, build would first construct the lazy layer."""
    plan = Verify(**options).plan(model, Context(0, {}, None, data=lambda: [Batch((IDS,))] * 2))
    return [each["path"] for each in plan.findings if each["severity"] == "error"]


def passes(model):
    assert errors(model) == []


def fails(model):
    assert errors(model, rules={"none": {"path": "out", "max": -9}}) == ["out"]


def crashes(model):
    hook = model.out.register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(trainprep.RecipeError, match="ZeroDivisionError"):
        errors(model)
    hook.remove()


def meets_nan(model):
    hook = model.spectral.register_forward_hook(lambda module, args, output: output / 0 * 0)
    assert errors(model) == ["spectral"]
    hook.remove()


@pytest.mark.parametrize("before", [passes, fails, crashes, meets_nan])
def test_training_is_bit_identical_with_and_without_verify(before):
    without = trained(lambda model: None)
    torch.testing.assert_close(trained(before), without, rtol=0, atol=0)


def test_gradients_hooks_modes_and_storage_come_back():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout().eval(), nn.Linear(4, 2))
    model[0].weight.grad = grad = torch.ones(4, 4)
    address = model[0].weight.data_ptr()
    with probe(model, training=True, dtype=torch.float64):
        model[0].register_forward_hook(lambda *_: None)
        model(torch.randn(3, 4, dtype=torch.float64)).sum().backward()
        model[2].requires_grad_(False)
    assert model[0].weight.grad is grad and grad.eq(1).all() and model[2].weight.grad is None
    assert not model[0]._forward_hooks and not model[1].training and model[2].bias.requires_grad
    assert (model[0].weight.dtype, model[0].weight.data_ptr()) == (torch.float32, address)


def test_writes_reach_neither_numpy_memory_nor_parameter_subclasses():
    class Tagged(nn.Parameter):
        pass

    array, model = np.ones((2, 2), np.float32), nn.Linear(2, 2)
    model.weight, model.bias = nn.Parameter(torch.from_numpy(array)), Tagged(torch.ones(2))
    with probe(model), torch.no_grad():
        model.weight.zero_(), model.bias.zero_()
    assert (array == 1).all() and model.bias.eq(1).all()
    array[0, 0] = 5
    assert model.weight[0, 0] == 5


def test_an_optimizer_in_the_backward_does_not_step():
    model, steps = nn.Linear(2, 2), []
    model.weight.register_post_accumulate_grad_hook(steps.append)
    with probe(model):
        model(torch.ones(2)).sum().backward()
    assert not steps
    model(torch.ones(2)).sum().backward()
    assert len(steps) == 1


def test_autocast_keeps_no_cast_of_a_scratch_weight():
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    with torch.autocast("cpu"):
        expected = copy.deepcopy(model)(x)
        with probe(model):
            model.weight.data.zero_()
            model(x)
        assert model(x).equal(expected)


@pytest.mark.parametrize("stay_lazy", [False, True])
def test_a_lazy_layer_is_constructed_unless_told_to_stay(stay_lazy):
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    with probe(model, stay_lazy=stay_lazy):
        model(torch.randn(2, 5))
    assert isinstance(model[0], nn.LazyLinear) == stay_lazy
    assert model(torch.randn(2, 7 if stay_lazy else 5)).shape == (2, 3)


def test_sync_batchnorm_uses_this_ranks_batch_alone(monkeypatch):
    model, x = nn.SyncBatchNorm(3), torch.randn(8, 3) + 5
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    with probe(model):
        torch.testing.assert_close(model(x), nn.BatchNorm1d(3)(x))
    assert model.training and model.running_mean.eq(0).all()


@pytest.mark.gpu
def test_a_probe_on_the_gpu_leaves_the_model_on_the_cpu():
    model = nn.LSTM(4, 4)
    with probe(model, device=torch.device("cuda")):
        assert model(torch.randn(3, 4, device="cuda"))[0].is_cuda
    assert not model(torch.randn(3, 4))[0].is_cuda


def test_a_cuts_placeholders_take_the_probes_dtype_and_come_back():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2))
    stages, x = {"prune": {"feed": "0", "fetch": "1"}}, torch.randn(3, 4)
    placeholder = trainprep.prepare({"stages": stages}, model, x).model[0].weight
    with probe(model, dtype=torch.float64):
        assert model[0].weight.dtype == torch.float64
        assert model(x.double(), feed={"0": x.double()}).dtype == torch.float64
    assert model[0].weight is placeholder and placeholder.dtype == torch.float32


def test_weights_in_one_block_share_one_copy_of_it():
    """cuDNN keeps an RNN's weights so, and asks for the address of each, which ends a lazy copy."""
    model = nn.LSTM(4, 4, 2)
    block = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(block, model.parameters())
    before = block.clone()
    model.flatten_parameters = lambda: pytest.fail("this would make a second copy")
    with probe(model):
        assert len({each.untyped_storage().data_ptr() for each in model.parameters()}) == 1
        assert torch.equal(nn.utils.parameters_to_vector(model.parameters()), before)
        model.bias_hh_l1.data.zero_()
    assert torch.equal(block, before)
