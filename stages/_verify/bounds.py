"""The bounds that rules set, and the range that a layer sets itself."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from trainprep.core._errors import Problems, RecipeError, listing, number
from trainprep.core._select import Selector, select_layers
from trainprep.core._walk import Node, Tree
from trainprep.stages._verify.calls import CallStats
from trainprep.stages._verify.findings import Fault, Tier, at_call, named
from trainprep.stages._verify.options import VerifyRule
from trainprep.stages._verify.survey import Survey

_UNIT_BOUNDS = ("max_dead", "max_saturated")
_SMALL, _LARGE = "weights or inputs that are too small", "weights or inputs that are too large"
_WORDS = {
    "min": ("minimum", _LARGE),
    "max": ("maximum", _LARGE),
    "min_std": ("std", _SMALL),
    "max_std": ("std", _LARGE),
    "max_dead": ("share of dead units", "a negative bias, or weights that are zero"),
    "max_saturated": ("saturated share", _LARGE),
}


class MatchedRules:
    """A stage's rules, matched against a model."""

    def __init__(self, tree: Tree, rules: dict[str, VerifyRule], key: str) -> None:
        self._rules = rules
        self._layers: dict[str, list[Node]] = {}
        #: By module, the rules that take its output, and those that take its functions.
        self._on_output: dict[Node, list[str]] = {}
        self._on_functions: dict[Node, list[str]] = {}
        #: The error of a rule that only functional activations can still save.
        self._unmatched: dict[str, RecipeError] = {}
        problems = Problems()
        for name, rule in rules.items():
            with problems.collect():
                self._match(tree, name, rule.selector, f"{key}.{name}")
        problems.raise_any()

    def _match(self, tree: Tree, name: str, selector: Selector, key: str) -> None:
        others = tuple(each for each in selector.type if str(each).lower() != "activation")
        by_family = len(others) < len(selector.type)
        try:
            layers = select_layers(tree, selector, key)
        except RecipeError as error:
            if not by_family:
                raise
            layers = select_layers(tree, replace(selector, type=others), key) if others else []
            self._unmatched[name] = error
        self._layers[name] = layers
        for node in layers:
            self._on_output.setdefault(node, []).append(name)
        if by_family or not selector.type:
            hosts = select_layers(tree, replace(selector, type=()), key) if by_family else layers
            for node in hosts:
                self._on_functions.setdefault(node, []).append(name)

    def _taking(self, call: CallStats) -> list[str]:
        """The names of the rules that select a call, in the recipe's order."""
        return (self._on_functions if call.function else self._on_output).get(call.layer.node, [])

    def bounds_of(self, call: CallStats) -> dict[str, tuple[float, str]]:
        """Each bound on a call, with its rule's name. The later rule wins."""
        return {
            bound: (limit, name)
            for name in self._taking(call)
            for bound, limit in self._rules[name].bounds.items()
            # A function is no layer: without `type: activation`, only bounds on units reach it.
            if call.function is None or self._rules[name].type or bound in _UNIT_BOUNDS
        }

    def check(self, survey: Survey) -> Iterator[Fault]:
        taken: dict[str, list[CallStats]] = {name: [] for name in self._rules}
        failed_by_nan: set[tuple[str, str]] = set()
        for call in survey.calls:
            for name in self._taking(call):
                taken[name].append(call)
            for bound, (limit, name) in self.bounds_of(call).items():
                value = _measured(call, bound, survey)
                if value is None or (value >= limit if "min" in bound else value <= limit):
                    continue
                if math.isnan(value):  # it spreads, so only the first call is named
                    if (name, bound) in failed_by_nan:
                        continue
                    failed_by_nan.add((name, bound))
                yield _broken(survey, call, bound, value, limit, name)
        for name, calls in taken.items():
            yield from self._unchecked(name, calls)

    def _unchecked(self, name: str, calls: list[CallStats]) -> Iterator[Fault]:
        """The fault of a rule that had nothing to measure, given the calls that it selects."""
        rule, layers = self._rules[name], self._layers[name]
        if name in self._unmatched and not any(call.function for call in calls):
            raise self._unmatched[name]
        if not rule.type and rule.bounds.keys().isdisjoint(_UNIT_BOUNDS):
            calls = [call for call in calls if call.function is None]
        more = {"bound_rule": name}
        if layers and not calls:
            text = f"the rule {name!r} observed nothing: no output of {listing(map(named, layers))}"
            cause = "a layer that is never called, as attention's out_proj; select its parent"
            yield Fault("unobserved", Tier.ERROR, layers[0], math.inf, text, cause, 0, 1, more=more)
        elif calls and "max_saturated" in rule.bounds and all(c.saturated is None for c in calls):
            text = f"max_saturated of the rule {name!r} checks nothing"
            cause = "none of its layers has a range with two ends, as a sigmoid has"
            node = calls[0].layer.node
            yield Fault("unobserved", Tier.COVERAGE, node, -1, text, cause, 0, 1, more=more)


def _measured(call: CallStats, bound: str, survey: Survey) -> float | None:
    if call.invalid and (call.function is None or survey.first_invalid):
        return math.nan
    if bound in _UNIT_BOUNDS:
        return call.dead if bound == "max_dead" else call.saturated
    if bound == "min" and survey.first_invalid and call.all_outputs.non_finite:
        return -math.inf
    if bound.endswith("std"):
        return call.output.std if call.output.count > 1 else None
    return call.all_outputs.low if bound == "min" else call.all_outputs.high


def _broken(
    survey: Survey, call: CallStats, bound: str, value: float, limit: float, rule: str
) -> Fault:
    what, cause = _WORDS[bound]
    side = "below" if "min" in bound else "above"
    text = f"has a {what} of {_apart(value, limit)}, {side} {bound} {limit:g} of the rule {rule!r}"
    if math.isnan(value):
        text = f"is not finite, which fails {bound} {limit:g} of the rule {rule!r}"
        cause = "the non-finite value that is reported first"
    fault = at_call(survey, call, bound, Tier.ERROR, text, cause, value, limit)
    return replace(fault, more={"bound_rule": rule, **fault.more})


def _apart(value: float, limit: float) -> str:
    """A value with enough digits to differ from its limit."""
    return number(value) if number(value) != number(limit) else f"{value:.9g}"


def own_ranges(survey: Survey) -> Iterator[Fault]:
    for call in survey.judged_calls:
        if call.range is None or call.function is not None or call.is_complex:
            continue
        (low, high), seen = call.range, call.output
        slack = 4 * torch.finfo(call.dtype).eps  # an end such as a learned clip gets rounded too
        below = seen.low < low - slack * max(abs(low), 1)
        if below or seen.high > high + slack * max(abs(high), 1):
            value, end = (seen.low, low) if below else (seen.high, high)
            text = f"reaches {_apart(value, end)}, outside its own range [{low:g}, {high:g}]"
            cause = "a forward or a hook that does not keep to the layer's output_range"
            yield at_call(survey, call, "range", Tier.ERROR, text, cause, value, [low, high])
