"""The `inputs` key: an example batch, described by shapes."""

import math
from collections.abc import Iterator
from itertools import count
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import NonNegativeInt, model_validator

from trainprep._protocol import Number, Options, listed, one_of, validated
from trainprep._protocol.plain import map_leaves
from trainprep.core._errors import Problems, RecipeError, problem

if TYPE_CHECKING:
    import torch

    from trainprep.core._batch import Batch

MAX_BATCH_BYTES = 4 << 30

#: Each with its size in bytes.
_DTYPES = {"float32": 4, "float64": 8, "float16": 2, "bfloat16": 2, "complex64": 8}
_DTYPES |= {"complex128": 16, "int64": 8, "int32": 4, "int16": 2, "int8": 1, "uint8": 1, "bool": 1}
_SPELLINGS = {"float": "float32", "double": "float64", "half": "float16"}
_SPELLINGS |= {"long": "int64", "int": "int64", "cfloat": "complex64", "cdouble": "complex128"}
_SPELLINGS |= {f"torch.{name}": _SPELLINGS.get(name, name) for name in (*_DTYPES, *_SPELLINGS)}


class TensorSpec(Options):
    """One tensor of the example batch. Floats are standard normal unless given limits."""

    shape: Annotated[list[NonNegativeInt], listed(NonNegativeInt)]
    dtype: Annotated[str, one_of(*_DTYPES, **_SPELLINGS)] = "float32"
    low: Number | None = None
    """The least value; 0 where only `high` is given."""
    high: Number | None = None
    """Values stay below this one. Integers need it."""
    value: float | list[Any] | None = None
    """Fixed values, broadcast to `shape`, instead of random ones."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        low, high = self.low or 0, self.high
        if self.value is not None:
            if not _fills(_shape_of(self.value), self.shape):
                raise ValueError(f"`value` does not fill the shape {self.shape}.")
        elif high is None and ("int" in self.dtype or self.low is not None):
            raise ValueError(
                "needs `high`, the limit that values stay below (a vocabulary's size)."
            )
        elif high is not None and not -math.inf < low < high < math.inf:
            raise ValueError(
                "needs finite limits, with `low` below `high`.\nFor a constant, use `value`."
            )
        elif high is not None and "int" in self.dtype:
            values = 256 ** _DTYPES[self.dtype]
            least = 0 if self.dtype == "uint8" else -values // 2
            if low % 1 or high % 1 or low < least or high > least + values:
                raise ValueError(f"`low` and `high` must be whole numbers that {self.dtype} holds.")
        return self

    def draw(self, generator: "torch.Generator") -> "torch.Tensor":
        import torch

        tensor = torch.empty(self.shape, dtype=getattr(torch, self.dtype), device="cpu")
        low = self.low or 0
        if self.value is not None:
            return tensor.copy_(torch.tensor(self.value, dtype=torch.float64, device="cpu"))
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return tensor.random_(int(low), int(self.high or 2), generator=generator)
        if self.high is None:
            return tensor.normal_(generator=generator)
        return tensor.uniform_(low, self.high, generator=generator)


def _shape_of(value: Any) -> tuple[int, ...] | None:
    """None unless `value` is a number, or nested lists of them with even lengths."""
    if not isinstance(value, list):
        return () if isinstance(value, (int, float)) else None
    shape, *others = set(map(_shape_of, value)) or {()}
    return None if others or shape is None else (len(value), *shape)


def _fills(given: tuple[int, ...] | None, shape: list[int]) -> bool:
    if given is None or len(given) > len(shape):
        return False
    return all(own in (1, size) for own, size in zip(given[::-1], shape[::-1], strict=False))


def parse_inputs(inputs: dict[str, Any]) -> dict[str, Any]:
    """`inputs` with a TensorSpec for each tensor. Other values go to forward as they are."""
    problems, specs = Problems(), list[TensorSpec]()

    def parse(value: Any, key: str) -> Any:
        if isinstance(value, list):
            return [parse(item, f"{key}.{index}") for index, item in enumerate(value)]
        if not isinstance(value, dict):
            return value
        if value and all(isinstance(item, dict) for item in value.values()):
            return {name: parse(item, f"{key}.{name}") for name, item in value.items()}
        with problems.collect():
            specs.append(validated(TensorSpec, value, key))
            return specs[-1]

    parsed = {name: parse(v, f"inputs.{name}") for name, v in inputs.items() if v is not None}
    problems.raise_any()
    if parsed and not specs:
        hint = "Write each by the name of forward's argument: `x: {shape: [8, 3, 64, 64]}`."
        raise RecipeError(problem("inputs", "describes no tensor.", hint))
    size = sum(math.prod(spec.shape) * _DTYPES[spec.dtype] for spec in specs)
    if size > MAX_BATCH_BYTES:
        text = f"would take {size >> 30:,} GiB, and the limit is {MAX_BATCH_BYTES >> 30} GiB."
        raise RecipeError(problem("inputs", text, "A small batch is enough for every stage."))
    return parsed


def random_batches(specs: dict[str, Any], seed: int) -> "Iterator[Batch]":
    """Endless batches, each with values of its own."""
    import torch

    from trainprep.core._batch import Batch
    from trainprep.core._random import derive_seed

    generator = torch.Generator()
    for index in count():
        generator.manual_seed(derive_seed(seed, "inputs", index))
        drawn = map_leaves(specs, lambda v: v.draw(generator) if isinstance(v, TensorSpec) else v)
        yield Batch(kwargs=drawn)
