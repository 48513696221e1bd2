"""`trainprep.data.table`: the clean file's result, or the file, the row and the cause."""

import json
import pickle
import sys
from collections import Counter

import pytest
import torch
from torch.utils.data import DataLoader

from tests.pipeline.data_parts import reviews, tokenizer, write_csv
from trainprep import RecipeError
from trainprep.data import Splits, table

CLEAN = 'text,label\n"one, two",b\nNA,None\nnull,b\n#3 \'x,None\n'
ROWS = [("one, two", "b"), ("NA", "None"), ("null", "b"), ("#3 'x", "None")]


def written(folder, content, name="t.csv"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def rows_of(path, **options):
    train = table(path, val_fraction=0, task="classification", **options).train
    return [*zip(*train.source.columns, (train.classes[at] for at in train.labels), strict=True)]


def refusal(*paths, **options):
    with pytest.raises(RecipeError) as caught:
        table(*paths, **{"task": "classification", **options})
    return str(caught.value)


FORMS = {
    "clean.csv": CLEAN,
    "semicolons.csv": "text;label\none, two;b\nNA;None\nnull;b\n#3 'x;None\n",
    "tabs.tsv": "text\tlabel\none, two\tb\nNA\tNone\nnull\tb\n#3 'x\tNone\n",
    "bom.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "header.csv": CLEAN.replace("text,label", " Text , LABEL "),
    "empty rows.csv": CLEAN.replace("NA,", ",\n\n , \nNA,") + ",\n\n",
    "title.csv": "Reviews of May\n\n" + CLEAN,
    "padded title.csv": "Reviews,\n,\n" + CLEAN,
    "sep.csv": "sep=,\n" + CLEAN,
    "spaces.csv": CLEAN.replace("null,b", "null, b "),
    "empty column.csv": CLEAN.replace("\n", ",\n"),
    "mixed ends.csv": CLEAN.replace("\n", "\r\n", 2),
    "joined.csv": CLEAN.replace("null,", "text,label\nnull,"),
    "no glob [1].csv": CLEAN,
    "lines.jsonl": "\n".join(json.dumps({"label": y, "Text": x}) for x, y in ROWS),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_spreadsheets_form_gives_the_clean_result(name, tmp_path):
    assert rows_of(written(tmp_path, FORMS[name], name)) == ROWS


def test_parquet_and_a_named_encoding(tmp_path):
    pyarrow, parquet = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))
    (folder := tmp_path / "label=0").mkdir()
    rows = pyarrow.Table.from_pylist([{"text": x, "label": y} for x, y in ROWS])
    parquet.write_table(rows, folder / "t.parquet")
    assert rows_of(folder / "t.parquet") == ROWS
    path = written(tmp_path, CLEAN.replace("one", "é").encode("latin-1"))
    assert "data.encoding" in refusal(path)
    assert rows_of(path, encoding="latin-1")[0] == ("é, two", "b")


def test_json_values_stay_as_written(tmp_path):
    lines = '{"text": "01-02-03", "label": 10}\n{"text": "02-02-03", "label": "9"}\n'
    path = written(tmp_path, lines, "t.jsonl")
    assert rows_of(path) == [("01-02-03", "10"), ("02-02-03", "9")]
    assert table(path).classes == ["9", "10"]


def test_a_long_cell_and_a_line_break_are_read(tmp_path):
    rows = [("x" * 200_000, "a"), ('two\n"lines"', "b")]
    assert rows_of(write_csv(tmp_path / "t.csv", rows)) == rows


def test_lines_that_quotes_join_are_reported(tmp_path):
    path = written(tmp_path, 'text\na\n"so it\nb\n5"\n"c\nd"\n')
    (remark,) = table(path, task="causal_lm").train.notes.summary
    assert remark.endswith("quotes join lines in 2 rows; the longest has lines 3 to 5")
    rows = [("Dear Ann, hello\nwell, goodbye", "a"), ("b", "b")]
    assert rows_of(write_csv(tmp_path / "t.csv", rows)) == rows


def test_labels_that_look_alike_are_one_and_json_keeps_its_spaces(tmp_path):
    rows = [("  a\n", "\u00e9"), ("b", "e\u0301 "), ("c", "y")]
    lines = "\n".join(json.dumps({"text": x, "label": y}) for x, y in rows)
    expected = [("  a\n", "\u00e9"), ("b", "\u00e9"), ("c", "y")]
    assert rows_of(written(tmp_path, lines, "t.jsonl")) == expected


def test_a_lone_quote_swallows_no_row(tmp_path):
    path = written(tmp_path, 'text\tlabel\n"so it\ta\nb\tb\nc\ta\n', "t.tsv")
    assert rows_of(path) == [('"so it', "a"), ("b", "b"), ("c", "a")]
    path = written(tmp_path, 'text\tlabel\n"so it\ta\nb\tb\n5"\ta\nd\tb\n', "t.tsv")
    assert "t.tsv, row 2" in refusal(path)
    assert len(rows_of(path, quote="")) == 4


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        ("text,label\na,x\nb,\nc,y\n", {}, ["row 3", "'label' is empty"]),
        ("text,label\na,x\nb,y\nc\n", {}, ["row 4", "'label' is empty"]),
        ("text,label\na,x\n,y\n", {}, ["row 3", "'text' is empty"]),
        ("text,label\na,spam\nb,ham\nc,Spam\n", {}, ["row 4", "'Spam'", "'spam'", "row 2"]),
        ("text,label\na,spam\nb,y\nc,spam.\n", {}, ["row 4", "row 2"]),
        ('text,label\n"a\nb",x\n\nc,\n', {}, ["row 4 (line 5)", "'label' is empty"]),
        ('text,label\na,x\n"so it,y\nb,x\n', {}, ["row 3", "starts with a quote"]),
        ('text,label\na,y\n"so it,y\nb,x\n5",x\n', {}, ["row 3", "swallow"]),
        ('text,label,"n\na,x,1\nb,y,2"\nc,x,3\nd,y,4\n', {}, ["row 1", "swallow"]),
        ('label,text\ny,a\nx,"so\ny,b, c\nx,d\ny,5"\n', {}, ["row 3", "swallow"]),
        ("text,label\na,1\nb,0\nc,1.0\n", {}, ["row 4", "'1.0'"]),
        ("text,label\na,x\nb,y\nc,d,y\n", {}, ["row 4", "more cells"]),
        ("text,labels\na,x\n", {}, ["data.label", "Did you mean 'labels'"]),
        ("body,label\na,x\n", {"text": "text"}, ["data.text", "'body', 'label'"]),
        ("text,label,label\na,x,y\n", {}, ["2 columns called 'label'"]),
        ("text,label\na,x\nb,x\n", {}, ["one class only"]),
        ("text,label\na,x\nb,z\n", {"classes": ["x", "y"]}, ["row 3", "'z'"]),
        ("text,label\n", {}, ["no rows"]),
        ("", {}, ["is empty"]),
        ("a,label\n1,x\nnan,y\n", {}, ["row 3", "'nan'"]),
        ("a;label\n1,5;x\n2;y\n", {}, ["row 2", "decimal: ','"]),
        ("a;label\n1,5;x\n1.200;y\n", {"decimal": ","}, ["row 3", "'1.200'"]),
    ],
)
def test_a_flaw_is_named_with_its_file_and_row(content, options, words, tmp_path):
    message = refusal(written(tmp_path, content), **options)
    assert [word for word in ["t.csv", *words] if word not in message] == [], message


def test_what_is_no_file_here_is_refused(tmp_path):
    written(tmp_path, CLEAN, "train.csv")
    assert "Did you mean 'train.csv'" in refusal(tmp_path / "trian.csv")
    assert "is a URL" in refusal((tmp_path / "train.csv").as_uri())


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert "pip install 'trainprep[parquet]'" in refusal(written(tmp_path, "", "t.parquet"))


def test_features_and_a_number_to_predict(tmp_path):
    path = written(tmp_path, "a;b;Price\n1,5;TRUE;3\n-2;false;4,25\n")
    x, y = table(path, label="price", decimal=",", val_fraction=0).train[1]
    assert (x.tolist(), y.item()) == ([-2.0, 0.0], 4.25)
    assert "is an input too" in refusal(path, label="price", features=["a", "Price"])


def test_the_split_is_seeded_and_stratified(tmp_path):
    rows = [(at, label) for at, label in enumerate("a" * 80 + "b" * 20 + "c")]
    path = write_csv(tmp_path / "t.csv", rows, ("x", "label"))
    first, again, other = (table(path, val_fraction=0.25, seed=seed) for seed in (0, 0, 1))
    assert Counter(int(y) for _, y in first.val) == {0: 20, 1: 5}
    assert sorted(int(x) for x, _ in [*first.train, *first.val]) == list(range(101))
    assert torch.equal(first.val.rows, again.val.rows)
    assert not torch.equal(first.val.rows, other.val.rows)


def test_classes_are_numbered_once_for_all_splits(tmp_path):
    files = {"train": "abc", "val": "bc", "test": "c"}
    paths = [
        write_csv(tmp_path / f"{n}.csv", enumerate(v), ("x", "label")) for n, v in files.items()
    ]
    splits = table(*paths)
    assert splits.classes == ["a", "b", "c"]
    assert [[int(y) for _, y in part] for part in (splits.val, splits.test)] == [[1, 2], [2]]


def test_padding_has_no_label_though_it_is_the_end_token(tmp_path):
    path = write_csv(tmp_path / "t.csv", [("the film",), ("was",)], ("text",))
    train = table(
        path, task="causal_lm", eos=True, tokenizer=tokenizer(False), val_fraction=0
    ).train
    batch = next(iter(DataLoader(train, 2, collate_fn=train.collate)))
    assert batch["input_ids"].tolist() == [[3, 4, 2], [5, 2, 2]]
    assert batch["labels"].tolist() == [[3, 4, 2], [5, 2, -100]]


def test_pairs_are_truncated_counted_and_pickled(tmp_path):
    rows = [(text, "fine", label) for text, label in reviews()]
    path = write_csv(tmp_path / "t.csv", rows, ("a", "b", "label"))
    splits = table(path, text=["a", "b"], max_length=4, tokenizer=tokenizer(), val_fraction=0)
    train = pickle.loads(pickle.dumps(splits)).train
    assert train.truncated == sum(len(text.split()) > 3 for text, _, _ in rows) > 0
    assert {sample["input_ids"][-1].item() for sample in train} == {9}
    assert Splits([]).classes is None
