"""Random state: seeding a block of code without disturbing the caller."""

import hashlib
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def derive_seed(seed: int, *names: object) -> int:
    """A 32-bit seed for one named use of `seed`. torch's CPU generator reads no more bits."""
    digest = hashlib.blake2b(repr((seed, *names)).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little")


def reseed(seed: int) -> None:
    """Seed torch, `random` and, where it is imported, NumPy."""
    # torch.manual_seed would also queue the seed for a GPU that is first used much later.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)


@contextmanager
def isolated_rng(seed: int | None = None) -> Iterator[None]:
    """Run a block from `seed`, if one is given, and put the caller's random state back."""
    numpy = sys.modules.get("numpy")
    cpu_state, python_state = torch.get_rng_state(), random.getstate()
    numpy_state = numpy.random.get_state() if numpy else None
    cuda_states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    try:
        if seed is not None:
            reseed(seed)
        yield
    finally:
        torch.set_rng_state(cpu_state)
        random.setstate(python_state)
        if numpy:
            numpy.random.set_state(numpy_state)
        torch.cuda.set_rng_state_all(cuda_states)
