"""Finding the config that describes a shortened model.

Names cannot tell an encoder's count from a decoder's, nor a list of layers from another of the same
length. So the constructor tries each reading, and the best is that under which no block changes.
"""

import math
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

from trainprep.core import Node
from trainprep.core._configs import configs_in, first_line
from trainprep.core._settings import Settings, edited, get_dotted, improved
from trainprep.stages._prune import fields
from trainprep.stages._prune.fields import Count
from trainprep.stages._prune.stacks import Stack, Stacks
from trainprep.stages._prune.twins import Comparison, Twin, compare

_MOST_BUILDS = 60


class Trial(NamedTuple):
    settings: Settings
    #: Both None if the constructor raised.
    twin: Twin | None
    found: Comparison | None

    @property
    def faults(self) -> tuple[float, ...]:
        return (math.inf,) if self.found is None else self.found.faults

    @property
    def has_lengths(self) -> bool:
        return self.faults[0] == 0


class Search:
    """With `wary`, a list is left alone unless its name or the constructor speaks for a change."""

    def __init__(self, holder: Node, old: Twin, stacks: Stacks, *, wary: bool) -> None:
        self._holder, self._old, self._wary = holder, old, wary
        self._stacks, self._waiting = Stacks(), list(stacks)
        self.best = Trial({}, old, Comparison())
        #: For each container that no count describes, what is known of the reason.
        self.failed: dict[str, str] = {}
        for path, stack in stacks.items():
            self._waiting.remove(path)
            self._stacks[path] = stack
            self._builds, self._reason = 0, ""
            found = self._best(stack) if old.length(path) == len(stack.names) else None
            if found is not None and found.has_lengths:
                self.best = found
            else:
                self.failed[path] = self._reason
                self._waiting.append(self._stacks.pop(path).path)

    def _best(self, stack: Stack) -> Trial:
        base = self.best.settings
        if base and (shared := self._trial(base)).has_lengths and not any(shared.faults):
            return shared  # one count may serve several containers
        config, best = edited(self._holder.value.config, base), Trial(base, None, None)
        counts = chain(fields.counts(config, stack), fields.other_counts(config, stack))
        for count in counts:
            if best.has_lengths or self._builds >= _MOST_BUILDS:
                break
            best = self._with_count(count, stack, config)
        return best

    def _with_count(self, count: Count, stack: Stack, config: Any) -> Trial:
        options, start = fields.readings(config, count, stack), self.best.settings | count.settings
        likeliest = {name: values[0] for name, values in options.items()}
        doubtful = {
            name: value
            for name, value in likeliest.items()
            if not fields.PER_LAYER.search(name) and value != get_dotted(config, name)
        }
        sure = {name: value for name, value in likeliest.items() if name not in doubtful}
        best = self._trial(start | (sure if self._wary else likeliest))
        if any(best.faults) and doubtful:
            other = self._trial(start | (likeliest if self._wary else sure))
            best = other if other.faults < best.faults else best
        if best.twin and best.twin.length(self._stacks.moved(stack.path)) == len(stack.names):
            return best  # it counts something else
        best = self._improved(best, options)
        for name, value in doubtful.items():
            if best.has_lengths and not self._wary and name not in best.settings:
                other = self._trial(best.settings | {name: value})
                best = other if other.faults <= best.faults else best
        return best

    def _improved(self, best: Trial, options: dict[str, list[Any]]) -> Trial:
        def moves(trial: Trial) -> Iterator[tuple[str, Any]]:
            yield from ((name, value) for name, values in options.items() for value in values)
            yield from self._rescaled(trial)

        config = self._holder.value.config
        return improved(config, best, moves, self._trial, _MOST_BUILDS - self._builds)

    def _rescaled(self, trial: Trial) -> Iterator[tuple[str, float]]:
        """A factor that comes from the count, as in `scale / sqrt(layers)`, can be made up for."""
        settings = trial.found.settings if trial.found else []
        ratios = {s.old / s.new for s in settings if type(s.old) is type(s.new) is float and s.new}
        for prefix, config in configs_in(self._holder.value.config) if len(ratios) == 1 else ():
            for name, value in fields.fields_of(config).items():
                if type(value) in (int, float) and ("scal" in name or "multiplier" in name):
                    yield prefix + name, value * min(ratios)

    def _trial(self, settings: Settings) -> Trial:
        self._builds += 1
        try:
            twin = Twin(self._holder, edited(self._holder.value.config, settings))
        except Exception as error:
            self._reason = self._reason or f"The constructor says: {first_line(error)}."
            return Trial(settings, None, None)
        found = compare(self._old, twin, self._stacks, self._waiting)
        if found.lengths and self._stacks.keys().isdisjoint(found.lengths):
            self._reason = f"Its count is also that of {', '.join(map(repr, found.lengths))}."
        return Trial(settings, twin, found)
