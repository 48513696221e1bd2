"""Remedies that give tensors new values: by correcting the init rules that drew them, or anew."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from trainprep._protocol import Context
from trainprep._protocol.remedy import Remedy
from trainprep.core._errors import counted, listing
from trainprep.core._layers.activations import ACTIVATIONS, traits_of
from trainprep.core._walk import Node
from trainprep.stages._verify.survey import Survey
from trainprep.stages._verify.suspects import Suspects, tensors_selector, weights_selector

#: What GPT-2, BERT and ViT draw their weights and tables with.
_TRANSFORMER_STD = 0.02
#: One over the sigmoid's slope at zero. Its usual gain of 1 lets gradients vanish.
_SIGMOID_GAIN = 4
#: By role: the name of a new rule, and its keys. A matrix's scheme is chosen for each remedy.
_RULES: dict[str, tuple[str, dict[str, Any]]] = {
    "matrix": ("weights", {}),
    "factor": ("factors", {"scheme": "kaiming_normal", "activation": "linear"}),
    "table": ("tables", {"scheme": "normal", "std": _TRANSFORMER_STD}),
    "scale": ("scales", {"scheme": "ones"}),
    "bias": ("biases", {"scheme": "zeros"}),
}
#: The keys that would spoil a new scheme, with the values at which they do nothing.
_NEUTRAL = {"gain": None, "nonlinearity": None, "scale": 1, "mean": 0, "low": None, "high": None}

_Rule = tuple[str, str]


class Redraws:
    def __init__(
        self, survey: Survey, suspects: Suspects, context: Context, checks: frozenset[str]
    ) -> None:
        self._survey, self._suspects, self._context = survey, suspects, context
        self._checks = checks
        #: The init rule that last wrote each tensor.
        self._writers: dict[Node, _Rule] = {}
        for record in context.records:
            for change in record["changes"] if record["kind"] == "init" else ():
                for node in map(survey.tree.get, change.get("stored") or [change["path"]]):
                    if node in suspects.roles and record["name"] in context.recipe["stages"]:
                        self._writers[node] = record["name"], change["rule"]

    def of(self, tensors: set[Node], scheme: str) -> Iterator[Remedy]:
        """Corrections of the rules to blame; then, as not all can be tried, a stage of its own."""
        yield from self.corrections(tensors, scheme)
        yield self._anew(tensors, scheme)

    def are_from_rules(self, tensors: set[Node]) -> bool:
        return tensors <= self._writers.keys()

    def corrections(self, tensors: set[Node], scheme: str) -> Iterator[Remedy]:
        drawn = tensors & self._writers.keys()
        rules = dict.fromkeys(rule for node, rule in self._writers.items() if node in drawn)
        # Zeros that are not to blame are worth keeping, as in an adapter's second factor.
        zeros = (
            node for node in self._suspects.chosen_zeros() - tensors if not self._is_head(node)
        )
        if any(self._writers.get(node) in rules for node in zeros):
            rules = {}
        for gentle in (True, False) if rules else ():
            edits = {rule: self._correction(rule, drawn, scheme, gentle) for rule in rules}
            if edits := {rule: keys for rule, keys in edits.items() if keys}:
                names = listing(".".join(rule) for rule in edits)
                note = f"corrects the rule{'s' if len(edits) > 1 else ''} {names}"
                yield Remedy(self._checks, note, edits) + self._anew(tensors - drawn, scheme)

    def chosen_heads(self) -> set[Node]:
        """The last layers that have a rule of their own. The signal before them is not theirs."""
        inner = {rule for node, rule in self._writers.items() if not self._is_head(node)}
        return {node for node, rule in self._writers.items() if rule not in inner}

    def _is_head(self, tensor: Node) -> bool:
        use = self._survey.use_of(tensor)
        return use is not None and self._survey.is_last(use)

    def like_the_others(self, tensors: set[Node]) -> Iterator[Remedy]:
        """For a weight that stands out even under a good scheme, as the model has its own."""
        if tensors and (std := self._suspects.usual_std(tensors)):
            yield self._anew(tensors, "normal", std=std)

    def _correction(
        self, rule: _Rule, blamed: set[Node], scheme: str, gentle: bool
    ) -> dict[str, Any]:
        """The keys to change. A `gentle` correction keeps the scheme, where that may be enough."""
        keys = self._context.recipe["stages"][rule[0]]["rules"][rule[1]]
        own = [node for node, writer in self._writers.items() if writer == rule]
        roles = {self._suspects.roles[node] for node in own if node in blamed}
        new: dict[str, Any] = {}
        if "bias" in roles:
            new |= {"scheme": "zeros"} if keys.get("bias") is None else {"bias": 0}
        if roles - {"bias"}:
            spoilers = {
                k: v for k, v in _NEUTRAL.items() if keys.get(k) not in (None, v, "residual")
            }
            if gentle and scheme == "kaiming_normal" and (kept := self._tamed(keys, spoilers)):
                new |= kept
            elif "matrix" in roles:
                new |= spoilers | self._by_fan(scheme, self._is_last(rule[0]))
            else:
                new |= spoilers | next(_RULES[role][1] for role in _RULES if role in roles)
        return {key: value for key, value in new.items() if keys.get(key) != value}

    def _tamed(self, keys: dict[str, Any], spoilers: dict[str, Any]) -> dict[str, Any]:
        attends = any("attention" in layer.families for layer in self._survey.layers.values())
        if keys.get("scheme") in ("normal", "trunc_normal") and attends:
            return spoilers | {"std": _TRANSFORMER_STD}
        return {key: value for key, value in spoilers.items() if key in ("gain", "scale")}

    def _is_last(self, stage: str) -> bool:
        changing: list[str] = [r["name"] for r in self._context.records if r["effect"] != "check"]
        return changing[-1] == stage

    def _by_fan(self, scheme: str, traces: bool) -> dict[str, Any]:
        """Before later stages, `auto` would trace another model than the one at hand."""
        if scheme == "lsuv":
            return {"scheme": scheme}
        seen = Counter(call.activation for call in self._survey.calls)
        usual = (a for a, _ in seen.most_common() if a in ACTIVATIONS and not traits_of(a).shares)
        activation = next(usual, "linear")
        if (scheme, activation) == ("orthogonal", "sigmoid"):
            return {"scheme": scheme, "gain": _SIGMOID_GAIN}
        return {"scheme": scheme, "activation": "auto" if traces else activation}

    def _anew(self, tensors: set[Node], scheme: str, **options: float) -> Remedy:
        remedy, tree = Remedy(self._checks, ""), self._survey.tree
        for role, (name, keys) in _RULES.items():
            chosen = [n for n, its in self._suspects.roles.items() if its == role and n in tensors]
            chosen = [node for node in chosen if not self._suspects.is_neutral(node)]
            if not chosen:
                continue
            if not keys:
                keys = {"scheme": scheme, **options} if options else self._by_fan(scheme, True)
            select = weights_selector if role == "matrix" else tensors_selector
            rule = select(tree, chosen) | keys
            # Init would warn of losing a zero or a prior. One value throughout was never learned.
            if role != "table" and all(map(self._suspects.is_constant, chosen)):
                rule["overwrite"] = True
            what = counted(len(chosen), "tensor") if len(chosen) > 1 else chosen[0].path
            note = f"writes {what} anew, by {keys['scheme']}"
            remedy += Remedy(self._checks, note, rules={("init", name): rule})
        return remedy
