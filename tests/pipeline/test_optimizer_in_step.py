from contextlib import contextmanager

import pytest
import torch
from torch import nn

from trainprep import Context
from trainprep._run.books import Books


@contextmanager
def optimizer_in_step(optimizer, model):
    books = Books(model, Context(0, {}, None, optimizer=optimizer))
    yield
    books.update({})


def net():
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))


def step(optimizer, model):
    def loss():
        optimizer.zero_grad()
        value = model(torch.ones(1, 2)).square().sum()
        value.backward()
        return value

    optimizer.step(loss)


@pytest.mark.parametrize("kind", ["Adam", "Adagrad", "SGD"])
def test_names_and_state_follow_a_swap(kind):
    model = net()
    options = {"momentum": 0.9} if kind == "SGD" else {}
    optimizer = getattr(torch.optim, kind)(model.named_parameters(), **options)
    step(optimizer, model)
    with optimizer_in_step(optimizer, model):
        model[0] = nn.Linear(2, 2, bias=False)
    group = optimizer.param_groups[0]
    held = dict(zip(group["param_names"], map(id, group["params"]), strict=True))
    assert held == {name: id(p) for name, p in model.named_parameters()}
    stateful = model if kind == "Adagrad" else model[1]  # Adagrad has state before its first step
    assert set(optimizer.state) == set(stateful.parameters())
    before = model[0].weight.clone()
    step(optimizer, model)
    optimizer.load_state_dict(optimizer.state_dict())
    assert not torch.equal(before, model[0].weight)


def test_new_parameters_join_their_neighbours():
    model = net()
    optimizer = torch.optim.SGD([{"params": [p]} for p in model.parameters()])
    with optimizer_in_step(optimizer, model):
        model[0] = nn.Linear(2, 2)
        model.append(nn.Linear(2, 2))
    groups = [[id(p) for p in group["params"]] for group in optimizer.param_groups]
    assert groups == [
        [id(model[0].weight)],
        [id(model[0].bias)],
        [id(model[1].weight), id(model[2].weight)],
        [id(model[1].bias), id(model[2].bias)],
    ]


def test_what_the_caller_added_or_left_out_stays_so():
    model, foreign = net(), nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([{"params": [foreign]}, {"params": model[1].parameters()}])
    with optimizer_in_step(optimizer, model):
        del model[1]
    assert [len(group["params"]) for group in optimizer.param_groups] == [1, 0]
