"""The factors that a mup stage left in a model's history, and the optimizers that should use them.

They are kept by path: sharding, `load` and a resume put other objects in the parameters' place.
"""

import functools
import inspect
import logging
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from trainprep._compat.torch import without_dynamo
from trainprep._run.history import remembered
from trainprep._run.manifest import Record, passed
from trainprep._run.runner import Run
from trainprep.core._errors import RecipeError, listing, problem
from trainprep.core._mup import Factors, Group, Member, by_factors, kind_of
from trainprep.core._timed import ever_trainable
from trainprep.core._walk import Tree, join

_TREAT_AS = "If it steps as one of them does, give the mup stage `treat_as: adam` or `sgd`."


class Scaling:
    """What mup stages decided for `model`, or for the networks inside it."""

    def __init__(self, model: nn.Module) -> None:
        self.tree, self._treat_as = Tree(model), None
        self._changes: dict[int, dict[str, Any]] = {}
        self._unknown: dict[int, str] = {}
        for network in self.tree.modules:
            saved = remembered(network.value)
            if record := saved and _scaling_record(saved["manifest"]["stages"]):
                self._add(network.value, network.path, record)

    def _add(self, network: nn.Module, root: str, record: Record) -> None:
        self._treat_as = record["details"].get("treat_as")
        self._unknown |= {id(node.value): node.path for node in Tree(network).parameters}
        for change in record["changes"]:
            if (node := self.tree.get(join(root, change["path"]))) is not None:
                self._changes[id(node.value)] = change
                self._unknown.pop(id(node.value), None)

    def __bool__(self) -> bool:
        return bool(self._changes)

    def factors(self, optimizer: Any) -> dict[int, Factors]:
        """By the parameter's id, for a class of optimizer. Empty for one of an unknown kind."""
        if (kind := kind_of(optimizer) or self._treat_as) is None:
            return {}
        cls = optimizer if isinstance(optimizer, type) else Optimizer
        return {key: Factors.of(change, cls, kind) for key, change in self._changes.items()}

    def holds(self, optimizer: Optimizer) -> bool:
        return any(id(p) in self._changes for g in optimizer.param_groups for p in g["params"])

    def warnings(self, optimizer: Optimizer) -> Iterator[str]:
        name, factors = type(optimizer).__name__, self.factors(type(optimizer))
        held = [id(parameter) for group in optimizer.param_groups for parameter in group["params"]]
        own = [self._changes[key] for key in held if key in self._changes]
        if not factors and any(change["adam"] != 1 or change["sgd"] != 1 for change in own):
            yield f"muP has rules for Adam and SGD, so {name}'s rates are not scaled. {_TREAT_AS}"
        elif _ignores(optimizer, factors):
            yield (
                f"{name} does not use muP's groups, so a rate tuned on the base model does not "
                f"carry over. Make it from `trainprep.mup_groups(model, {name}, lr=...)`, and give "
                "a scheduler no single rate for all groups."
            )
        if late := [self._unknown[key] for key in held if key in self._unknown]:
            yield (
                f"{listing(late)} came after the mup stage, or moved since, and are not scaled. "
                "Put mup after the stages that change the structure."
            )


def _scaling_record(records: Iterable[Record]) -> Record | None:
    scaled = [r for r in records if r["kind"] == "mup" and passed(r) and r["changes"]]
    return scaled[-1] if scaled else None


def _ignores(optimizer: Optimizer, factors: dict[int, Factors]) -> bool:
    """Groups that were written by hand count as muP's, unless they cannot be."""
    rates, wanted, is_marked = set(), set[float](), False
    for group in optimizer.param_groups:
        if own := {factors[id(each)].lr for each in group["params"] if id(each) in factors}:
            if len(own) > 1:
                return True
            rates.add(float(group.get("initial_lr", group.get("lr")) or 0))
            wanted |= own
            is_marked |= "mup" in group
    is_flat = len(rates) == 1 and rates != {0}
    return is_flat and (len(wanted) > 1 or (wanted != {1} and not is_marked))


def mup_groups(
    model: nn.Module,
    optimizer: type[Optimizer],
    groups: Iterable[Group] | Iterable[Member] | None = None,
    **options: Any,
) -> list[Group]:
    """The parameter groups for a model that has been through a `mup` stage.

    Args:
        model: that model, or a module that holds it.
        optimizer: the class that will get the groups, such as `torch.optim.AdamW`.
        groups: your own groups or parameters, to be split. By default, all that trains.
        options: the base model's `lr`, `weight_decay` and so on. Every group gets them.
    """
    if not (scaling := Scaling(model)):
        hint = "Call it after `prepare`, or with the callbacks in `configure_optimizers`."
        raise RecipeError(problem("mup_groups", "no mup stage has scaled this model.", hint))
    if not isinstance(optimizer, type) or not (factors := scaling.factors(optimizer)):
        text = f"takes a class such as torch.optim.AdamW or SGD, got {optimizer!r:.80}."
        raise RecipeError(problem("mup_groups", text, _TREAT_AS))
    defaults = {
        name: parameter.default
        for base in optimizer.__mro__[-2::-1]
        for name, parameter in inspect.signature(base).parameters.items()
        if parameter.default is not parameter.empty
    }
    given: list[Any] = list(
        (node.value for node in ever_trainable(scaling.tree)) if groups is None else groups
    )
    split: list[Group] = []
    if not (given and isinstance(given[0], dict)):
        given = [{"params": given}]
    for group in given:
        if (options | group).get("lr") is None:
            hint = "The groups' options go before the optimizer's own, so give all of them here."
            raise RecipeError(problem("mup_groups", "needs the base model's `lr`.", hint))
        held = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        for own, parameters in by_factors(held, factors).items():
            name = "+".join(filter(None, (group.get("name"), own.name))) or "default"
            scaled = own.scaled(defaults | options | group)
            split.append({**options, **group, **scaled, "params": parameters, "name": name})
    return split


def watch_first_steps(model: nn.Module) -> None:
    """Log a warning at the first step of any optimizer that should have this model's groups."""
    _watched().add(model)


_judged: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


@functools.cache
def _watched() -> "weakref.WeakSet[nn.Module]":
    """The first call hooks all optimizers: a plain loop makes its own, which we never see."""
    register_optimizer_step_pre_hook(without_dynamo(_before_step))
    return weakref.WeakSet()


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if optimizer not in _judged:
        for model in list(_watched()):
            for text in _warnings_for(model, [optimizer]):
                logging.getLogger("trainprep").warning("trainprep: mup: %s", text)
        _judged.add(optimizer)


def warn_of_optimizers(run: Run, optimizers: Iterable[Optimizer]) -> None:
    """Add a finding for each optimizer that goes without the groups."""
    steps = [step for step in run.recipe.steps if step.kind == "mup"]
    if steps:
        run.remember()
    for text in _warnings_for(run.network, optimizers):
        run.warn((steps or run.recipe.steps[:1])[-1], "mup_optimizer", text)


def _warnings_for(model: nn.Module, optimizers: Iterable[Optimizer]) -> list[str]:
    """What is wrong with those of the optimizers that train `model`. They are not judged again."""
    scaling = Scaling(model)
    own = [optimizer for optimizer in optimizers if scaling.holds(optimizer)]
    _judged.update(own)
    return [text for optimizer in own for text in scaling.warnings(optimizer)]
