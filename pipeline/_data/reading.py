"""Reading a table's columns, as text or as numbers. DuckDB parses the file."""

import glob
import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainprep._data.extras import optional
from trainprep.core._errors import RecipeError, did_you_mean, listing, problem

#: Without these DuckDB would download extensions, and spill into the working directory.
_OFFLINE = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "temp_directory": "",
}
_JSON, _PARQUET = (".jsonl", ".ndjson", ".json"), (".parquet", ".pq")
_TITLE_ROWS = 50
_LONGEST_ROW = 2**24


@dataclass(frozen=True)
class Dialect:
    """How a text file is written. None is left to DuckDB."""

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


@contextmanager
def opened(source: Any, key: str, wanted: dict[str, str], dialect: Dialect) -> Iterator["Table"]:
    """The table in a file or a `datasets.Dataset`. `wanted` has the key that names each column."""
    duckdb = optional("duckdb", "tables", key)
    with duckdb.connect(config=_OFFLINE) as connection:
        connection.execute("SET enable_progress_bar = false")
        table = Table(connection, key, dialect)
        try:
            table.load(source, wanted)
        except duckdb.Error as error:
            cause = str(error).partition("\n\n")[0].partition("Possible")[0].splitlines()[:3]
            lines = [line[:200] for line in cause if not line.endswith(":")]
            text = f"{table.name} cannot be read."
            raise RecipeError(problem(key, text, *lines, table.reading_hint)) from error
        yield table


class Table:
    """Cells as text. A file's rows count from its top, as in a spreadsheet."""

    def __init__(self, connection: Any, key: str, dialect: Dialect) -> None:
        self._sql, self.key, self._dialect = connection.execute, key, dialect
        self._register = connection.register
        self.name, self.reading_hint = "the dataset", ""
        #: The name of each of the columns `c0`, `c1` and so on.
        self.header: list[str] = []
        #: The condition for a row that holds data.
        self._body = "true"

    def load(self, source: Any, wanted: dict[str, str]) -> None:
        if is_hub_dataset(source):
            self._register("given", source.with_format("arrow")[:])
            self._store("given")
        else:
            self._load_file(source, wanted)
        for name, key in wanted.items():
            self._cell(name, key)
        cells = ", ".join(f"c{at}" for at in range(len(self.header)))
        self._body += f" AND regexp_matches(concat({cells}), '\\S')"
        if self._first("true") is None:
            raise RecipeError(problem(self.key, f"{self.name} has no rows of data."))

    def _load_file(self, source: Any, wanted: dict[str, str]) -> None:
        path = _existing(source, self.key)
        self.name, pattern = str(source), glob.escape(str(path.resolve()))
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        if suffix in (".xlsx", ".xls", ".ods"):
            raise RecipeError(problem(self.key, f"{source} is a workbook.", "Save it as CSV."))
        if suffix in _PARQUET:
            self._store("read_parquet(?, hive_partitioning = false)", pattern)
        elif suffix in _JSON:
            self._load_json(pattern)
        else:
            tabs = suffix in (".tsv", ".tab") or self._dialect.delimiter in ("\t", "\\t")
            self._load_delimited(pattern, tabs)
            self._find_header(wanted)
            self._check_rows(tabs)

    def _store(self, source: str, *values: Any) -> None:
        self._sql(f"CREATE TABLE t AS SELECT COLUMNS(*)::VARCHAR FROM {source}", values)
        self.header = [column[0] for column in self._sql("FROM t LIMIT 0").description]
        names = ", ".join(f"c{at}" for at in range(len(self.header)))
        self._sql(f"CREATE VIEW cells (row, {names}) AS SELECT rowid + 1, * FROM t")

    def _load_json(self, pattern: str) -> None:
        """Values are taken as they are written: a guessed type would respell dates and numbers."""
        read = "read_json_objects(?, format = 'auto', hive_partitioning = false)"
        self._sql(f"CREATE TABLE objects AS FROM {read}", [pattern])
        keys = "SELECT unnest(json_keys(json)) AS k, generate_subscripts(json_keys(json), 1) AS n"
        found = self._sql(f"SELECT k FROM ({keys} FROM objects) GROUP BY k ORDER BY min(n), k")
        if not (names := [name for (name,) in found.fetchall()]):
            hint = "Write one JSON object on each line."
            raise RecipeError(problem(self.key, f"{self.name} has no rows of data.", hint))
        pointers = ["/" + name.replace("~", "~0").replace("/", "~1") for name in names]
        values = ", ".join(f"json ->> ? AS c{at}" for at in range(len(names)))
        self._store(f"(SELECT {values} FROM objects)", *pointers)
        self.header = names

    def _load_delimited(self, pattern: str, tabs: bool) -> None:
        dialect = self._dialect
        # Tab-separated files come with and without quoting, so DuckDB tells which.
        quote = '"' if dialect.quote is None and not tabs else dialect.quote
        given = {"delim": dialect.delimiter or ("\t" if tabs else None), "quote": quote}
        given |= {"escape": quote, "encoding": dialect.encoding}
        options = {name: value for name, value in given.items() if value is not None}
        self.reading_hint = (
            "Save it as CSV in UTF-8 with one kind of line end, or name its `data.encoding` "
            "(utf-16, latin-1) or `data.delimiter`. If a cell opens a quote and does not close "
            "it, write `quote: ''`."
        )
        self._store(
            "read_csv(?, all_varchar = true, header = false, comment = '', null_padding = true, "
            f"parallel = false, hive_partitioning = false, max_line_size = {_LONGEST_ROW}, "
            f"buffer_size = {2 * _LONGEST_ROW}{''.join(f', {name} = ?' for name in options)})",
            pattern,
            *options.values(),
        )

    def _find_header(self, wanted: dict[str, str]) -> None:
        """It is the first row with the most of the wanted names. What is above it is a title."""
        names = set(map(folded, wanted))
        rows = self._sql(f"FROM cells LIMIT {_TITLE_ROWS}").fetchall()
        if not rows:
            raise RecipeError(problem(self.key, f"{self.name} is empty."))

        def fit(row: tuple[Any, ...]) -> tuple[int, int]:
            cells = [folded(cell) for cell in row[1:] if cell and cell.strip()]
            matches = len(names.intersection(cells))
            return matches, 0 if matches else min(len(cells), 2)

        number, *cells = max(rows, key=fit)
        self.header, self._body = [(cell or "").strip() for cell in cells], f"row > {number}"
        for name, key in wanted.items():
            self._cell(name, key)

    def _check_rows(self, tabs: bool) -> None:
        width = max((at + 1 for at, name in enumerate(self.header) if name), default=1)
        beyond = ", ".join(f"c{at}" for at in range(width, len(self.header)))
        if beyond and (row := self._first(f"trim(concat({beyond})) != ''")):
            hint = "Quote a cell that holds the separator, and give each column a name."
            raise self.mistake(row, f"has more cells than the header's {width}.", hint)
        cells = (f"c{at}" for at in range(width))
        joined = " OR ".join(f"(contains({c}, chr(9)) AND contains({c}, chr(10)))" for c in cells)
        if tabs and self._dialect.quote is None and (row := self._first(joined)):
            text = "has a cell with tabs and line breaks: a quote seems to swallow rows."
            hint = "If quotes are plain text here, write `quote: ''`; if not, `quote: '\"'`."
            raise self.mistake(row, text, hint)

    def _first(self, condition: str) -> int | None:
        found = self._sql(f"SELECT min(row) FROM cells WHERE {self._body} AND ({condition})")
        row: int | None = found.fetchone()[0]
        return row

    def _cell(self, name: str, key: str = "data") -> str:
        """The SQL name of a column. An exact spelling wins over one in another case."""
        found = [at for at, each in enumerate(self.header) if each == name]
        found = found or [at for at, each in enumerate(self.header) if folded(each) == folded(name)]
        if len(found) == 1:
            return f"c{found[0]}"
        if found:
            text = f"{self.name} has {len(found)} columns called {name!r}."
            raise RecipeError(problem(key, text, "Rename all but one."))
        names = [each[:60] for each in self.header if each]
        hints = [f"Its columns are: {listing(map(repr, names), 20)}."]
        hints += [hint for hint in [did_you_mean(name, names)] if hint.startswith("Did")]
        if self.reading_hint and any(re.search("[,;|\t]", each) for each in names):
            hints.append("If its cells are split in the wrong places, name `data.delimiter`.")
        raise RecipeError(problem(key, f"{self.name} has no column {name!r}.", *hints))

    def has(self, name: str) -> bool:
        return folded(name) in map(folded, self.header)

    def mistake(self, row: int, text: str, *hints: str) -> RecipeError:
        cells = self._sql("FROM cells WHERE row = ?", [row]).fetchone()[1:]
        shown = listing((repr((cell or "")[:40]) for cell in cells), 6)
        where = f"{self.name}, row {row}"
        return RecipeError(problem(self.key, f"{where}: {text}", f"It reads: {shown}", *hints))

    def row_with(self, name: str, value: str) -> int:
        """The first row in which a column reads as `value`."""
        rows = self._sql(f"SELECT row FROM cells WHERE {self._body}").fetchall()
        return int(rows[self.texts(name).index(value)][0])

    def texts(self, name: str) -> list[str]:
        """A column without the spaces around its cells, and with plain line breaks."""
        cell = f"replace(coalesce({self._cell(name)}, ''), chr(13) || chr(10), chr(10))"
        found = self._sql(f"SELECT {cell} AS v FROM cells WHERE {self._body}").fetchnumpy()["v"]
        return [text.strip() for text in found]

    def numbers(self, name: str) -> Tensor:
        cell, comma = self._cell(name), self._dialect.decimal == ","
        # With a decimal comma a point groups thousands, and must not pass for a decimal one.
        written = f"translate({cell}, ',.', '.?')" if comma else cell
        flag = f"CASE lower(trim({cell})) WHEN 'true' THEN 1 WHEN 'false' THEN 0 END"
        value = f"coalesce(try_cast({written} AS FLOAT), {flag})"
        if row := self._first(f"NOT coalesce(isfinite({value}), false)"):
            text = (self._sql(f"SELECT {cell} FROM cells WHERE row = {row}").fetchone()[0]) or ""
            what = f"holds {text[:40]!r}, which is no finite number" if text.strip() else "is empty"
            hint = "Correct the cell or remove the row. `data.features` picks the columns."
            if not comma and re.fullmatch(r"[+-]?\d+,\d+", text.strip()):
                hint = "If the comma is a decimal one, write `decimal: ','` under `data`."
            raise self.mistake(row, f"the column {name!r} {what}.", hint)
        found = self._sql(f"SELECT {value} AS v FROM cells WHERE {self._body}").fetchnumpy()
        return torch.as_tensor(found["v"], dtype=torch.float32)


def _existing(source: Any, key: str) -> Path:
    if not isinstance(source, (str, os.PathLike)):
        text = f"should be a file's path or one datasets.Dataset, got a {type(source).__name__}."
        raise RecipeError(problem(key, text))
    if "://" in str(source):
        raise RecipeError(problem(key, f"{source} is a URL.", "Download it, and name the file."))
    path = Path(source).expanduser()
    if not path.is_file():
        others = sorted(each.name for each in path.parent.glob(f"*{glob.escape(path.suffix)}"))
        text = f"there is no file {path.absolute()}."
        raise RecipeError(problem(key, text, did_you_mean(path.name, others)))
    return path
