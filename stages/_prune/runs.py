"""The forwards by which `remove` learns what blocks do, and checks those that stay."""

import copy
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from trainprep._protocol import Context
from trainprep.core import Batch, Listener, ModuleCall, RecipeError, trace
from trainprep.core._configs import dummy_batch, first_line
from trainprep.core._trace.compare import difference
from trainprep.core._trace.fake import needs_values
from trainprep.core._trace.probe import placement
from trainprep.core._trace.reads import Read, attribute_reads
from trainprep.core._values import copied, map_tensors, tensors_in
from trainprep.stages._prune.scratch import scratch


def stream_of(value: Any) -> Tensor | None:
    """What passes from block to block: the first float tensor of the arguments or the output."""
    return next((tensor for tensor in tensors_in(value) if tensor.is_floating_point()), None)


class Runs:
    """A model, as it is at each moment, and the batch on which it ran before any change."""

    def __init__(self, model: nn.Module, context: Context, key: str) -> None:
        self.model, self.context, self.key = model, context, key
        self.batch = context.example(model, key) if context.has_batches else self._dummy()

    def _dummy(self) -> Batch | None:
        if not self.context.weightless and (batch := dummy_batch(self.model)):
            with suppress(RecipeError):
                self.run(batch)
                return batch
        return None

    def _scratch(self, batch: Batch) -> AbstractContextManager[Batch]:
        return scratch(self.model, batch, training=False, dry=self.context.weightless)

    def run(self, batch: Batch | None, *listeners: Listener) -> bool:
        """Returns false without a batch, and in `mode=plan` if the forward needs values."""
        if batch is None:
            return False
        try:
            with self._scratch(batch) as placed, torch.no_grad(), trace(self.model, *listeners):
                placed.run(self.model)
        except RecipeError as error:
            if self.context.weightless and needs_values(error):
                return False
            raise
        return True

    def may_read(self, module: nn.Module, attribute: str) -> bool:
        """Whether the forward reads it, or that cannot be known. Ask before any change."""
        return self._read is None or (id(module), attribute) in self._read

    @cached_property
    def _read(self) -> Read | None:
        if self.batch is not None:
            with suppress(RecipeError), self._scratch(self.batch) as placed, torch.no_grad():
                with attribute_reads(self.model) as read:
                    placed.run(self.model)
                return read
        return None

    @cached_property
    def _may_generate(self) -> bool:
        takes_tokens = dummy_batch(self.model) is not None and not self.context.weightless
        return takes_tokens and bool(getattr(self.model, "can_generate", bool)())

    def generation_failure(self, **options: Any) -> str | None:
        """Why a language model of transformers cannot generate two tokens."""
        if not self._may_generate:
            return None
        model: Any = self.model
        ids = torch.arange(3, 7, device=placement(model)[0])[None]
        options |= {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False, "num_beams": 1}
        try:
            with scratch(model, Batch(), training=False):
                settings = copy.deepcopy(model.generation_config)
                settings.update(**options, pad_token_id=0, max_length=None, min_length=None)
                model.generate(ids, attention_mask=torch.ones_like(ids), generation_config=settings)
        except Exception as error:
            return first_line(error)
        return None


@dataclass
class Survey(Listener):
    """Finds how the entries of containers hand their values on."""

    #: The container of each entry.
    containers: dict[nn.Module, str]
    has_values: bool
    #: For each entry that ran, whether its output has the shape of its input.
    keeps_shape: dict[nn.Module, bool] = field(default_factory=dict)
    #: For those that change it, from what to what.
    reshapes: dict[nn.Module, str] = field(default_factory=dict)
    #: By container, what an entry gets: the `output` of the one before it, the `sum` of that one's
    #: input and output, or something `else`.
    links: dict[str, set[str]] = field(default_factory=dict)
    #: By container, the other modules that run between two of its entries.
    between: dict[str, set[nn.Module]] = field(default_factory=dict)
    #: By container, those that have run since its latest entry.
    since: dict[str, set[nn.Module]] = field(default_factory=dict)
    _inputs: dict[nn.Module, Tensor | None] = field(default_factory=dict)
    _last: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def enter_module(self, call: ModuleCall) -> None:
        for since in self.since.values():
            since.add(call.module)
        if (container := self.containers.get(call.module)) is None:
            return
        if (since := self.since.pop(container, set())) and call.number == 0:
            self.between.setdefault(container, set()).update(since - {call.module})
        given = self._inputs[call.module] = copied(stream_of((call.args, call.kwargs)))
        last = self._last.pop(container, None)
        if given is not None and last and self.has_values and call.number == 0:
            self.links.setdefault(container, set()).add(_link(given, *last))

    def leave_module(self, call: ModuleCall) -> None:
        if call.module in self.containers:
            given, made = self._inputs.pop(call.module, None), stream_of(call.output)
            self.keeps_shape[call.module] = False
            self.since[self.containers[call.module]] = set()
            if given is not None and made is not None and not given.is_nested:
                self.keeps_shape[call.module] = given.shape == made.shape
                if given.shape != made.shape:
                    self.reshapes[call.module] = f"from {list(given.shape)} to {list(made.shape)}"
                self._last[self.containers[call.module]] = given, made.clone()

    def adds(self, entry: nn.Module) -> bool:
        """Whether the entry is a branch, as in `x = x + block(x)`."""
        return "sum" in self.links.get(self.containers[entry], ())

    def can_skip(self, entry: nn.Module) -> bool:
        """Whether it is clear what the model would compute without the entry."""
        links = self.links.get(self.containers[entry], set()) - {"either"}
        return self.keeps_shape.get(entry, True) and links in (set(), {"output"}, {"sum"})


def _link(given: Tensor, last_input: Tensor, last_output: Tensor) -> str:
    is_output = not difference(given, last_output)
    if last_input.shape == last_output.shape and not difference(given, last_input + last_output):
        return "either" if is_output else "sum"
    return "output" if is_output else "else"


class Survivors(Listener):
    """Notes what the last block that stays in each container computes, as `skipped` do nothing."""

    def __init__(self, survey: Survey, skipped: set[nn.Module]) -> None:
        self._survey, self._skipped = survey, skipped
        self._inputs: dict[nn.Module, list[tuple[Tensor, Tensor]]] = {}
        self.outputs: dict[str, Tensor | None] = {}

    def enter_module(self, call: ModuleCall) -> None:
        if call.module in self._survey.containers:
            torch.default_generator.manual_seed(0)  # some blocks draw in eval mode too
        if call.module in self._skipped:
            given = tensors_in((call.args, call.kwargs))
            self._inputs[call.module] = [(t, t.clone()) for t in given if t.is_floating_point()]

    def leave_module(self, call: ModuleCall) -> None:
        if call.module in self._skipped and call.returned:
            given = self._inputs.pop(call.module)
            if self._survey.adds(call.module):
                call.output = map_tensors(torch.zeros_like, call.output)
            else:
                call.output = map_tensors(lambda made: _passed_on(made, given), call.output)
        elif (container := self._survey.containers.get(call.module)) is not None:
            self.outputs[container] = copied(stream_of(call.output))


def _passed_on(made: Tensor, given: list[tuple[Tensor, Tensor]]) -> Tensor:
    """The input that an output takes the place of. A block may carry several streams."""
    same = [at for at, (tensor, _) in enumerate(given) if tensor is made]
    alike = [at for at, (tensor, _) in enumerate(given) if tensor.shape == made.shape]
    return given.pop((same or alike)[0])[1] if alike and made.is_floating_point() else made
