"""The commands on real ranks."""

import json
import os
import signal

import pytest
import torch
from autopart_cli.main import main
from click.testing import CliRunner

from autopart.frontend.checkpoints import Checkpoint
from tests.support import texts
from tests.support.processes import AUTOPART, ROOT, finished, started, torchrun, wait_until

pytestmark = pytest.mark.end_to_end


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("processes")
    data = texts.write_rows(root / "a.jsonl", text=texts.sentences(30))
    return texts.causal_bundle(), "--data", data


def invoked(capfd, *arguments):
    """As `finished`, but only the ranks are new processes."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    of_ranks = capfd.readouterr()
    return result.exit_code, result.stdout + of_ranks.out, result.stderr + of_ranks.err


def logged(out):
    return (out / "log.jsonl").read_text().count("\n") if (out / "log.jsonl").exists() else 0


def test_a_run_that_is_killed_and_resumed_ends_with_the_same_weights(made, tmp_path, capfd):
    """With dropout and shuffling. The whole run is under torchrun, and the other is not."""
    options = ["train", *made, "--steps", 100, "--save-every", 7, "--lr", 0.01, "--threads", 1]
    status, shown, err = finished(
        *torchrun(2), "-m", "autopart", *options, "-o", tmp_path / "whole"
    )
    assert (status, shown.count("Rank 1: "), "tokens/s" in err) == (0, 1, True), err

    with started(*AUTOPART, *options, "-o", out := tmp_path / "broken") as process:
        wait_until(lambda: logged(out) > 9, process)
        process.kill()
        process.communicate(timeout=60)  # which ends only when the ranks have
    assert not (out / "config.json").exists()
    status, shown, err = invoked(capfd, "train", *made, "-o", out, "--resume", "--threads", 1)
    assert (status, "resumed after step" in shown) == (0, True), err
    found, expected = (dict(Checkpoint(folder)) for folder in (out, tmp_path / "whole"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    logs = [texts.read_rows(folder / "log.jsonl") for folder in (out, tmp_path / "whole")]
    assert [row["loss"] for row in logs[0]] == [row["loss"] for row in logs[1]]


def test_ctrl_c_leaves_no_process(made, tmp_path):
    with started(*AUTOPART, "train", *made, "--steps", 10**6, "-o", tmp_path) as process:
        wait_until(lambda: logged(tmp_path), process)
        os.killpg(process.pid, signal.SIGINT)
        _, err = process.communicate(timeout=60)
        assert (process.returncode, "Traceback" in err) == (2, False)
        with pytest.raises(ProcessLookupError):
            os.killpg(process.pid, 0)


def test_run_prints_only_predictions_and_a_mistake_only_once(made, capfd):
    status, shown, err = invoked(capfd, "run", *made, "--max-new-tokens", 2)
    assert status == 0, err
    assert [json.loads(line)["line"] for line in shown.splitlines()] == list(range(1, 31))
    with started(*AUTOPART, "run", *made, "--max-new-tokens", 1) as process:
        process.stdout.close()  # as `| head` does
        assert process.wait(200) == 0
    status, shown, err = invoked(capfd, "run", *made, "--input-column", "txt")
    assert (status, shown, err.count("Did you mean 'text'")) == (2, "", 1)


def test_the_prefix_language_model_example(tmp_path, capfd):
    example = ROOT / "examples" / "prefix_lm.py"
    options = ["-n", 2, "--hardware", "t4", "-o", tmp_path / "b"]
    assert invoked(capfd, "partition", f"{example}:build", *options)[0] == 0
    status, shown, err = finished(*torchrun(2), example, tmp_path / "b")
    assert status == 0, err
    losses = [float(line.split()[-1]) for line in shown.splitlines()]
    assert losses[-1] < losses[0] / 4
