import csv
import io
import json
import random
import tracemalloc
import types

import pytest

from autopart.apps.data import formats
from autopart.apps.data.columns import Column
from autopart.apps.data.labels import Labels
from autopart.apps.data.rows import Rows
from autopart.errors import FileError

COLUMNS = [Column("--input-column", ["text", "source"]), Column("--target-column", ["label"])]
ROWS = [["café, s'il vous plaît", "1"], ['say "no"; twice', "0"]]
CLEAN = 'text,label\n"café, s\'il vous plaît",1\n"say ""no""; twice",0\n'
TABS = 'text\tlabel\ncafé, s\'il vous plaît\t1\nsay "no"; twice\t0\n'
LINES = "".join(json.dumps({"id": 1, "Label": int(b), "TEXT": a}) + "\n" for a, b in ROWS)


def read(tmp_path, name, content, columns=COLUMNS, encoding=None):
    (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    rows = Rows(path, columns, encoding)
    return [row.cells for row in rows.read(reversed(range(len(rows))))][::-1]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CLEAN),
        ("excel.CSV", CLEAN.replace("\n", "\r\n").encode("utf-8-sig")),
        ("mac.csv", CLEAN.replace("\n", "\r")[:-1]),
        ("semicolons.csv", 'sep=;\ntext;label\ncafé, s\'il vous plaît;1\n"say ""no""; twice";0\n'),
        ("blank.csv", "\n" + CLEAN.replace("1\n", "1\n\n , \n,\n") + "\n\n"),
        ("header.csv", CLEAN.replace("text,label", ' "Text", LABEL ')),
        ("title.csv", "Reviews, text and label\nlabel,\n,\n" + CLEAN),
        ("trailing.csv", CLEAN.replace("\n", ",,\n")),
        ("joined.csv", CLEAN.replace("1\n", "1\n\ufeffText,Label\n")),
        ("plain.tsv", TABS),
        ("unicode.txt", TABS.encode("utf-16")),
        ("quoted.tsv", TABS.replace('say "no"; twice', '"say ""no""; twice"')),
        ("lines.jsonl", "\ufeff" + LINES.replace("\n", "\r\n\r\n")),
        ("lines", LINES),
    ],
)
def test_files_as_people_save_them(name, content, tmp_path):
    assert read(tmp_path, name, content) == ROWS


def test_a_new_format_is_a_reader_and_an_entry_in_the_table(tmp_path, monkeypatch):
    class Arrows(formats.Reader):
        def __init__(self, lines, head, columns, is_quoted):
            self.names = ("text", "label")

        def cells(self, lines):
            return next(lines).strip().split(" -> ")

    monkeypatch.setitem(formats.READERS, ".arrows", Arrows)
    assert read(tmp_path, "a.arrows", "".join(f"{a} -> {b}\n" for a, b in ROWS)) == ROWS


def test_loose_quotes_in_tsv_join_no_rows(tmp_path):
    for texts in (['"open', "between", 'closed"'], ['"Yes" he said', "then"]):
        content = "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)
        assert read(tmp_path, "a.tsv", content) == [[text, "1"] for text in texts]


def test_plain_text_has_a_row_on_each_line(tmp_path):
    content = "text\r\n\r\none, two\u2028three\n"
    assert read(tmp_path, "a.txt", content, COLUMNS[:1]) == [["text"], ["one, two\u2028three"]]


@pytest.mark.parametrize(
    ("name", "title"), [("a.csv", "Text\n"), ("a.csv", "Source,\n\n"), ("a.txt", "My rows\n")]
)
def test_a_title_that_holds_a_columns_name(name, title, tmp_path):
    content = title + "id,text\n1,hello\n".replace(",", "," if name == "a.csv" else "\t")
    assert read(tmp_path, name, content, COLUMNS[:1]) == [["hello"]]


def test_what_could_be_read_two_ways_is_not_guessed(tmp_path):
    content = "Source,Kaggle\nid,text\n1,hello\n"
    with pytest.raises(FileError, match="line 1: this or line 2 could be the header"):
        read(tmp_path, "a.csv", content, COLUMNS[:1])
    assert read(tmp_path, "a.csv", content, [Column("", ["text"])]) == [["hello"]]
    columns = [COLUMNS[0], COLUMNS[1]._replace(is_required=False)]
    with pytest.raises(FileError, match="line 2: this row has 'label', and the first has none"):
        read(tmp_path, "a.jsonl", '{"text": "a"}\n{"text": "b", "label": "c"}', columns)


def test_another_encoding_can_be_named(tmp_path):
    assert read(tmp_path, "a.csv", CLEAN.encode("cp1252"), encoding="cp1252") == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CLEAN.encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.csv", CLEAN + "one, two,1\n", "line 4: the header has 2 cells, and this row has 3"),
        ("a.csv", CLEAN + "\nTotal\n", "line 5: the header has 2 cells, and this row has 1"),
        ("a.csv", CLEAN + '"open,1\nmore,1\n', "line 4: a quotation mark"),
        ("a.csv", CLEAN + "more, \n", "line 4: 'label' is empty"),
        ("a.csv", "Title\ntext,lable\na,1\n", "line 2: there is no column 'label'.*'lable'"),
        ("a.csv", "text,source,label\na,b,1\n", "line 1: there are columns 'text' and 'source'"),
        ("a.csv", "label,text,\n1,hello, world\n", "line 2: the header has 2 cells"),
        ("a.jsonl", '{"text": NaN, "label": 1}', "line 1: 'text' is empty"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "\n \n", "is empty"),
        ("a.jsonl", LINES + '{"text": "a"}\n', "line 3: there is no column 'Label'"),
        ("a.jsonl", LINES + '{"text": "a", "label": null}\n', "line 3: 'Label' is empty"),
        ("a.jsonl", LINES + '{"text": ["a"], "label": 1}\n', "line 3: 'text' holds a list"),
        ("a.jsonl", LINES[:-4], "line 2: not JSON"),
        ("a.json", '[\n {"text": "a", "label": 1}\n]', "one object on each line"),
        ("a.xlsx", b"PK", "not plain text"),
    ],
)
def test_a_mistake_names_its_line_and_cause(name, content, message, tmp_path):
    with pytest.raises(FileError, match=message):
        read(tmp_path, name, content)


@pytest.mark.parametrize("delimiter", ",;")
def test_whatever_csv_writes_is_read_back(delimiter, tmp_path):
    draw, text = random.Random(0), io.StringIO()
    rows = [["a" + "".join(draw.choices('é",;\t\n 😀', k=6)) + "z", "1"] for _ in range(200)]
    csv.writer(text, delimiter=delimiter).writerows([["text", "label"], *rows])
    assert read(tmp_path, "a.csv", text.getvalue()) == rows


def test_a_large_file_is_not_held_and_may_not_change(tmp_path):
    (path := tmp_path / "a.csv").write_text("text,label\n" + ("word " * 200 + ",1\n") * 10_000)
    tracemalloc.start()
    rows = Rows(path, COLUMNS)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(rows), peak < path.stat().st_size / 20) == (10_000, True)
    path.write_text(CLEAN)
    with pytest.raises(FileError, match="has changed"):
        rows.read([0])


@pytest.mark.parametrize(
    ("own", "texts", "names", "values"),
    [
        (["LABEL_0", "LABEL_1"], ["1.0", "1"], ["LABEL_0", "LABEL_1"], [1, 1]),
        (["LABEL_0", "LABEL_1"], ["Yes", "no", "YES"], ["no", "Yes"], [1, 0, 1]),
        (["LABEL_0", "LABEL_1"], ["10", "1"], ["1", "10"], [1, 0]),
        (["POSITIVE", "NEGATIVE"], ["negative", "0"], ["POSITIVE", "NEGATIVE"], [1, 0]),
        (["1", "2"], ["1"], ["1", "2"], [0]),
        (["LABEL_0"], ["2.5"], ["LABEL_0"], [2.5]),
    ],
)
def test_labels_by_name_or_number(own, texts, names, values):
    labels = Labels(types.SimpleNamespace(id2label=own, num_labels=len(own)))
    for text in texts:
        labels.see(text)
    labels.settle()
    assert (labels.names, list(map(labels.value, texts))) == (names, values)
