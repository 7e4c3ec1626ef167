import json
import subprocess
import sys
from pathlib import Path

import pytest
from autopart_cli.main import main
from click.testing import CliRunner

EXAMPLE = str(Path(__file__).parents[2] / "generated" / "example")


def run(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


@pytest.mark.parametrize(
    "arguments",
    [["--help"], ["partition", "--help"], ["inspect", EXAMPLE], ["plan", EXAMPLE, "-n", "2"]],
)
def test_these_never_import_torch(arguments):
    script = (
        f"import sys; from autopart_cli.main import main; main({arguments}, "
        "standalone_mode=False); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120, capture_output=True)


def test_inspect_shows_stages_devices_cuts_and_baselines():
    text = run("inspect", EXAMPLE).stdout
    for expected in (
        "encoder.block.0",
        "equal_blocks",
        "best_blocks",
        "lower bound",
        "Peak",
        "hidden_states",
        "measured on",
    ):
        assert expected in text
    assert max(map(len, text.splitlines())) <= 100
    assert "\x1b" not in text


def test_inspect_as_json():
    found = json.loads(run("inspect", EXAMPLE, "--json").stdout)
    assert 0 < found["lower_bound"] <= found["step_time"] <= found["baselines"]["best_blocks"]
    assert 0 < found["utilization"] <= found["balance"] <= 1
    assert len(found["stages"]) == 2
    assert all(0 < device["peak_memory"] <= device["memory_limit"] for device in found["devices"])


def test_profile_plan_partition(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(
        "from tests.support import models\ndef build():\n    return models.Stack(), "
        "models.stack_batch(2)\n"
    )
    assert "Backward: weights" in run("profile", "mine.py:build").stdout
    assert run("plan", "profiles/mine.json", "-n", "3", "-o", "plan.json").exit_code == 0
    result = run("partition", "mine.py:build", "--plan", "plan.json")
    assert "Using the cached profile" in result.stderr
    assert Path("generated/mine/plan.json").read_text() == Path("plan.json").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("partition ./nowhere -n 2", "There is no folder"),
        ("partition . -n 2 -o b", "no config.json"),
        ("partition mine.py -n 2", "Name the function"),
        ("partition mine.py:biuld -n 2", "Did you mean 'build'"),
        ("partition mine.py:build -n 2", "mine.py:2 raised ZeroDivisionError"),
        ("partition mine.py:build", "how many devices"),
        ("partition mine.py:build -n 2 --memory lots", "not a memory size"),
        ("partition mine.py:build -n 2 --hardware a100-80", "Did you mean 'a100-80gb'"),
        (f"plan {EXAMPLE} -n 2 --memory 2MiB --granularity block -o plan.json", "No plan fits"),
        ("inspect mine.py", "not JSON"),
        ("verify .", "not a bundle"),
    ],
)
def test_a_mistake_exits_2_and_leaves_nothing(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text("def build():\n    1 / 0\n")
    result = run(*arguments.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["mine.py"]
