"""Making a transformers config describe the narrowed model.

Names cannot tell an encoder's width from a decoder's, so the constructor tries each value.
"""

from math import inf
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import nn

from trainprep._protocol import Finding, finding
from trainprep.core import Node, Tree
from trainprep.core._configs import constructed, first_line
from trainprep.core._errors import listing
from trainprep.core._settings import Settings, edited, improved
from trainprep.core._walk import join
from trainprep.stages._narrow.plan import SizeEdit
from trainprep.stages._narrow.proof import Prover
from trainprep.stages._narrow.sizes import Guess

_MOST_BUILDS = 24


def with_true_config(prover: Prover) -> tuple[list[SizeEdit], list[Finding]]:
    """The edits of the sizes, with those of each config that can describe the narrowed model."""
    proved, findings = prover.proved, []
    if proved.sizes is None:
        return [], []
    edits = proved.sizes.edits(proved.settings)
    for holder in proved.sizes.configured:
        guesses = [g for g in proved.sizes.config_guesses if g.node is holder and g.may_be_width]
        with prover.sliced(proved):
            wanted = _shapes(holder.value)
        search = _Search(holder, wanted)
        values = search.best(guesses)
        if values is None:
            continue
        trial = [e for e in edits if e.module != holder.path or e.attribute not in values]
        trial += [g.edit(new) for g in guesses if (new := values.get(g.attribute, g.old)) != g.old]
        fault = search.fault
        if trial != edits:
            with prover.sliced(proved):
                if prover.failure(proved, trial, passes=1) is None:
                    edits = _with_sizes_of(search.built, holder, proved.sizes.guesses, trial)
                    edits = edits if edits == trial or not prover.failure(proved, edits) else trial
                else:
                    fault = "the forward computes with a width from the config"
        if fault:
            message = (
                f"no config describes the narrowed model: {fault}. It runs, and `trainprep.load` "
                "opens it, but `from_pretrained` would not give the same model. Most configs need "
                "the same widths in every block, and some tie the heads or the MLPs to the "
                "residual width: narrow all blocks alike, and such units only with `stream`."
            )
            findings.append(finding("config", "warning", holder.path, message))
    return edits, findings


def _with_sizes_of(
    built: nn.Module | None, holder: Node, guesses: list[Guess], edits: list[SizeEdit]
) -> list[SizeEdit]:
    """A constructor knows better than a guess what each module's numbers mean."""
    if built is None:
        return edits
    twins = Tree(built, prefix=holder.path, tensors=False)
    by_place = {(edit.module, edit.attribute): edit for edit in edits}
    for guess in guesses:
        twin, place = twins.get(guess.node.path), (guess.node.path, guess.attribute)
        value = None if twin is None else vars(twin.value).get(guess.attribute)
        if type(value) is int and value in guess.options:
            by_place[place] = guess.edit(value)
    return [edit for edit in by_place.values() if edit.new != edit.old]


class _Tried(NamedTuple):
    #: By dotted attribute of the model, starting with `config`.
    settings: Settings
    #: How many axes the constructor gets wrong with them, and that in words.
    wrong: float
    fault: str

    @property
    def faults(self) -> tuple[float]:
        return (self.wrong,)


class _Search:
    def __init__(self, holder: Node, wanted: dict[str, torch.Size]) -> None:
        self._holder, self._wanted, self._size = holder, wanted, len(wanted)
        #: Why the best values do not describe the model; or else the model that they construct.
        self.fault = ""
        self.built: nn.Module | None = None
        self._before = _shapes(holder.value)

    def best(self, guesses: list[Guess]) -> Settings | None:
        """None if the config does not construct the model, even as it was before."""
        values = {g.attribute: g.likeliest for g in guesses if g.likeliest != g.old}
        if not (first := self._tried(values)).wrong:
            return values
        unchanged = self._built({})
        if not isinstance(unchanged, nn.Module):
            return None
        # What an earlier stage changed is not for this one to mend.
        shapes = _shapes(unchanged)
        self._wanted = {p: s for p, s in self._wanted.items() if shapes.get(p) == self._before[p]}
        self._size = len(shapes)
        best = self._improved(self._tried(values), guesses)
        if best.wrong:
            best = min(best, self._improved(self._tried({}), guesses), key=lambda each: each.wrong)
        if best.wrong:
            self.built, self.fault = None, first.fault if first.wrong == inf else best.fault
        old = {guess.attribute: guess.old for guess in guesses}
        return {name: value for name, value in best.settings.items() if value != old[name]}

    def _improved(self, best: _Tried, guesses: list[Guess]) -> _Tried:
        unset_first = sorted(guesses, key=lambda guess: guess.old is not None)
        moves = [(guess.attribute, option) for guess in unset_first for option in guess.options]
        return improved(self._holder.value, best, lambda _: moves, self._tried, _MOST_BUILDS)

    def _tried(self, values: Settings) -> _Tried:
        built = self._built(values)
        if not isinstance(built, nn.Module):
            return _Tried(values, inf, f"the constructor refuses these sizes ({built})")
        shapes = _shapes(built)
        if len(shapes) != self._size or not shapes.keys() >= self._wanted.keys():
            return _Tried(values, inf, "the constructor builds other layers with these sizes")
        wrong = {
            path: sum(a != b for a, b in zip(shape, shapes[path], strict=False))
            for path, shape in self._wanted.items()
            if shapes[path] != shape
        }
        self.built = built
        names = listing((join(self._holder.path, path) for path in wrong), 2)
        return _Tried(
            values, sum(wrong.values()), f"none of its numbers gives {names} the new shape"
        )

    def _built(self, values: Settings) -> nn.Module | str:
        try:
            config = edited(SimpleNamespace(config=self._holder.value.config), values).config
            getattr(config, "validate", lambda: None)()
            return constructed(type(self._holder.value), config)
        except Exception as error:
            return first_line(error)


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    tensors = (node for node in Tree(module).tensors if node.registered)
    return {n.path: n.value.shape for n in tensors if not nn.parameter.is_lazy(n.value)}
