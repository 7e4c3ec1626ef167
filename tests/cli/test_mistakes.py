"""Each mistake exits 2 with its cause, before the model is captured, and changes no file."""

import json
import os
import resource
import shutil
import signal
import socket
import sys
from pathlib import Path

import pytest
from autopart_cli.main import main
from click.testing import CliRunner

from autopart.capture import variants
from autopart.capture.trace import observer
from autopart.ir import files
from tests.support import models
from tests.support.processes import AUTOPART, ROOT, finished, started

MINE = """from tests.support import models
def build():
    return models.Stack(), models.stack_batch(2)
def broken():
    1 / 0
"""
MISTAKES = [
    ("partition ./nowhere -n 2", "There is no folder"),
    ("partition notes -n 2", "no config.json"),
    ("partition mine.py -n 2", "Name the function"),
    ("partition mine.py:biuld -n 2", "Did you mean 'build'"),
    ("partition mine.py:broken -n 2", "mine.py:5 raised ZeroDivisionError"),
    ("partition gpt", "how many devices"),
    ("partition gpt -n 2 --keep-whole GPTBlock", "Did you mean 'GPT2Block'"),
    ("partition gpt -n 2 --cut-before h.1", "Did you mean 'transformer.h.1'"),
    ("partition gpt -n 2 --hardware a100-80", "Did you mean 'a100-80gb'"),
    ("partition gpt -n 2 --task causal", "Did you mean 'causal-lm'"),
    ("partition gpt -n 2 --for deepsped", "Did you mean 'deepspeed'"),
    ("partition gpt -n 2 --task classification --for megatron", "decoder-only"),
    ("partition gpt -n 2 --seq-len 33", "more than the model's 32 positions"),
    ("partition gpt -n 2 --lora 2 --lora-target c_atn", "Did you mean 'c_attn'"),
    ("partition gpt -n 2 --lora-alpha 2", "need --lora RANK"),
    ("partition gpt -n 2 --lora 2 --lora-alpha 0", "above 0"),
    ("partition gpt -n 2 --lora 2 --lora-dropout 1", "below 1"),
    ("partition gpt -n 2 --lora 5000", "at most 4,096"),
    ("partition mine.py:build -n 2 --lora 2", "peft.get_peft_model"),
    ("partition gpt -n 2 --pack --task classification", "task causal-lm"),
    ("partition gpt -n 2 --memory lots", "not a memory size"),
    ("partition gpt -n 2 --memory 11", "not a memory size"),
    ("partition gpt -n 2 --memory 11000000GB", "not a memory size"),
    ("partition gpt -n 3 --replicas 2", "must divide"),
    ("partition gpt -n 2 --profile bundle", "another model or workload"),
    ("partition gpt --plan bundle", "another model or workload"),
    ("partition gpt -n 2 -o notes", "holds other files, such as mine.txt"),
    ("partition gpt -n 2 -o mine.py/bundle", "mine.py is a file"),
    ("partition gpt -n 5000", "must be 1 to 4096"),
    ("partition gpt -n 2000", "is too large"),
    ("partition gpt -n 2 --microbatches 99999", "must be 1 to 16384"),
    ("partition gpt -n 2 --microbatch-size 99999999", "A microbatch may have"),
    ("partition deep -n 2", "n_layer is 1,000,000, and the limit is 4,096"),
    ("profile gpt -o notes/mine.txt", "is not a profile"),
    ("profile gpt -o mine.py/profile.json", "mine.py is a file"),
    ("plan cut.json -n 2", "damaged or not JSON"),
    ("plan newer.json -n 2", "Upgrade autopart"),
    ("plan bundle/plan.json -n 2", "not a profile but an autopart-plan file"),
    ("plan bundle -n 2,x", "as in 4,8,16"),
    ("plan bundle -n 2,0", "must be 1 to 4096"),
    ("plan bundle -n 2,4 -o plan.json", "-o saves one plan"),
    ("plan bundle -n 2 --cluster cluster.json", "`memroy` - at `$.hosts[0].devices[0]`. Did you"),
    ("plan bundle -n 2 --memory 2MiB --granularity block -o plan.json", "No plan fits"),
    ("plan bundle -n 2 -o bundle/plan.json", "belongs to a bundle"),
    ("plan bundle -n 2 --hardware a100", "Did you mean 'a100-40gb'"),
    ("plan bundle -n 2 --memory 11000", "a unit"),
    ("inspect mine.py", "not JSON"),
    ("inspect notes", "Cannot read notes/plan.json"),
    ("inspect bundle --html notes", "is a folder"),
    ("inspect bundle --html a --trace a", "two names"),
    ("export notes --to deepspeed", "not a bundle"),
    ("verify notes", "not a bundle"),
    ("bench notes", "not a bundle"),
    ("run bundle --data nothing.csv", "nothing.csv"),
    ("train notes --data notes/mine.txt -o out", "not a bundle"),
    ("links -n 1", "needs two ranks"),
]


def contents(folder):
    kept = (path for path in folder.rglob("*") if "cache" not in str(path.relative_to(folder)))
    return {path: path.is_file() and path.read_bytes() for path in kept}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "generated" / "example", "bundle")
    Path("mine.py").write_text(MINE)
    Path("notes").mkdir()
    Path("notes/mine.txt").write_text("my work")
    (config := models.gpt2().config).save_pretrained("gpt")
    config.n_layer = 10**6
    config.save_pretrained("deep")
    profile = Path("bundle/profile.json").read_text()
    Path("cut.json").write_text(profile[:5000])
    Path("newer.json").write_text(profile.replace('"version": 2', '"version": 99'))
    Path("cluster.json").write_text(json.dumps({"hosts": [{"devices": [{"memroy": "1GB"}]}]}))
    return tmp_path


def run(arguments):
    return CliRunner().invoke(main, arguments.split(), catch_exceptions=False)


@pytest.mark.parametrize(("arguments", "message"), MISTAKES)
def test_it_is_named_early(arguments, message, folder):
    before, result = contents(folder), run(arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr and "Capturing" not in result.stderr
    assert contents(folder) == before


def test_the_limits_on_ops_modules_and_files(folder, monkeypatch):
    for module, name, message in (
        (observer, "MAX_OPS", "runs more than the limit"),
        (variants, "_MAX_MODULES", "limit of 10 modules"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(module, name, 10)
            assert message in run("partition mine.py:build -n 2").stderr
    with Path("huge.json").open("wb") as file:
        file.truncate(files.MAX_FILE_BYTES + 1)
    assert "is over 256 MiB" in run("plan huge.json -n 2").stderr


def test_no_network(folder):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{unanswered.getsockname()[1]}"
        settings = {"HF_ENDPOINT": address, "HF_HOME": str(folder / "cache"), "no_proxy": "*"}
        # The hub's client would sleep for 23 s between its tries.
        script = "import time, runpy; time.sleep = lambda _: None; runpy.run_module('autopart')"
        command = sys.executable, "-c", script, "partition", "some/model", "-n", 2
        status, out, err = finished(*command, **settings)
    assert (status, out) == (2, "")
    assert "Check the id and the network" in err and "Traceback" not in err


@pytest.mark.parametrize(
    "arguments",
    [
        "partition mine.py:build -n 3 --hardware t4 -o bundle",
        "plan bundle -n 1 --microbatches 400 -o mine.json",
        "inspect bundle --html page.html",
        "export bundle --to torch-pipelining",
    ],
)
def test_a_disk_that_fills_up(arguments, folder):
    before, limits = contents(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        result = run(arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.exit_code == 2 and "Free some space" in result.stderr
    assert contents(folder) == before


def test_a_pipe_is_written_to_and_not_replaced(folder):
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    try:
        assert run("plan bundle -n 1 -o pipe").exit_code == 0
        assert json.loads(os.read(reader, 2**16))["format"] == "autopart-plan"
    finally:
        os.close(reader)
    assert Path("pipe").is_fifo()


def test_ctrl_c(folder):
    before = contents(folder)
    with started(*AUTOPART, "partition", "gpt", "-n", 2, "-o", "bundle") as process:
        assert "Capturing\n" in iter(process.stderr.readline, "")
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(timeout=100)
    assert process.returncode == 2 and "Interrupted" in err and "Traceback" not in err
    assert contents(folder) == before
