"""The optimizer's parameter groups, from the recipe's selectors."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from trainprep._recipe.targets import flags_spelled_out, locate
from trainprep._recipe.training import OptimizerKeys, unquoted
from trainprep.core._errors import Problems, RecipeError, problem
from trainprep.core._mup import Factors
from trainprep.core._passed_over import described, passed_over
from trainprep.core._select import select_tensors
from trainprep.core._timed import ever_trainable
from trainprep.core._walk import Tree


def parameter_groups(
    module: nn.Module,
    root: str,
    keys: OptimizerKeys,
    below_head: dict[str, int] | None = None,
    mup: dict[int, Factors] | None = None,
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Each parameter that ever trains in one group, with those that the same selectors took.

    With `below_head`, by the paths in the network, a group also has one depth only. With
    `mup`, by the parameters' ids, it has one set of factors only.
    """
    everything, problems, warnings = Tree(module), Problems(), []
    network = Tree(everything[root].value)
    taken: dict[int, list[str]] = {id(node.value): [] for node in ever_trainable(everything)}
    if not taken:
        hint = "Leave some parameters out of the stage that freezes them, or add a `head`."
        raise RecipeError(problem("optimizer", "has nothing to train: all is frozen.", hint))
    for name, group in keys.groups.items():
        with problems.collect():
            sites = select_tensors(network, group.selector, f"optimizer.groups.{name}")
            trainable = {id(site.tensor.value) for site in sites} & taken.keys()
            for identity in trainable:
                taken[identity].append(name)
            if not trainable and not group.optional:
                warnings.append(f"optimizer.groups.{name}: selects no trainable parameter.")
    problems.raise_any()
    warnings += _passed_over(network, keys, taken)
    below = {id(network[path].value): count for path, count in (below_head or {}).items()}
    members: dict[tuple[int, tuple[str, ...], Factors], list[nn.Parameter]] = {}
    for node in everything.parameters:
        if id(node.value) in taken:
            factors = (mup or {}).get(id(node.value), Factors())
            place = below.get(id(node.value), 0), tuple(taken[id(node.value)]), factors
            members.setdefault(place, []).append(node.value)
    # In written order, after the rest: a scheduler may take a list with a value for each group.
    places = {name: place for place, name in enumerate(keys.groups)}
    groups, listed = [], []
    for place in sorted(
        members, key=lambda each: (each[0], [places[name] for name in each[1]], each[2])
    ):
        names, parameters = place[1], members[place]
        depth = {"depth": max(below.values()) - place[0]} if below else {}
        options = {k: v for name in names for k, v in keys.groups[name].arguments.items()}
        parts = [*(f"depth_{n}" for n in depth.values()), *names, place[2].name]
        label = "+".join(filter(None, parts)) or "default"
        options = unquoted(options)
        options |= flags_spelled_out(locate(keys.target, "optimizer._target_"), options)
        groups.append({"params": parameters, "name": label, **options})
        count = sum(parameter.numel() for parameter in parameters)
        listed.append(
            {"name": label, "tensors": len(parameters), "parameters": count, "options": options}
            | depth
        )
    return groups, {"groups": listed, "warnings": warnings}


def _passed_over(network: Tree, keys: OptimizerKeys, taken: dict[int, list[str]]) -> Iterator[str]:
    """Weights such as stacked experts, which get a family's options from no group."""
    for name, group in keys.groups.items():
        left = []
        for site in passed_over(network, group.selector):
            if (names := taken.get(id(site.tensor.value))) is not None:
                given = {option for other in names for option in keys.groups[other].arguments}
                if not given.issuperset(group.arguments):
                    left.append(site)
        if left:
            text, selector = described(left)
            advice = f"Add a group with `{selector}`, or `exclude` them."
            yield f"optimizer.groups.{name}: {text}. {advice}"
