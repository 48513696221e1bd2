"""Recipes to start from: a packaged one, or one written for the user's own model."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from torch import nn

from trainprep._compat.torch import ConvBase
from trainprep._recipe import load_recipe
from trainprep._recipe.compose import PACKAGED
from trainprep._recipe.recipe import importing_from
from trainprep._recipe.targets import locate
from trainprep._run.runner import Run
from trainprep.core._errors import RecipeError, did_you_mean, problem
from trainprep.core._families import families_of, in_family
from trainprep.core._walk import Tree

_RULES = {
    "conv": "convs: {type: conv, scheme: kaiming_normal, activation: auto, fan_mode: fan_out}",
    "deconv": "deconvs: {type: deconv, scheme: kaiming_normal, activation: auto}",
    "linear": "linears: {type: linear, scheme: kaiming_normal, activation: auto}",
    "embedding": "embeddings: {type: embedding, scheme: normal, std: 0.02}",
    "rnn": "recurrent: {type: rnn, param: 'weight_hh*', scheme: orthogonal}",
}
_TRANSFORMER_RULE = "weights: {{type: [{}], scheme: trunc_normal, std: 0.02}}"
_TEMPLATE = """\
# `mode=inspect` lists the paths that rules can name; `mode=plan` shows what each rule would touch.
seed: 0
{model}inputs:  # an example batch, by the name of forward's argument; check the shapes
{inputs}
stages:
{init}  # freeze:
  #   kind: setattr
  #   rules:
  #     first: {{path: {first}, set: {{requires_grad: false, training: false}}}}
  verify: {{}}
"""


def packaged_recipe(name: str) -> str:
    """A packaged experiment, or with `group/option` any packaged file."""
    files = {f"{file.parent.name}/{file.stem}": file for file in sorted(PACKAGED.glob("*/*.yaml"))}
    files = {key.removeprefix("experiment/"): file for key, file in files.items()}
    file = files.get(name.removesuffix(".yaml").removeprefix("experiment/"))
    if file is None:
        raise RecipeError(
            problem("--copy", f"{name!r} is not packaged.", did_you_mean(name, files))
        )
    text = file.read_text(encoding="utf-8")
    # Only a group's file needs the header that lifts it to the top level.
    return text.removeprefix("# @package _global_\n") if file.parent.name == "experiment" else text


def starter_recipe(target: str, arguments: Sequence[str]) -> str:
    """A recipe for the model that `target` constructs from `arguments`, each `name=value`."""
    if not target:
        return packaged_recipe("example")
    given: Any = OmegaConf.to_container(OmegaConf.from_dotlist(list(arguments)))
    config = {"_target_": target, **given.pop("model", {}), **given}
    with importing_from(Path.cwd()):
        required = _required(locate(target, "--new"))
    if missing := [name for name in required if name not in config]:
        hint = f"Give each after the target: --new {target} {missing[0]}=..."
        raise RecipeError(problem("--new", f"{target} needs {', '.join(missing)}.", hint))
    run = Run(load_recipe({"model": config}), dry=True)
    run.execute(run.recipe.steps[0])
    assert run.model is not None
    tree = Tree(run.model)
    blocks = [node.path for node in tree.children(tree.root) if node.kind == "module"]
    return _TEMPLATE.format(
        model=yaml.safe_dump({"model": config}, sort_keys=False, allow_unicode=True),
        inputs=f"  {_input_name(run.model)}: {_input_guess(tree)}",
        init="" if run.context.loaded else _init_stage(tree),
        first=repr(blocks[0] if blocks else ""),
    )


def _required(function: Any) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    named = (p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    return [p.name for p in named if p.default is p.empty]


def _input_name(model: nn.Module) -> str:
    return next(iter(inspect.signature(model.forward).parameters), "x")


def _input_guess(tree: Tree) -> str:
    """What the first layer with a known input would take."""
    for layer in (node.value for node in tree.modules):
        if in_family(layer, "embedding") and hasattr(layer, "num_embeddings"):
            return f"{{shape: [4, 32], dtype: int64, high: {layer.num_embeddings}}}"
        if isinstance(layer, ConvBase):
            sizes = {1: [256], 2: [224, 224], 3: [16, 32, 32]}[len(layer.kernel_size)]
            return f"{{shape: {[4, layer.in_channels or 3, *sizes]}}}"
        if isinstance(layer, nn.RNNBase):
            return f"{{shape: [8, 16, {layer.input_size}]}}"
        if isinstance(layer, nn.MultiheadAttention):
            return f"{{shape: [8, 16, {layer.embed_dim}]}}"
        if isinstance(layer, nn.Linear):
            return f"{{shape: [32, {layer.in_features or 16}]}}"
    return "{shape: [32, 16]}"


def _init_stage(tree: Tree) -> str:
    present = {family for node in tree.modules for family in families_of(node.value)}
    rules = {family: rule for family, rule in _RULES.items() if family in present}
    # One rule for both, since a language model's head is often tied to its embedding.
    shared = [family for family in ("linear", "embedding") if family in rules]
    if shared and present & {"attention", "embedding"}:
        rules = {family: rule for family, rule in rules.items() if family not in shared}
        rules["weights"] = _TRANSFORMER_RULE.format(", ".join(shared))
    lines = "".join(f"      {rule}\n" for rule in rules.values())
    return f"  init:\n    rules:\n{lines}" if rules else ""
