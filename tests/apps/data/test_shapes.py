"""Which columns mean what, in files that are shaped like public data sets."""

import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from autopart.apps.data.chat import Conversation, said
from autopart.errors import FileError
from tests.support.tables import cells_of, read, rows_of, written

ASKED, ANSWER, WORSE = (
    said("user", "Why so?"),
    said("assistant", "Just so."),
    said("assistant", "No."),
)
SYSTEM, CHAT = said("system", "Be brief."), [Conversation([ASKED, ANSWER])]
SHARED = [{"from": "human", "value": "Why so?"}, {"from": "gpt", "value": "Just so."}]
PAIR, SOURCE = ["Why so?", "Just so."], {"source": "some data set"}
ALPACA = {"instruction": "Why", "input": "so?", "output": "Just so."}
SQUAD = {"id": "7", "title": "A title", "context": "It is just so.", "question": "Why so?"}
SQUAD |= {"answers": {"text": ["just so", "so"], "answer_start": [6, 11]}}
SPANS = ["Why so?", "It is just so.", [("just so", 6), ("so", 11)]]
PREFERRED = [CHAT, [Conversation([ASKED, WORSE])]]
TAGGED = [["Ada", "sang"], ["B-PER", "O"]]

CASES = {
    "messages": ("chat", {"messages": [ASKED, ANSWER], **SOURCE}, CHAT),
    "messages, prompt": ("chat", {"prompt": "Why so?", "messages": [ASKED, ANSWER]}, CHAT),
    "messages, text": ("chat", {"text": "<user>Why so?", "messages": [ASKED, ANSWER]}, CHAT),
    "parts": (
        "chat",
        {
            "messages": [
                said("User", [{"type": "text", "text": "Why so?"}]),
                said("model", [{"type": "text", "text": "Just so."}]),
            ]
        },
        CHAT,
    ),
    "sharegpt": ("chat", {"id": "7", "conversations": SHARED}, CHAT),
    "sharegpt, system": (
        "chat",
        {"conversations": SHARED, "system": "Be brief."},
        [Conversation([SYSTEM, ASKED, ANSWER])],
    ),
    "alpaca": ("causal-lm", ALPACA | {"text": "All of it."}, ["Why\n\nso?", "Just so."]),
    "alpaca, no input": ("chat", ALPACA | {"instruction": "Why so?", "input": ""}, CHAT),
    "dolly": (
        "seq2seq-lm",
        {"instruction": "Why", "context": "so?", "response": "Just so.", "category": "qa"},
        ["Why\n\nso?", "Just so."],
    ),
    "orca": (
        "chat",
        {"system_prompt": "Be brief.", "question": "Why so?", "response": "Just so."},
        [Conversation([SYSTEM, ASKED, ANSWER])],
    ),
    "question": ("causal-lm", {"question": "Why so?", "answer": "Just so.", **SOURCE}, PAIR),
    "completion": ("chat", {"prompt": "Why so?", "completion": "Just so.", **SOURCE}, PAIR),
    "completion, text": (
        "causal-lm",
        {"text": "All.", "prompt": "Why so?", "completion": "Just so."},
        PAIR,
    ),
    "completion as chat": ("chat", {"prompt": [ASKED], "completion": [ANSWER]}, CHAT),
    "source": ("seq2seq-lm", {"source": "Why so?", "target": "Just so."}, PAIR),
    "summary": ("seq2seq-lm", {"article": "Why so?", "highlights": "Just so.", "id": "7"}, PAIR),
    "text": ("causal-lm", {"text": "Why so?", "url": "a", **SOURCE}, PAIR[:1]),
    "text, label": ("masked-lm", {"text": "Why so?", "label": 1}, PAIR[:1]),
    "preference": (
        "causal-lm",
        {"prompt": "Why so?", "chosen": "Just so.", "rejected": "No."},
        [PAIR, ["Why so?", "No."]],
    ),
    "preference, no prompt": (
        "causal-lm",
        {"chosen": "Why so? Now so.", "rejected": "Why so? No."},
        [["Why so?", " Now so."], ["Why so?", " No."]],
    ),
    "preference as chat": (
        "chat",
        {"chosen": [ASKED, ANSWER], "rejected": [ASKED, WORSE]},
        PREFERRED,
    ),
    "preference, both": (
        "chat",
        {"prompt": "Why so?", "chosen": [ASKED, ANSWER], "rejected": [ASKED, WORSE]},
        PREFERRED,
    ),
    "preference, turns": (
        "chat",
        {"prompt": [ASKED], "chosen": [ANSWER], "rejected": [WORSE]},
        PREFERRED,
    ),
    "sst2": ("classification", {"idx": 0, "sentence": "Why so?", "label": 1}, ["Why so?", "1"]),
    "qnli": (
        "classification",
        {"question": "Why so?", "sentence": "Just so.", "label": 1},
        [*PAIR, "1"],
    ),
    "boolq": (
        "classification",
        {"question": "Why so?", "passage": "Just so.", "label": 1},
        [*PAIR, "1"],
    ),
    "question, context, as chat": (
        "chat",
        {"question": "Why", "context": "so?", "answer": "Just so."},
        [Conversation([said("user", "question: Why context: so?"), ANSWER])],
    ),
    "qqp": (
        "classification",
        {"question1": "Why so?", "question2": "Just so.", "is_duplicate": 0},
        [*PAIR, "0"],
    ),
    "stsb as text": (
        "seq2seq-lm",
        {"sentence1": "a", "sentence2": "b", "label": 3.8},
        ["sentence1: a sentence2: b", "3.8"],
    ),
    "mnli as text": (
        "seq2seq-lm",
        {"premise": "a", "hypothesis": "b", "label": "neutral"},
        ["hypothesis: b premise: a", "neutral"],
    ),
    "squad": ("question-answering", SQUAD, SPANS),
    "squad, none": (
        "question-answering",
        SQUAD | {"answers": {"text": [], "answer_start": []}},
        [*SPANS[:2], []],
    ),
    "squad, flat": (
        "question-answering",
        {"question": "When?", "context": "In 1984.", "answer": 1984},
        ["When?", "In 1984.", [("1984", None)]],
    ),
    "squad as text": (
        "seq2seq-lm",
        SQUAD,
        ["question: Why so? context: It is just so.", "just so"],
    ),
    "conll": (
        "token-classification",
        {"tokens": TAGGED[0], "pos_tags": [1, 2], "ner_tags": TAGGED[1]},
        TAGGED,
    ),
}


def saved_as(form, row, folder):
    if form == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row] * 2), folder / "a.parquet")
        return folder / "a.parquet"
    if form == "json":
        shouted = {key.upper(): value for key, value in row.items()}
        return written(folder, "a.json", json.dumps([shouted, {}, shouted]).encode("utf-8-sig"))
    if form == "jsonl":
        return written(folder, "a.jsonl", [row] * 2)
    # Lists and objects are written as Python prints them, which pandas does too.
    writer = csv.writer(text := io.StringIO(), delimiter=form)
    writer.writerows(
        [["My data"], [], map(str.title, row), row.values(), [""] * len(row), row.values()]
    )
    return written(folder, "a.csv", text.getvalue().encode("utf-8-sig"))


@pytest.mark.parametrize("name", CASES)
def test_each_shape_in_each_form(name, tmp_path):
    task, row, cells = CASES[name]
    for form in ("jsonl", "json", "parquet", ",", ";", "\t"):
        rows = rows_of(saved_as(form, row, tmp_path), task)
        assert (cells_of(rows), rows.warnings) == ([cells] * 2, []), form


@pytest.mark.parametrize(
    ("task", "row", "message", "answer", "cells"),
    [
        (
            "causal-lm",
            {"content": "Why is it so?", "source": "wiki"},
            "'source' and 'content'",
            {"input_columns": "content"},
            ["Why is it so?"],
        ),
        (
            "causal-lm",
            {"prompt": "Why so?", "reply": "Just so."},
            "'prompt' and 'reply'",
            {"target_column": "reply"},
            PAIR,
        ),
        (
            "causal-lm",
            {"text": "Why so?", "summary": "Just so."},
            "--no-target",
            {"no_target": True},
            PAIR[:1],
        ),
        (
            "causal-lm",
            {"text": "All.", "question": "Why so?", "answer": "Just so."},
            "'text' and 'question'",
            {"input_columns": "question"},
            PAIR,
        ),
        (
            "causal-lm",
            {"instruction": "Why so?", "reply": "Just so."},
            "no column with the answers",
            {"target_column": "reply"},
            PAIR,
        ),
        (
            "causal-lm",
            {"prompt": "Why so?", "completion": "Just so.", "label": False},
            "bad answers",
            {"target_column": "completion"},
            PAIR,
        ),
        (
            "causal-lm",
            {"question": "Why?", "choices": ["a", "b"], "answer": "a"},
            "'question' and 'choices'",
            {"input_columns": ["question", "choices"]},
            ["question: Why? choices: a, b", "a"],
        ),
        (
            "chat",
            {"messages": [ASKED, ANSWER], "prompt": "a", "completion": "b"},
            "'messages' and 'prompt'",
            {"input_columns": "prompt"},
            ["a", "b"],
        ),
        (
            "chat",
            {"messages": [ASKED, ANSWER], "chosen": [ASKED, ANSWER], "rejected": [ASKED, WORSE]},
            "learn the preferences",
            {"rejected_column": "rejected"},
            PREFERRED,
        ),
        (
            "chat",
            {"messages": [ASKED, ANSWER], "chosen": [ASKED, ANSWER], "rejected": [ASKED, WORSE]},
            "learn the first",
            {"input_columns": "chosen"},
            CHAT,
        ),
        (
            "seq2seq-lm",
            {"a": {"b": "Why so?", "c": "Just so."}},
            "only 'a.b', 'a.c'",
            {"input_columns": "a.b", "target_column": "A.C"},
            PAIR,
        ),
        (
            "causal-lm",
            {"prompt": "Why so?", "completion": "Just so.", "label": 0},
            "bad answers",
            {"target_column": "completion"},
            PAIR,
        ),
        *(
            (
                "causal-lm",
                {"question": "Why so?", "answer": "Just so."} | more,
                f"'question' and '{next(iter(more))}",
                {"input_columns": "question"},
                PAIR,
            )
            for more in ({"A": "x", "B": "y"}, {"context": {"text": ["x"]}}, {"history": [["x"]]})
        ),
        (
            "classification",
            {"prompt": "Why so?", "response": "Just so.", "label": 1},
            "'prompt' and 'response'",
            {"input_columns": ["prompt", "response"]},
            [*PAIR, "1"],
        ),
        (
            "classification",
            {"title": "a", "content": "b", "label": 1},
            "no column 'text'",
            {"input_columns": ["title", "content"]},
            ["a", "b", "1"],
        ),
    ],
)
def test_where_two_readings_are_plausible_it_asks(task, row, message, answer, cells, tmp_path):
    with pytest.raises(FileError, match=message):
        read(tmp_path, "a.jsonl", [row], task)
    assert read(tmp_path, "a.jsonl", [row], task, **answer) == [cells]


def test_a_long_text_that_is_ignored_gets_a_warning(tmp_path):
    path = written(tmp_path, "a.jsonl", [{"text": "Add two.", "code": "return a + b"}])
    assert "'code' is ignored" in rows_of(path, "causal-lm").warnings[0]
    assert not rows_of(path, "causal-lm", target_column="code").warnings


def test_named_columns_say_that_they_get_no_template(tmp_path):
    path = written(tmp_path, "a.jsonl", [{"question": "Why so?", "answer": "Just so."}])
    assert "Add --chat" in rows_of(path, "chat", input_columns="question").warnings[0]
    rows = rows_of(path, "chat", input_columns="question", chat=True)
    assert (cells_of(rows), rows.warnings) == ([CHAT], [])


def test_run_asks_as_train_has(tmp_path):
    path = written(tmp_path, "a.jsonl", [CASES["preference, both"][1]])
    assert cells_of(rows_of(path, "chat", trains=False)) == [[Conversation([ASKED])]]


def test_a_turn_that_is_marked_as_not_to_be_learned(tmp_path):
    row = {"messages": [ASKED, WORSE | {"loss": False}, ASKED, ANSWER | {"loss": True}]}
    assert read(tmp_path, "a.jsonl", [row], "chat")[0][0].learned == [3]


def test_a_name_above_numbers_is_a_header_however_it_ends(tmp_path):
    content, named = "No.,English,French\n1,Go,Va\n2,Run,Cours\n", {"input_columns": "2"}
    with pytest.raises(FileError, match=r"only 'No\.', 'English'"):
        read(tmp_path, "a.csv", content, "masked-lm", **named)


def test_a_column_that_only_late_rows_have_counts(tmp_path):
    rows = [{"instruction": "Why so?", "output": "Just so."}] * 1500 + [ALPACA]
    assert read(tmp_path, "a.jsonl", rows, "causal-lm")[-2:] == [PAIR, ["Why\n\nso?", "Just so."]]
    with pytest.raises(FileError, match="line 1: there is no column 'output'"):
        read(tmp_path, "a.jsonl", [{"text": "a"}, {"text": "b", "output": "c"}], "causal-lm")


def test_a_translation_says_which_way_it_goes(tmp_path):
    path = written(tmp_path, "a.jsonl", [{"translation": {"en": "Yes", "ro": "Da"}}])
    rows = rows_of(path, "seq2seq-lm")
    assert cells_of(rows) == [["Yes", "Da"]] and "--input-column translation.ro" in rows.warnings[0]
    rows = rows_of(path, "seq2seq-lm", input_columns="translation.ro")
    assert (cells_of(rows), rows.warnings) == ([["Da", "Yes"]], [])


@pytest.mark.parametrize("end", ["", "</s>\n"])
def test_an_answer_that_would_be_appended_again(end, tmp_path):
    path = written(tmp_path, "a.jsonl", [ALPACA | {"text": f"Why so? Just so.{end}"}])
    (warning,) = rows_of(path, "causal-lm", input_columns="text").warnings
    assert "'text' already ends with 'output'" in warning and "--no-target" in warning
    rows = rows_of(path, "causal-lm", input_columns="text", no_target=True)
    assert (cells_of(rows), rows.warnings) == ([[f"Why so? Just so.{end}"]], [])


def test_only_the_answer_of_a_long_prompt_is_learned(tmp_path):
    row = {"prompt": [ASKED, WORSE, ASKED], "completion": [ANSWER]}
    assert read(tmp_path, "a.jsonl", [row], "chat")[0][0].learned == [3]


def test_squad_in_its_own_layout(tmp_path):
    answers = [{"text": text, "answer_start": at} for text, at in SPANS[2]]
    asked = [{"id": "7", "question": "Why so?", "answers": each} for each in (answers, [])]
    article = {"title": "A", "paragraphs": [{"context": SPANS[1], "qas": asked}]}
    content = json.dumps({"version": "v2.0", "data": [article]})
    assert read(tmp_path, "a.json", content, "question-answering") == [SPANS, [*SPANS[:2], []]]
    assert read(tmp_path, "a.json", content, "seq2seq-lm")[1][1] == "unanswerable"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.txt", "-DOCSTART- -X- O\n\nAda NNP B-PER\nsang VBD O\n\n# SYM O\n"),
        ("a.conll", "# id = 1\r\nAda\tB-PER\r\nsang\tO\r\n\r\n\r\n#\tO"),
        ("a.tsv", "\ufeffword\ttag\nAda\tB-PER\nsang\tO\n\t\n#\tO\n"),
        ("a.conll", "0\tAda\tB-PER\n1\tsang\tO\n\n0\t#\tO\n"),
        ("a.tsv", "text\ttags\nAda sang\tB-PER O\n#\tO\n"),
    ],
)
def test_tagged_words(name, content, tmp_path):
    assert read(tmp_path, name, content, "token-classification") == [TAGGED, [["#"], ["O"]]]


def test_a_list_as_numpy_prints_it_is_not_joined_into_one_word(tmp_path):
    content = "tokens,tags\n['Ada' 'sang'],['B-PER' 'O']\n"
    with pytest.raises(FileError, match="line 2: 'tokens' must be a list"):
        read(tmp_path, "a.csv", content, "token-classification")


@pytest.mark.parametrize("names", [("cat/1.jfif", "train/1.png"), ("cat/1.jpg", "dog/test_1.jpg")])
def test_classes_and_files_that_look_like_a_split(names, tmp_path):
    for name in names:
        written(tmp_path, name, b"")
    found = cells_of(rows_of(tmp_path, "image-classification"))
    assert found == [name.split("/")[::-1] for name in names]


def test_images_and_sounds_in_folders(tmp_path):
    for name in ("train/cat/1.png", "train/dog/1.JPG", "test/cat/2.png"):
        written(tmp_path / "pets", name, b"")
    found = cells_of(rows_of(tmp_path / "pets", "image-classification"))
    assert found == [["1.png", "cat"], ["1.JPG", "dog"]]
    written(tmp_path / "talk", "clips/1.wav", b"")
    written(tmp_path / "talk", "metadata.csv", "file_name,transcription\nclips/1.wav,Hello.\n")
    assert cells_of(rows_of(tmp_path / "talk", "speech-seq2seq")) == [["clips/1.wav", "Hello."]]
