"""The rows of a table in each format, as `csv`, `json` and pyarrow read them."""

import codecs
import csv
import glob
import gzip
import itertools
import json
import os
import zlib
from collections.abc import Collection, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any

from trainprep._data.reading import Dialect, Row, Rows, Table, folded, is_hub_dataset
from trainprep.core._errors import RecipeError, counted, did_you_mean, listing, problem
from trainprep.core._extras import optional

#: How far down the header is looked for, in lines and in JSON objects.
_TITLE_LINES, _FIRST_OBJECTS = 50, 1000
_CHUNK = 8192


def opened(source: Any, key: str, wanted: Collection[str], dialect: Dialect) -> Table:
    """The table in a file or a `datasets.Dataset`. `wanted` are names that its header has."""
    if is_hub_dataset(source):
        return Hub(source, key, dialect)
    name = _existing(source, key).name.lower()
    suffix = Path(name.removesuffix(".gz")).suffix
    if suffix in (".xlsx", ".xls", ".ods"):
        raise RecipeError(problem(key, f"{source} is a workbook.", "Save it as CSV."))
    if suffix in (".parquet", ".pq"):
        return Parquet(os.fspath(source), key, dialect)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return Json(os.fspath(source), key, dialect)
    delimiters = dialect.delimiter or ("\t" if suffix in (".tsv", ".tab") else ",;\t|")
    return Delimited(os.fspath(source), key, dialect, wanted, delimiters)


def _existing(source: Any, key: str) -> Path:
    if not isinstance(source, (str, os.PathLike)):
        text = f"should be a file's path or one datasets.Dataset, got a {type(source).__name__}."
        raise RecipeError(problem(key, text))
    if "://" in str(source):
        raise RecipeError(problem(key, f"{source} is a URL.", "Download it, and name the file."))
    path = Path(source).expanduser()
    if path.is_dir():
        raise RecipeError(problem(key, f"{source} is a folder.", "Name one file in it."))
    if not path.is_file():
        others = sorted(each.name for each in path.parent.glob(f"*{glob.escape(path.suffix)}"))
        text = f"there is no file {path.absolute()}."
        raise RecipeError(problem(key, text, did_you_mean(path.name, others)))
    return path


@contextmanager
def _reading(table: Table, *errors: type[Exception]) -> Iterator[Path]:
    caught: tuple[type[Exception], ...] = (OSError, *errors)
    try:
        yield Path(table.name).expanduser()
    except caught as error:
        raise RecipeError(problem(table.key, f"{table.name} cannot be read: {error}")) from error


@contextmanager
def _text_of(table: Table) -> Iterator[IO[str]]:
    encoding = codecs.lookup(table.dialect.encoding or "utf-8").name
    with _reading(table, EOFError, zlib.error) as path:
        start: Any = gzip.open if path.suffix.lower() == ".gz" else open
        try:
            with start(path, "rt", encoding=encoding + "-sig" * (encoding == "utf-8")) as file:
                yield file
        except UnicodeError as error:
            at = getattr(error, "start", 0)
            around = getattr(error, "object", b"")[max(at - 20, 0) : at + 10]
            text = f"{table.name} is not {encoding} text, at {around!r}."
            hint = "Save it as UTF-8, or name its `data.encoding`: Excel's are cp1252 and utf-16."
            raise RecipeError(problem(table.key, text, hint)) from error


class Delimited(Table):
    """CSV and TSV. Rows count from the top of the file, as in a spreadsheet."""

    def __init__(
        self, name: str, key: str, dialect: Dialect, wanted: Collection[str], delimiters: str
    ) -> None:
        super().__init__(name, key, dialect)
        with _text_of(self) as file:
            top = [line[:100_000] for line in itertools.islice(file, _TITLE_LINES)]
        if not any(map(str.strip, top)):
            raise RecipeError(problem(key, f"{name} is empty."))
        names = set(map(folded, wanted))

        def fit(candidate: tuple[str, int, list[str]]) -> tuple[int, int, int]:
            """The header is the first row with the most of the wanted names."""
            _, row, cells = candidate
            filled = [folded(cell) for cell in cells if cell.strip()]
            return len(names.intersection(filled)), min(len(filled), 2), -row

        candidates = ((d, *row) for d in delimiters for row in self._split(top, d))
        self._delimiter, self._header_row, cells = max(candidates, key=fit)
        self.header = [cell.strip() for cell in cells]
        while self.header and not self.header[-1]:
            self.header.pop()
        self._quote = dialect.quote
        #: The rows that span lines, each with its first line and its cells.
        self._spanning: list[Row] = []

    def _split(self, lines: list[str], delimiter: str) -> list[tuple[int, list[str]]]:
        with _csv(lines, delimiter, self.dialect.quote, strict=False) as reader:
            return list(enumerate(reader, 1))

    def rows(self, columns: list[int]) -> Rows:
        row = end = 0
        self._spanning = []
        with _text_of(self) as file, _csv(file, self._delimiter, self._quote) as reader:
            try:
                for row, cells in enumerate(reader, 1):
                    line, end = end + 1, reader.line_num
                    if end > line and row >= self._header_row:
                        self._spanning.append((row, line, cells))
                    if row > self._header_row and self._is_data(row, line, cells):
                        yield row, line, [cells[at].strip() for at in columns]
            except csv.Error as error:
                text = "a cell starts with a quote, and does not end with one."
                hint = 'Quote the whole cell, and double the quotes in it: "a ""b"" c".'
                plain = "If quotes are plain text in this file, write `quote: ''` under `data`."
                raise self.flaw(row + 1, end + 1, text, hint, plain) from error

    def _is_data(self, row: int, line: int, cells: list[str]) -> bool:
        """Also fills a short row with empty cells."""
        width = len(self.header)
        if len(cells) > width and any(map(str.strip, cells[width:])):
            text = f"has more cells than the header's {width}: "
            text += listing((repr(cell[:40]) for cell in cells), 6)
            hint = f"Quote a cell that holds {self._delimiter!r}, or name another `data.delimiter`."
            raise self.flaw(row, line, text, hint)
        cells += [""] * (width - len(cells))
        if width > 1 and cells[width - 1] == self.header[-1]:  # as where files were joined
            return list(map(folded, cells[:width])) != list(map(folded, self.header))
        return any(map(str.strip, cells))

    def read(self, texts: list[str], numbers: list[str]) -> None:
        try:
            super().read(texts, numbers)
        except RecipeError as error:
            # Spreadsheets quote the cells of a TSV, and always validly. Other programs never do.
            is_open = self._delimiter == "\t" and self._quote is None
            if not (is_open and isinstance(error.__cause__, csv.Error)):
                raise
            self._quote = ""
            self.remarks = [f"{self.name}: quotes are plain text, as not all enclose a cell"]
            super().read(texts, numbers)
        if self._spanning and self._quote is None:
            self._check_spanning()

    def _check_spanning(self) -> None:
        """Two stray quotes make one valid cell of the rows between them."""
        known = {self.column(name): set(cells) - {""} for name, cells in self.texts.items()}

        def belongs(at: int, cell: str) -> bool:
            return cell.strip() in known[at] if at in known else self.as_number(cell) is not None

        delimiter, width = self._delimiter, len(self.header)
        for row, line, cells in self._spanning if width > 1 else ():
            lines = [each.split(delimiter) for each in delimiter.join(cells).split("\n")]
            alike = [each for each in lines if len(each) == len(cells)]
            if len(alike) < 2 or 2 * len(alike) <= sum(any(each) for each in lines):
                continue
            # Prose has commas too, but not a label or a number in the same place on most lines.
            fits = max(sum(belongs(at, each[at]) for each in alike) for at in range(width))
            if delimiter == "\t" or 2 * fits > len(alike):
                text = f"a quote seems to swallow rows: {len(alike)} lines look like rows."
                hint = "If quotes are plain text here, write `quote: ''`; if not, `quote: '\"'`."
                raise self.flaw(row, line, text, hint)
        breaks = {line: "".join(cells).count("\n") for _, line, cells in self._spanning}
        line = max(breaks, key=breaks.__getitem__)
        text = f"quotes join lines in {counted(len(breaks), 'row')}; "
        self.remarks = [f"{self.name}: {text}the longest has lines {line} to {line + breaks[line]}"]


@contextmanager
def _csv(
    lines: Iterable[str], delimiter: str, quote: str | None, strict: bool = True
) -> Iterator[Any]:
    options: dict[str, Any] = {"quotechar": quote or '"', "skipinitialspace": True}
    options["quoting"] = csv.QUOTE_NONE if quote == "" else csv.QUOTE_MINIMAL
    limit = csv.field_size_limit(2**31 - 1)
    try:
        yield csv.reader(lines, delimiter=delimiter, strict=strict, **options)
    finally:
        csv.field_size_limit(limit)


class Json(Table):
    """An object on each line, or one array of objects."""

    def __init__(self, name: str, key: str, dialect: Dialect) -> None:
        super().__init__(name, key, dialect)
        with closing(self._objects()) as objects:
            first = itertools.islice(objects, _FIRST_OBJECTS)
            self.header = list(dict.fromkeys(name for _, each in first for name in each))
        if not self.header:
            raise RecipeError(problem(key, f"{name} has no rows of data."))

    def _objects(self) -> Generator[tuple[int, dict[str, Any]], None, None]:
        hint = "Write one JSON object on each line."
        with _text_of(self) as file:
            is_array = file.read(1024).lstrip().startswith("[")
            file.seek(0)
            for line, text in enumerate([file.read()] if is_array else file, 1):
                try:
                    value = json.loads(text.rstrip().lstrip("\ufeff") or "{}")
                except json.JSONDecodeError as error:
                    at, cause = line + error.lineno - 1, f"is no JSON: {error.msg}"
                    raise self.flaw(at, at, f"{cause} (column {error.colno}).", hint) from error
                for row, each in enumerate(value, 1) if is_array else [(line, value)]:
                    if not isinstance(each, dict):
                        raise self.flaw(row, row, f"is {each!r:.60}, not an object.", hint)
                    yield row, each

    def rows(self, columns: list[int]) -> Rows:
        names = [self.header[at] for at in columns]
        for row, each in self._objects():
            if any(value not in (None, "") for value in each.values()):
                yield row, row, [each.get(name) for name in names]


class Arrow(Table):
    """Typed columns, of which only the chosen ones are read."""

    def batches(self, names: list[str]) -> Iterator[Any]:
        raise NotImplementedError

    def rows(self, columns: list[int]) -> Rows:
        names = [self.header[at] for at in columns]
        batches = self.batches(list(dict.fromkeys(names)))
        chunks = (zip(*(each[n].to_pylist() for n in names), strict=True) for each in batches)
        for row, cells in enumerate(itertools.chain.from_iterable(chunks), 1):
            if any(cell is not None and str(cell).strip() for cell in cells):
                yield row, row, cells


class Parquet(Arrow):
    def __init__(self, name: str, key: str, dialect: Dialect) -> None:
        super().__init__(name, key, dialect)
        with self._file() as file:
            self.header = file.schema_arrow.names

    @contextmanager
    def _file(self) -> Iterator[Any]:
        parquet = optional("pyarrow.parquet", "parquet", self.key)
        error = optional("pyarrow", "parquet", self.key).ArrowException
        with _reading(self, error) as path, parquet.ParquetFile(path) as file:
            yield file

    def batches(self, names: list[str]) -> Iterator[Any]:
        with self._file() as file:
            yield from file.iter_batches(_CHUNK, columns=names)


class Hub(Arrow):
    def __init__(self, dataset: Any, key: str, dialect: Dialect) -> None:
        super().__init__("the dataset", key, dialect)
        self._dataset, self.header = dataset, list(dataset.features)

    def batches(self, names: list[str]) -> Iterator[Any]:
        yield from self._dataset.with_format("arrow").select_columns(names).iter(_CHUNK)
