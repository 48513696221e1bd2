"""Warnings for values that somebody set on purpose, and that the stage is about to write over."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor, nn

from trainprep._protocol import Context, Finding, finding
from trainprep.core._adapters import set_aside
from trainprep.core._construct.watcher import storage_of
from trainprep.core._errors import counted, listing
from trainprep.core._walk import Node, Tree
from trainprep.stages._init.claims import Claim
from trainprep.stages._init.fitness import makes_zeros
from trainprep.stages._init.pretrained import looks_trained
from trainprep.stages._init.slots import Slot, Slots

_SAMPLES = 8
#: Libraries start a classifier at zero as one choice among equals, unlike a branch.
_CLASSIFIER = re.compile(r"(head|classifier)(_\w+)?")
_SPARE = "`exclude` them, or add a later rule with `scheme: keep`"
#: By check: what is overwritten, what about it, and the way to spare it.
_TEXTS = {
    "pretrained": (
        "tensor",
        "that seem to hold pretrained values",
        "To keep them, select them in `stages.build.loaded`, as in `loaded: {exclude: head}`",
    ),
    "twin": (
        "tensor",
        "of which the model holds an equal copy, as a teacher does",
        "They will differ. To keep them equal, `exclude` both, or make the copy after init",
    ),
    "zero_init": (
        "weight",
        "that started at zero, as in an adapter or under zero_init_residual",
        "To keep the zeros, `exclude` these layers, or add a later rule with `scheme: zeros`",
    ),
    "frozen": (
        "frozen parameter",
        "that training will not change again",
        f"To keep them, {_SPARE}",
    ),
    "bias_prior": (
        "bias tensor",
        "that held chosen values, such as a prior",
        "To keep them, leave `bias` out, or `exclude` them",
    ),
}


class Deliberate:
    """Judges by the values, or by the constructor's postponed fills, none of which it resolves."""

    def __init__(self, slots: Slots, context: Context) -> None:
        self._slots, self._context, self._deferred = slots, context, context.deferred
        changes = [(record, change) for record in context.records for change in record["changes"]]
        self._drawn = {c.get("path") for record, c in changes if record["kind"] == "init"}
        self._edited = {c.get("path") for record, c in changes if record["effect"] == "attributes"}
        self._new = {c.get("path") for record, c in changes if record["kind"] == "replace"}

    def findings(self, writing: list[Claim]) -> Iterator[Finding]:
        """A rule with `overwrite` means to replace what is there, but for a norm's zeros."""
        writing = [c for c in writing if not c.rule.overwrite or c.slot.in_norm]
        writing = [claim for claim in writing if self._is_legible(claim.slot.tensor)]
        self._trained: set[Node] = set()
        self._twins: dict[Node, Node] = {}
        if not self._context.dry:
            if self._context.handed_in:
                self._trained = looks_trained(self._slots)
            self._twins = self._find_twins({claim.slot.tensor.shape for claim in writing})
        lost: dict[tuple[str, str], list[Slot]] = defaultdict(list)
        for claim in writing:
            check = self._check_for(claim)
            if check and (check == "zero_init" or not claim.rule.overwrite):
                lost[check, claim.rule_name].append(claim.slot)
        for (check, rule), slots in lost.items():
            noun, fact, remedy = _TEXTS[check]
            paths = [slot.path for slot in slots]
            shown = listing(paths)
            if check == "twin":
                shown = listing((f"{s.path} = {self._twins[s.node].path}" for s in slots), 2)
            text = f"the rule {rule!r} overwrites {counted(len(paths), noun)} {fact}: {shown}. "
            text += f"{remedy}."
            if check != "zero_init" or not any(slot.in_norm for slot in slots):
                text += " If it is meant, say `overwrite: true`."
            yield finding(check, "warning", paths[0], text, rule=rule, paths=paths)

    def _check_for(self, claim: Claim) -> str | None:
        slot = claim.slot
        is_frozen = slot.node.kind == "parameter" and not slot.tensor.requires_grad
        is_frozen = is_frozen and self._edited.isdisjoint(slot.node.aliases)
        if self._context.dry:
            return "frozen" if is_frozen and slot.tensor.ndim > 1 else None
        constant = self._constant(slot.tensor)
        if constant is not None and constant == _new_constant(claim):
            return None
        if constant == 0 and self._starts_a_branch(slot):
            return "zero_init"
        if slot.path in self._drawn:
            return None
        if slot.node in self._trained and self._new.isdisjoint(
            n.path for n in slot.node.ancestors()
        ):
            return "pretrained"
        if slot.node in self._twins:
            return "twin"
        if is_frozen:
            return "frozen"
        has_own_prior = _new_constant(claim) != 0 and claim.settings["scheme"] in (
            "constant",
            "keep",
        )
        if self._slots.is_bias(slot) and not has_own_prior and "forget_bias" not in claim.settings:
            return "bias_prior" if self._is_prior(slot, constant) else None
        return None

    def _is_legible(self, tensor: Tensor) -> bool:
        if nn.parameter.is_lazy(tensor) or not tensor.numel() or not tensor.is_floating_point():
            return False
        if self._context.dry:
            return True
        storage = storage_of(tensor)
        blank = () if self._deferred is None else self._deferred.unwritten
        return storage is not None and not tensor.is_meta and storage not in blank

    def _is_pending(self, tensor: Tensor) -> bool:
        return self._deferred is not None and self._deferred.is_pending(tensor)

    def _constant(self, tensor: Tensor) -> float | None:
        """The value that all elements have."""
        if self._deferred is not None and self._is_pending(tensor):
            return self._deferred.constant_of(tensor)
        first, *others = _sample(tensor)
        if any(other != first for other in others):
            return None
        return first if tensor.element_size() > 1 and bool(_is_flat(tensor)) else None

    def _starts_a_branch(self, slot: Slot) -> bool:
        if not self._slots.is_weight(slot):
            return False
        if slot.in_norm:
            return True
        is_last = slot.layer is self._slots.tree.parameters[-1].owner
        is_head = _CLASSIFIER.fullmatch(slot.layer.name) or (is_last and slot.layer.name == "fc")
        return not is_head and slot.path not in self._drawn

    def _is_prior(self, slot: Slot, constant: float | None) -> bool:
        """Whether the bias is one number other than 0, or larger than torch's layers draw it."""
        if constant == 0:
            return False
        bias, layer = slot.tensor, slot.layer.value
        weights = [node.value for node in Tree(layer).parameters if node.value is not bias]
        weights = [w for w in weights if self._is_legible(w) and (w.ndim > 1 or slot.in_norm)]
        if constant is not None and bias.numel() > 1:  # a layer filled all over holds no prior
            return all(self._constant(weight) != constant for weight in weights)
        if slot.in_norm:
            return False
        if not weights or not any(c.__module__.startswith("torch.nn") for c in _classes(layer)):
            return False
        values = bias if self._deferred is None else self._deferred.edited_values(bias)
        fan = getattr(layer, "hidden_size", None) or weights[0].shape[1:].numel()
        if isinstance(layer, nn.Bilinear):
            fan = layer.in1_features
        return values is not None and max(map(abs, values.flatten().tolist())) > max(
            1.01 * fan**-0.5, 0.5
        )

    def _find_twins(self, shapes: set[torch.Size]) -> dict[Node, Node]:
        """Each parameter that equals another by more than being constant, with that other."""
        first: dict[Hashable, Node] = {}
        twins: dict[Node, Node] = {}
        unused = set_aside(self._slots.tree)
        for node in self._slots.tree.tensors:
            tensor = node.value
            if (
                node.kind != "parameter"
                or node in unused
                or not self._is_legible(tensor)
                or tensor.shape not in shapes
            ):
                continue
            is_pending = self._is_pending(tensor)
            if self._deferred is not None and is_pending:
                mark: Hashable = self._deferred.origin_of(tensor)
            else:
                mark = tuple(_sample(tensor))
            other = first.setdefault((tensor.shape, tensor.dtype, tensor.device, mark), node)
            if other is node or storage_of(other.value) is storage_of(tensor):
                continue
            if self._constant(tensor) is not None or not _are_counterparts(other, node):
                continue
            if is_pending or torch.equal(other.value, tensor):
                twins[node] = other
                twins.setdefault(other, node)
        return twins


def _classes(layer: nn.Module) -> tuple[type, ...]:
    """The layer's class and its bases, below nn.Module."""
    bases = type(layer).__mro__
    return bases[: bases.index(nn.Module)]


def _sample(tensor: Tensor) -> list[float]:
    """A few values from all over the tensor, without a copy of it."""
    data = tensor.detach()
    while not data.is_contiguous() and data.ndim > 1:
        data = data[-1]
    values: list[float] = data.reshape(-1)[:: max(data.numel() // _SAMPLES - 1, 1)].tolist()
    return values


def _is_flat(tensor: Tensor) -> Tensor:
    low, high = tensor.detach().aminmax()
    return low == high


def _new_constant(claim: Claim) -> float | None:
    settings = claim.settings
    value = 1.0 if settings["scheme"] == "ones" else settings.get("value")
    if settings["scheme"] in ("ones", "constant") and isinstance(value, (int, float)):
        return float(value * settings.get("scale", 1.0))
    return 0.0 if makes_zeros(claim) else None


def _are_counterparts(one: Node, other: Node) -> bool:
    """Whether one is in a copy of a network, as opposed to a stack of cloned layers."""
    if one.value.requires_grad != other.value.requires_grad:
        return True
    above, others = list(one.ancestors()), list(other.ancestors())
    shared = [node for node in above if node in others]
    in_stack = any(isinstance(node.value, nn.ModuleList) for node in shared)
    if in_stack or isinstance(shared[0].value, nn.Sequential):
        return False
    own, theirs = ([type(n.value) for n in side if n not in shared] for side in (above, others))
    return bool(own and theirs) and (own[-1] in theirs or theirs[-1] in own)
