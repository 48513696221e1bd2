"""Random state: seeding a block of code without disturbing the caller."""

import hashlib
import random
import sys
from collections.abc import Iterator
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


@contextmanager
def isolated_rng(seed: int | None = None) -> Iterator[None]:
    """Run a block from `seed`, if one is given, and put the caller's random state back."""
    numpy = sys.modules.get("numpy")
    cpu_state, python_state = torch.get_rng_state(), random.getstate()
    numpy_state = numpy.random.get_state() if numpy else None
    device_states = [
        (backend, index, backend.get_rng_state(index))
        for backend in _accelerators()
        if hasattr(backend, "get_rng_state")  # torch does not require it of a plug-in
        for index in range(backend.device_count())
    ]
    try:
        if seed is not None:
            reseed(seed)
        yield
    finally:
        torch.set_rng_state(cpu_state)
        random.setstate(python_state)
        if numpy:
            numpy.random.set_state(numpy_state)
        for backend, index, state in device_states:
            backend.set_rng_state(state, index)
        for backend in _accelerators() if seed is not None else ():
            if not hasattr(backend, "get_rng_state"):
                # It starts over from the caller's seed, or all seeds would train with ours.
                _seed_devices(backend, torch.initial_seed())
