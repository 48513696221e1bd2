"""`never_trains`, and which loss the backward pass takes."""

import pytest
import torch
from torch import nn

from tests.faults import verified
from tests.stages.verify_models import Net, first, found


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(16, 32)


def linear(inputs=32, outputs=32, zero=False, bias=False):
    layer = nn.Linear(inputs, outputs, bias)
    for tensor in layer.parameters() if zero else ():
        nn.init.zeros_(tensor)
    return layer


def lora(zero_a, zero_b, head_trains=False):
    return Net(
        lambda net, x: net.head(net.base(x) + net.b(net.a(x))),
        base=linear().requires_grad_(False),
        a=linear(32, 4, zero_a),
        b=linear(4, 32, zero_b),
        head=linear().requires_grad_(head_trains),
    )


def test_two_factors_of_zero_never_train(x):
    finding = first(lora(True, True), x)
    assert (finding["severity"], finding["check"]) == ("error", "never_trains")
    assert (finding["path"], finding["paths"]) == ("a", ["a.weight", "b.weight"])
    assert found(lora(True, True, head_trains=True), x) == [("warning", "never_trains", "a")]


@pytest.mark.parametrize("zeros", [(False, True), (True, False)])
def test_one_factor_of_zero_passes_without_a_second_backward(x, zeros):
    model, with_graph = lora(*zeros), []
    model.register_forward_hook(lambda *call: with_graph.append(torch.is_grad_enabled()))
    assert found(model, x) == []
    assert sum(with_graph) == 1


@pytest.mark.parametrize(
    ("trains", "expected"), [(True, []), (False, [("warning", "never_trains", "gate")])]
)
def test_a_gate_of_zero_must_be_able_to_move(x, trains, expected):
    gate = nn.Parameter(torch.zeros(32), requires_grad=trains)
    members = {"gate": gate, "branch": linear(), "head": linear()}
    model = Net(lambda net, x: net.head(x + net.gate * net.branch(x)), **members)
    assert found(model, x) == expected
    assert not gate.any()


def test_zeros_that_wake_one_after_another_pass(x):
    def forward(net, x):
        return net.head(x + net.gate(x) * net.mix(x + net.inner(net.branch(x))))

    zeros = {name: linear(zero=True, bias=True) for name in ("head", "gate", "inner")}
    model = Net(forward, mix=linear(), branch=linear(), **zeros)
    assert "never_trains" not in [check for _, check, _ in found(model, x)]


def test_a_zero_in_a_branch_that_this_batch_dropped_passes(x):
    def forward(net, x):
        return net.head(x + net.b(net.a(x)) * torch.empty(16, 1).bernoulli_(1e-6))

    assert found(Net(forward, a=linear(), b=linear(zero=True), head=linear()), x) == []


def test_a_dict_of_losses_is_summed(x):
    def forward(net, x):
        boxes, classes = net.boxes(x).square().mean(), net.classes(x).abs().mean()
        return {"bbox_regression": boxes, "classification": classes, "hits": x.gt(0).float().mean()}

    model = Net(forward, boxes=linear(), classes=linear())
    record, terms = verified(model, x), model(x)
    assert (record["details"]["loss"], record["findings"]) == ("model", [])
    expected = terms["bbox_regression"] + terms["classification"]
    assert record["metrics"]["loss"] == pytest.approx(expected.item())
