"""An example batch: the arguments of one forward."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from trainprep._compat.torch import lacked_forward, met_inference_tensor
from trainprep.core._errors import (
    RecipeError,
    TrainprepError,
    did_you_mean,
    listener_errors,
    problem,
)
from trainprep.core._padding import without_padding
from trainprep.core._trace.sharded import own_class
from trainprep.core._values import map_tensors, tensors_in
from trainprep.core._walk import unwrap


@dataclass(frozen=True)
class Batch:
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    #: What a loss compares the output with, where the data has it.
    target: Any = None
    #: The recipe key that the batch came from, for messages.
    key: str = "inputs"
    #: The batch before it moved to an accelerator, if known. Reading it waits for no device.
    on_host: "Batch | None" = field(default=None, kw_only=True, repr=False, compare=False)
    #: The batch size of the loader that it came from, if that has one.
    samples: int | None = field(default=None, kw_only=True, repr=False, compare=False)

    def tensors(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    def map(self, fn: Callable[[Tensor], Any]) -> "Batch":
        args, kwargs, target = map_tensors(fn, (self.args, self.kwargs, self.target), whole=True)
        return replace(self, args=args, kwargs=kwargs, target=target)

    def to(self, device: torch.device | None = None, dtype: torch.dtype | None = None) -> "Batch":
        """A copy, so a model that writes to its input harms nothing. Only floats take `dtype`."""

        def move(tensor: Tensor) -> Tensor:
            wanted = dtype if tensor.is_floating_point() else None
            return tensor.detach().to(None if tensor.is_meta else device, wanted, copy=True)

        return self.map(move)

    def unpadded(self, model: nn.Module) -> Iterator["Batch"]:
        """The batch without the positions that its masks call padding, in parts of one length."""
        model = unwrap(model)
        names = [*inspect.signature(model.forward).parameters][: len(self.args)]
        names += [str(at) for at in range(len(names), len(self.args))]
        named = {"target": self.target, **dict(zip(names, self.args, strict=True)), **self.kwargs}
        has_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        for part in without_padding(named, bool(has_decoder)):
            args, kwargs = tuple(part[n] for n in names), {n: part[n] for n in self.kwargs}
            yield Batch(args, kwargs, None if self.target is None else part["target"], self.key)

    def run(self, model: nn.Module) -> Any:
        """Call the model. Its failure becomes a RecipeError that names this batch's key.

        A listener's exception is no fault of the batch. It is raised as it is, also where torch or
        the model turned it into another.
        """
        from_listeners: list[Exception] = []
        token = listener_errors.set(from_listeners)
        try:
            return model(*self.args, **self.kwargs)
        except (TrainprepError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            if not from_listeners:
                raise self.failure(model, error) from error
        finally:
            listener_errors.reset(token)
        raise from_listeners[0]

    def failure(self, model: nn.Module, error: Exception) -> RecipeError:
        """Explain why `model` raised on this batch."""
        model = unwrap(model)
        name = own_class(model).__name__
        cause = f"{type(error).__name__}: {error}"
        if lacked_forward(error, model):
            text = f"{name} cannot run on a batch, as it has no forward."
            return RecipeError(problem(self.key, text, cause, code="no_forward"))
        parameters = inspect.signature(model.forward).parameters
        if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            unknown = [
                problem(
                    f"{self.key}.{key}",
                    f"{name}.forward has no argument {key!r}.",
                    did_you_mean(key, parameters),
                    code="forward_failed",
                )
                for key in self.kwargs
                if key not in parameters and key != "feed"
            ]
            if unknown:
                return RecipeError(*unknown)
        shapes = ", ".join(
            f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
            for tensor in self.tensors()
        )
        text = f"{name} failed on this batch ({shapes})."
        hint = "Check its names, shapes and dtypes against the model's forward."
        if met_inference_tensor(error):
            hint = "Make the model and the batch outside of `torch.inference_mode()`."
        return RecipeError(problem(self.key, text, cause, hint, code="forward_failed"))
