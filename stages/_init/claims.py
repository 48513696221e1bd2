"""What each rule asks for, and which rule gets each tensor."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from trainprep.core._errors import Problems, RecipeError, listing, problem
from trainprep.core._families import in_family
from trainprep.core._globs import name_matcher, path_matcher
from trainprep.core._select import Site, excluded_tensors, select_tensors, spared_adapters
from trainprep.core._walk import Node, join
from trainprep.stages._init.by_use import widened
from trainprep.stages._init.options import InitRule, Prior
from trainprep.stages._init.schemes import CONSTANTS, needs_matrix
from trainprep.stages._init.slots import Slot, Slots, raw_slot

OPTIONAL = "Add `optional: true` if the rule may write nothing."
_NORMS = "norm and activation layers, which neither `type` nor `param` names"
_ADAPTERS = "PEFT's adapters and unused originals, which `path` does not name"


@dataclass(frozen=True, eq=False)
class Claim:
    """What one rule would write into one slot. In `settings`, only `auto` is yet to resolve."""

    slot: Slot
    rule_name: str
    rule: InitRule
    settings: dict[str, Any]
    #: Whether the rule reaches the layer only because it acts as one of the rule's families.
    by_use: bool = False

    @property
    def keeps(self) -> bool:
        return self.settings == {"scheme": "keep"}


class RuleClaims:
    """One rule's claims. Raises RecipeError if it has none, unless it is optional."""

    def __init__(self, slots: Slots, name: str, rule: InitRule, key: str) -> None:
        self.slots, self.name, self.rule = slots, name, rule
        #: Paths that the selector took and the rule does not write, by the reason.
        self.passed_over: dict[str, list[str]] = {}
        selector, added = widened(rule, slots)
        picked = self._picked(select_tensors(slots.tree, selector, key))
        drawn = self._weights(picked)
        wanted = dict(drawn)
        for slot in self._biases(picked):
            if settings := _bias_settings(rule, slot, wanted.get(slot)):
                wanted[slot] = settings
        self.claims = [
            Claim(slot, name, rule, settings, by_use=slot.layer in added)
            for slot, settings in wanted.items()
            if slot.layer not in added or _is_drawn_by_use(slot, slots)
        ]
        #: The slots that the scheme is for, as opposed to `bias`.
        self.drawn = set(drawn)
        if not self.claims and not rule.optional:
            raise RecipeError(problem(key, "has nothing to write.", *self._why(picked), OPTIONAL))

    def _pass_over(self, slot: Slot, reason: str) -> None:
        self.passed_over.setdefault(reason, []).append(slot.path)

    def _picked(self, sites: list[Site]) -> dict[Slot, bool]:
        """The slots that the rule may write, and whether it names each."""
        picked: dict[Slot, bool] = {}
        adapters = spared_adapters(self.slots.tree, self.rule.selector)
        for site in sites:
            if site.tensor in adapters:
                self._pass_over(raw_slot(site.tensor), _ADAPTERS)
                continue
            slot = self.slots.of(site)
            if site.named and (slot is None or self._names_stored(site, slot)):
                slot = raw_slot(site.tensor)
            if slot is not None:
                picked[slot] = site.named or picked.get(slot, False)
        if self.rule.only_last:
            layers = sorted({slot.layer for slot in picked}, key=self.slots.order.__getitem__)
            last = {layer.owner: layer for layer in layers}
            picked = {s: named for s, named in picked.items() if last[s.layer.owner] is s.layer}
        if self.rule.param:
            for slot in list(self._buffers_among_parameters(picked)):
                del picked[slot]
        return {slot: named for slot, named in picked.items() if self._may_write(slot, named)}

    def _names_stored(self, site: Site, slot: Slot) -> bool:
        """Whether the rule asks for `weight_g` or its like, and not for the computed weight."""
        if slot.reparam is None or site.tensor not in slot.stored:
            return False
        if self.rule.param:
            return not any(name_matcher(entry)(slot.name) for entry in self.rule.param)
        return not _matched_aliases(self.rule, slot)

    def _buffers_among_parameters(self, picked: dict[Slot, bool]) -> Iterator[Slot]:
        """`param: bias` does not mean an attention mask of that name, if it finds real biases."""
        matchers = [name_matcher(entry) for entry in self.rule.param]
        learned = {slot.name.rpartition(".")[2] for slot in picked if slot.learned}
        for_buffers = [matches for matches in matchers if not any(map(matches, learned))]
        for slot in picked:
            name = slot.name.rpartition(".")[2]
            if not slot.learned and not any(matches(name) for matches in for_buffers):
                self._pass_over(slot, "buffers, as `param` also matches parameters")
                yield slot

    def _may_write(self, slot: Slot, named: bool) -> bool:
        if named or self.rule.type or self.rule.scheme in (*CONSTANTS, "keep", None):
            return True
        if slot.in_norm or in_family(slot.layer.value, "activation"):
            if slot.learned:
                self._pass_over(slot, _NORMS)
            return False
        return True

    def _weights(self, picked: dict[Slot, bool]) -> dict[Slot, dict[str, Any]]:
        if not (settings := self.rule.resolved()):
            return {}
        is_weight = self.slots.is_weight
        weights = [s for s, named in picked.items() if named or (is_weight(s) and self._suits(s))]
        if settings.get("scale") == "residual" and weights:
            settings["scale"] = 1 / math.sqrt(len({slot.node for slot in weights}))
        return dict.fromkeys(weights, settings)

    def _suits(self, slot: Slot) -> bool:
        """A rule that names a layer's type is told of a misfit later, as an error."""
        if self.rule.type or nn.parameter.is_lazy(slot.tensor):
            return True
        if needs_matrix(self.rule.scheme) and slot.tensor.ndim < 2:
            self._pass_over(slot, "weights of one dimension, which have no fans")
            return False
        return True

    def _biases(self, picked: dict[Slot, bool]) -> list[Slot]:
        """The biases of the layers, also where `param` or a path picked just their weights."""
        if self.rule.bias is None and self.rule.forget_bias is None:
            return []
        found = dict.fromkeys(slot for slot in picked if self.slots.is_bias(slot))
        layers = dict.fromkeys(s.layer for s in picked if self.slots.is_weight(s))
        beside = [s for layer in layers for s in self.slots.by_layer.get(layer, ())]
        beside = [slot for slot in beside if slot not in found and self.slots.is_bias(slot)]
        if beside and self.rule.exclude:
            spared = excluded_tensors(self.slots.tree, self.rule.selector)
            beside = [slot for slot in beside if slot.node not in spared]
        return [*found, *beside]

    def _why(self, picked: dict[Slot, bool]) -> list[str]:
        if self.passed_over:
            return [f"It passes over {why}: {listing(p)}." for why, p in self.passed_over.items()]
        if self.rule.scheme is None:
            wanted = "bias" if self.rule.forget_bias is None else "LSTM bias"
            return [f"What it selects has no {wanted}."]
        names = listing(dict.fromkeys(repr(slot.name) for slot in picked))
        return [f"What it selects has no weight, only {names}. Name what you mean in `param`."]


def _is_drawn_by_use(slot: Slot, slots: Slots) -> bool:
    """A frozen matrix, such as a random projection, is likely to be meant as it is."""
    return slot.tensor.requires_grad and (slot in slots.strangers or slots.is_bias(slot))


def _bias_settings(rule: InitRule, slot: Slot, named: dict[str, Any] | None) -> dict[str, Any]:
    settings = named or {}
    if rule.bias is not None:
        value = rule.bias.logits() if isinstance(rule.bias, Prior) else rule.bias
        settings = {"scheme": "constant", "value": value, "scale": 1.0}
    is_lstm = isinstance(slot.layer.value, (nn.LSTM, nn.LSTMCell))
    if rule.forget_bias is not None and is_lstm and slot.name.startswith(("bias_ih", "bias_hh")):
        share = rule.forget_bias if slot.name.startswith("bias_ih") else 0.0
        settings = {"scheme": "keep", **settings, "forget_bias": share}
    return settings


def _matched_aliases(rule: InitRule, slot: Slot) -> list[str]:
    """The paths of the slot through which the rule's `path` reaches it."""
    matchers = [path_matcher(entry) for entry in rule.path]
    return [
        join(layer, slot.name)
        for layer in slot.layer.aliases
        if any(matches(layer) or matches(join(layer, slot.name)) for matches in matchers)
    ]


def winners(claims: Iterable[Claim], key: str, problems: Problems) -> dict[Node, list[Claim]]:
    """By tensor, the last claim on each of its aliases. All of them must agree."""
    last: dict[Node, dict[str, Claim]] = {}
    for claim in claims:
        held = last.setdefault(claim.slot.node, {})
        aliases = [join(layer, claim.slot.name) for layer in claim.slot.layer.aliases]
        if len(aliases) > 1:  # a shared module: only rules that part ways can disagree
            reached = _matched_aliases(claim.rule, claim.slot) or aliases
            met = {held[alias] for alias in reached if alias in held}
            aliases = [a for a in aliases if a in reached or held.get(a) in met]
        held.update(dict.fromkeys(aliases, claim))
    for held in last.values():
        (alias, first), *others = held.items()
        for other_alias, other in others:
            if _comparable(other.settings) != _comparable(first.settings):
                problems.add(
                    f"{key}.rules.{other.rule_name}",
                    f"sets {other_alias} differently from the rule {first.rule_name!r}, which sets "
                    f"{alias}, and the two are one tied tensor.",
                    f"{_shown(first)}; {_shown(other)}.",
                    "Give both the same settings, or `exclude` the tensor from one of them.",
                )
    return {node: list(dict.fromkeys(held.values())) for node, held in last.items()}


def leading(claims: list[Claim]) -> Claim:
    """Of agreeing claims, the one on the first alias, whatever the order of the rules."""
    if len(claims) == 1:
        return claims[0]
    aliases = claims[0].slot.node.aliases
    rank = {alias: index for index, alias in enumerate(aliases)}
    return min(claims, key=lambda claim: rank.get(claim.slot.alias, len(rank)))


def _comparable(settings: dict[str, Any]) -> dict[str, Any]:
    if settings["scheme"] not in CONSTANTS:
        return settings
    value = settings.get("value", float(settings["scheme"] == "ones"))
    return {**settings, "scheme": "constant", "value": value, "scale": settings.get("scale", 1.0)}


def _shown(claim: Claim) -> str:
    pairs = (f"{k}: {v}" for k, v in claim.settings.items() if (k, v) != ("scale", 1))
    return f"{claim.rule_name!r} has {{{', '.join(pairs)}}}"
