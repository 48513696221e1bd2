"""The plan: findings, metrics, and the numbers from which the HTML report is drawn."""

import math
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from trainprep.core._errors import counted
from trainprep.stages._verify.bounds import Rules
from trainprep.stages._verify.calls import Call
from trainprep.stages._verify.coverage import unobserved
from trainprep.stages._verify.scale import steps
from trainprep.stages._verify.survey import Survey
from trainprep.stages._verify.units import dead_share

_BINS = 16
_LOSSES = {"task": "the task's loss", "model": "the model's loss", "surrogate": "a surrogate loss"}


def plan(survey: Survey, rules: Rules, findings: list[dict[str, Any]]) -> dict[str, Any]:
    layers = [
        {**_layer(survey, rules, call), "histogram": histogram}
        for call, histogram in zip(survey.calls, _histograms(survey.calls), strict=True)
    ]
    sizes = survey.backward.sizes if survey.backward else {}
    return {
        "findings": findings,
        "summary": _summary(survey),
        "metrics": _metrics(survey, findings),
        "batches": survey.batches,
        "loss": survey.backward.kind if survey.backward else None,
        "layers": layers,
        "gradients": [
            {"path": node.path, "size": _short(sizes[node])}
            for node in sorted(sizes, key=survey.depth_order)
        ],
        "unobserved": [node.path for node in unobserved(survey)],
    }


def _short(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.6g}")


def _layer(survey: Survey, rules: Rules, call: Call) -> dict[str, Any]:
    seen = call.everything
    return {
        "path": call.path,
        "call": call.index,
        "class": call.function or type(call.layer.node.value).__name__,
        **({"function": call.function} if call.function else {}),
        "min": seen.low if seen.count else math.nan,
        "max": seen.high if seen.count else math.nan,
        "mean": _short(call.output.mean),
        "std": _short(call.output.std),
        "non_finite": int(seen.non_finite),
        "dead": _short(dead_share(call)),
        "saturated": _short(call.saturated),
        "range": call.range,
        "bounds": {bound: limit for bound, (limit, _) in rules.bounds_of(call).items()},
        "main": call.value in survey.main,
    }


def _histograms(calls: list[Call]) -> list[dict[str, Any] | None]:
    samples = [torch.empty(0) if call.sample is None else call.sample for call in calls]
    if not samples:
        return []
    values = pad_sequence(samples, batch_first=True, padding_value=math.nan).double()
    ends = [(call.output.low, call.output.high, call.output.peak) for call in calls]
    low, high, peak = torch.tensor(ends, dtype=torch.float64, device="cpu").split(1, dim=1)
    inside = (values >= low - 1e-6 * peak) & (values <= high + 1e-6 * peak)  # they were float32
    bins = ((values - low) / (high - low) * _BINS).nan_to_num().clamp(0, _BINS - 1).long()
    counts = bins.new_zeros(len(calls), _BINS).scatter_add_(1, bins, inside.long()).tolist()
    return [
        {"low": _short(start), "high": _short(end), "counts": row} if any(row) else None
        for (start, end, _), row in zip(ends, counts, strict=True)
    ]


def _summary(survey: Survey) -> list[str]:
    functions = sum(call.function is not None for call in survey.calls)
    seen = counted(len(survey.calls) - functions, "module call")
    seen += f" and {counted(functions, 'functional activation')}" if functions else ""
    lines = [f"measured {seen} on {survey.batches:,} batch{'es' if survey.batches > 1 else ''}"]
    if survey.backward is not None and survey.backward.sizes:
        tensors = counted(len(survey.backward.sizes), "tensor")
        lines.append(f"checked the gradients of {tensors}, with {_LOSSES[survey.backward.kind]}")
    return lines


def _metrics(survey: Survey, findings: list[dict[str, Any]]) -> dict[str, float]:
    errors = sum(found["failed"] for found in findings)
    activations = [call for call in survey.calls if call.activation]
    shares = {
        "max_abs": [call.everything.peak for call in survey.calls if call.everything.count],
        "max_dead": [share for call in activations if (share := dead_share(call)) is not None],
        "max_saturated": [call.saturated for call in survey.calls if call.saturated is not None],
    }
    metrics: dict[str, float] = {"errors": errors, "warnings": len(findings) - errors}
    metrics |= {name: max(values) for name, values in shares.items() if values}
    path = steps(survey, max(survey.main_paths, key=len, default=[]))
    if path and path[0].output.std > 0:
        metrics["depth_ratio"] = path[-1].output.std / path[0].output.std
    if (backward := survey.backward) is not None:
        if backward.sizes:
            metrics["gradient_norm"] = math.hypot(*filter(None, backward.sizes.values()))
        if backward.loss is not None:
            metrics["loss"] = backward.loss
    return metrics
