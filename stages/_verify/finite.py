"""Non-finite values: the first culprit, and nothing downstream of it."""

import math
from collections.abc import Iterator

import torch

from trainprep.core._errors import counted, number
from trainprep.core._families import in_family
from trainprep.core._shards import is_dtensor
from trainprep.core._walk import Node
from trainprep.stages._verify.findings import Fault, Tier, at_call, holder, named
from trainprep.stages._verify.origins import Origin
from trainprep.stages._verify.shards import held
from trainprep.stages._verify.survey import Survey

_DOMAINS = {
    "a logarithm of zero or of a negative number": ("log", "log2", "log10", "log1p", "logit"),
    "a root of zero or of a negative number": ("sqrt", "rsqrt", "pow"),
    "a division by zero": ("div", "truediv", "rtruediv", "itruediv", "rdiv", "reciprocal"),
}


def check(survey: Survey) -> Iterator[Fault]:
    origin, call = survey.origin, survey.first_invalid
    read = survey.tree.get(origin.name) if origin and origin.kind == "tensor" else None
    broken = sorted(_broken_tensors(survey), key=survey.depth_order)
    if broken := list(dict.fromkeys([read, *broken] if read else broken)):
        yield _in_tensor(survey, broken, read is not None)
    if call is not None and origin is None:
        cause = "state that changes between forwards: a second run of the batch was finite"
        text = "is not finite"
        yield at_call(survey, call, "finite", Tier.NON_FINITE, text, cause, 1, 0)
    elif origin is not None and read is None:
        yield _in_forward(survey, origin)
    loss = survey.backward.loss if survey.backward else None
    if loss is not None and not math.isfinite(loss):
        cause = "a target that is NaN or wholly ignored, or a loss that overflows or takes log(0)"
        text = f"the loss is {loss}, though every layer's output is finite"
        yield Fault("finite", Tier.NON_FINITE, survey.tree.root, math.inf, text, cause, loss, 0)


def _broken_tensors(survey: Survey) -> Iterator[Node]:
    """Masks and sentinels may be infinite: they count only once they spoil an output."""
    for node, weights in survey.weights.items():
        trained = node.kind == "parameter" and node.value.requires_grad
        statistic = node.parent is not None and in_family(node.parent, "norm")
        is_nan = node.kind == "parameter" and weights.has_nan
        if weights.non_finite and (trained or statistic or is_nan):
            yield node


def _in_tensor(survey: Survey, broken: list[Node], was_read: bool) -> Fault:
    tensor, *others = broken
    known = survey.weights.get(tensor)
    own = int((~held(tensor.value).isfinite()).sum())
    count = int(known.non_finite) if known else own
    text = f"the {tensor.kind} {tensor.path} holds {counted(count, 'non-finite value')}"
    text += f", as do {counted(len(others), 'other tensor')}" if others else ""
    cause = "a diverged or damaged checkpoint, or memory that nothing initialised"
    if not (count if is_dtensor(tensor.value) else own):
        cause = "weights too large for the precision that training uses"
    place = survey.place(tensor) if was_read else len(survey.calls) + 1
    more = {"tensor": tensor.path, "paths": [each.path for each in broken]}
    return Fault(
        "finite", Tier.NON_FINITE, holder(tensor), place, text, cause, count, 0, tensor, more
    )


def _in_forward(survey: Survey, origin: Origin) -> Fault:
    assert survey.first_invalid is not None
    shown, node = survey.first_invalid, origin.node
    count, place = shown.all_outputs.non_finite, shown.place
    if origin.kind == "input":
        text = f"the input {origin.name!r} already holds {origin.what}; it reaches {named(node)}"
        cause = "missing values in the data, or its normalisation dividing by zero"
        root, more = survey.tree.root, {"input": origin.name}
        return Fault("finite", Tier.NON_FINITE, root, place, text, cause, count, 0, more=more)
    calls = survey.calls_of.get(node, [])
    which = f" in call {origin.call}" if len(calls) > 1 or origin.call else ""
    given = "a mask" if origin.from_mask else f"finite inputs (up to {number(origin.peak)})"
    text = f"{origin.name or 'it'} turns {given} into {origin.what}{which}"
    weighted = survey.layers[id(node.value)].has_parameters
    if origin.after is not None and not weighted:
        text += f", after {named(origin.after)}"
    if not count:
        text += "; the forward then raises"
    else:
        layer = shown.layer.node
        where = "its output" if layer is node else f"the output of {named(layer)}"
        text += f"; {where} has {counted(int(count), 'non-finite value')}"
    weights, call = node if weighted else origin.after, {"call": origin.call}
    return Fault(
        "finite", Tier.NON_FINITE, node, place, text, cause_of(origin), count, 0, weights, call
    )


def cause_of(origin: Origin) -> str:
    if origin.from_mask:
        return "a row that is fully masked, so that its softmax has nothing to attend to"
    for cause, names in _DOMAINS.items():
        if origin.name in names and not (origin.name == "pow" and origin.what != "NaN"):
            return cause
    if origin.dtype == torch.float16:
        return "an overflow of float16, which ends at 65,504: use smaller weights, or bfloat16"
    if origin.what != "NaN" or origin.peak > 1e18:
        return f"an overflow of {str(origin.dtype).removeprefix('torch.')}: values that explode"
    return "an undefined operation, such as 0/0 or the variance of one value"
