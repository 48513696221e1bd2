"""A table's columns, as text or as numbers. A flaw is named with its file and its row."""

import math
import re
import unicodedata
from array import array
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from trainprep.core._errors import RecipeError, did_you_mean, listing, problem

#: A row's number, the line on which it starts, and its cells.
Row = tuple[int, int, Sequence[Any]]
Rows = Generator[Row, None, None]
_LARGEST = torch.finfo(torch.float32).max
_FLAGS = {"true": 1.0, "false": 0.0}


@dataclass(frozen=True)
class Dialect:
    """How a text file is written."""

    delimiter: str | None = None
    quote: str | None = None
    encoding: str | None = None
    decimal: str = "."


def is_hub_dataset(data: Any) -> bool:
    """Whether it is a `datasets.Dataset`."""
    return all(hasattr(data, name) for name in ("features", "with_format", "num_rows"))


def folded(name: str) -> str:
    """What is left of a name without its letter case, its extra spaces and its Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).lstrip("\ufeff").split()).casefold()


class Table:
    """A format's subclass sets `header` and defines `rows`. `read` keeps the chosen columns."""

    def __init__(self, name: str, key: str, dialect: Dialect) -> None:
        self.name, self.key, self.dialect = name, key, dialect
        self.header: list[str] = []
        #: What the run says of how the file was read.
        self.remarks: list[str] = []
        #: The columns that were read as text.
        self.texts: dict[str, list[str]] = {}
        #: Those that were read as numbers, side by side.
        self.numbers = torch.zeros(0, 0)
        self._rows, self._lines = array("q"), array("q")

    def rows(self, columns: list[int]) -> Rows:
        """The cells in these columns, of each row that is not empty."""
        raise NotImplementedError

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for at, name in enumerate(self.header):
            places.setdefault(folded(name), []).append(at)
        return places

    def has(self, name: str) -> bool:
        return folded(name) in self._places

    def column(self, name: str, key: str = "data") -> int:
        """An exact spelling wins over one in another case."""
        found = self._places.get(folded(name), [])
        found = [at for at in found if self.header[at] == name] or found
        if len(found) == 1:
            return found[0]
        if found:
            text = f"{self.name} has {len(found)} columns called {name!r}."
            raise RecipeError(problem(key, text, "Rename all but one."))
        names = [each[:60] for each in self.header if each]
        hints = [f"Its columns are: {listing(map(repr, names), 20)}."]
        hints += [hint for hint in [did_you_mean(name, names)] if hint.startswith("Did")]
        raise RecipeError(problem(key, f"{self.name} has no column {name!r}.", *hints))

    def read(self, texts: list[str], numbers: list[str]) -> None:
        names, values = [*texts, *numbers], array("f")
        columns: list[list[str]] = [[] for _ in texts]
        self._rows, self._lines = array("q"), array("q")
        with closing(self.rows([self.column(name, self.key) for name in names])) as rows:
            for row, line, cells in rows:
                self._rows.append(row)
                self._lines.append(line)
                for name, column, cell in zip(texts, columns, cells, strict=False):
                    column.append(self._text(cell, name))
                if numbers:
                    values.extend(map(self._number, cells[len(texts) :], numbers))
        if not self._rows:
            raise RecipeError(problem(self.key, f"{self.name} has no rows of data."))
        self.texts = dict(zip(texts, columns, strict=True))
        if numbers:
            self.numbers = torch.frombuffer(values, dtype=torch.float32).view(-1, len(numbers))
            self.numbers = self.numbers.clone()  # memory of its own, which workers can share

    def _text(self, cell: Any, name: str) -> str:
        if cell is None or (isinstance(cell, float) and math.isnan(cell)):
            return ""
        if isinstance(cell, (list, dict)):
            text = f"the column {name!r} holds {cell!r:.60}, which is no single value."
            raise self.mistake(-1, text, "Write one text, label or number in each cell.")
        try:
            text = cell.decode() if isinstance(cell, bytes) else str(cell)
            text.encode()  # JSON can hold half of an emoji, which no tokenizer takes
        except UnicodeError as error:
            raise self.mistake(-1, f"the column {name!r} holds no valid text: {error}.") from error
        return text.lower() if isinstance(cell, bool) else "" if text.isspace() else text

    def as_number(self, cell: Any) -> float | None:
        """None for what is not a finite number."""
        if self.dialect.decimal == "," and isinstance(cell, str):
            # A point then groups thousands, and must not pass for a decimal one.
            cell = cell.replace(".", "?").replace(",", ".")
        try:
            value = float(cell)
        except (ValueError, TypeError, OverflowError):
            return _FLAGS.get(str(cell).strip().lower())
        return value if abs(value) <= _LARGEST else None

    def _number(self, cell: Any, name: str) -> float:
        if (value := self.as_number(cell)) is not None:
            return value
        written = "" if cell is None else str(cell).strip()
        what = f"holds {written[:40]!r}, which is no finite number" if written else "is empty"
        hints = ["Correct the cell or remove the row."]
        if self.dialect.decimal == "." and re.fullmatch(r"[+-]?\d+,\d+", written):
            hints = ["If the comma is a decimal one, write `decimal: ','` under `data`."]
        elif len(self._rows) == 1:
            hints += ["`data.text` names a column of text, and `data.features` those of numbers."]
            hints += ["Labels that are names need `task: classification`."]
        raise self.mistake(-1, f"the column {name!r} {what}.", *hints)

    def place(self, index: int) -> str:
        """Where the sample with this index stands."""
        return self._place(self._rows[index], self._lines[index])

    def _place(self, row: int, line: int) -> str:
        return f"{self.name}, row {row}" + (f" (line {line})" if line != row else "")

    def mistake(self, index: int, text: str, *hints: str) -> RecipeError:
        return self.flaw(self._rows[index], self._lines[index], text, *hints)

    def flaw(self, row: int, line: int, text: str, *hints: str) -> RecipeError:
        return RecipeError(problem(self.key, f"{self._place(row, line)}: {text}", *hints))
