"""Files as people save them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import tracemalloc
import types
import zlib

import datasets
import huggingface_hub
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from autopart.apps.data import formats
from autopart.errors import FileError
from tests.support.tables import cells_of, read, rows_of, written

ROWS = [["café, s'il vous plaît", "1"], ['say "no"; twice', "0"]]
CLEAN = 'text,label\n"café, s\'il vous plaît",1\n"say ""no""; twice",0\n'
TABS = 'text\tlabel\ncafé, s\'il vous plaît\t1\nsay "no"; twice\t0\n'
OBJECTS = [{"id": 1, "Label": int(b), "TEXT": a} for a, b in ROWS]
LINES = "".join(json.dumps(each) + "\n" for each in OBJECTS)


def stored(write):
    write(pyarrow.Table.from_pylist(OBJECTS), sink := pyarrow.BufferOutputStream())
    return sink.getvalue().to_pybytes()


FILES = {
    "clean.csv": CLEAN,
    "excel.CSV": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "mac.csv": CLEAN.replace("\n", "\r")[:-1],
    "semicolons.csv": 'sep=;\ntext;label\ncafé, s\'il vous plaît;1\n"say ""no""; twice";0\n',
    "blank.csv": "\n" + CLEAN.replace("1\n", "1\n\n , \n,\n") + "\n\n",
    "header.csv": CLEAN.replace("text,label", ' "Text", LABEL '),
    "title.csv": "Reviews, text and label\nlabel,\n,\n" + CLEAN,
    "dated.csv": "Exported,2024-01-01\n" + CLEAN,
    "trailing.csv": CLEAN.replace("\n", ",,\n"),
    "joined.csv": CLEAN.replace("1\n", "1\n\ufeffText,Label\n"),
    "pandas.csv": ',text,label\n0,"café, s\'il vous plaît",1\n1,"say ""no""; twice",0\n',
    "plain.tsv": TABS,
    "unicode.txt": TABS.encode("utf-16"),
    "quoted.tsv": TABS.replace('say "no"; twice', '"say ""no""; twice"'),
    "headless.tsv": TABS.partition("\n")[2],
    "headless.csv": CLEAN.partition("\n")[2],
    "label-first.txt": "".join(f"{b}\t{a}\n" for a, b in ROWS),
    "lines.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "lines": LINES,
    "cases.jsonl": LINES.replace("TEXT", "text", 1),
    "array.json": json.dumps(OBJECTS),
    "indented.json": json.dumps(OBJECTS, indent=2, ensure_ascii=False).encode("utf-16"),
    "wrapped.json": json.dumps({"version": 1, "data": OBJECTS}, indent=1),
    "jq.jsonl": "\n".join(json.dumps(each, indent=2) for each in OBJECTS),
    "lines.jsonl.gz": gzip.compress(LINES.encode()),
    "array.json.bz2": bz2.compress(json.dumps(OBJECTS).encode("utf-8-sig")),
    "clean.csv.xz": lzma.compress(CLEAN.encode()),
    "plain.tsv.zst": pyarrow.compress(TABS.encode(), "zstd", asbytes=True),
    "a.parquet": stored(pyarrow.parquet.write_table),
    "parquet": stored(pyarrow.parquet.write_table),
    "a.feather": stored(pyarrow.feather.write_feather),
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(name, tmp_path):
    rows = rows_of(written(tmp_path, name, FILES[name]))
    assert (cells_of(rows), rows.warnings) == (ROWS, [])
    # A checkpoint of version 1 resumes only on rows with this checksum.
    assert rows.checksum == zlib.crc32("".join(map(repr, ROWS)).encode())


def test_text_that_looks_like_a_date_or_a_number_stays_as_it_is(tmp_path):
    rows = [["1984-07-24", "007"], ["NA", "1.50"]]
    assert read(tmp_path, "a.jsonl", [{"text": a, "label": b} for a, b in rows]) == rows
    assert read(tmp_path, "a.csv", "text,label\n1984-07-24,007\nNA,1.50") == rows


def test_a_new_format_is_a_function_and_an_entry_in_the_table(tmp_path, monkeypatch):
    def read_arrows(path, reading):
        for number, line in enumerate(path.read_text().splitlines(), start=1):
            yield number, dict(zip(("text", "label"), line.split(" -> "), strict=True))

    monkeypatch.setitem(formats.READERS, ".arrows", read_arrows)
    assert read(tmp_path, "a.arrows", "".join(f"{a} -> {b}\n" for a, b in ROWS)) == ROWS


def test_loose_quotes_in_tsv_join_no_rows_and_no_cells(tmp_path):
    for texts, doubts in ((['"open', "between", 'closed"'], 1), (['"Yes" he said', "then"], 0)):
        content = "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)
        rows = rows_of(path := written(tmp_path, "a.tsv", content))
        assert (cells_of(rows), len(rows.warnings)) == ([[text, "1"] for text in texts], doubts)
        if doubts:
            assert cells_of(rows_of(path, quotes=True)) == [["open\t1\nbetween\t1\nclosed", "1"]]
    content = 'source\ttarget\n"Go, he said\tand left."\n'
    assert read(tmp_path, "a.tsv", content, "seq2seq-lm") == [['"Go, he said', 'and left."']]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_whatever_csv_writes_is_read_back(delimiter, tmp_path):
    draw = random.Random(0)
    mixed = [["a" + "".join(draw.choices('é",;\t\n 😀', k=6)) + "z", "1"] for _ in range(200)]
    for rows in (mixed, [["a\tb\nc", "1"]], [["a\nb\tc", "1"]]):
        csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([["text", "label"], *rows])
        assert read(tmp_path, "a.csv", text.getvalue()) == rows


def test_plain_text_has_a_row_on_each_line(tmp_path):
    content = "text\r\n\r\none, two\u2028three\n"
    assert read(tmp_path, "a.txt", content, "causal-lm") == [["text"], ["one, two\u2028three"]]


@pytest.mark.parametrize(
    ("name", "title"), [("a.csv", "Text\n"), ("a.csv", "Source,\n\n"), ("a.txt", "My rows\n")]
)
def test_a_title_that_holds_a_columns_name(name, title, tmp_path):
    content = title + "id,text\n1,hello\n".replace(",", "," if name == "a.csv" else "\t")
    assert read(tmp_path, name, content, "masked-lm") == [["hello"]]


def test_what_could_be_read_two_ways_is_not_guessed(tmp_path):
    content, words = "Source,Kaggle\nid,text\n1,hello\n", ["word", "apple", "input", "pear", "plum"]
    with pytest.raises(FileError, match="line 1: this or line 2 could be the header"):
        read(tmp_path, "a.csv", content, "masked-lm")
    assert read(tmp_path, "a.csv", content, "masked-lm", input_columns="text") == [["hello"]]
    with pytest.raises(FileError, match="line 1: this or line 3 could be the header"):
        rows_of(path := written(tmp_path, "a.csv", "\n".join(words)), "causal-lm", trains=False)
    for given, first in (({"input_columns": "word"}, 1), ({"header": False}, 0)):
        assert cells_of(rows_of(path, "causal-lm", False, **given)) == [[w] for w in words[first:]]
    with pytest.raises(FileError, match=r"only 'cat', 'Katze'.*--no-header"):
        rows_of(path := written(tmp_path, "a.tsv", "cat\tKatze\ndog\tHund"), "seq2seq-lm")
    named = {"header": False, "input_columns": "2"}
    assert cells_of(rows_of(path, "seq2seq-lm", **named)) == [["Katze", "cat"], ["Hund", "dog"]]


def test_a_row_of_a_file_without_a_header_may_hold_a_columns_name(tmp_path):
    rows = [["It is so.", "So ist es."], ["source", "Quelle"], ["dog", "Hund"]]
    assert read(tmp_path, "a.tsv", "\n".join(map("\t".join, rows)), "seq2seq-lm") == rows


def test_another_encoding_can_be_named(tmp_path):
    assert read(tmp_path, "a.csv", CLEAN.encode("cp1252"), encoding="cp1252") == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CLEAN.encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.json", json.dumps(OBJECTS, ensure_ascii=False).encode("cp1252"), "not UTF-8"),
        ("a.csv", CLEAN + "one, two,1\n", "line 4: the header has 2 cells, and this row has 3"),
        ("a.csv", CLEAN + "\nTotal\n", "line 5: the header has 2 cells, and this row has 1"),
        ("a.tsv", TABS + "Total\n", "line 4: the header has 2 cells, and this row has 1"),
        ("a.csv", CLEAN + '"open,1\nmore,1\n', "line 4: a quotation mark"),
        ("a.csv", CLEAN + "more, \n", "line 4: 'label' is empty"),
        ("a.csv", "Title\ntext,lable\na,1\n", "line 2: there is no column 'label'.*'lable'"),
        ("a.csv", "text,input,label\na,b,1\n", "line 1: there are columns 'text' and 'input'"),
        ("a.csv", "text,text,label\na,b,1\n", "two columns are called 'text'"),
        ("a.jsonl", '{"text": "a", "text": "b", "label": 1}', "two columns are called 'text'"),
        ("a.csv", "label,text,\n1,hello, world\n", "line 2: the header has 2 cells"),
        ("a.jsonl", '{"text": NaN, "label": 1}', "line 1: 'text' is empty"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "\n \n", "is empty"),
        ("a.jsonl", LINES + '{"text": "a"}\n', "line 3: there is no column 'Label'"),
        ("a.jsonl", LINES + '{"review": "a", "stars": 1}\n', "line 3: there is no column 'TEXT'"),
        ("a.jsonl", LINES + '{"text": "a", "label": null}\n', "line 3: 'Label' is empty"),
        ("a.jsonl", LINES + '{"text": ["a"], "label": 1}\n', "line 3: 'TEXT' holds a list"),
        ("a.jsonl", LINES + '{"text": "\\ud800", "label": 1}\n', "line 3: .* half of a character"),
        ("a.jsonl", LINES[:-4], "line 2: not JSON"),
        ("a.json", json.dumps(OBJECTS)[:-4], "row 2: not JSON"),
        ("a.json", "[[1]]", "row 1: this is neither"),
        ("a.jsonl", '{"a":' * 10**4, "line 1: .*nested too deeply"),
        ("a.jsonl", [{str(n): 1} for n in range(5000)], "line 4097: .* more than 4,096 columns"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "Cannot read"),
        ("a.parquet", b"PAR1", "Cannot read"),
        ("a.xlsx", b"PK", "not plain text"),
        ("a.zip", b"PK", "Unpack it"),
    ],
    ids=lambda each: each[:30] if isinstance(each, str) else "",
)
def test_a_mistake_names_its_line_and_cause(name, content, message, tmp_path):
    with pytest.raises(FileError, match=message):
        read(tmp_path, name, content)


def test_skipped_rows_are_counted_and_named(tmp_path):
    lines = [
        {"text": "a", "label": 1, "id": 1},
        {"text": " ", "label": None, "id": 2},
        {"text": "b"},
    ]
    rows = rows_of(written(tmp_path, "a.jsonl", lines), skip_bad_rows=True)
    assert list(rows.described())[1:] == [
        "  Columns used: text -> label",
        "  Columns ignored: id",
        "  Skipped: 1 empty row (line 2)",
        "  Skipped: 1 bad row",
        f"    {tmp_path / 'a.jsonl'}, line 3: there is no column 'label' in this row.",
    ]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl.gz", "a.json", "a.parquet"])
def test_a_large_file_is_not_held(name, tmp_path):
    objects, path = [{"text": "word " * 1000, "label": 1}] * 5000, tmp_path / name
    if name == "a.parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(objects), path)
    else:
        content = {
            "a.csv": lambda: "text,label\n" + f"{objects[0]['text']},1\n" * 5000,
            "a.jsonl.gz": lambda: gzip.compress("\n".join(map(json.dumps, objects)).encode(), 1),
            "a.json": lambda: json.dumps(objects),
        }
        written(tmp_path, name, content[name]())
    tracemalloc.start()
    rows = rows_of(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    path.unlink()
    assert (len(rows), rows.read([4999])[0].cells[1], peak < 4 * 2**20) == (5000, "1", True)


def test_a_folder_of_shards_has_splits(tmp_path):
    for at, each in enumerate(OBJECTS):
        written(tmp_path, f"data/train-0000{at}-of-00002.jsonl", [each])
    written(tmp_path, "data/validation-00000-of-00001.jsonl", OBJECTS[:1])
    written(tmp_path, "README.md", "Made up.")
    rows = rows_of(tmp_path)
    assert (cells_of(rows), rows.warnings) == (ROWS, [])
    assert rows.read([1])[0].place == f"{tmp_path}/data/train-00001-of-00002.jsonl, line 1"
    assert cells_of(rows_of(tmp_path, split="validation")) == ROWS[:1]
    with pytest.raises(FileError, match=r"splits train, validation\. Did you mean 'validation'"):
        rows_of(tmp_path, split="valdation")
    written(tmp_path, "more.csv", CLEAN)
    assert "1 file in no split, which is not read: more.csv" in rows_of(tmp_path).warnings[0]


def with_classes():
    table = {"sentence": [a for a, _ in ROWS] + ["c"], "label": [1, 0, -1]}
    found = datasets.Dataset.from_dict(table)
    return found.cast_column("label", datasets.ClassLabel(names=["unacceptable", "acceptable"]))


def test_what_datasets_saves_keeps_the_names_of_its_classes(tmp_path):
    datasets.DatasetDict(train=with_classes(), test=with_classes()).save_to_disk(tmp_path / "a")
    with_classes().to_parquet(tmp_path / "b.parquet")
    for name in ("a", "a/test", "b.parquet"):
        rows = rows_of(tmp_path / name, skip_bad_rows=True)
        assert [cells[1] for cells in cells_of(rows)] == ["acceptable", "unacceptable"]
        assert (rows.table.reading.classes["label"][0], rows.warnings) == ("unacceptable", [])


def test_a_name_on_the_hub_with_subsets(tmp_path, monkeypatch):
    """A local folder stands in for the repository."""
    card = "".join(
        f"- config_name: {name}\n  data_files:\n  - split: train\n    path: {name}/train-*\n"
        for name in ("cola", "sst2")
    )
    written(repo := tmp_path / "repo", "README.md", f"---\nconfigs:\n{card}---\n")
    written(repo, "cola/train-0.jsonl", OBJECTS[:1])
    written(repo, "sst2/train-0.jsonl", OBJECTS)
    with pytest.raises(FileError, match=r"subsets \['cola', 'sst2'\]. Choose one with --subset"):
        rows_of(repo)
    assert cells_of(rows_of(repo, subset="cola")) == ROWS[:1]

    def builder(name, subset):
        assert name == "someone/glue"
        files = {"train": [f"hf://datasets/someone/glue@abc/{subset}/train-0.jsonl"]}
        return types.SimpleNamespace(config=types.SimpleNamespace(data_files=files))

    def download(name, path, repo_type, revision):
        assert (name, repo_type, revision) == ("someone/glue", "dataset", "abc")
        return str(repo / path)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets, "load_dataset_builder", builder)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    rows = rows_of(type(repo)("someone/glue"), subset="sst2")
    assert (cells_of(rows), rows.read([1])[0].place) == (
        ROWS,
        "someone/glue/sst2/train-0.jsonl, line 2",
    )
    for name in ("data/train.jsonl", "repo/missing", "train"):
        with pytest.raises(FileError, match="There is no file"):
            rows_of(type(repo)(name))
