"""Random state: seeding a block of code without disturbing the caller."""

import hashlib
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


def derive_seed(seed: int, *names: object) -> int:
    """A 32-bit seed for one named use of `seed`. torch's CPU generator reads no more bits."""
    digest = hashlib.blake2b(repr((seed, *names)).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little")


def _accelerators() -> list[Any]:
    """The modules, such as `torch.cuda`, of the accelerators that this process has started."""
    backends = {torch.cuda}  # beside a plug-in's device, torch does not name CUDA
    if (accelerator := torch.accelerator.current_accelerator()) is not None:
        backends.add(torch.get_device_module(accelerator))
    # MPS needs no start.
    return [each for each in backends if getattr(each, "is_initialized", each.is_available)()]


def _seed_devices(backend: Any, seed: int) -> None:
    seed_all = getattr(backend, "manual_seed_all", None) or backend.manual_seed
    seed_all(seed)


def reseed(seed: int) -> None:
    """Seed torch on every device, `random` and, where it is imported, NumPy."""
    # torch.manual_seed would also queue the seed for a GPU that is first used much later.
    torch.default_generator.manual_seed(seed)
    for backend in _accelerators():
        _seed_devices(backend, seed)
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)


def random_state() -> dict[str, Any]:
    """The state of torch on every device, of `random` and, where it is imported, of NumPy."""
    numpy = sys.modules.get("numpy")
    return {
        "cpu": torch.get_rng_state(),
        "python": random.getstate(),
        "numpy": numpy.random.get_state(legacy=False) if numpy else None,
        "devices": {
            f"{_name(backend)}:{index}": backend.get_rng_state(index)
            for backend, index in _generators()
        },
    }


def set_random_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["cpu"])
    random.setstate(state["python"])
    if state["numpy"] is not None and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(state["numpy"])
    for backend, index in _generators():
        if (held := state["devices"].get(f"{_name(backend)}:{index}")) is not None:
            backend.set_rng_state(held, index)


def drawn_from(state: torch.Tensor, draw: Callable[[torch.Generator], object]) -> torch.Tensor:
    """Run `draw` on a CPU generator of its own in this state. Returns the state that it leaves."""
    generator = torch.Generator().set_state(state)
    draw(generator)
    return generator.get_state()


def _name(backend: Any) -> str:
    return str(getattr(backend, "__name__", type(backend).__name__))


def _generators() -> list[tuple[Any, int]]:
    return [
        (backend, index)
        for backend in _accelerators()
        if hasattr(backend, "get_rng_state")  # torch does not require it of a plug-in
        for index in range(backend.device_count())
    ]


@contextmanager
def isolated_rng(seed: int | None = None) -> Iterator[None]:
    """Run a block from `seed`, if one is given, and put the caller's random state back."""
    state = random_state()
    try:
        if seed is not None:
            reseed(seed)
        yield
    finally:
        set_random_state(state)
        for backend in _accelerators() if seed is not None else ():
            if not hasattr(backend, "get_rng_state"):
                # It starts over from the caller's seed, or all seeds would train with ours.
                _seed_devices(backend, torch.initial_seed())
