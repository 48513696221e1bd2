"""`hidden_from_ddp` replaces two private functions of torch.autograd. These fail if they change."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import checkpoint

from trainprep._compat.torch import hidden_from_ddp


def hooked_as_by_ddp(parameter, runs):
    accumulator = get_gradient_edge(parameter).node
    accumulator.register_hook(lambda *_: runs.append(1))
    return accumulator


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_backward_gives_the_usual_gradients_and_runs_no_accumulator(reentrant):
    table, layer, runs = nn.Embedding(5, 3, sparse=True), nn.Linear(3, 3), []
    parameters = [table.weight, layer.weight, layer.bias]
    _alive = [hooked_as_by_ddp(each, runs) for each in parameters]

    def block(x):
        return checkpoint(layer, x + table(torch.tensor(1)), use_reentrant=reentrant)

    def gradients():
        x = layer(table.weight * 2)
        checkpoint(block, x, use_reentrant=reentrant).square().sum().backward()
        return [each.grad.to_dense() for each in parameters]

    with hidden_from_ddp(parameters):
        hidden = gradients()
    assert runs == [] and all(each.grad is None for each in parameters)
    torch.testing.assert_close(hidden, gradients())
    assert runs


def test_another_threads_backward_is_left_alone_and_an_error_leaves_no_patch():
    weight, runs, before = nn.Parameter(torch.ones(2)), [], dict(vars(torch.autograd))
    _alive = hooked_as_by_ddp(weight, runs)
    with pytest.raises(KeyError), hidden_from_ddp([]), ThreadPoolExecutor() as pool:
        pool.submit(lambda: weight.sum().backward()).result()
        raise KeyError
    assert runs == [1] and weight.grad.eq(1).all()
    assert all(getattr(torch.autograd, name) is value for name, value in before.items())
