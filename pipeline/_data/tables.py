"""From the columns of tables to datasets, with one numbering of the classes for all splits."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from trainprep._data.formats import opened
from trainprep._data.reading import Dialect, Table, folded, is_hub_dataset
from trainprep._data.samples import Features, Samples, in_order, indices, listed_classes
from trainprep._data.texts import Encoded, Texts
from trainprep.core._errors import Problems, RecipeError, did_you_mean, listing, problem

TASKS = ("classification", "regression", "causal_lm")
#: The row numbers that pandas writes are no feature.
_INDEX = re.compile(r"|Unnamed: \d+|__index_level_\d+__")


@dataclass(frozen=True)
class Columns:
    """What to take from each table."""

    text: list[str]
    features: list[str]
    labels: list[str]
    task: str | None
    classes: Sequence[Any] | None = None
    max_length: int | None = None
    eos: bool = False

    @property
    def are_numbers(self) -> bool:
        """Whether the labels are known not to be classes."""
        return self.task == "regression" or len(self.labels) > 1

    def check(self, dialect: Dialect) -> None:
        problems = Problems()
        if self.task not in (None, *TASKS):
            problems.add("data.task", f"is {self.task!r}.", did_you_mean(str(self.task), TASKS))
        if self.text and self.features:
            problems.add("data.features", "is set beside `text`.", "Keep one of them.")
        if len(self.text) > 2:
            problems.add("data.text", f"names {len(self.text)} columns.", "Name one, or a pair.")
        if self.task == "causal_lm" and (self.labels or self.features):
            key = "data.label" if self.labels else "data.features"
            problems.add(key, "has no use in `causal_lm`, which predicts `text`.", "Remove it.")
        if len(self.labels) > 1 and self.task == "classification":
            problems.add("data.label", "names several columns, which only `regression` takes.")
        if leaked := set(map(folded, self.labels)) & set(map(folded, self.text + self.features)):
            problems.add("data.label", f"{listing(map(repr, leaked))} is an input too.")
        length = self.max_length
        if length is not None and (type(length) is not int or length < 1):
            problems.add("data.max_length", f"should be a number of tokens, got {length!r}.")
        if dialect.decimal not in (".", ","):
            problems.add("data.decimal", f"should be '.' or ',', got {dialect.decimal!r}.")
        for key, sizes in (("delimiter", (1,)), ("quote", (0, 1))):
            value = getattr(dialect, key)
            if value is not None and not (isinstance(value, str) and len(value) in sizes):
                problems.add(f"data.{key}", f"should be one character, got {value!r}.")
        try:
            "a".encode(str(dialect.encoding or "utf-8"))
        except LookupError:
            problems.add("data.encoding", f"{dialect.encoding!r} is none of Python's encodings.")
        problems.raise_any()

    def wanted(self) -> dict[str, str]:
        """The columns that a table must have, each with the key that names it."""
        labels, text = self.labels, self.text
        if self.task == "causal_lm":
            text = text or ["text"]
        elif self.task or not text:
            labels = labels or ["label"]
        named = {"data.text": text, "data.features": self.features, "data.label": labels}
        return {name: key for key, names in named.items() for name in names}

    def filled_in(self, table: Table) -> "Columns":
        """With the defaults, which depend on the training table's header."""
        has_label = self.task != "causal_lm" and table.has("label")
        labels = self.labels or (["label"] if has_label else [])
        if self.text or self.features:
            return replace(self, labels=labels)
        taken = set(map(folded, labels))
        if table.has("text") and "text" not in taken:
            return replace(self, labels=labels, text=["text"])
        named = (name for name in table.header if not _INDEX.fullmatch(name))
        if not (features := [name for name in named if folded(name) not in taken]):
            raise RecipeError(problem(table.key, f"{table.name} has no column but the label."))
        return replace(self, labels=labels, features=features)


def names_in(value: Any) -> list[str]:
    """An option that names no column, one, or several."""
    return (
        [] if value is None else [*map(str, value if isinstance(value, (list, tuple)) else [value])]
    )


def read_tables(sources: dict[str, Any], columns: Columns, dialect: Dialect) -> dict[str, Samples]:
    columns.check(dialect)
    tables: dict[str, Table] = {}
    for split, source in sources.items():
        wanted = columns.wanted()
        tables[split] = table = opened(source, f"data.{split}", wanted, dialect)
        for name, key in wanted.items():
            table.column(name, key)
        columns = columns.filled_in(table)
        if columns.features and (columns.max_length or columns.eos):
            key = "data.max_length" if columns.max_length else "data.eos"
            text = f"is for text, but the inputs are the numbers in {listing(columns.features)}."
            raise RecipeError(problem(key, text, "Name a column in `data.text`, or remove it."))
        if columns.are_numbers:
            table.read(columns.text, columns.features + columns.labels)
        else:
            table.read(columns.text + columns.labels, columns.features)
    classes, labels = _labels(tables, sources, columns)
    parts = {split: _samples(tables[split], columns, labels.get(split)) for split in tables}
    for part in parts.values():
        part.classes, part.is_ordered = classes, columns.classes is not None
    train = parts["train"]
    train.notes.summary += [remark for table in tables.values() for remark in table.remarks]
    if columns.features:
        train.notes.record["features"] = columns.features
        train.notes.summary.append(f"features: {listing(columns.features, 8)}")
    if columns.labels and classes is None:
        train.notes.record["targets"] = columns.labels
    return parts


def _samples(table: Table, columns: Columns, labels: Tensor | None) -> Samples:
    if not columns.text:
        assert labels is not None
        return Features(table.numbers[:, : len(columns.features)], labels)
    texts = [_filled(table, columns.text[0]), *(table.texts[name] for name in columns.text[1:])]
    return Texts(Encoded(texts, columns.max_length, columns.eos), labels)


def _filled(table: Table, name: str) -> list[str]:
    cells = table.texts[name]
    if empty := cells.count(""):
        others = f", as in {empty - 1:,} more" if empty > 1 else ""
        text = f"the column {name!r} is empty{others}."
        raise table.mistake(cells.index(""), text, "Fill it in, or remove the row.")
    return cells


def _labels(
    tables: dict[str, Table], sources: dict[str, Any], columns: Columns
) -> tuple[list[str] | None, dict[str, Tensor]]:
    """The names of the classes, if the labels are such, and each split's labels."""
    if not columns.labels:
        return None, {}
    if columns.are_numbers:
        start = len(columns.features)
        return None, {split: each.numbers[:, start:].squeeze(1) for split, each in tables.items()}
    name = columns.labels[0]
    for table in tables.values():
        plain = {cell: _plain(cell) for cell in set(table.texts[name])}
        table.texts[name] = [plain[cell] for cell in table.texts[name]]
    cells = {split: _filled(table, name) for split, table in tables.items()}
    if columns.task is None and columns.classes is None and _are_measures(tables["train"], name):
        for table in tables.values():
            table.read([*table.texts], [*columns.features, name])
        return _labels(tables, sources, replace(columns, task="regression"))
    declared = {split: _declared(source, name) for split, source in sources.items()}
    for split, names in declared.items():
        if names:
            _check_known(tables[split], cells[split], [*map(str, range(len(names)))])
            cells[split] = [names[int(cell)] for cell in cells[split]]
    if columns.classes is not None or declared["train"]:
        classes = listed_classes(declared["train"] if columns.classes is None else columns.classes)
        listed = {_plain(each): each for each in classes}
        for split, table in tables.items():
            if not declared[split]:
                cells[split] = [listed.get(cell, cell) for cell in cells[split]]
            _check_known(table, cells[split], classes)
    else:
        classes = _distinct(tables, name, cells)
    return classes, {split: indices(each, classes) for split, each in cells.items()}


def _plain(label: str) -> str:
    """Without the differences that nobody sees."""
    return unicodedata.normalize("NFC", label).strip().strip("\0\u200b\ufeff")


def _are_measures(table: Table, name: str) -> bool:
    """Where no task says, labels with a fraction are numbers to predict."""
    values = [table.as_number(cell) for cell in set(table.texts[name])]
    return None not in values and any(value and value % 1 for value in values)


def _declared(source: Any, name: str) -> list[str]:
    """The names that a `datasets.ClassLabel` has for its numbers."""
    features = source.features if is_hub_dataset(source) else {}
    found = (
        getattr(kind, "names", []) for key, kind in features.items() if folded(key) == folded(name)
    )
    return list(next(found, []))


def _check_known(table: Table, cells: list[str], classes: list[str]) -> None:
    known = set(classes)
    for index, label in enumerate(cells):
        if label not in known:
            text = f"the label {label!r} is none of the classes."
            raise table.mistake(index, text, did_you_mean(label, classes))


def _distinct(tables: dict[str, Table], name: str, cells: dict[str, list[str]]) -> list[str]:
    """The classes of all splits. Two spellings of one label are a mistake."""
    first: dict[object, tuple[str, Table]] = {}
    for label, table in _spellings(tables, cells):
        other, source = first.setdefault(_meaning(label), (label, table))
        if other != label:
            place = source.place(source.texts[name].index(other))
            text = f"the label {label!r} is spelled {other!r} in {place}."
            hint = "Spell them alike. If they are two classes, list all in `data.classes`."
            raise table.mistake(table.texts[name].index(label), text, hint)
    classes = in_order(label for label, _ in first.values())
    if len(classes) < 2:
        text = f"the column {name!r} of {tables['train'].name} has one class only, {classes[0]!r}."
        raise RecipeError(problem("data.label", text))
    return classes


def _spellings(
    tables: dict[str, Table], cells: dict[str, list[str]]
) -> Iterator[tuple[str, Table]]:
    return ((label, tables[split]) for split in tables for label in dict.fromkeys(cells[split]))


def _meaning(label: str) -> str:
    """Alike for `Spam`, `spam` and `spam.`, and for `1` and `1.0`."""
    whole, _, fraction = label.partition(".")
    is_whole = whole.removeprefix("-").isdecimal() and not fraction.strip("0")
    return whole if is_whole else folded(label.removesuffix(".") or label)
