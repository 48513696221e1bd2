"""Zeros that hold each other in place, so that no number of steps gives them a gradient."""

from collections.abc import Iterator

from trainprep.core._errors import counted, listing
from trainprep.core._walk import Node
from trainprep.stages._verify.findings import Fault, Tier, holder
from trainprep.stages._verify.rerun import Rerun
from trainprep.stages._verify.survey import Survey

# The size of a zero after some training, and how many zeros in a row may wait for each other.
_MOVED, _ROUNDS = 0.05, 6


def check(survey: Survey, rerun: Rerun, earlier: list[Fault]) -> Iterator[Fault]:
    """Move the zeros that have a gradient until no more get one, then try moving the others."""
    if survey.backward is None or survey.constant_input:
        return
    if any(fault.tier <= Tier.ERROR for fault in earlier):
        return
    sizes = survey.backward.sizes
    still = [node for node, size in sizes.items() if size == 0]
    zeros = [n for n, seen in survey.weights.items() if n.kind == "parameter" and seen.rms == 0]
    moved: dict[Node, float] = {}
    for _ in range(_ROUNDS):
        moving = [node for node in zeros if node not in moved and sizes.get(node)]
        moved |= dict.fromkeys(moving, _MOVED)
        held = [n for n in zeros if n not in moved and _may_block(survey, n, sizes)]
        if not (held and still):
            return
        if not moving:
            # What stays without a gradient even so has another reason, such as a dropped branch.
            freed = rerun.gradients(moved | dict.fromkeys(held, _MOVED))
            if stuck := [node for node in still if freed.get(node)]:
                yield _fault(survey, stuck, held, sizes)
            return
        sizes = rerun.gradients(moved)
        still = [node for node in still if sizes.get(node) == 0]


def _may_block(survey: Survey, zero: Node, sizes: dict[Node, float | None]) -> bool:
    """A bias adds to the signal and so blocks none, and nor does what the forward leaves out."""
    is_used = sizes.get(zero) is not None or survey.use_of(zero) is not None
    return is_used and "bias" not in zero.name


def _fault(
    survey: Survey, stuck: list[Node], held: list[Node], sizes: dict[Node, float | None]
) -> Fault:
    stuck = sorted(stuck, key=survey.depth_order)
    zeros = [node for node in stuck if node in held]
    cause = "a factor of zero that gets no gradient itself, as when both of LoRA's start at zero, "
    cause += "or a ReLU follows it. Draw one of the factors at random"
    if not zeros:
        after = survey.depth_order(stuck[0])
        frozen = sorted((n for n in held if not n.value.requires_grad), key=survey.depth_order)
        zeros = [node for node in frozen if survey.depth_order(node) >= after] or frozen or held
        cause = "a frozen factor of zero. Let it train, or give it other values"
    paths, first = [node.path for node in stuck], zeros[0]
    text = f"{counted(len(paths), 'tensor')} will never get a gradient: {listing(paths, 3)}; "
    text += f"{first.path} is zero and cannot move"
    is_doomed = not any(sizes.values())
    text += ", and nothing else trains" if is_doomed else ""
    tier, more = Tier.ERROR if is_doomed else Tier.CAUSE, {"tensor": first.path, "paths": paths}
    more |= {"zeros": [node.path for node in zeros]}
    place = survey.place(first) - 0.5
    return Fault("never_trains", tier, holder(first), place, text, cause, 0, 0, first, more)
