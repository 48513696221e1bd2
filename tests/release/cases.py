"""The recipes whose models and runs are stored, and how to call those models."""

import copy
import json
import math
from contextlib import chdir
from dataclasses import dataclass

import torch
import yaml
from hydra.utils import instantiate
from safetensors.torch import save_file

from tests.helpers import ROOT
from trainprep._cli import main

FIXTURES = ROOT / "tests/fixtures/format-1/release"
ARCHIVE = FIXTURES / "models.tar.xz"


def stored(name):
    return json.loads((FIXTURES / f"{name}.json").read_text(encoding="utf-8"))


def wave(*shape, dtype=torch.float32):
    """Varied values that need no random generator."""
    steps = torch.arange(math.prod(shape), dtype=torch.float64)
    return (steps**2 * 0.37 + 1).sin().reshape(shape).to(dtype)


def ours(name):
    return {"_target_": f"tests.release.models.{name}"}


@dataclass
class Case:
    model: dict
    stages: dict
    shape: tuple = (6, 4)
    #: The shape of the fed value, if the model takes one.
    fed: tuple = ()

    @property
    def recipe(self):
        inputs = {"input" if self.model == STACK else "x": {"shape": list(self.shape)}}
        recipe = {"seed": 7, "model": self.model, "inputs": inputs, "stages": self.stages}
        return copy.deepcopy(recipe)

    def original(self):
        return instantiate(self.model)

    def call(self, model, dtype):
        x, prune = wave(*self.shape, dtype=dtype), self.stages.get("prune", {})
        if prune.get("feed_only"):
            return model(wave(*self.fed, dtype=dtype))
        if self.fed:
            return model(x, feed={prune["feed"]: wave(*self.fed, dtype=dtype)})
        if self.model == ours("Tokens"):
            return model(x, torch.tensor([[1, 1, 0], [0, 1, 1]]))
        return model(x)

    def outputs(self, model, dtype=torch.float32):
        """By mode. The train forward comes last, as it moves running statistics."""
        with torch.no_grad():
            return {
                "eval": self.call(model.eval(), dtype),
                "train": self.call(model.train(), dtype),
            }


def state_of(model):
    """What a model shows without a forward."""
    return {
        "keys": list(model.state_dict()),
        "frozen": [name for name, p in model.named_parameters() if not p.requires_grad],
        "pinned": [name for name, m in model.train().named_modules() if not m.training],
    }


STACK = ours("stack")
CONVNET = {"_target_": "trainprep.models.SmallConvNet", "width": 1, "num_classes": 2}
IMAGES = (2, 3, 8, 8)
INIT = {"rules": {"all": {"type": "linear", "scheme": "kaiming_normal", "bias": 0.1}}}
PINS = {
    "norm": {"path": "1", "set": {"training": False, "requires_grad": False, "eps": 0.1}},
    "clip": {"type": "Hardtanh", "set": {"min_val": -0.25, "max_val": float("inf")}},
}
SWAPS = {
    "act": {"type": "Tanh", "with": "torch.nn.GELU"},
    "norm": {
        "type": "batchnorm",
        "with": {"_target_": "torch.nn.LayerNorm"},
        "from_old": {"normalized_shape": "num_features"},
        "carry_weights": True,
    },
    "last": {
        "path": "5",
        "with": {"_target_": "torch.nn.Linear", "out_features": 2},
        "from_old": ["in_features"],
    },
}
CASES = {
    "fetch": Case(STACK, {"prune": {"fetch": "3"}}),
    "fetch_several": Case(STACK, {"prune": {"fetch": {"low": "1", "high": "3"}}}),
    "feed": Case(STACK, {"prune": {"feed": "2"}}, fed=(6, 5)),
    "feed_only": Case(STACK, {"prune": {"feed": "2", "fetch": "4", "feed_only": True}}, fed=(3, 5)),
    "feed_after_router": Case(ours("Routed"), {"prune": {"feed": "middle"}}, fed=(6, 4)),
    "remove": Case(STACK, {"prune": {"remove": {"path": ["4", "5"]}}}),
    "two_cuts": Case(
        STACK,
        {"prune": {"feed": "0", "fetch": "4"}, "again": {"kind": "prune", "fetch": "2"}},
        fed=(6, 5),
    ),
    "head_on_sequential": Case(STACK, {"head": {"out_features": 2}}),
    "head_on_cut": Case(
        CONVNET, {"prune": {"fetch": "layer1"}, "head": {"out_features": 3}}, IMAGES
    ),
    "head_with_mask": Case(
        ours("Tokens"), {"head": {"out_features": 2, "output": "hidden"}}, (2, 3, 4)
    ),
    "replace": Case(STACK, {"replace": {"rules": SWAPS}}),
    "setattr": Case(STACK, {"setattr": {"rules": PINS}}),
    "functional_dropout": Case(
        ours("FunctionalDropout"), {"setattr": {"rules": {"off": {"set": {"dropout_rates": 0}}}}}
    ),
    "loaded": Case(STACK, {"build": {"weights": "weights.safetensors"}}),
    "loaded_init_verify": Case(
        STACK, {"build": {"weights": "weights.safetensors"}, "init": INIT, "verify": {}}
    ),
}
WEIGHTS = {"0.weight": wave(5, 4), "0.bias": wave(5)}


def run(case, folder, *options):
    """Run the command in `folder`, and return the run's directory."""
    save_file(WEIGHTS, folder / "weights.safetensors")
    text = yaml.safe_dump(case.recipe, sort_keys=False)
    (folder / "recipe.yaml").write_text(text, encoding="utf-8")
    with chdir(folder):
        assert main(["recipe.yaml", "hydra.run.dir=run", *options]) == 0
    return folder / "run"
