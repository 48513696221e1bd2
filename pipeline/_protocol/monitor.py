"""Between a built-in stage that watches training, and the loop that trains."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from trainprep._protocol.plan import Finding
from trainprep._protocol.stage import Stage

#: What losses, distributions and models raise when they are given NaN.
REFUSALS = (RuntimeError, ValueError, AssertionError)


class Loop(Protocol):
    """What a monitor may ask of the loop."""

    #: All that trains, and the part of it that the recipe is about.
    module: nn.Module
    network: nn.Module
    #: Whether each rank has only a part of the weights.
    is_sharded: bool
    rank: int

    @property
    def step(self) -> int:
        """The number of optimizer steps so far."""

    @property
    def accumulation(self) -> int:
        """The number of batches in a step, as far as the loop knows."""

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value. All ranks must call it together."""

    def rehearse(
        self, arguments: tuple[Any, ...], backward: Callable[[Tensor], None]
    ) -> Tensor | None:
        """Run the training step, without logging or stepping. Gives the loss that it returns.

        A manual step gives none, and has `backward` for its own.
        """

    def save(self, stage: str, content: dict[str, Any]) -> dict[str, str]:
        """Write a new file. Gives its path as `batch`, and the `command` that replays it."""


class Monitor(ABC):
    """Watches one fit. Every rank has one, and all come to the same findings."""

    #: An error among them ends the fit.
    findings: list[Finding]

    @property
    @abstractmethod
    def is_in_step(self) -> bool:
        """Whether there are batches whose step it has yet to judge, and may still drop."""

    @abstractmethod
    def start_batch(self, arguments: tuple[Any, ...]) -> None:
        """The training step is about to get these arguments, of which the first is the batch."""

    @abstractmethod
    def see_loss(self, loss: Tensor) -> None:
        """A backward is about to start from this scalar, before any scaling or division."""

    @abstractmethod
    def takes_error(self, error: Exception) -> bool:
        """Whether NaN or inf made the step raise. If so, the step is dropped, or the fit ends."""

    @abstractmethod
    def allows_step(self, index: int, optimizer: Optimizer, scale: float | None) -> bool:
        """Judge complete gradients, before clipping. A scaler has multiplied them by `scale`."""

    @abstractmethod
    def end_batch(self) -> bool:
        """Returns whether the batch had a fault."""

    @abstractmethod
    def end_fit(self) -> None:
        """The last batch is done."""

    @abstractmethod
    def outcome(self) -> dict[str, Any]:
        """The stage's `summary`, `metrics` and details so far."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """What a resume needs, as plain data."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Monitoring(Stage):
    """A check that goes on during training."""

    effect = "check"

    @abstractmethod
    def monitor(self, loop: Loop) -> Monitor: ...
