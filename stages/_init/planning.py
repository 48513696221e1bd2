"""Deciding what is written where, and finding every mistake before anything is."""

from collections import defaultdict
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from trainprep._protocol import Context, finding
from trainprep.core._adapters import adapter_parts
from trainprep.core._errors import Problems, counted, listing
from trainprep.core._layers.fans import Layout
from trainprep.core._walk import Node, Tree
from trainprep.stages._init.auto import Choices
from trainprep.stages._init.claims import OPTIONAL, Claim, RuleClaims, leading, winners
from trainprep.stages._init.deliberate import Deliberate
from trainprep.stages._init.fitness import misfit
from trainprep.stages._init.layouts import Observed, needs_measuring
from trainprep.stages._init.missed import drop_weak_claims, missed_weights, passed_over
from trainprep.stages._init.options import InitOptions
from trainprep.stages._init.plan import InitChange, InitPlan
from trainprep.stages._init.schemes import described
from trainprep.stages._init.slots import Slots


class Planner:
    """One stage's plan for one model, made when the planner is."""

    def __init__(self, tree: Tree, options: InitOptions, context: Context, key: str) -> None:
        self.options, self.context, self.key = options, context, key
        self.tree, self.problems = tree, Problems()
        self.slots = Slots(self.tree)
        self.plan = InitPlan()

        rules = self._rules()
        drop_weak_claims(rules, context)
        won = winners((claim for rule in rules for claim in rule.claims), key, self.problems)
        #: The tensors that a rule would write, were they not loaded.
        self.protected = {node for node, claims in won.items() if self._is_protected(claims)}
        chosen = [leading(won[node]) for node in self.tree.tensors if node in won]
        writing = [c for c in chosen if not c.keeps and c.slot.node not in self.protected]
        for rule in rules:
            self._check_rule(rule, won)
        self._account(chosen, rules)
        missed = missed_weights(rules, self.slots, set(self.plan.untouched))
        wanted = [claim.slot for claim in writing if needs_measuring(claim)]
        wanted += [slot for slot in missed if not slot.has_certain_layout]
        self.observed = Observed(self.slots, wanted, context, key)
        writing = [self.observed.with_layout(claim) for claim in writing]
        self._check_fitness(writing)
        self.problems.raise_any()
        self.plan.findings += passed_over(missed, self.observed)
        self._warn_of_guessed_fans(writing)
        self.plan.findings += Deliberate(self.slots, context).findings(writing)
        if context.dry:
            self.plan.summary.append("not checked without values: zeros, priors and equal copies")
        else:
            self._warn_of_shared_memory(writing)
        self._list_changes(writing)

    def _rule_key(self, name: str) -> str:
        return f"{self.key}.rules.{name}"

    def _warn(self, check: str, rule: str, paths: list[str], message: str) -> None:
        path = paths[0] if paths else ""
        self.plan.findings.append(finding(check, "warning", path, message, rule=rule, paths=paths))

    def _rules(self) -> list[RuleClaims]:
        rules = []
        for name, rule in self.options.rules.items():
            with self.problems.collect():
                rules.append(RuleClaims(self.slots, name, rule, self._rule_key(name)))
        self.problems.raise_any()
        return rules

    def _warn_of_guessed_fans(self, writing: list[Claim]) -> None:
        guessed: dict[str, list[str]] = defaultdict(list)
        for claim in filter(self.observed.is_guessed, writing):
            guessed[claim.rule_name].append(claim.slot.path)
        if guessed and self.observed.incomplete:
            count = counted(sum(map(len, guessed.values())), "weight")
            self.plan.unknown = f"The fans of {count}: the forward needs real values."
            return
        advice = "Add `inputs` or `data`, so that a forward shows the fans, or give"
        if self.context.has_batches:
            advice = "The example batch did not show the fans. Give"
        for name, paths in guessed.items():
            text = (
                f"the rule {name!r} takes {counted(len(paths), 'weight')} to have the outputs "
                f"before the inputs, which may be wrong: {listing(paths)}. {advice} them a `std` "
                "in a later rule with `scheme: normal`."
            )
            self._warn("unknown_fans", name, paths, text)

    def _is_loaded(self, node: Node) -> bool:
        return not self.context.loaded.isdisjoint(node.aliases)

    def _is_protected(self, claims: list[Claim]) -> bool:
        if claims[0].keeps or any(claim.rule.overwrite for claim in claims):
            return False
        return any(map(self._is_loaded, claims[0].slot.stored))

    def _check_rule(self, rule: RuleClaims, won: dict[Node, list[Claim]]) -> None:
        if rule.rule.optional:
            return
        own = [claim for claim in rule.claims if claim in won[claim.slot.node]]
        paths = list(dict.fromkeys(claim.slot.path for claim in own or rule.claims))
        if not own:
            later = dict.fromkeys(repr(c.rule_name) for r in rule.claims for c in won[r.slot.node])
            text = f"the rule {rule.name!r} writes nothing: {listing(later)} came later and won."
            self._warn("overridden", rule.name, paths, text)
        elif all(claim.slot.node in self.protected for claim in own):
            self.problems.add(
                self._rule_key(rule.name),
                f"has nothing to write: all that is left to it is loaded ({listing(paths)}).",
                "Add `overwrite: true` to replace loaded weights.",
                OPTIONAL,
            )
        elif rule.rule.scheme not in (None, "keep") and rule.drawn.isdisjoint(c.slot for c in own):
            text = (
                f"the scheme of the rule {rule.name!r} draws nothing: only biases are left to it "
                f"({listing(paths)}). `type` takes a layer's own tensors, and a `path` also those "
                "of the layers inside it; `param` names a weight."
            )
            self._warn("no_weights", rule.name, paths, text)
        has_gate = any("forget_bias" in claim.settings for claim in rule.claims)
        if rule.rule.forget_bias is not None and not has_gate:
            text = f"the rule {rule.name!r} has a `forget_bias`, but selects no LSTM with biases."
            self._warn("no_forget_gate", rule.name, paths[:1], text)

    def _check_fitness(self, writing: list[Claim]) -> None:
        refused: dict[tuple[str, str], list[str]] = defaultdict(list)
        for claim in writing:
            if reason := misfit(claim, self.context):
                refused[claim.rule_name, reason].append(claim.slot.path)
        for (name, reason), paths in refused.items():
            self.problems.add(
                self._rule_key(name), f"cannot write {listing(paths)}:", *reason.splitlines()
            )

    def _account(self, chosen: list[Claim], rules: list[RuleClaims]) -> None:
        """List every parameter that this stage does not write, under the reason."""
        covered = {node for claim in chosen for node in claim.slot.stored}
        earlier = {
            path
            for record in self.context.records
            if record["kind"] == "init"
            for paths in (record["details"].get("kept", ()), *map(_paths_of, record["changes"]))
            for path in paths
        }
        rest = [n for n in self.tree.parameters if n not in covered and not n.dropped]
        loaded = [c.slot.path for c in chosen if c.slot.node in self.protected]
        plan = self.plan
        plan.loaded = loaded + [node.path for node in rest if self._is_loaded(node)]
        plan.kept = [claim.slot.path for claim in chosen if claim.keeps]
        earlier |= {node.path for node in adapter_parts(self.tree)}  # PEFT has drawn those
        untouched = [n.path for n in rest if n.path not in earlier and not self._is_loaded(n)]
        plan.untouched = untouched
        groups = {"loaded, and left so": plan.loaded, "kept": plan.kept, "untouched": untouched}
        for reason, paths in groups.items():
            if paths:
                plan.summary.append(
                    f"{counted(len(paths), 'tensor')} {reason}: {listing(paths, 3)}"
                )
        accounted_for = covered | {node for node in rest if self._is_loaded(node)}
        for rule in rules:
            for reason, paths in rule.passed_over.items():
                if left := [p for p in paths if self.slots.at(p).node not in accounted_for]:
                    plan.summary.append(f"{rule.name} passes over {reason}: {listing(left, 3)}")
        if self.options.strict and untouched:
            self.problems.add(
                f"{self.key}.strict",
                f"no rule covers {counted(len(untouched), 'parameter')}: {listing(untouched, 10)}.",
                "Add rules for them; `scheme: keep` accepts the constructor's values.",
                "A rule covers biases only with `bias`, and tokens or scales only with `param`.",
            )

    def _warn_of_shared_memory(self, writing: list[Claim]) -> None:
        """Two parameters on the same memory are a tie that no path shows."""
        first: dict[tuple[Any, int], Claim] = {}
        for claim in writing:
            tensor = claim.slot.tensor
            if type(tensor) not in (torch.Tensor, nn.Parameter) or not tensor.numel():
                continue
            other = first.setdefault((tensor.device, tensor.data_ptr()), claim)
            if other is not claim:
                paths = [claim.slot.path, other.slot.path]
                text = f"{paths[0]} shares its memory with {paths[1]}, and is written over it."
                self._warn("shared_memory", claim.rule_name, paths, text)

    def _list_changes(self, writing: list[Claim]) -> None:
        automatic = [claim for claim in writing if claim.settings.get("activation") == "auto"]
        key = f"{self._rule_key(automatic[0].rule_name)}.activation" if automatic else ""
        choices = Choices(self.tree, [claim.slot for claim in automatic], self.context, key)
        unseen: dict[str, list[str]] = defaultdict(list)
        for claim in writing:
            slot, settings = claim.slot, claim.settings
            change = {"path": slot.path, "rule": claim.rule_name}
            if settings.get("activation") == "auto":
                settings = settings | choices.settings_for(slot)
                if not choices.was_seen(slot):
                    unseen[claim.rule_name].append(slot.path)
                    if choices.incomplete:
                        change |= settings | {"activation": "unknown"}
            if self.observed.incomplete and self.observed.is_guessed(claim):
                change = change | settings | {"fan_in": "unknown", "fan_out": "unknown"} | change
            if "scheme" not in change:
                change |= _stated(described(settings, slot.layout))
            self.plan.changes.append(InitChange.model_validate(change | _whereabouts(claim)))
        self._warn_of_unknown_gains(
            [claim for claim in automatic if choices.is_unknown(claim.slot)]
        )
        if unseen and choices.incomplete:
            count = counted(sum(map(len, unseen.values())), "weight")
            text = f"The activations of {count}: the forward needs real values."
            self.plan.unknown = " ".join(filter(None, (self.plan.unknown, text)))
            return
        for name, paths in unseen.items():
            text = (
                f"`activation: auto` did not see {counted(len(paths), 'weight')} used on the "
                f"example batch, and took linear: {listing(paths)}. A later rule can name theirs."
            )
            self._warn("unobserved", name, paths, text)

    def _warn_of_unknown_gains(self, claims: list[Claim]) -> None:
        for name in dict.fromkeys(claim.rule_name for claim in claims):
            paths = [claim.slot.path for claim in claims if claim.rule_name == name]
            text = (
                f"`activation: auto` cannot tell the gain for {counted(len(paths), 'weight')}, as "
                f"their activation depends on other tensors: {listing(paths)}. A later rule can "
                "give their `gain`."
            )
            self._warn("unknown_gain", name, paths, text)


def _stated(settings: dict[str, Any]) -> dict[str, Any]:
    """Settings as a change states them. A function's arguments stay in the recipe."""
    scheme = settings["scheme"]
    stated = {key: value for key, value in settings.items() if (key, value) != ("scale", 1)}
    return stated | {"scheme": scheme if isinstance(scheme, str) else scheme["_target_"]}


def _whereabouts(claim: Claim) -> dict[str, Any]:
    slot = claim.slot
    facts = {
        "through": slot.alias if slot.alias != slot.path else None,
        "aliases": list(slot.node.aliases) if len(slot.node.aliases) > 1 else None,
        "layout": _plain(slot.measured) if slot.measured else None,
        "stored": [node.path for node in slot.stored] if slot.reparam else None,
    }
    return {key: value for key, value in facts.items() if value}


def _plain(layout: Layout) -> dict[str, Any]:
    return {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(layout).items()}


def _paths_of(change: dict[str, Any]) -> list[str]:
    return [change["path"], *change.get("stored", ())]
