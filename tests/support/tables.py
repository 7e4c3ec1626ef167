"""Reading data as `train` and `run` do, without a model."""

import functools
import json

from autopart.apps.data import shapes
from autopart.apps.data.lookup import looked_up
from autopart.apps.data.prompts import prompts
from autopart.apps.data.rows import Rows
from autopart.apps.data.run_options import DataOptions
from autopart.apps.data.sources import DataName

SHAPES = {
    "causal-lm": functools.partial(prompts, is_causal=True, has_template=False),
    "chat": functools.partial(prompts, is_causal=True, has_template=True),
    "seq2seq-lm": functools.partial(prompts, is_causal=False, has_template=False),
    "masked-lm": shapes.plain_text,
    "classification": shapes.labelled_texts,
    "token-classification": shapes.tagged_words,
    "question-answering": shapes.questions,
    "image-classification": shapes.images,
    "speech-seq2seq": shapes.speech,
}


def rows_of(path, task="classification", trains=True, **given):
    options = DataOptions(**given)
    name = DataName(path, options.subset, options.split, "train")
    found = looked_up(name, options, "causal-lm" if task == "chat" else task, trains)
    return Rows(found.table, SHAPES[task](found), skips_bad_rows=options.skip_bad_rows)


def cells_of(rows):
    return [row.cells for row in rows.read(reversed(range(len(rows))))][::-1]


def written(folder, name, content):
    """`content` is bytes, a text, or the objects of JSON Lines."""
    if isinstance(content, list):
        content = "".join(json.dumps(each) + "\n" for each in content)
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(folder, name, content, task="classification", **given):
    return cells_of(rows_of(written(folder, name, content), task, **given))
