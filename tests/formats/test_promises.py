"""What a release has stored or offered must work in every later one.

The files in a version's folder are never written again. A new format gets a folder beside them.
"""

import inspect
import json
from pathlib import Path

import pytest
import torch
from autopart_cli.main import main
from msgspec.structs import replace

import autopart
from autopart.api import read_plan
from autopart.ir import files
from tests.support.parity import close
from tests.support.ranks import on_ranks

HERE = Path(__file__).parent
PLACEMENTS = {"version_1": [0, 1, 1, 0], "version_2": [0, 1]}
VERSIONS = pytest.mark.parametrize("folder", sorted(HERE.glob("version_*")), ids=lambda p: p.name)


@VERSIONS
@pytest.mark.filterwarnings("error")
def test_a_profile_a_cluster_and_a_plan_open(folder):
    plan = read_plan(folder / "plan.json")
    assert (plan.placement, plan.schedule.microbatches) == (PLACEMENTS[folder.name], 4)
    assert (
        plan.prediction.step_time
        == json.loads((folder / "plan.json").read_text())["prediction"]["step_time"]
    )
    again = autopart.plan(folder / "profile.json", cluster=folder / "cluster.json")
    assert again.cluster == plan.cluster


@VERSIONS
def test_a_bundle_resumes_from_its_checkpoint_as_it_did(folder, tmp_path):
    expected = json.loads((folder / "expected.json").read_text())
    batch = {name: torch.tensor(rows) for name, rows in expected["batch"].items()}

    def work(pipe):
        optimizer, losses = torch.optim.AdamW(pipe.parameters()), []
        assert pipe.restore(folder / "checkpoint", optimizer) == {"step": 1, "betas": (0.9, 0.999)}
        for _ in expected["losses"]:
            pipe.zero_grad()
            losses.append(pipe.step(batch).item())
            optimizer.step()
        return losses

    for losses in on_ranks(folder / "bundle", folder / "checkpoint", work):
        assert losses == pytest.approx(expected["losses"], rel=1e-4)
    loss = autopart.load(folder / "bundle", folder / "checkpoint")(**batch)["loss"]
    close(loss.detach(), torch.tensor(expected["losses"][0]))
    assert autopart.export_to(folder / "bundle", "torch-pipelining", tmp_path).path.exists()


def test_a_plan_without_room_for_float32_gradients_warns(tmp_path):
    plan = read_plan(HERE / "version_1" / "plan.json")
    room = plan.usable_memory(0)
    memory = {"parameters": room // 8, "gradients": room // 8, "master copies": room // 4}
    full = replace(plan.prediction.devices[0], memory=memory | {"optimizer": room // 2})
    tight = replace(plan, target="", prediction=replace(plan.prediction, devices=(full, full)))
    files.write(tight.sealed(), tmp_path / "plan.json")
    with pytest.warns(autopart.AutopartWarning, match="add up in float32"):
        read_plan(tmp_path / "plan.json")


def offered():
    flags = {
        f"autopart {name}": [
            flag for each in command.params for flag in (*each.opts, *each.secondary_opts)
        ]
        for name, command in main.commands.items()
    }
    calls = {name: getattr(autopart, name) for name in autopart.__all__}
    methods = inspect.getmembers(autopart.Pipeline, inspect.isfunction)
    calls |= {f"Pipeline.{name}": item for name, item in methods}
    errors = [
        name
        for name, item in calls.items()
        if isinstance(item, type) and issubclass(item, Exception)
    ]
    named = {
        name: list(inspect.signature(item).parameters)
        for name, item in calls.items()
        if name not in errors
    }
    return flags | named | dict.fromkeys(errors, ())


def test_every_promised_name_and_flag_is_still_there():
    found = offered()
    for name, promised in json.loads((HERE / "promised.json").read_text()).items():
        assert set(promised) <= set(found[name]), name
