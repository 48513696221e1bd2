"""The listener for tensor parallelism, under which a rank sees only a part of some outputs."""

from dataclasses import replace
from typing import Any

import torch

from trainprep._compat.torch import unobserved
from trainprep.core._lockstep import gathered
from trainprep.core._shards import is_dtensor
from trainprep.core._trace.tracer import FunctionCall, Listener
from trainprep.core._walk import Tree
from trainprep.stages._verify.calls import CallStats
from trainprep.stages._verify.flow import results_of
from trainprep.stages._verify.origins import Origin, Origins
from trainprep.stages._verify.statistics import Moments
from trainprep.stages._verify.watch import Watch

_MOMENTS = ("output", "all_outputs", "input")
_SENT = (*_MOMENTS, "saturated_count", "invalid", "all_zero", "sample")


class Splits(Listener):
    """Notes the ranks that share a forward's activations. It must come after the watch's flow."""

    def __init__(self, tree: Tree, watch: Watch, origins: Origins) -> None:
        self._tree, self._watch, self._origins = tree, watch, origins
        self._meshes: dict[Any, None] = {}

    def leave_function(self, call: FunctionCall) -> None:
        results: list[Any] = results_of(call)
        for result in results:
            if is_dtensor(result) and self._watch.flow.of(result) is not None:
                self._meshes[result.device_mesh] = None

    @unobserved()
    def join(self) -> None:
        """After the watch's `finish`: give each rank the statistics of the whole outputs."""
        for group in dict.fromkeys(g for mesh in self._meshes for g in mesh.get_all_groups()):
            self._join(group)

    def _join(self, group: Any) -> None:
        watch, origins = self._watch, self._origins
        own = {call.key: _sent(call) for call in watch.calls}
        found = [_by_paths(origins.fault), _by_paths(origins.at_failure)]
        told = gathered((own, watch.needs_exact_pass, *found), group)
        calls, inexact, faults, failures = zip(*told, strict=True)
        for call in watch.calls:
            _merge(call, [each[call.key] for each in calls if call.key in each])
        watch.needs_exact_pass = set().union(*inexact)
        watch.first_invalid = next((c for c in watch.calls if c.invalid and not c.function), None)
        origins.fault, origins.at_failure = self._earliest(faults), self._earliest(failures)

    def _earliest(self, told: tuple[dict[str, Any] | None, ...]) -> Origin | None:
        """To the other ranks, a NaN seems to come from the collective that brings it."""
        if (first := min(filter(None, told), key=lambda each: each["step"], default=None)) is None:
            return None
        after = None if first["after"] is None else self._tree[first["after"]]
        return replace(Origin(**first), node=self._tree[first["node"]], after=after)


def _by_paths(origin: Origin | None) -> dict[str, Any] | None:
    if origin is None:
        return None
    return vars(origin) | {"node": origin.node.path, "after": origin.after and origin.after.path}


def _sent(call: CallStats) -> dict[str, Any]:
    peaks = None if call.peaks is None else call.peaks.cpu()
    return {name: getattr(call, name) for name in _SENT} | {"peaks": peaks}


def _merge(call: CallStats, parts: list[dict[str, Any]]) -> None:
    """A tensor that all ranks read alike is whole on each. The others are split by units."""
    split = [name for name in _MOMENTS if any(each[name] != parts[0][name] for each in parts)]
    for name in split:
        whole: Moments = replace(parts[0][name])
        for each in parts[1:]:
            whole.merge(each[name])
        setattr(call, name, whole)
    invalid = [each["invalid"] for each in parts]
    call.invalid = sum(invalid) if "all_outputs" in split else max(invalid)
    if "output" in split:
        call.saturated_count = sum(each["saturated_count"] for each in parts)
        call.all_zero = all(each["all_zero"] for each in parts)
        call.sample = torch.cat([each["sample"][:: len(parts)] for each in parts])
        peaks = [each["peaks"] for each in parts]
        call.peaks = None if any(each is None for each in peaks) else torch.cat(peaks)
