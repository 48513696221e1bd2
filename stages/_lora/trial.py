"""Trying the adapters on the example batch, before the model is changed for good."""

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
    """The layers that are called, and the weights that other modules compute with."""

    def __init__(self) -> None:
        self.called: set[nn.Module] = set()
        self._borrowed: set[nn.Module] = set()
        self._owners: dict[int, list[nn.Module]] = {}

    def watch(self, model: nn.Module) -> None:
        weights = (node for node in Tree(model).parameters if node.name == "weight")
        self._owners = {id(n.value): [layer.value for layer, _ in n.links] for n in weights}

    def enter_module(self, call: ModuleCall) -> None:
        self.called.add(call.module)

    def leave_function(self, call: FunctionCall) -> None:
        for tensor in tensors_in((call.args, call.kwargs)):
            owners = self._owners.get(id(tensor), ())
            if owners and call.parent and call.parent.module not in owners:
                self._borrowed.update(owners if tensors_in(call.output) else ())

    @property
    def bypassed(self) -> set[nn.Module]:
        return self._borrowed - self.called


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
        if self._context.dry:
            with fake_forward(model) as fake, torch.no_grad():
                uses.watch(model)
                with trace(model, uses):
                    return batch.map(fake).run(model.eval())
        uses.watch(model)
        with probe(model, training=False), trace(model, uses), torch.no_grad():
            return copied(batch.run(model))

    def rehearse(self, plan: LoraPlan) -> None:
        """Raise RecipeError if PEFT refuses a layer, or if the model's outputs would change."""
        hint = "Leave the layers that cause it out with `exclude`."
        with undone(self._model):
            try:
                inject(self._model, plan, self._key)
            except RecipeError:
                raise
            except Exception as error:
                raise RecipeError(self._refusal(plan, error, hint)) from error
            if self.unknown:
                return
            try:
                outputs = self._outputs(_Uses())
            except RecipeError as error:
                text = "the forward fails once PEFT's layers have taken the place of the model's."
                cause = error.__cause__ or error
                said = f"{type(cause).__name__}: {cause}".splitlines()[0]
                raise RecipeError(problem(self._key, text, said, hint)) from error
        if self._context.dry:
            return
        floats = (n.value for n in Tree(self._model).parameters if n.value.is_floating_point())
        tolerance = _HALF_ROUNDING if any(t.itemsize < 4 for t in floats) else _ROUNDING
        if found := difference(outputs, self._expected, tolerance=tolerance):
            text = f"the adapters would change the model's outputs, of which one {found}."
            reason = "A selected layer computes more than PEFT expects of its class."
            raise RecipeError(problem(self._key, text, reason, hint))

    def _refusal(self, plan: LoraPlan, error: Exception, hint: str) -> str:
        """PEFT goes through the layers in order, so the first one that it has left is the cause."""
        tree, said = Tree(self._model, tensors=False), f"{type(error).__name__}: {error}"
        left = (c for c in plan.changes if tree.get(f"{c.path}.base_layer") is None)
        if (change := next(left, None)) is None:
            return problem(self._key, "PEFT cannot adapt the model.", said.splitlines()[0])
        text = f"PEFT cannot adapt {change.path} ({type(tree[change.path].value).__name__})."
        return problem(f"{self._key}.rules.{change.rule}", text, said.splitlines()[0], hint)
