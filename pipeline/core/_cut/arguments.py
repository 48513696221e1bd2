"""The arguments of a cut model: inputs by name, and feeds."""

import inspect
import keyword
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainprep.core._cut.placeholder import CutError, placeholder_of
from trainprep.core._cut.shapes import contiguous
from trainprep.core._errors import did_you_mean, problem

#: In a stored call of the original model, the key of a mapping that stands for a tensor.
TENSOR = "$tensor"


@dataclass(frozen=True)
class Drawn:
    """In a batch, stands for a fed value that nobody has: random numbers of the right shape."""

    seed: int
    mean: float = 0.0
    std: float = 1.0
    low: float | None = None
    high: float | None = None

    def draw(self, size: Any, dtype: torch.dtype, device: Any) -> Tensor:
        generator = torch.Generator().manual_seed(self.seed)
        values = torch.randn(size, generator=generator, device="cpu") * self.std + self.mean
        if self.low is not None:
            values = values.clamp(self.low, self.high)
        return (values if dtype.is_floating_point else values.round()).to(device, dtype)


def positional_names(forward: Callable[..., Any], count: int) -> list[str]:
    """The names under which `forward` takes its first `count` positional arguments."""
    parameters = inspect.signature(forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*names[:count], *(f"args.{index}" for index in range(count - len(names)))]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def checked_feeds(given: Any, names: list[str], others: list[str], usage: str) -> dict[str, Any]:
    """`given`, if it maps each of `names`, and nothing but those and `others`, to a value."""
    if not isinstance(given, Mapping):
        got = "no feed" if given is None else f"a {type(given).__name__} as `feed`"
        raise CutError(problem("", f"this model was cut at a feed, and got {got}.", usage))
    for name in given:
        if name not in names and name not in others:
            hint = did_you_mean(str(name), names)
            raise CutError(problem("", f"this model has no feed {name!r}.", hint, usage))
    for name in names:
        if name not in given:
            raise CutError(problem("", f"the feed {name!r} is missing.", usage))
    return dict(given)


def feeds_only(args: Any, kwargs: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """The feeds of a call that has no other arguments: in order, by name, or as one mapping."""
    usage = f"It takes only its feeds: model({', '.join(names)})."
    if len(args) > len(names):
        raise CutError(problem("", f"this model got {len(args)} arguments.", usage))
    if len(args) == 1 and isinstance(args[0], Mapping) and names[0] in args[0]:
        args, kwargs = (), {**args[0], **kwargs}
    spelled = {argument_name(name): name for name in names}
    given = dict(zip(names, args, strict=False))
    for key, value in kwargs.items():
        is_mapping = key == "feed" and key not in names and isinstance(value, Mapping)
        given.update(value if is_mapping else {spelled.get(key, key): value})
    return checked_feeds(given, names, [], usage)


def argument_name(name: str) -> str:
    """A feed's name as a Python identifier."""
    word = "".join(letter if letter.isalnum() else "_" for letter in name)
    return word if word.isidentifier() and not keyword.iskeyword(word) else f"_{word}"


def stand_in_call(template: Any, feeds: list[Tensor]) -> Any:
    """The original arguments as placeholders, sized after the feeds wherever they follow them."""
    if isinstance(template, list):
        return [stand_in_call(item, feeds) for item in template]
    if not isinstance(template, dict):
        return template
    if TENSOR not in template:
        return {key: stand_in_call(item, feeds) for key, item in template.items()}
    size = [
        length if follows is None else feeds[follows[0]].shape[follows[1]]
        for length, follows in zip(template["shape"], template["follows"], strict=True)
    ]
    dtype = feeds[0].dtype if template["dtype"] is None else getattr(torch, template["dtype"])
    origin = f"the input {template[TENSOR]!r}, which `feed_only` took away"
    return placeholder_of(contiguous(size, dtype), feeds[0].device, origin)


def fits(shape: Any, sizes: list[int | None]) -> bool:
    """Whether `shape` has these sizes, where None is any."""
    pairs = zip(shape, sizes, strict=False)
    return len(shape) == len(sizes) and all(size is None or size == got for got, size in pairs)
