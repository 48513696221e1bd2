"""`feed_only`: proving that the feeds alone will do, whatever the size of the original's inputs."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from trainprep.core import Batch, RecipeError, TrainprepError
from trainprep.core._cut.arguments import TENSOR, dtype_name, positional_names
from trainprep.core._cut.spec import Cut
from trainprep.core._errors import listing, problem
from trainprep.core._values import map_tensors, tensors_in
from trainprep.stages._prune.cutter import Cutter, Draft
from trainprep.stages._prune.recording import Recording, named_inputs
from trainprep.stages._prune.report import bypass

#: An axis of an input tensor: the argument's name, the tensor's place in it, and the axis.
Axis = tuple[str, int, int]
_USE_FEED = (
    "Leave `feed_only` out and call `model(..., feed={...})`, where an input that gives only its "
    "shape may be a meta tensor."
)


def make_feed_only(cutter: Cutter, draft: Draft) -> None:
    """Turn the draft into a cut that takes nothing but its feeds, or refuse."""
    if earlier := [name for name, needed in draft.cut["earlier"].items() if needed]:
        text = f"the earlier cut's feed {earlier[0]!r} is still needed."
        _refuse(cutter, text, "Feed it here too.")
    if needed := draft.needed_inputs:
        text = f"the values of the input {listing(map(repr, needed))} are still needed."
        _refuse(cutter, text, *(bypass(cutter, draft, name) for name in needed), _USE_FEED)
    varied = _Variation(cutter)
    if varied.seen is cutter.seen[0]:
        text = "the original takes no other batch size or input size, so there is no telling"
        _refuse(cutter, f"{text} whether {listing(map(repr, varied.inputs))} is needed.", _USE_FEED)
    varied.describe(draft.cut)
    seen = [varied.seen]
    if len(cutter.seen) > 1 and (in_training := varied.run(varied.batch, training=True)):
        seen.append(in_training)
    if found := cutter.mismatch(draft, varied.batch, seen):
        names = listing(map(repr, varied.suspects()))
        text = f"the shape of the input {names} is still needed."
        _refuse(cutter, text, f"Without it, at another size, {found}.", _USE_FEED)


def _refuse(cutter: Cutter, text: str, *hints: str) -> NoReturn:
    raise RecipeError(problem(f"{cutter.key}.feed_only", text, *hints))


class _Variation:
    """Resizes the example along every axis that the original lets change, one after the other."""

    def __init__(self, cutter: Cutter) -> None:
        self.cutter, self.batch, self.seen = cutter, cutter.batch, cutter.seen[0]
        self.inputs = named_inputs(cutter.model, cutter.batch)
        self.sizes = {
            (name, place, axis): size
            for name, value in self.inputs.items()
            for place, tensor in enumerate(tensors_in(value))
            for axis, size in enumerate(tensor.shape)
        }
        #: For each axis that was resized, the feed and axis that kept its size, if one did.
        self.follows: dict[Axis, list[int] | None] = {}
        for axes in self._groups():
            if axes := [axis for axis in axes if axis not in self.follows]:
                self._resize(axes)
        self._lengthen_lists()

    def _groups(self) -> Iterator[list[Axis]]:
        """Axes that must change together: equal ones in the same place, then all equal ones."""
        for number, size in dict.fromkeys((axis[2], size) for axis, size in self.sizes.items()):
            yield [axis for axis, its in self.sizes.items() if (axis[2], its) == (number, size)]
        for size in dict.fromkeys(self.sizes.values()):
            if len({axis[2] for axis, its in self.sizes.items() if its == size}) > 1:
                yield [axis for axis, its in self.sizes.items() if its == size]

    def run(self, batch: Batch, training: bool) -> Recording | None:
        try:
            seen = self.cutter.record(batch, training)
        except TrainprepError:
            return None
        return seen if seen.fetched and seen.fed.keys() == self.seen.fed.keys() else None

    def _fed(self, seen: Recording) -> list[torch.Size]:
        return [seen.fed[value.key].shape for value in self.cutter.feeds]

    def _resize(self, axes: list[Axis]) -> None:
        old, before = self.sizes[axes[0]], self._fed(self.seen)
        # An odd size shows up padding; a multiple suits networks that need one.
        for new in dict.fromkeys(n for n in (old // 2 | 1, old // 2, old * 2) if 1 < n != old):
            batch = self._resized(axes, new)
            if (seen := self.run(batch, self.seen.training)) is None:
                continue
            self.batch, self.seen, after = batch, seen, self._fed(seen)
            same = (
                [feed, axis]
                for feed, (was, now) in enumerate(zip(before, after, strict=True))
                for axis, sizes in enumerate(zip(was, now, strict=False))
                if sizes == (old, new)
            )
            self.follows |= dict.fromkeys(axes, next(same, None))
            if after != before:
                return

    def _resized(self, axes: list[Axis], size: int) -> Batch:
        new: dict[int, Tensor] = {}
        inputs = named_inputs(self.cutter.model, self.batch)
        for name, place, axis in axes:
            old = tensors_in(inputs[name])[place]
            index = torch.arange(size, device=old.device) % max(old.shape[axis], 1)
            new[id(old)] = new.get(id(old), old).index_select(axis, index)
        call = (self.batch.args, self.batch.kwargs)
        args, kwargs = map_tensors(lambda tensor: new.get(id(tensor), tensor), call)
        return replace(self.batch, args=args, kwargs=kwargs)

    def _lengthen_lists(self) -> None:
        """A batch may be a list of samples."""

        def longer(value: Any) -> Any:
            return [*value, value[0]] if isinstance(value, list) and tensors_in(value) else value

        args, kwargs = self.batch.args, self.batch.kwargs
        if any(longer(value) is not value for value in (*args, *kwargs.values())):
            kwargs = {name: longer(value) for name, value in kwargs.items()}
            batch = replace(self.batch, args=tuple(map(longer, args)), kwargs=kwargs)
            if (seen := self.run(batch, self.seen.training)) is not None:
                self.batch, self.seen = batch, seen

    def suspects(self) -> list[str]:
        unknown = [axis[0] for axis, follows in self.follows.items() if follows is None]
        return list(dict.fromkeys(unknown or self.inputs))

    def describe(self, cut: Cut) -> None:
        """Add to `cut` how to call the original forward, and which features it may be given."""
        for feed, (spec, now) in enumerate(zip(cut["feeds"], self._fed(self.seen), strict=True)):
            sizes = zip(spec["shape"], now, strict=False)
            spec["sizes"] = [old if type(new) is int and old == new else None for old, new in sizes]
            origins = {
                at[1]: list(axis) for axis, at in self.follows.items() if at and at[0] == feed
            }
            spec["follows"] = [origins.get(axis) for axis in range(len(spec["shape"]))]
        batch, floats = self.cutter.batch, cut["feeds"][0]["dtype"]
        names = positional_names(self.cutter.model.forward, len(batch.args) + len(batch.kwargs))
        kwargs = {k: v for k, v in batch.kwargs.items() if k != "feed" or not cut["earlier"]}
        cut["call"] = {
            "args": [self._outline(n, v, floats) for n, v in zip(names, batch.args, strict=False)],
            "kwargs": {name: self._outline(name, value, floats) for name, value in kwargs.items()},
        }
        cut["arguments"] = names

    def _outline(self, name: str, whole: Any, floats: str) -> Any:
        places = iter(range(len(tensors_in(whole))))

        def outlined(value: Any) -> Any:
            if isinstance(value, Tensor):
                place, dtype = next(places), dtype_name(value.dtype)
                return {
                    TENSOR: name,
                    "shape": list(value.shape),
                    # None: that of the features, which follows the model's through `.to()`.
                    "dtype": None if dtype == floats and value.is_floating_point() else dtype,
                    "follows": [self.follows.get((name, place, a)) for a in range(value.ndim)],
                }
            if type(value) in (list, tuple):
                return list(map(outlined, value))
            if isinstance(value, dict) and all(isinstance(key, str) for key in value):
                return {key: outlined(item) for key, item in value.items()}
            if value is not None and not isinstance(value, (bool, int, float, str)):
                text = f"the input {name!r} holds a {type(value).__name__}, which cannot be stored."
                _refuse(self.cutter, text, _USE_FEED)
            return value

        return outlined(whole)
