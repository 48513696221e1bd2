"""The keys of the sparsify stage."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from trainprep._protocol import Number, Options, Rule, Rules, one_of


def _share(value: float) -> float:
    if 0 <= value < 1:
        return value
    hint = f"For {value:g}%, write {value / 100:g}." if 1 < value < 100 else "Write 0.5 for half."
    raise ValueError(f"is the share that becomes zero, from 0 to below 1, got {value:g}.\n{hint}")


def _pattern(value: Any) -> str:
    found = re.fullmatch(r"(\d+):(\d+)", str(value).replace(" ", ""))
    if found is None:
        hint = "Write '2:4', with the quotes: without them, YAML reads a number."
        raise ValueError(f"expected N:M, to keep N of every M weights, got {value!r}.\n{hint}")
    if not 0 < int(found[1]) < int(found[2]):
        hint = "N must be at least 1 and less than M, as in '2:4'."
        raise ValueError(f"{value} would keep {found[1]} of every {found[2]} weights.\n{hint}")
    return found[0]


class SparsifyRule(Rule):
    amount: Annotated[Number, AfterValidator(_share)] | None = None
    """The share of the weights that becomes zero. With 0, the zeros that are there are held."""
    pattern: Annotated[str, BeforeValidator(_pattern)] | None = None
    """`N:M`: of every M neighbouring inputs of an output, N stay."""
    by: Annotated[str, one_of("magnitude", "wanda")] | None = None
    """What decides which weights stay. By default `wanda` with `data`, and else `magnitude`."""
    scope: Annotated[str, one_of("layer", "global")] = "layer"
    """Whether each layer loses `amount`, or all of the rule's layers together."""

    @model_validator(mode="after")
    def _says_how_many(self) -> Self:
        if (self.amount is None) == (self.pattern is None):
            has = "needs `amount` or" if self.amount is None else "has both `amount` and"
            raise ValueError(f"{has} `pattern`.\nWrite either `amount: 0.5` or `pattern: '2:4'`.")
        if self.pattern and self.scope == "global":
            raise ValueError(
                "has `scope: global`, but a `pattern` takes the same share of every layer.\n"
                "Leave `scope` out, or use `amount`."
            )
        return self

    @property
    def block(self) -> tuple[int, int] | None:
        """The pattern's N and M."""
        kept, _, size = (self.pattern or "").partition(":")
        return (int(kept), int(size)) if self.pattern else None


class SparsifyOptions(Options):
    rules: Rules[SparsifyRule]
    """Rules by name. Where two take the same weight, the later one counts."""
    batches: Annotated[int, Field(ge=1, strict=True)] = 8
    """The most batches over which `by: wanda` measures the inputs."""

    @model_validator(mode="after")
    def _has_a_rule(self) -> Self:
        if not self.rules:
            raise ValueError("has no rule.\nWrite `rules: {all: {type: linear, amount: 0.5}}`.")
        return self
