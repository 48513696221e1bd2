"""Planning a cut: record the original, work out what it needs, and try the result."""

import inspect
import itertools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from trainprep._protocol import Context
from trainprep.core import Batch, RecipeError, Tree, select_layers
from trainprep.core._cut.arguments import dtype_name
from trainprep.core._cut.runtime import open_feeds
from trainprep.core._cut.spec import Cut, Feed, Fetch
from trainprep.core._errors import Problems, problem
from trainprep.core._trace.fake import needs_values
from trainprep.stages._prune.analysis import KeepSet, KeepSolver, Verdict, verdict
from trainprep.stages._prune.compare import disagreement
from trainprep.stages._prune.options import PruneOptions
from trainprep.stages._prune.recorder import record
from trainprep.stages._prune.recording import Recording, Request, Sources, named_inputs, union
from trainprep.stages._prune.values import check_calls, resolved

#: How often a train-mode forward is recorded while layer drop keeps skipping a named value.
_ATTEMPTS = 4


@dataclass
class Draft:
    """One way to make the cut."""

    kept: KeepSet
    verdict: Verdict
    cut: Cut
    needed_inputs: list[str]


class Cutter:
    """Call `observe`, then `accepted`. The model is as it was after each."""

    def __init__(
        self, model: nn.Module, options: PruneOptions, context: Context, name: str
    ) -> None:
        self.model, self.options, self.dry, self.name = model, options, context.weightless, name
        self.key, self.tree = f"stages.{name}", Tree(model)
        problems, keep = Problems(), set[str]()
        self.fetches = resolved(self.tree, options.fetch, f"{self.key}.fetch", problems)
        self.feeds = resolved(self.tree, options.feed, f"{self.key}.feed", problems)
        for rule in options.keep:
            with problems.collect():
                layers = select_layers(self.tree, rule.selector, f"{self.key}.keep")
                keep.update(node.path for node in layers)
        self._check_model(problems)
        with problems.collect():
            self.batch = self._without_feeds(context.example(model, self.key))
        problems.raise_any()
        fetches, feeds = (frozenset(v.key for v in each) for each in (self.fetches, self.feeds))
        self.sources = Sources(self.tree, named_inputs(model, self.batch), feeds)
        self.request = Request(self.sources, fetches, frozenset(keep), options.unseen == "drop")
        #: The recordings of the modes that compute a fetched value.
        self.seen: list[Recording] = []

    def _check_model(self, problems: Problems) -> None:
        name = type(self.model).__name__
        if isinstance(self.model, torch.jit.ScriptModule):
            text = "cannot cut a TorchScript model, whose layers cannot be observed."
            raise RecipeError(problem(self.key, text, "Cut the Python model."))
        own = inspect.signature(type(self.model).forward).parameters
        if self.feeds and not self.options.feed_only and "feed" in own:
            text = f"{name}.forward has an argument `feed` of its own."
            problems.add(f"{self.key}.feed", text, "Rename it, or use `feed_only: true`.")
        for place, value in enumerate(self.feeds):
            if any(other.key == value.key for other in self.feeds[:place]):
                problems.add(value.where, f"{value.written!r} is fed twice.")

    def _without_feeds(self, batch: Batch) -> Batch:
        """The batch may come from data that is meant for the cut model."""
        given = batch.kwargs.get("feed")
        if not self.feeds or not isinstance(given, dict) or open_feeds(self.model):
            return batch
        kwargs = {name: value for name, value in batch.kwargs.items() if name != "feed"}
        return replace(batch, kwargs=kwargs)

    def record(self, batch: Batch, training: bool, seed: int = 0) -> Recording:
        return record(self.model, batch, self.request, training, self.dry, seed)

    def observe(self) -> None:
        """Record both modes, and check the named values against what ran."""
        seen = [self._record_example(False), self._record_example(True)]
        for seed in range(1, _ATTEMPTS):
            if {*seen[0].fetched, *seen[0].fed} <= {*seen[1].fetched, *seen[1].fed}:
                break
            seen[1] = self._record_example(True, seed)
        problems = Problems()
        for value in (*self.fetches, *self.feeds):
            check_calls(self.tree, value, seen, problems)
        problems.raise_any()
        self.seen = [each for each in seen if each.fetched]
        for each in self.seen:
            for value in (value for value in self.feeds if value.key not in each.fed):
                text = f"{value.written!r} does not run in {each.mode} mode."
                problems.add(value.where, text, "Feed a value that both modes compute.")
        problems.raise_any()

    def _record_example(self, training: bool, seed: int = 0) -> Recording:
        try:
            return self.record(self.batch, training, seed)
        except RecipeError as error:
            if needs_values(error) and self.dry:
                raise
            if training:
                hint = "That was in train mode: a cut needs a batch that runs in both modes."
            elif self.options.feed_only and self.batch.key == "data":
                hint = "If `data` holds cached features, describe the original input in `inputs`."
            else:
                raise
            raise RecipeError(*(each.with_hints(hint) for each in error.problems)) from error

    def accepted(self) -> tuple[Draft, str | None]:
        """The leanest draft that agrees with the original; else the first, and how it does not."""
        first = self.draft(skip=True)
        mismatch = self.mismatch(first, self.batch, self.seen)
        if not mismatch:
            return first, None
        skips = (True, False) if first.kept.skipped else (True,)
        # An input may be read in a way that no recording shows.
        lacking = len(first.needed_inputs) < len(self.sources.inputs)
        inputs = (0, self.sources.any_input) if lacking else (0,)
        for given, skip in list(itertools.product(inputs, skips))[1:]:
            draft = self.draft(skip, given)
            if not self.mismatch(draft, self.batch, self.seen):
                return draft, None
        return first, mismatch

    def draft(self, skip: bool, given: int = 0) -> Draft:
        kept = KeepSolver(self.tree, self.request, self.seen, skip).solve(given)
        problems = Problems()
        for value in self.feeds:
            if not self.sources.feeds[value.key] & kept.sources:
                what = "no fetch depends" if self.fetches else "the model's output does not depend"
                hint = "A feed must come before a fetch, and not before another feed that hides it."
                problems.add(value.where, f"{what} on {value.written!r}.", hint)
        problems.raise_any()
        found = verdict(self.tree, self.request, self.seen, kept)
        needed = [name for name, bit in self.sources.inputs.items() if bit & kept.sources]
        return Draft(kept, found, self._cut(kept, found), needed)

    def mismatch(self, draft: Draft, batch: Batch, seen: list[Recording]) -> str | None:
        """How the drafted cut differs from the original on `batch`, if it does."""
        if self.dry:
            return None
        for each in seen:
            if found := disagreement(self.model, batch, draft.cut, draft.needed_inputs, each):
                return f"in {each.mode} mode {found}"
        return None

    def bare_cut(self) -> Cut:
        """The feeds and fetches alone, with nothing dropped."""
        fed = {value.key: value.name for value in self.feeds}
        stops = [list(key) for key in sorted(self.request.fetches)]
        return {
            "name": self.name,
            "fetches": [
                Fetch(name=v.name, path=v.path, call=v.key[1], fed=fed.get(v.key))
                for v in self.fetches
            ],
            "feeds": [Feed(name=v.name, path=v.path, call=v.key[1]) for v in self.feeds],
            "single": getattr(self.options.fetch, "single", False),
            "stops": {"eval": stops, "train": stops},
            "call": None,
            "earlier": {spec["name"]: True for spec in open_feeds(self.model)},
            "overwritten": [],
            "tensors": {},
            "modules": [],
            "skipped": {},
            "skippable": {},
            "listed": [],
        }

    def _cut(self, kept: KeepSet, found: Verdict) -> Cut:
        cut, sources, dropped = self.bare_cut(), self.sources, set(found.tensors)
        for spec in cut["feeds"]:
            self._describe(spec, self.seen[-1].fed[spec["path"], spec["call"]])
        for each in self.seen:
            cut["stops"][each.mode] = self._stops(each)
        for spec in open_feeds(self.model):
            cut["earlier"][spec["name"]] = any(
                call.key == (spec["path"], spec["call"]) and sources.bit_of(call) & bits
                for each, bits in zip(self.seen, kept.bits, strict=True)
                for call in each.calls
            )
        holding = {a.path for n in self.tree.parameters if n not in dropped for a in n.ancestors()}
        written = union(bits for s in self.seen for time, bits in s.writes if time <= s.stop)
        overwritten = written & ~kept.sources
        cut["overwritten"] = [name for name, bit in sources.inputs.items() if bit & overwritten]
        cut["tensors"] = {node.path: self.seen[0].shapes[node.path] for node in found.tensors}
        cut["modules"] = [node.path for node in found.modules]
        cut["skipped"], cut["skippable"] = kept.skipped, kept.skippable
        cut["listed"] = sorted({path for each in self.seen for path in each.listed} - holding)
        return cut

    def _stops(self, seen: Recording) -> list[list[Any]]:
        if not self.fetches:
            return []
        last = seen.awaited[-1]
        return [list(c.key) for c in seen.awaited if c is last or c.key in self.request.fetches]

    def _describe(self, spec: Feed, fed: torch.Tensor) -> None:
        """Note enough of a fed value to draw random ones like it, for the stages that follow."""
        spec["shape"] = [size if type(size) is int else 1 for size in fed.shape]
        spec["dtype"], spec["like"] = dtype_name(fed.dtype), {}
        if not self.dry and fed.numel() > 1 and not fed.is_complex():
            std, mean = torch.std_mean(values := fed.float())
            numbers = {"mean": mean, "std": std, "low": values.min(), "high": values.max()}
            if all(number.isfinite() for number in numbers.values()):
                spec["like"] = {name: float(f"{number:.6g}") for name, number in numbers.items()}
