"""Judging the backward probe."""

import math
from collections.abc import Iterator
from itertools import filterfalse

from torch.nn.parameter import is_lazy

from trainprep._compat.torch import overwrote_a_saved_tensor
from trainprep.core._errors import counted, listing, number
from trainprep.core._layers.activations import traits_of
from trainprep.core._walk import Node
from trainprep.stages._verify.backward import Backward
from trainprep.stages._verify.chance import is_left_out_by_chance
from trainprep.stages._verify.findings import USELESS, Fault, Tier, holder, named
from trainprep.stages._verify.flow import Value
from trainprep.stages._verify.survey import Survey

#: Times the last layer's gradient.
VANISHES, VANISHES_IN_BRANCH, EXPLODES = 1e-5, 1e-11, 1e4
#: The norms themselves, for a loss that scales all gradients alike.
LEAST, GREATEST = 1e-10, 1e6


def check(survey: Survey, earlier: list[Fault]) -> Iterator[Fault]:
    if (backward := survey.backward) is None:
        return
    yield from _failures(survey, backward)
    order = sorted(filterfalse(_is_empty, backward.sizes), key=survey.depth_order)
    sizes = {node: size for node in order if (size := backward.sizes[node]) is not None}
    yield from _missing(survey, backward, [node for node in order if node not in sizes])
    if broken := [node for node, size in sizes.items() if not math.isfinite(size)]:
        text = f"the gradient of {broken[-1].path} is not finite, though the forward is"
        text += f"; so are {counted(len(broken) - 1, 'earlier one')}" if broken[1:] else ""
        cause = "an infinite slope in or just after this layer, as of sqrt, log or a norm at zero"
        yield _fault(survey, "gradient_finite", Tier.ERROR, broken[-1], text, cause, math.nan)
        return
    if survey.dropped_whole:
        return
    if not survey.constant_input and all(fault.check != "dead" for fault in earlier):
        yield from _zero(survey, backward, sizes)
    yield from _trend(survey, {n: s for n, s in sizes.items() if s > 0 and _is_matrix(n)})


def _is_matrix(tensor: Node) -> bool:
    """DoRA's magnitudes are gains, though those of a convolution have its axes."""
    return bool(tensor.value.ndim > 1) and "lora_magnitude_vector" not in tensor.path


def _is_empty(tensor: Node) -> bool:
    return not is_lazy(tensor.value) and tensor.value.numel() == 0


def _fault(
    survey: Survey,
    check: str,
    tier: Tier,
    tensor: Node,
    text: str,
    cause: str,
    *sizes: float,
) -> Fault:
    """Gradients flow from the output, so the layer nearest to it comes first."""
    place = 2 * len(survey.calls) - survey.place(tensor)
    fault = Fault(check, tier, holder(tensor), place, text, cause, weights=tensor, harm=1)
    fault.value, fault.bound = (*sizes, None)[:2]
    fault.more["tensor"] = tensor.path
    return fault


def _failures(survey: Survey, backward: Backward) -> Iterator[Fault]:
    root = survey.tree.root
    if (error := backward.loss_failure) is not None:
        text = f"the task's loss raised {error!r:.300}, so gradients come from a surrogate"
        cause = "an output or a target that does not fit the loss"
        yield Fault("backward", Tier.GRADIENT, root, 0, text, cause)
    if (error := backward.failure) is not None:
        overwritten = overwrote_a_saved_tensor(error)
        cause = "an in-place operation on a value that the backward needs"
        tier = Tier.ERROR if overwritten or backward.kind != "surrogate" else Tier.GRADIENT
        text = f"the backward pass raised: {str(error).partition(' Hint:')[0].rstrip('.'):.400}"
        cause = cause if overwritten else "an operation that has no derivative"
        yield Fault("backward", tier, root, math.inf, text, cause)


def _missing(survey: Survey, backward: Backward, missing: list[Node]) -> Iterator[Fault]:
    missing = [node for node in missing if not is_left_out_by_chance(survey, node)]
    trainable = sum(not _is_empty(node) for node in backward.sizes)
    doomed = backward.kind != "surrogate" and len(missing) == trainable
    used = {node for node in missing if survey.use_of(node) or holder(node) in survey.calls_of}
    groups = _grouped(backward, [node for node in missing if node in used])
    for tensors in groups + _grouped(backward, [node for node in missing if node not in used]):
        ran = tensors[0] in used
        cause = _why_missing(survey, tensors[-1], ran)
        text = f"no gradient reaches {listing((each.path for each in reversed(tensors)), 3)}"
        tier = Tier.ERROR if doomed else Tier.GRADIENT
        fault = _fault(survey, "no_gradient", tier, tensors[-1], text, cause, 0, 0)
        fault.more["paths"] = [each.path for each in tensors]
        fault.place += 0 if ran else len(survey.calls)
        uses = filter(None, map(survey.use_of, tensors))
        fault.harm = max((_harm(use) for use in uses), default=1)
        yield fault


def _harm(use: Value) -> float:
    """A weight that runs and never trains is worse than a spare one. `no_grad` is often meant."""
    return USELESS / 10 if use.without_grad and use.tracked is None else USELESS


def _why_missing(survey: Survey, tensor: Node, ran: bool) -> str:
    if (use := survey.use_of(tensor)) is not None and use.tracked is False:
        return (
            "reentrant gradient checkpointing of a block whose inputs require no gradient, as "
            "behind a frozen embedding. Checkpoint with use_reentrant=False"
        )
    cause = "a .detach() or no_grad after it, or a result that the loss does not use"
    if not ran:
        cause = "the forward does not use it"
    return f"{cause}. Freeze it or cut it: it will not train, and DDP fails on it"


def _grouped(backward: Backward, tensors: list[Node]) -> list[list[Node]]:
    """The tensors, by the outermost modules that hold no other trainable parameter."""
    chosen = set(tensors)
    mixed = {above for node in backward.sizes if node not in chosen for above in node.ancestors()}
    groups: dict[Node, list[Node]] = {}
    for tensor in tensors:
        whole = [above for above in tensor.ancestors() if above.path and above not in mixed]
        groups.setdefault(whole[-1] if whole else tensor, []).append(tensor)
    return list(groups.values())


def _zero(survey: Survey, backward: Backward, sizes: dict[Node, float]) -> Iterator[Fault]:
    """A gradient of exactly zero, where no zero weight or dropped branch explains it."""
    zeros = [
        node
        for node, seen in survey.weights.items()
        if node.kind == "parameter" and seen.rms == 0 and "bias" not in node.name
    ]
    gates = [use for node in zeros if (use := survey.use_of(node)) and use.depth]
    if any(use in survey.main for use in gates) or backward.half:
        return
    explained = gates or any(call.all_zero and call.value for call in survey.calls)
    moving = {node.owner for node, size in sizes.items() if size > 0}
    # A router that masks all scores but the best has a slope only in batches with a close second.
    softmaxes = (call.value for call in survey.calls if traits_of(call.activation).shares)
    moving |= {value.layer for value in softmaxes if value and value.selected}
    still = [
        node
        for node in sizes
        if node.owner not in moving
        and (use := survey.use_of(node)) is not None
        and (use in survey.main or not explained)
        and not is_left_out_by_chance(survey, node)
        and "trainable_tokens_delta" not in node.path  # these batches may lack the added tokens
    ]
    if still:
        text = f"the gradient of {listing((node.path for node in reversed(still)), 3)} is zero"
        cause = "an operation without a slope after it, such as round, sign or a product with zero"
        if backward.kind != "surrogate":
            cause += "; or a loss that picks none of its outputs in this batch, as a detector's may"
        if (use := survey.use_of(still[-1])) is not None and use.empty:
            cause = "a batch that has nothing for this layer, whose input is empty"
        fault = _fault(survey, "no_gradient", Tier.GRADIENT, still[-1], text, cause, 0, 0)
        fault.more["paths"] = [node.path for node in still]
        yield fault


def _trend(survey: Survey, sizes: dict[Node, float]) -> Iterator[Fault]:
    # A tied weight gets most of its gradient from its last use.
    uses = {node: use for node in sizes if (use := survey.use_of(node, -1)) is not None}
    sizes = {node: sizes[node] for node in sorted(uses, key=lambda node: uses[node].index)}
    if not sizes:
        return
    main = [node for node in sizes if uses[node] in survey.main]
    last = (main or list(sizes))[-1]
    ratios = {node: size / sizes[last] for node, size in sizes.items()}
    scale = _least_layer_scale(survey)
    # Where branches follow the main path, its last gradient may be the one that has vanished.
    most = EXPLODES * max(ratios[list(sizes)[-1]], 1)
    large = [n for n in sizes if ratios[n] > most and not _is_blank_token(survey, n, uses[n])]
    least = VANISHES_IN_BRANCH
    small = [node for node in sizes if ratios[node] < least and scale == 1]
    # All of the gradient may pass a layer scale, where a class token gathers the signal.
    # A token that only joins the signal may have next to no share in the output.
    if faint := [n for n in main if ratios[n] < VANISHES * scale and uses[n].has_weights]:
        least = VANISHES * scale
        small = _faint_stretch(ratios, faint[-1], least)
    for nodes, bound in ((large, EXPLODES), (small, least)):
        if nodes:
            node = nodes[-1]
            text = f"{number(ratios[node])} times that of {named(last)}"
            yield _trend_fault(survey, node, sizes[node], text, ratios[node], bound)
    top = max(sizes, key=sizes.__getitem__)
    if not large and not small and not LEAST <= sizes[top] <= GREATEST:
        bound = GREATEST if sizes[top] > 1 else LEAST
        yield _trend_fault(survey, top, sizes[top], "the largest of all", sizes[top], bound)


def _is_blank_token(survey: Survey, tensor: Node, use: Value) -> bool:
    """Zeros that join the signal, as a class token: a norm is steep there for only one step."""
    seen = survey.weights.get(tensor)
    return not use.has_weights and seen is not None and seen.rms == 0


def _least_layer_scale(survey: Survey) -> float:
    """Of the factors that start tiny on purpose, to hold a branch and its gradient back; else 1."""
    scales = [
        seen.rms
        for node, seen in survey.weights.items()
        if 0 < seen.rms < 1e-3 and (use := survey.use_of(node)) is not None and use.product
    ]
    return min(scales, default=1.0)


def _faint_stretch(ratios: dict[Node, float], end: Node, least: float) -> list[Node]:
    """The weights up to `end`, and on through the branches after it that are as faint."""
    order = list(ratios)
    stop = order.index(end) + 1
    while stop < len(order) and ratios[order[stop]] < least:
        stop += 1
    return order[:stop]


def _trend_fault(
    survey: Survey, tensor: Node, size: float, compared: str, value: float, bound: float
) -> Fault:
    explodes = bound > 1
    text = f"the gradient {'explodes' if explodes else 'vanishes'}: that of {tensor.path} has a "
    text += f"norm of {number(size)}, {compared} (bound {bound:g})"
    check, cause = "gradient_vanishing", "small weights or saturating activations after this layer"
    if explodes:
        check, cause = "gradient_exploding", "large weights, or a norm of tiny values, after it"
    return _fault(survey, check, Tier.GRADIENT, tensor, text, cause, value, bound)
