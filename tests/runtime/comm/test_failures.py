"""On real ranks. Each job must end, well before the tests' own time-outs, and say why."""

import shutil
import threading

import pytest
import torch

import autopart
from autopart.errors import InputError, RankError
from autopart.runtime.comm.watchdog import Watchdog
from autopart.runtime.launch.job import Job
from autopart.runtime.launch.local_ranks import run_locally
from tests.support import faults, models
from tests.support.parity import split
from tests.support.processes import finished, torchrun
from tests.support.ranks import on_ranks, on_transports
from tests.support.shared import split_shared

WHERE = "in stage 1, at F1.2 (forward of microbatch 2)"
CAUSES = {
    "dies": ("Rank 1 has died", WHERE),
    "raises": ("ZeroDivisionError", WHERE),
    "hangs": ("Rank 1 has been stuck", WHERE),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder, cuts = tmp_path_factory.mktemp("failures") / "b", ["blocks.1", "blocks.3"]
    model = models.Stack()
    torch.save(model.state_dict(), weights := folder.with_name("weights.pt"))
    split_shared(
        model, models.stack_batch(1), folder, 3, cut_before=cuts, schedule="1f1b", weights=weights
    )
    return folder


@pytest.mark.parametrize("fault", CAUSES)
@pytest.mark.end_to_end
def test_the_first_cause_under_our_own_launcher(fault, made):
    with pytest.raises(RankError) as caught:
        run_locally(Job(faults.Faulty(made, fault), 3, "cpu", faults.NO_TIMEOUT))
    assert all(part in str(caught.value) for part in CAUSES[fault])


@pytest.mark.parametrize("fault", ["dies", "raises and lingers"])
@pytest.mark.end_to_end
def test_the_first_cause_under_torchrun(fault, made):
    status, _, err = finished(*torchrun(3), "-m", "tests.support.faults", made, fault)
    assert status
    assert all(part in err for part in CAUSES[fault.split()[0]]), err


def test_a_gpu_that_is_not_there_is_refused_before_any_rank_connects(made, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(autopart.AutopartError, match="no GPU here"):
        autopart.Pipeline(made, device="cuda")


def test_ranks_that_hold_different_bundles_refuse_to_start(made, tmp_path):
    edited = shutil.copytree(made, tmp_path / "b")
    path = edited / "stage_00.py"
    path.write_text(path.read_text().replace("F.gelu", "F.relu"))

    def work(transport):
        with pytest.raises(InputError, match="different bundles"):
            autopart.Pipeline(edited if transport.rank == 2 else made, transport=transport)

    on_transports(made, work)


def test_a_mistake_on_one_rank_is_raised_by_all_and_they_go_on(made):
    def work(pipe):
        batch = models.stack_batch(4)
        with pytest.raises(InputError, match="input_ids is float32"):
            pipe.step({**batch, "input_ids": torch.ones(4, 6)} if pipe.rank == 1 else batch)
        with pytest.raises(InputError, match="different"):
            (pipe.predict if pipe.rank == 2 else pipe.step)(batch)
        return pipe.step(batch).item()

    assert len(set(on_ranks(made, None, work))) == 1


def test_a_tensor_that_one_rank_lacks_is_named_by_all(made):
    weights = models.Stack().state_dict()
    del weights["blocks.2.up.bias"]

    def work(transport):
        with pytest.raises(autopart.AutopartError, match=r"blocks\.2\.up\.bias"):
            autopart.Pipeline(made, weights, transport=transport)

    on_transports(made, work)


def test_a_store_that_never_answers_holds_no_rank_up(monkeypatch):
    monkeypatch.setattr("autopart.runtime.comm.watchdog._ROLL_CALL", 0.1)
    released = threading.Event()

    class Unreachable:
        """As in TCPStore, a call holds its connection until the reply comes."""

        def __init__(self):
            self.connection = threading.Lock()

        def clone(self):
            return Unreachable()

        def set(self, *_):
            with self.connection:
                pass

        def check(self, *_):
            with self.connection:
                released.wait()
            raise RuntimeError

        compare_set = check

    try:
        watchdog = Watchdog(Unreachable(), 1, 2, 1000)
        assert "Rank 0 has died" in watchdog.explain("timed out")
        watchdog.note("between steps")
    finally:
        released.set()


def test_copies_of_a_weight_that_start_apart_are_refused(tmp_path):
    split_shared(
        models.Stack(tied=True),
        models.stack_batch(2),
        tmp_path / "b",
        cut_before=["blocks.2"],
        schedule="1f1b",
    )
    own = [models.Stack(tied=True).state_dict() for _ in range(2)]
    with pytest.raises(InputError, match=r"different values for embed\.weight"):
        on_transports(
            tmp_path / "b", lambda t: autopart.Pipeline(tmp_path / "b", own[t.rank], transport=t)
        )


def test_weights_that_have_gone_are_not_replaced_by_random_ones(tmp_path):
    models.gpt2(1).save_pretrained(tmp_path / "model")
    split(tmp_path / "model", None, tmp_path / "b", 1, seq_len=8, inference=True)
    (tmp_path / "model" / "model.safetensors").unlink()
    with pytest.raises(autopart.AutopartError, match="holds no weights"):
        on_ranks(tmp_path / "b", None, lambda pipe: None)
