import copy
import pickle
import weakref

import pytest
import torch
from torch import nn

from trainprep.core._modes import PinningAddModule, guard_pins, is_pinned, pin, unpin
from trainprep.core._walk import Tree


class Merging(nn.Linear):
    """Like a LoRA layer, it acts on being told its mode."""

    def train(self, mode=True):
        self.merged = not mode
        return super().train(mode)


def net():
    return nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.BatchNorm1d(2), nn.Dropout()))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_has_pins_of_its_own(clone):
    model = net()
    pin(model[1][0])
    twin = clone(model.eval())
    unpin(model[1][0])
    assert [m.training for m in twin.train().modules()] == [True, True, True, False, True]
    assert twin[1][0].train() is twin[1][0]
    assert not any(m.training for m in model.modules())


def test_children_of_a_pinned_module_follow_the_mode():
    model = net()
    pin(model[1])
    assert model[1][0].training
    assert not model.eval()[1][0].training
    assert (model.train()[1].training, model[1][0].training) == (False, True)


def test_a_class_with_its_own_train_hears_eval():
    layer = Merging(2, 2)
    pin(layer)
    assert layer.merged
    assert layer.train().merged
    unpin(layer)
    assert not layer.train().merged


def test_unpinning_restores_an_earlier_override():
    layer, calls = nn.Dropout(), []
    layer.train = calls.append
    pin(layer)
    pin(layer)
    layer.train(True)
    unpin(layer)
    layer.train(True)
    assert calls == [False, True]


def test_a_pin_holds_under_compile():
    model = net()
    pin(model[1][0])
    compiled = torch.compile(model, backend="eager", fullgraph=True).train()
    compiled(torch.randn(8, 2))
    assert model[1][0].num_batches_tracked == 0


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_guard_follows_a_copy_and_does_not_keep_its_model_alive(clone):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    pin(model[1])
    guard_pins(Tree(model, tensors=False))
    twin = nn.SyncBatchNorm.convert_sync_batchnorm(clone(model))
    assert is_pinned(twin[1]) and type(twin[1]) is nn.SyncBatchNorm
    assert type(model[1]) is nn.BatchNorm1d
    fresh = nn.Sequential(nn.Linear(2, 2), model[1])
    fresh.add_module = PinningAddModule(fresh)
    alive = weakref.ref(fresh[0])
    del fresh
    assert alive() is None
