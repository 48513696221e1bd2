"""Trying the adapters on the example batch, before the model is changed for good."""

import functools
from bisect import bisect_left
from typing import Any

import torch
from torch import nn

from trainprep._protocol import Context
from trainprep.core import FunctionCall, Listener, ModuleCall, RecipeError, Tree, probe, trace
from trainprep.core._errors import problem
from trainprep.core._trace.compare import difference
from trainprep.core._trace.fake import fake_forward
from trainprep.core._values import copied, tensors_in
from trainprep.stages._lora.injection import inject, undone
from trainprep.stages._lora.plan import LoraPlan

#: DoRA divides a weight by its norm and multiplies it back, and fused kernels give way to plain.
_ROUNDING, _HALF_ROUNDING = 1e-3, 0.1


class _Uses(Listener):
    """The layers that are called, and those whose weight is computed with, by any module."""

    def __init__(self) -> None:
        self.called: set[nn.Module] = set()
        self._used: set[nn.Module] = set()
        self._owners: dict[int, list[nn.Module]] = {}

    def watch(self, model: nn.Module) -> None:
        weights = (node for node in Tree(model).parameters if node.name == "weight")
        self._owners = {id(n.value): [layer.value for layer, _ in n.links] for n in weights}

    def enter_module(self, call: ModuleCall) -> None:
        self.called.add(call.module)

    def leave_function(self, call: FunctionCall) -> None:
        for tensor in tensors_in((call.args, call.kwargs)):
            if (owners := self._owners.get(id(tensor))) and tensors_in(call.output):
                self._used.update(owners)

    @property
    def bypassed(self) -> set[nn.Module]:
        return self._used - self.called


class Trial:
    """Runs the model as it is. Without a batch on which it runs, `unknown` says so."""

    def __init__(self, model: nn.Module, context: Context, key: str) -> None:
        self._model, self._context, self._key = model, context, key
        self.unknown: str | None = None
        uses = _Uses()
        try:
            self._expected = self._outputs(uses)
        except RecipeError:
            self.unknown = (
                "whether the forward calls the adapted layers, as there is no batch in `inputs` or "
                "`data` on which it runs."
            )
        #: The layers whose weight the forward uses without calling them.
        self.bypassed = uses.bypassed

    def _outputs(self, uses: _Uses) -> Any:
        model, batch = self._model, self._context.example(self._model, self._key)
        if self._context.weightless:
            with fake_forward(model) as fake, torch.no_grad():
                uses.watch(model)
                with trace(model, uses):
                    return batch.map(fake).run(model.eval())
        uses.watch(model)
        with probe(model, training=False), trace(model, uses), torch.no_grad():
            return copied(batch.run(model))

    def rehearse(self, plan: LoraPlan) -> None:
        """Raise RecipeError if PEFT refuses a layer, or if the model's outputs would change."""
        if (failure := self._failure(plan)) is None:
            return

        @functools.cache
        def failure_up_to(at: int) -> tuple[str, str] | None:
            changes = plan.changes[: at + 1]
            return self._failure(plan.model_copy(update={"changes": changes, "tokens": {}}))

        # A failure seldom says which layer caused it, so that is found by halving.
        at = bisect_left(range(len(plan.changes)), True, key=lambda at: bool(failure_up_to(at)))
        if at == len(plan.changes):
            text, cause = failure
            hint = "Train their tables in full with `train`."
            raise RecipeError(problem(self._key, f"{text} the added tokens.", cause, hint))
        change, (text, cause) = plan.changes[at], failure_up_to(at) or failure
        kind = type(Tree(self._model, tensors=False)[change.path].value).__name__
        key, hint = f"{self._key}.rules.{change.rule}", "Leave such layers out with `exclude`."
        raise RecipeError(problem(key, f"{text} {change.path} ({kind}).", cause, hint))

    def _failure(self, plan: LoraPlan) -> tuple[str, str] | None:
        """What goes wrong, in words that the layer's name completes; and its cause."""
        with undone(self._model):
            try:
                with self._context.computing():
                    inject(self._model, plan, self._key)
            except RecipeError:
                raise
            except Exception as error:
                return "PEFT cannot adapt", _said(error)
            if self.unknown:
                return None
            try:
                outputs = self._outputs(_Uses())
            except RecipeError as error:
                return "the forward fails once PEFT has wrapped", _said(error.__cause__ or error)
        if self._context.weightless:
            return None
        floats = (n.value for n in Tree(self._model).parameters if n.value.is_floating_point())
        tolerance = _HALF_ROUNDING if any(t.itemsize < 4 for t in floats) else _ROUNDING
        if found := difference(outputs, self._expected, tolerance=tolerance):
            cause = f"One output {found}: the layer computes more than PEFT expects of its class."
            return "the model's outputs change once PEFT has wrapped", cause
        return None


def _said(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
