"""The tensors that a remedy would write, and the shortest selector for them."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import torch

from trainprep._protocol import Context
from trainprep.core._families import families_of
from trainprep.core._globs import path_matcher
from trainprep.core._walk import Node, Tree
from trainprep.stages._verify.findings import Fault
from trainprep.stages._verify.survey import Survey, is_matrix_name

_PRODUCTS = ("linear", "conv", "deconv")
#: Torch's constructors stay below this, so a larger bias before dead or saturated units was chosen.
_ORDINARY_BIAS = 0.6
#: Twice the gain of kaiming's scheme. No usual scheme draws a matrix that large.
_LARGE_GAIN = 2.8


class Suspects:
    """Sorts a model's parameters by role and by blame. Loaded ones are never among them."""

    def __init__(self, survey: Survey, faults: list[Fault], context: Context) -> None:
        self._survey, self._faults = survey, faults
        free = (n for n in survey.weights if context.loaded.isdisjoint(n.aliases))
        roles = ((node, self._role_of(node)) for node in free if not node.dropped)
        #: "matrix", "factor" (a matrix by another name), "table", "scale" or "bias".
        self.roles = {node: role for node, role in roles if role}
        self._drawn = {n for n, role in self.roles.items() if role == "matrix" and self._rms(n)}

    def _role_of(self, tensor: Node) -> str | None:
        role, use = _role(tensor), self._survey.use_of(tensor)
        if tensor.kind != "parameter":
            return role if role == "scale" and self._rms(tensor) == 0 else None
        return role or ("scale" if use is not None and use.product else None)

    def is_constant(self, tensor: Node) -> bool:
        values = tensor.value.detach()
        if values.layout != torch.strided or values.element_size() == 1:  # these have no aminmax
            return False
        low, high = values.aminmax()
        return bool(low == high)

    def is_neutral(self, tensor: Node) -> bool:
        """Whether it is a scale of 1 or a bias of 0 already."""
        neutral = {"scale": 1, "bias": 0}.get(self.roles[tensor])
        return (
            neutral is not None
            and self.is_constant(tensor)
            and bool(tensor.value.detach().max() == neutral)
        )

    def usual_std(self, tensors: set[Node]) -> float | None:
        """That of the few other matrices that are nearest to these in their number of values."""
        own = statistics.median(node.value.numel() for node in tensors)
        others = [node for node in self.roles if node in self._drawn and node not in tensors]
        others.sort(key=lambda node: abs(math.log(node.value.numel() / own)))
        return float(f"{statistics.median(map(self._rms, others[:5])):.2g}") if others else None

    def named(self) -> set[Node]:
        """What the findings point at: weights that are off, large biases, and zeros in the way."""
        found: set[Node] = set()
        for fault in self._faults:
            held = self._held_by(fault)
            biases = {node for node in held if self.roles[node] == "bias"}
            if fault.check in ("gain", "identical"):
                found |= held - biases
                found |= self._drawn_like(held) if fault.check == "gain" else set()
            elif fault.check in ("bias", "dead", "saturated"):
                found |= {node for node in biases if self._rms(node) > _ORDINARY_BIAS}
                found |= {node for node in held - biases if self._rms(node) == 0}
        if any(fault.check in ("dead", "vanishing", "no_gradient") for fault in self._faults):
            found |= {node for node in self.zeros() if self._is_in_the_way(node)}
        return found

    def _drawn_like(self, tensors: set[Node]) -> set[Node]:
        """Matrices that are too large by the same std, though they stay within the bound."""
        stds = [self._rms(node) for node in tensors & self._drawn]
        return {
            node
            for node in self._drawn
            if self._rms(node) * math.sqrt(node.value.shape[1:].numel()) > _LARGE_GAIN
            and any(math.isclose(self._rms(node), std, rel_tol=0.1) for std in stds)
        }

    def feeders(self) -> set[Node]:
        """The weights and biases of the layers before dead and saturated units."""
        faults = (fault for fault in self._faults if fault.check in ("dead", "saturated"))
        return {node for fault in faults for node in self._held_by(fault)}

    def matrices(self) -> set[Node]:
        """All of them, but those that start at zero or are frozen on purpose."""
        return {node for node in self._drawn if node.value.requires_grad} or self._drawn

    def zeros(self) -> set[Node]:
        multiplying = (node for node, role in self.roles.items() if role not in ("bias", "table"))
        return {node for node in multiplying if self._rms(node) == 0}

    def chosen_zeros(self) -> set[Node]:
        """Those that may be meant. No model means to start with all of its scales at zero."""
        zeros, scales = self.zeros(), {n for n, role in self.roles.items() if role == "scale"}
        return zeros - scales if scales <= zeros else zeros

    def stuck(self) -> list[Node]:
        """The zeros that cannot move, in the order of the forward."""
        paths = {path for fault in self._faults for path in fault.more.get("zeros", ())}
        stuck = (node for node in self._survey.weights if node.path in paths)
        return sorted(stuck, key=self._survey.depth_order)

    def first_factors(self) -> set[Node]:
        """The stuck zeros but the last of each block, so that a branch still starts at zero."""
        stuck, blocks = self.stuck(), dict[Node | None, list[Node]]()
        counts = Counter(above for node in stuck for above in node.ancestors())
        for node in stuck:
            block = next((above for above in node.ancestors() if counts[above] > 1), None)
            blocks.setdefault(block, []).append(node)
        return {node for block in blocks.values() for node in block[:-1] or block}

    def _rms(self, tensor: Node) -> float:
        return self._survey.weights[tensor].rms

    def _is_in_the_way(self, tensor: Node) -> bool:
        use = self._survey.use_of(tensor)
        return use in self._survey.main and not self._survey.is_last(use)

    def _held_by(self, fault: Fault) -> set[Node]:
        source = fault.weights or fault.node
        if source.kind != "module":
            return {source} & self.roles.keys()
        return {node for node in self.roles if _layer(node) is source}


def _layer(tensor: Node) -> Node:
    """The layer that uses a tensor, which under a parametrization is not the one that holds it."""
    return next(n for n in tensor.ancestors() if "parametrizations" not in n.path.split("."))


def _role(tensor: Node) -> str | None:
    name, layer = tensor.name, _layer(tensor)
    families = set(families_of(layer.value))
    if name.startswith("bias") or name.endswith("_bias"):
        return "bias" if tensor.value.ndim <= 1 else None
    if not families.isdisjoint(_PRODUCTS):
        return "matrix"
    if "embedding" in families or "emb" in name or "token" in name:
        return "table"
    if "norm" in families or sum(size > 1 for size in tensor.value.shape) <= 1:
        is_scale = re.search("weight|gamma|scale|gain|gate|alpha|factor", name)
        return "scale" if is_scale and "activation" not in families else None
    return "matrix" if is_matrix_name(name) else "factor"


def weights_selector(tree: Tree, tensors: Collection[Node]) -> dict[str, Any]:
    """For an init rule: whole families if they are just these, else paths."""
    members: dict[str, set[Node]] = {}
    for node in tree.parameters:
        if not node.dropped and _role(node) == "matrix":
            family = next((f for f in _PRODUCTS if f in families_of(_layer(node).value)), "")
            members.setdefault(family, set()).add(node)
    if len(tensors) > 1 and "" not in members and set(tensors) == set().union(*members.values()):
        return {"type": _one_or_all(list(members))}
    # A weight that is computed from others is reached through its layer.
    computed = {n for n in tensors if _role(n) == "matrix" and not is_matrix_name(n.name)}
    layers = [_layer(node).path for node in tree.parameters if node in computed]
    paths = _patterns(tree, set(tensors) - computed)
    return {"path": _one_or_all(list(dict.fromkeys([*paths, *layers])))}


def tensors_selector(tree: Tree, tensors: Iterable[Node]) -> dict[str, Any]:
    return {"path": _one_or_all(_patterns(tree, set(tensors)))}


def _patterns(tree: Tree, tensors: set[Node]) -> list[str]:
    """The tensors' paths, with stars for the numbers wherever that takes in no other tensor."""
    groups: dict[str, list[str]] = {}
    for node in tree.tensors:
        if node in tensors:
            groups.setdefault(re.sub(r"\d+", "*", node.path), []).append(node.path)
    others = [alias for node in tree.tensors if node not in tensors for alias in node.aliases]
    patterns = []
    for glob, paths in groups.items():
        folds = len(paths) > 2 and not any(map(path_matcher(glob), others))
        patterns += [glob] if folds else paths
    return patterns


def _one_or_all(entries: list[str]) -> str | list[str]:
    return entries[0] if len(entries) == 1 else entries
