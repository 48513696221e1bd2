"""An example batch: the arguments of one forward."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from trainprep.core._errors import RecipeError, TrainprepError, did_you_mean, problem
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

    def run(self, model: nn.Module) -> Any:
        """Call the model. A failure becomes a RecipeError that names this batch's key."""
        try:
            return model(*self.args, **self.kwargs)
        except (TrainprepError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise self.failure(model, error) from error

    def failure(self, model: nn.Module, error: Exception) -> RecipeError:
        """Explain why `model` raised on this batch."""
        model = unwrap(model)
        name = type(model).__name__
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
        return RecipeError(
            problem(
                self.key,
                f"{name} failed on this batch ({shapes}).",
                f"{type(error).__name__}: {error}",
                "Check its names, shapes and dtypes against the model's forward.",
                code="forward_failed",
            )
        )
