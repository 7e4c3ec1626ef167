"""Each piece of advice is a command that runs as printed, and gains what it says."""

import json
import shlex

import pytest
from autopart_cli.main import main
from click.testing import CliRunner

from autopart.api import read_plan
from autopart.ir import files
from autopart.solve import PlanOptions
from tests.support.profiles import chain_profile, with_two_sizes

PROFILE = "-it's a $profile.json"


def run(*words):
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("profile", "flags", "expected"),
    [
        (chain_profile(8), "-n 4 --microbatches 2 --schedule 1f1b", "Double the microbatches"),
        (chain_profile(4), "-n 2 --microbatches 4 --schedule gpipe", "Leave out --schedule"),
        (chain_profile(3), "-n 2 --keep-whole 'blocks.*'", "Leave out --keep-whole"),
        (chain_profile(4), "-n 2 --recompute always --schedule 1f1b", "Leave out --recompute"),
        (chain_profile(4), "-n 2 --schedule 1f1b --bandwidth 100GB/s", "no pipeline, but DDP"),
        (chain_profile(8), "-n 4 --schedule 1f1b --memory 78MiB --bandwidth 2GB/s", "2 replicas"),
        (chain_profile(4), "-n 3 --bandwidth 1MB/s --schedule 1f1b", "Use only 1 device"),
        (chain_profile(8), "-n 2 --microbatches 16 --memory 56MiB", "Adafactor"),
        (chain_profile(4), "-n 2 --for device-map", "autopart's own runtime"),
        (with_two_sizes(chain_profile(2)), "-n 1", "Double the microbatch size"),
        (with_two_sizes(chain_profile(4), 0), "-n 4 --microbatches 1 --schedule 1f1b", "Halve"),
    ],
)
def test_the_printed_command_gains_what_is_promised(profile, flags, expected):
    files.write(profile, PROFILE)
    lines = run("plan", f"./{PROFILE}", *shlex.split(flags), "-o", "plan.json").splitlines()
    before = read_plan("plan.json")
    at = next(at for at, line in enumerate(lines) if expected in line)
    gain = next(each.gain for each in before.prediction.suggestions if expected in each.change)
    assert f"{gain:.2f}x" in lines[at]
    program, *words = shlex.split(lines[at + 1])
    assert program == "autopart"
    run(*words, "-o", "advised.json")
    assert read_plan("advised.json").rows_per_second / before.rows_per_second >= 0.98 * gain > 1
    shown = json.loads(run("inspect", "plan.json", "--json"))
    assert lines[at + 1].strip() in [each["command"] for each in shown["suggestions"]]
    assert shown["advice"].endswith(shown["suggestions"][0]["command"])


def test_a_plan_that_nothing_improves_gets_no_command():
    files.write(chain_profile(2), "profile.json")
    assert "No change that was simulated gains 3%." in run("plan", "profile.json", "-n", "1")


def test_flags_give_the_same_options_again():
    options = PlanOptions(
        global_batch=8, replicas=1, keep_whole=["a b", "C"], compile=True, target="deepspeed"
    )
    words = ["profile.json", *options.as_flags()]
    parsed = main.commands["plan"].make_context("plan", words).params
    given = {name: parsed[name] for name in vars(options) if parsed[name] is not None}
    assert PlanOptions(**given) == options
