"""What only real processes show: their random numbers, and what a `Pipeline` leaves behind."""

import json
import platform

import pytest
import torch

from tests.support import models
from tests.support.processes import finished, torchrun
from tests.support.shared import shared_folder, split_shared

pytestmark = pytest.mark.end_to_end


@pytest.fixture(scope="module")
def seen_by_ranks():
    def run(folder):
        model = models.Stack(dropout=0.5)
        torch.save(model.state_dict(), weights := folder / "weights.pt")
        options = {"replicas": 2, "microbatches": 2, "weights": weights}
        split_shared(model, models.stack_batch(1), folder / "b", 2, **options)
        script = ["-m", "tests.support.users_script", folder / "b", folder]
        status, _, err = finished(*torchrun(2), *script)
        assert status == 0, err

    folder = shared_folder("users-script", run)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_each_rank_draws_its_own_dropout_and_their_generators_stay_in_step(seen_by_ranks):
    for seen in seen_by_ranks:
        assert all(seen["draws"].values()), seen["draws"]


def test_the_process_is_as_before_once_its_pipeline_has_gone(seen_by_ranks):
    has_glibc = platform.libc_ver()[0] == "glibc"
    for seen in seen_by_ranks:
        before = seen["before"]
        assert not before["handles SIGTERM"]
        assert not (has_glibc and before["keeps memory"])
        keeps_memory = has_glibc or before["keeps memory"]
        assert seen["during"] == before | {"handles SIGTERM": True, "keeps memory": keeps_memory}
        assert seen["after"] == before
