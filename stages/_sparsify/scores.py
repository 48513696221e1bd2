"""Scoring a weight's values, and finding the lowest. One weight's scores exist at a time."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from trainprep.stages._sparsify.plan import Ranking

_HALF = 16
# Among inputs that were always zero, the smaller weights go first.
_FLOOR = 1e-12


def scores_of(weight: Tensor, ranking: Ranking) -> Tensor:
    """Each value's magnitude, times the root mean square of its inputs where those are known."""
    scores = weight.detach().float().abs()
    if not ranking.regions:
        return scores
    squares = torch.empty_strided(weight.shape, ranking.stride, dtype=torch.float32, device="cpu")
    squares.fill_(-1)
    means = []
    for region in ranking.regions:
        values = torch.tensor(region.squares, dtype=torch.float32, device="cpu")
        view = squares.as_strided(region.shape, region.stride, region.offset)
        view.clamp_(min=0).add_(values.view(region.squares_shape))
        means.append(float(values.mean()))
    typical = sum(means) / len(means) or 1.0
    squares.masked_fill_(squares < 0, typical)  # an expert that got no token
    return scores.mul_(squares.clamp_(min=typical * _FLOOR).sqrt_().to(scores.device))


def _arranged(tensor: Tensor, ranking: Ranking) -> Tensor:
    """A view with the axes: stack, outputs, the kernel's, inputs."""
    layout = ranking.layout
    tensor = layout.arranged(tensor)
    tensor = tensor if layout.stacked else tensor[None]
    return tensor.movedim(1 if layout.transposed else 2, -1)


def group_size(ranking: Ranking) -> int:
    if isinstance(ranking.groups, int):
        return ranking.groups
    layout = ranking.layout
    size = math.prod(layout.shape if ranking.groups == "tensor" else layout.single)
    return size // layout.outputs if ranking.groups == "row" else size


def dropped(weight: Tensor, ranking: Ranking) -> Tensor:
    """A mask of the values that become zero."""
    scores = scores_of(weight, ranking)
    mask = torch.zeros_like(scores, dtype=torch.bool)
    if ranking.count:
        arranged = _arranged(scores, ranking)
        lowest = _lowest(arranged.reshape(-1, group_size(ranking)), ranking.count)
        _arranged(mask, ranking).copy_(lowest.view(arranged.shape))
    return mask


def _lowest(groups: Tensor, count: int) -> Tensor:
    """Just `count` in each group. Of equal scores the first go, so that all ranks agree."""
    limit = groups.cpu().kthvalue(count, dim=1, keepdim=True).values.to(groups.device)
    lowest = groups <= limit
    if int(lowest.count_nonzero()) == count * len(groups):
        return lowest
    below, ties = groups < limit, groups == limit
    return below | (ties & (ties.cumsum(1) <= count - below.sum(1, keepdim=True)))


def shared_out(scores: Callable[[], Iterator[Tensor]], count: int) -> list[int]:
    """How many of the `count` lowest of all scores each tensor has.

    Floats that are not negative sort as their bits do. So two histograms, of the upper half of the
    bits and then of the lower, find the limit exactly, with no list of all scores.
    """

    def bits() -> Iterator[Tensor]:
        return (each.flatten().view(torch.int32).cpu() for each in scores())

    def bin_of(halves: Iterator[Tensor], rank: int) -> tuple[int, int]:
        counts = torch.zeros(1 << _HALF, dtype=torch.long, device="cpu")
        for half in halves:
            counts += half.bincount(minlength=len(counts))
        at = int((counts.cumsum(0) < rank).sum())
        return at, rank - int(counts[:at].sum())

    upper, rank = bin_of((each >> _HALF for each in bits()), count)
    lower, ties = bin_of((each[each >> _HALF == upper] % (1 << _HALF) for each in bits()), rank)
    limit, shares = upper << _HALF | lower, []
    for each in bits():
        taken = min(ties, int((each == limit).count_nonzero()))
        ties -= taken
        shares.append(int((each < limit).count_nonzero()) + taken)
    return shares
