"""The plan: findings, metrics, and the numbers from which the HTML report is drawn."""

import math
from typing import Any

from pydantic import Field

from trainprep._protocol import Finding, Plan, PlanPart
from trainprep.core._errors import counted
from trainprep.core._layers.activations import Range
from trainprep.core._trace.sharded import own_class
from trainprep.stages._verify.bounds import MatchedRules
from trainprep.stages._verify.calls import CallStats
from trainprep.stages._verify.coverage import unobserved_layers
from trainprep.stages._verify.distributions import distributions
from trainprep.stages._verify.scale import steps
from trainprep.stages._verify.statistics import short
from trainprep.stages._verify.survey import Survey

_LOSSES = {"task": "the task's loss", "model": "the model's loss", "surrogate": "a surrogate loss"}


class LayerRow(PlanPart):
    """One call of a module or of a functional activation."""

    path: str
    call: int
    class_name: str = Field(alias="class")
    function: str | None = None
    min: float
    max: float
    mean: float | None
    std: float | None
    non_finite: int
    dead: float | None
    saturated: float | None
    range: Range | None
    bounds: dict[str, float]
    main: bool
    histogram: dict[str, Any] | None
    #: Release 0.1.0 stored neither.
    log_histogram: dict[str, Any] | None = None
    percentiles: dict[str, float] | None = None


class GradientRow(PlanPart):
    path: str
    size: float | None


class VerifyPlan(Plan):
    batches: int
    loss: str | None
    layers: list[LayerRow]
    gradients: list[GradientRow]
    unobserved: list[str]
    #: The summary's line on the checks that had no loss to read.
    unchecked: str | None = None


def plan(survey: Survey, rules: MatchedRules, findings: list[Finding]) -> VerifyPlan:
    calls = zip(survey.calls, distributions(survey.calls), strict=True)
    sizes = survey.backward.sizes if survey.backward else {}
    order = sorted(sizes, key=survey.depth_order)
    return VerifyPlan(
        findings=findings,
        summary=_summary(survey),
        metrics=_metrics(survey, findings),
        batches=survey.batches,
        loss=survey.backward.kind if survey.backward else None,
        layers=[_row(survey, rules, call, spread) for call, spread in calls],
        gradients=[GradientRow(path=node.path, size=short(sizes[node])) for node in order],
        unobserved=[node.path for node in unobserved_layers(survey)],
    )


def _row(survey: Survey, rules: MatchedRules, call: CallStats, spread: dict[str, Any]) -> LayerRow:
    seen = call.all_outputs
    row = LayerRow(  # type: ignore[call-arg]
        path=call.layer.node.path,
        call=call.index,
        class_name=call.function or own_class(call.layer.node.value).__name__,
        min=seen.low if seen.count else math.nan,
        max=seen.high if seen.count else math.nan,
        mean=short(call.output.mean),
        std=short(call.output.std),
        non_finite=int(seen.non_finite),
        dead=short(call.dead),
        saturated=short(call.saturated),
        range=call.range,
        bounds={bound: limit for bound, (limit, _) in rules.bounds_of(call).items()},
        main=call.value in survey.main,
        **spread,
    )
    if call.function:  # a module's row is stored without this key
        row.function = call.function
    return row


def _summary(survey: Survey) -> list[str]:
    functions = sum(call.function is not None for call in survey.calls)
    seen = counted(len(survey.calls) - functions, "module call")
    seen += f" and {counted(functions, 'functional activation')}" if functions else ""
    lines = [f"measured {seen} on {survey.batches:,} batch{'es' if survey.batches > 1 else ''}"]
    if (backward := survey.backward) is not None:
        if backward.kind is None:
            lines.append("checked no gradients: no loss, and no float tensor in the output")
        elif backward.sizes:
            tensors = counted(len(backward.sizes), "tensor")
            lines.append(f"checked the gradients of {tensors}, with {_LOSSES[backward.kind]}")
    return lines


def _metrics(survey: Survey, findings: list[Finding]) -> dict[str, float]:
    errors = sum(bool(found.get("failed")) for found in findings)
    activations = [call for call in survey.calls if call.activation]
    shares = {
        "max_abs": [call.all_outputs.peak for call in survey.calls if call.all_outputs.count],
        "max_dead": [call.dead for call in activations if call.dead is not None],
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
