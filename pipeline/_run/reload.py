"""Whether a config that a stage has edited still describes its model.

A wrong config can have all the right shapes. So the model is constructed anew from the config as it
would be saved, is lent the weights, and must compute the same.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from trainprep._compat.transformers import reopened
from trainprep._protocol import Stage, finding
from trainprep._run.manifest import Record
from trainprep.core._batch import Batch
from trainprep.core._configs import constructed, dummy_batch, first_line, pretrained_parts
from trainprep.core._cut import needs_runtime
from trainprep.core._errors import RecipeError, listing
from trainprep.core._trace.compare import difference
from trainprep.core._trace.probe import placement, probe
from trainprep.core._trace.tracer import Listener, ModuleCall, trace
from trainprep.core._values import copied
from trainprep.core._walk import Node, Tree

#: The findings which say that no config describes the model.
RELOAD_CHECKS = ("reload", "layer_count", "config")
_Shapes = dict[str, torch.Size]


class _Unknown(Exception):
    """The outputs cannot be compared. The argument says why."""


class Reloads:
    """Make it before a structure stage's `apply`, and call `report` after it."""

    def __init__(self, stage: Stage, before: Tree) -> None:
        self._stage, self._model = stage, before.root.value
        parts = (node.value for node in pretrained_parts(before))
        self._before = {part: (copy.deepcopy(part.config), _shapes(part)) for part in parts}

    def report(self, record: Record) -> dict[str, Any]:
        """What to add to the stage's record."""
        told = any(found.get("check") in RELOAD_CHECKS for found in record["findings"])
        if not self._before or told or needs_runtime(self._model):
            return {}
        outcome: dict[str, Any] = {"findings": []}
        for part in filter(self._is_edited, pretrained_parts(Tree(self._model, tensors=False))):
            try:
                fault = self._fault(part)
            except _Unknown as reason:
                outcome["unknown"] = f"Whether the new config gives the same outputs: {reason}."
                continue
            if fault and self._was_described(part.value):
                message = (
                    f"`from_pretrained` would not give this model back: {fault}. It runs as it is, "
                    "and `trainprep.load` opens it, but `save.format=pretrained` refuses it."
                )
                outcome["findings"].append(finding("reload", "warning", part.path, message))
        return outcome

    def _is_edited(self, part: Node) -> bool:
        before = self._before.get(part.value)
        return before is not None and repr(before[0].to_dict()) != repr(part.value.config.to_dict())

    def _was_described(self, part: nn.Module) -> bool:
        """Not if its constructor took more than the config, which is no fault of the stage."""
        config, shapes = self._before[part]
        try:
            return _shapes(constructed(type(part), config)) == shapes
        except Exception:
            return False

    def _fault(self, part: Node) -> str | None:
        model, context = part.value, self._stage.context
        try:
            twin = constructed(type(model), reopened(model.config), buffers=not context.weightless)
        except Exception as error:
            return f"transformers refuses the new config ({first_line(error)})"
        if fault := _misfits(_shapes(twin), _shapes(model)):
            return fault
        if context.dry:
            raise _Unknown("mode=plan runs no forward")
        if context.awaits_shards:
            raise _Unknown("no forward runs before sharding")
        _lend_weights(model, twin)
        outcome: str | RecipeError | None = context.try_forward(lambda: self._compare(part, twin))
        if isinstance(outcome, RecipeError):
            raise _Unknown("there is no batch in `inputs` or `data` on which the model runs")
        return outcome

    def _compare(self, part: Node, twin: nn.Module) -> str | RecipeError | None:
        try:
            batch = self._batch(part)
            expected = eval_outputs(part.value, batch)
        except RecipeError as error:
            return error
        _lend_weights(part.value, twin)  # again, as the model may have been moved for this trial
        return output_fault(twin, batch, expected)

    def _batch(self, part: Node) -> Batch:
        """The arguments that the part gets from the example batch."""
        context, key = self._stage.context, self._stage.key
        arguments = _Arguments(part.value)
        if context.has_batches and part.value is self._model:
            return context.example(self._model, key)
        if context.has_batches:
            with probe(self._model, training=False), trace(self._model, arguments), torch.no_grad():
                context.example(self._model, key).run(self._model)
        if batch := arguments.batch or dummy_batch(part.value):
            return batch
        raise _Unknown(f"no batch in `inputs` or `data` reaches {part.path or 'the model'}")


class _Arguments(Listener):
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.batch: Batch | None = None

    def enter_module(self, call: ModuleCall) -> None:
        if call.module is self._module and self.batch is None:
            self.batch = Batch(call.args, call.kwargs).to()


def eval_outputs(model: nn.Module, batch: Batch) -> Any:
    with probe(model, training=False), torch.no_grad():
        return copied(batch.to().run(model))


def output_fault(reloaded: nn.Module, batch: Batch, expected: Any) -> str | None:
    """How a reloaded model fails to compute what is `expected` of it."""
    try:
        found = difference(eval_outputs(reloaded, batch), expected)
    except RecipeError as error:
        return f"a reload fails on the example batch ({first_line(error)})"
    return found and f"a reload computes other outputs, of which one {found}"


def _shapes(model: nn.Module) -> _Shapes:
    state = model.state_dict(keep_vars=True).items()
    return {k: v.shape for k, v in state if isinstance(v, Tensor) and not nn.parameter.is_lazy(v)}


def _misfits(built: _Shapes, held: _Shapes) -> str:
    kinds = {
        "make up": [key for key in built if key not in held],
        "drop": [key for key in held if key not in built],
        "expect another shape of": [key for key in held if built.get(key, held[key]) != held[key]],
    }
    said = [f"{verb} {listing(keys, 2)}" for verb, keys in kinds.items() if keys]
    return f"a reload would {' and '.join(said)}" if said else ""


def _lend_weights(model: nn.Module, twin: nn.Module) -> None:
    """Nothing is copied. What no file holds stays the twin's own, placed like the model's."""
    twin.requires_grad_(False).load_state_dict(model.state_dict(), strict=False, assign=True)
    own, device = Tree(model), placement(model)[0]
    for node in Tree(twin).tensors:
        like = own.get(node.path)
        if like is not None and like.kind != "module" and not node.value.is_meta:
            node.value.data = node.value.to(like.value.device, like.value.dtype)
        elif node.kind == "buffer" and not node.value.is_meta:
            node.value.data = node.value.to(device)
