"""Making a transformers config describe the narrowed model.

Names cannot tell an encoder's width from a decoder's, so the constructor tries each value.
"""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from trainprep._protocol import Finding, finding
from trainprep.core import Node, Tree
from trainprep.core._errors import listing
from trainprep.core._walk import join
from trainprep.stages._narrow.plan import SizeEdit
from trainprep.stages._narrow.proof import Prover
from trainprep.stages._narrow.sizes import Guess
from trainprep.stages._narrow.surgery import set_dotted

#: New values by dotted attribute, starting with `config`.
Values = dict[str, Any]
_MOST_BUILDS = 32


def with_true_config(prover: Prover) -> tuple[list[SizeEdit], list[Finding]]:
    """The edits of the sizes, with those of each config that can describe the narrowed model."""
    proved, findings = prover.proved, []
    if proved.sizes is None:
        return [], []
    edits = proved.sizes.edits(proved.settings)
    for holder in dict.fromkeys(guess.node for guess in proved.sizes.config_guesses):
        guesses = [guess for guess in proved.sizes.config_guesses if guess.node is holder]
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
                "the same widths in every block, and heads that fill the residual width: narrow "
                "all blocks alike, and `heads` and `stream` only together."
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


class _Search:
    def __init__(self, holder: Node, wanted: dict[str, torch.Size]) -> None:
        self._holder, self._wanted, self._builds = holder, wanted, 0
        #: Why the best values do not describe the model; or else the model that they construct.
        self.fault = ""
        self.built: nn.Module | None = None
        self._before = _shapes(holder.value)

    def best(self, guesses: list[Guess]) -> Values | None:
        """None if the config does not construct the model, even as it was before."""
        values = {guess.attribute: guess.likeliest for guess in guesses}
        wrong, fault = self._errors(values)
        if not wrong:
            return values
        unchanged = self._built({})
        if not isinstance(unchanged, nn.Module):
            return None
        # What an earlier stage changed is not for this one to mend.
        stale = {p for p, shape in _shapes(unchanged).items() if self._before.get(p) != shape}
        self._wanted = {path: shape for path, shape in self._wanted.items() if path not in stale}
        wrong, fault = self._errors(values)
        if (plain := self._errors({}))[0] < wrong:
            values, (wrong, _), refusal = {}, plain, fault
            fault = refusal if wrong else ""
        improved = True
        while wrong and improved:
            improved = False
            for guess in guesses:
                for option in guess.options:
                    is_new = option != values.get(guess.attribute, guess.old)
                    if wrong and is_new and self._builds < _MOST_BUILDS:
                        found = self._errors(trial := values | {guess.attribute: option})
                        if found[0] < wrong:
                            values, (wrong, _), improved = trial, found, True
        self.fault = fault if wrong else ""
        return values

    def _errors(self, values: Values) -> tuple[float, str]:
        """How many axes come out wrong, and that in words."""
        built = self._built(values)
        if not isinstance(built, nn.Module):
            return float("inf"), f"the constructor refuses these sizes ({built})"
        shapes = _shapes(built)
        wrong = {
            path: sum(a != b for a, b in zip(shape, shapes[path], strict=False))
            for path, shape in self._wanted.items()
            if shapes.get(path, shape) != shape
        }
        self.built = None if wrong else built
        names = listing((join(self._holder.path, path) for path in wrong), 2)
        return sum(wrong.values()), f"it has no number that gives {names} their new shapes"

    def _built(self, values: Values) -> nn.Module | str:
        self._builds += 1
        edited = SimpleNamespace(config=copy.deepcopy(self._holder.value.config))
        for attribute, value in values.items():
            set_dotted(edited, attribute, value)
        try:
            with _weightless():
                getattr(edited.config, "validate", lambda: None)()
                return type(self._holder.value)(edited.config)  # type: ignore[no-any-return]
        except Exception as error:
            return " ".join(str(error.__cause__ or error).split())[:200].rstrip(".")


@contextmanager
def _weightless() -> Iterator[None]:
    with torch.device("meta"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    tensors = (node for node in Tree(module).tensors if node.registered)
    return {n.path: n.value.shape for n in tensors if not nn.parameter.is_lazy(n.value)}
