import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from torch import nn

import autopart
from autopart.errors import AutopartError, FileError
from autopart.ir import files
from tests.support import models
from tests.support.parity import assert_loaded_matches, split

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "generated" / "example"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.skipif(
    f"transformers=={version('transformers')}" not in (ROOT / "constraints.txt").read_text(),
    reason="it is of the pinned Transformers' T5",
)
def test_the_committed_example_is_current(tmp_path, monkeypatch):
    """`make example` writes it again."""
    (tmp_path / "examples").mkdir()
    (tmp_path / "examples" / "tiny_t5.py").write_bytes(
        (ROOT / "examples" / "tiny_t5.py").read_bytes()
    )
    monkeypatch.chdir(tmp_path)
    options = {"keep_whole": ["T5Block"], "schedule": "1f1b", "profile": EXAMPLE}
    autopart.partition("examples/tiny_t5.py:build", devices=2, out="generated/example", **options)
    assert contents(tmp_path / "generated" / "example") == contents(EXAMPLE)


def test_stage_files_run_on_torch_alone():
    script = """
import sys, torch
from pipeline import Pipeline
pipeline, ids = Pipeline(), torch.randint(9, (3, 5))
named = [pair for stage in pipeline.children() for pair in stage.named_parameters()]
pipeline.load_weights({name: torch.randn_like(parameter) for name, parameter in named})
pipeline(ids, torch.ones_like(ids), ids)["loss"].backward()
assert all(parameter.grad.isfinite().all() for parameter in pipeline.parameters())
assert not {"autopart", "transformers"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-B", "-c", script], cwd=EXAMPLE, check=True, timeout=120)


def test_a_models_own_text_stays_text(tmp_path):
    hostile = 'x"""\nraise SystemExit #\\'
    names = ["class", "it's", hostile, "0"]

    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            for name in names:
                self.add_module(name, type(hostile, (models.Block,), {})(4))
            self.register_parameter("for", nn.Parameter(torch.randn(4)))

        def forward(self, torch_, F):
            for name in names:
                torch_ = self.get_submodule(name)(torch_) * getattr(self, "for")
            return {hostile: torch_, "loss": (torch_ * F).mean()}

    Odd.__name__ = hostile
    split(model := Odd(), models.pair(2), tmp_path / "b", 3)
    assert_loaded_matches(tmp_path / "b", model, models.pair(3))
    lint = [
        sys.executable,
        "-m",
        "ruff",
        "check",
        "--isolated",
        "--no-cache",
        "--select",
        "E9,F",
        tmp_path / "b",
    ]
    subprocess.run(lint, check=True, timeout=60)


def test_nothing_of_the_users_is_overwritten(tmp_path):
    model, batch, folder = models.Stack(), models.stack_batch(2), tmp_path / "b"
    split(model, batch, folder, 3)
    split(model, batch, folder, 2)
    assert not (folder / "stage_02.py").exists()

    with (folder / "stage_00.py").open("a") as file:
        file.write("# mine\n")
    before = contents(folder)
    with pytest.raises(FileError, match=r"stage_00\.py has been edited"):
        split(model, batch, folder)
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(FileError, match=r"other files, such as notes\.txt"):
        split(model, batch, folder, force=True)
    assert contents(folder) == before | {"notes.txt": b"mine"}
    (folder / "notes.txt").unlink()
    split(model, batch, folder, force=True)
    assert b"# mine" not in contents(folder)["stage_00.py"]


def test_a_full_disk_leaves_the_earlier_bundle(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    split(models.Stack(), models.stack_batch(2), tmp_path / "b")
    before = contents(tmp_path / "b")
    monkeypatch.setattr(files, "write", full)
    with pytest.raises(FileError, match="No space left"):
        split(models.Stack(), models.stack_batch(2), tmp_path / "b", 3)
    assert contents(tmp_path / "b") == before
    assert [path.name for path in tmp_path.iterdir()] == ["b"]


def test_profile_and_plan_work_separately_and_only_for_their_own_model(tmp_path):
    model, batch = models.Stack(), models.stack_batch(2)
    autopart.profile(model, batch, tmp_path / "profile.json")
    plan = autopart.plan(tmp_path / "profile.json", 3, tmp_path / "plan.json")
    given = {"profile": tmp_path / "profile.json", "plan": tmp_path / "plan.json"}
    assert autopart.partition(model, batch, out=tmp_path / "b", **given) == plan
    with pytest.raises(AutopartError, match="another model or workload"):
        autopart.partition(models.Stack(blocks=5), batch, out=tmp_path / "c", **given)
