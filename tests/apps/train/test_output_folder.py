"""One writer, no leftovers, and the best checkpoint."""

import contextlib
import json
import os
from pathlib import Path
from unittest import mock

import pytest
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from autopart.apps.train.output_folder import OutputFolder
from autopart.errors import FileError
from tests.support import texts
from tests.support.tables import written

pytestmark = pytest.mark.end_to_end


@pytest.fixture
def data(tmp_path):
    return texts.write_rows(tmp_path / "a.jsonl", text=texts.sentences(8))


def test_a_second_writer_is_refused(data, tmp_path):
    folder, out = texts.causal_bundle(), tmp_path / "out"
    (late := OutputFolder(out, resume=False)).earlier_run()
    with contextlib.closing(OutputFolder(out, resume=False)) as first:
        first.claim()
        for resume in (False, True):
            with pytest.raises(FileError, match="Another run is writing"):
                texts.train(folder, data, out, resume=resume)
    texts.train(folder, data, out)
    with contextlib.closing(late), pytest.raises(FileError, match="already holds config"):
        late.claim()


def test_a_resumed_run_removes_what_a_killed_one_left(data, tmp_path):
    folder, out = texts.causal_bundle(), tmp_path / "out"
    with mock.patch.object(Path, "replace", autospec=True, side_effect=os.replace) as renaming:
        texts.train(folder, data, out, save_every=2)
    unfinished = [call.args[0] for call in renaming.call_args_list]
    names = [str(path.relative_to(out)) for path in unfinished if path.parent == out]
    assert any(name.endswith(".partial") for name in names)
    mine = written(out, ".notes", "mine")
    names += [".lock", ".tmpA1b2C3", ".adapter-shards/a", f"checkpoint/state-{'c' * 12}/a"]
    left = [written(out, name, "half") for name in names]
    texts.train(folder, data, out, resume=True)
    assert [path for path in (*left, mine) if path.exists()] == [mine]


def test_the_best_model_is_kept_across_a_resume(data, tmp_path):
    """The held-out rows have other words, so their loss soon rises."""
    folder, out = texts.causal_bundle(), tmp_path / "out"
    texts.write_rows(data, text=["w1 w2 w3"] * 4)
    held_out = texts.write_rows(tmp_path / "b.jsonl", text=["w7 w8 w9 w10 w11"])
    options = {"lr": 0.03, "lr_schedule": "constant", "dropout": False, "tensorboard": True}
    texts.train(
        folder, data, out, steps=3, save_every=3, eval_data=held_out, keep_best=True, **options
    )
    losses = [row["eval_loss"] for row in texts.train(folder, data, out, steps=6, resume=True)]
    score = json.loads((out / "best" / "score.json").read_text())
    assert score == {"step": losses.index(min(losses)) + 1, "eval_loss": min(losses)}
    assert score["step"] <= 3
    ids = texts.tokenizer("$A </s>")("w7 w8 w9 w10 w11", return_tensors="pt")["input_ids"]
    best = transformers.AutoModelForCausalLM.from_pretrained(out / "best")
    assert best(ids, labels=ids).loss.item() == pytest.approx(min(losses), 1e-4)
    events = EventAccumulator(str(out / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("eval/loss")] == pytest.approx(losses)
