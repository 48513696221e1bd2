"""Seeded inits, each as a few values of every tensor that it writes."""

from functools import partial

import torch

import trainprep
from tests.release.cases import ours

MATRICES = ["linear", "transposed", "lstm"]
ALL = ["conv", "deconv", *MATRICES, "embedding"]
SCALED = [
    f"{name}_{kind}" for name in ("xavier", "kaiming", "lecun") for kind in ("uniform", "normal")
]
DRAWN = ["uniform", "normal", "trunc_normal", *SCALED, "orthogonal", "sparse"]
RULES = {
    **{scheme: {"scheme": scheme} for scheme in (*DRAWN, "zeros", "ones", "keep")},
    "lsuv": {"scheme": "lsuv", "path": ["conv", "deconv", "linear"]},
    "eye": {"scheme": "eye", "path": MATRICES},
    "dirac": {"scheme": "dirac", "path": "conv"},
    "constant": {"scheme": "constant", "value": 0.25},
    "auto": {"scheme": "kaiming_normal", "activation": "auto", "path": ALL[:-1]},
    "fan_out": {"scheme": "kaiming_uniform", "fan_mode": "fan_out", "negative_slope": 0.2},
    "splits": {"scheme": "xavier_normal", "splits": [4, 2], "path": ["conv", "linear"]},
    "orthogonal_splits": {"scheme": "orthogonal", "splits": 2, "path": MATRICES},
    "residual": {"scheme": "trunc_normal", "mean": 1, "low": 0.5, "high": 3, "scale": "residual"},
    "forget_bias": {"path": "lstm", "bias": 0, "forget_bias": 1},
    "prior": {"path": "linear", "bias": {"prior": 0.1}},
}


def sample(tensor):
    """Three values, and a weighted mean that also moves if others change or trade places."""
    flat = tensor.detach().double().flatten()
    weights = torch.arange(len(flat), dtype=torch.float64).cos() + 0.5
    mean = (flat * weights).sum() / len(flat) ** 0.5
    return [*flat[[0, len(flat) // 2, -1]].tolist(), mean.item()]


def prepared(rule, model=None, **build):
    recipe = {
        "seed": 7,
        "model": model or ours("Layers"),
        "inputs": {"x": {"shape": [4, 4, 5, 5]}},
        "stages": {"build": build, "init": {"rules": {"rule": rule}}},
    }
    if model:
        del recipe["inputs"]
    return trainprep.prepare(recipe).model.state_dict()


def by_rule(rule):
    rule = {"path": ALL, **rule}
    part = "weight" if "scheme" in rule else "bias"
    paths = rule["path"] if isinstance(rule["path"], list) else [rule["path"]]
    state = prepared(rule).items()
    return {name: sample(t) for name, t in state if name.split(".")[0] in paths and part in name}


def untouched(defer):
    state = prepared({"path": "deconv", "scheme": "zeros"}, defer=defer)
    return {name: sample(tensor) for name, tensor in state.items()}


def several_blocks(scheme):
    """The values on both sides of the borders between blocks of 2**18."""
    model = {"_target_": "torch.nn.Linear", "in_features": 1000, "out_features": 600}
    weight = prepared({"type": "linear", "scheme": scheme}, model)["weight"]
    borders = [2**18 - 1, 2**18, 2**19 - 1, 2**19]
    return {"weight": sample(weight), "borders": weight.flatten()[borders].tolist()}


def one_tensor(scheme):
    def filled(**options):
        return sample(trainprep.init_tensor(torch.empty(6, 4, 3), scheme, **options))

    torch.manual_seed(7)
    return {
        "global": filled(),
        "generator": filled(generator=torch.Generator().manual_seed(8)),
        "seed": filled(seed=7, path="a.weight", groups=2),
    }


DRAWS = {
    **{name: partial(by_rule, rule) for name, rule in RULES.items()},
    "untouched_deferred": partial(untouched, True),
    "untouched_plain": partial(untouched, False),
    **{f"blocks_{s}": partial(several_blocks, s) for s in ("uniform", "normal", "trunc_normal")},
    **{f"init_tensor_{s}": partial(one_tensor, s) for s in DRAWN},
}
