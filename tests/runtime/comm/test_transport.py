"""What a step asks of NCCL and of a GPU, with stand-ins for both."""

import os
import queue
import threading
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import autopart
from autopart.errors import InputError
from autopart.runtime.comm import transport, watchdog
from autopart.runtime.comm.sharing import SharedTensors
from tests.support import models
from tests.support.parity import close, split
from tests.support.ranks import TIMEOUT, on_ranks, on_transports
from tests.support.shared import split_shared


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Two replicas of two devices, with a tied weight."""
    folder, model = tmp_path_factory.mktemp("transport") / "b", models.Stack(2, tied=True)
    options = {"replicas": 2, "cut_before": ["blocks.1"], "schedule": "1f1b"}
    split_shared(model, models.stack_batch(1), folder, 4, **options)
    return folder, model.state_dict()


def test_a_step_reads_no_value_from_its_device(made, monkeypatch):
    """A tensor on the meta device has no values, so reading one raises."""
    monkeypatch.setattr(SharedTensors, "check_copies_equal", lambda *_: None)

    def work(each):
        on_host = each.all_reduce
        each.device = torch.device("meta")
        each.all_reduce_on_host = lambda tensor, largest: on_host(tensor, largest=largest)
        pipe = autopart.Pipeline(*made, transport=each)
        return [pipe.step(models.stack_batch(8)), *(p.grad for p in pipe.parameters())]

    assert all(tensor.is_meta for own in on_transports(made[0], work) for tensor in own)


class OnDevice(torch.Tensor):
    is_cpu = False

    def numpy(self):
        raise AssertionError("read on the host")


def test_a_batch_on_one_ranks_device_is_compared_at_the_end(made):
    def work(pipe):
        def given(seed):
            batch = models.stack_batch(4, seed=seed)
            moved = batch | {"input_ids": batch["input_ids"].as_subclass(OnDevice)}
            return moved if pipe.rank == 1 else batch

        close(float(pipe.loss(given(0))), float(pipe.loss(models.stack_batch(4))))
        pipe.transport.sent.clear()
        with pytest.raises(InputError, match=r"different batches.*once the work is done"):
            pipe.step(given(int(pipe.rank == 1)))
        assert pipe.transport.sent

    on_ranks(*made, work)


def test_the_loss_is_the_same_whether_posts_block_or_not(made):
    def work(each):
        return autopart.Pipeline(*made, transport=each).step(models.stack_batch(19)).item()

    assert on_transports(made[0], work) == on_transports(made[0], work, posts_block=False)


@pytest.mark.parametrize("is_waited_for", [True, False])
def test_the_test_transport_catches_a_buffer_that_is_reused_too_early(is_waited_for, made):
    def work(pipe):
        send = pipe.transport.send

        def send_and_reuse(tensor, target):
            pending = send(tensor, target)
            tensor.zero_()
            return pending if is_waited_for else mock.Mock()

        pipe.transport.send = send_and_reuse
        pipe.predict(models.stack_batch(4))

    with pytest.raises(AssertionError, match="changed a buffer that it was sending"):
        on_ranks(*made, work)


NCCL_WARNING = "TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING"


@pytest.fixture
def nccl(monkeypatch):
    """Rank 1 of 4 on a GPU. A group is its backend and its ranks."""
    fake, cuda = mock.MagicMock(), mock.MagicMock()
    fake.get_rank.return_value, fake.get_world_size.return_value = 1, 4
    fake.new_group.side_effect = lambda ranks=None, timeout=None, backend="nccl": mock.Mock(
        key=(backend, ranks), environment=dict(os.environ)
    )
    stand_in = types.SimpleNamespace(
        cuda=cuda, tensor=torch.tensor, zeros=lambda size, device: torch.zeros(size, device="meta")
    )
    fake.is_initialized.return_value = False
    monkeypatch.delenv(NCCL_WARNING, raising=False)
    monkeypatch.setattr(transport, "os", types.SimpleNamespace(environ={"RANK": "1"}))
    monkeypatch.setattr(transport, "dist", fake)
    monkeypatch.setattr(transport, "torch", stand_in)
    monkeypatch.setattr(transport, "Watchdog", lambda *_: mock.Mock(cause=""))
    monkeypatch.setattr(transport, "_choose_device", lambda _: torch.device("cuda", 1))
    return transport.DistributedTransport(4, None, 10), fake, cuda


def test_each_communicator_is_made_once_and_used_before_the_next_is_made(nccl):
    connected, fake, _ = nccl
    assert fake.init_process_group.call_args.kwargs["device_id"] == connected.device
    fake.reset_mock()
    connected.connect([(0, 1), (1, 0), (2, 3), (3, 2)], [(0, 1, 2, 3), (0, 2), (1, 3)])
    calls = [
        (name, args[0] if name == "new_group" else args[-1].key[1])
        for name, args, _ in fake.method_calls
    ]
    assert calls == [
        ("new_group", [0, 1]),
        ("irecv", [0, 1]),
        ("isend", [0, 1]),
        ("new_group", [2, 3]),
        ("new_group", [0, 2]),
        ("new_group", [1, 3]),
        *[("all_reduce", [1, 3])] * 2,
    ]


def test_a_variable_is_set_only_while_a_group_is_made(nccl):
    connected, fake, _ = nccl
    connected.connect([(1, 2)], [])
    groups = [call.args[-1] for call in (fake.all_reduce.call_args, fake.isend.call_args)]
    assert [group.environment[NCCL_WARNING] for group in groups] == ["0", "0"]
    assert NCCL_WARNING not in os.environ


def test_the_host_never_waits_for_nccl_and_the_watchdog_follows_each_wait(nccl):
    connected, fake, cuda = nccl
    connected.connect([(1, 2)], [])
    for each in (fake, cuda, connected.watchdog):
        each.reset_mock()
    connected.send(torch.zeros(1), 2).wait()
    connected.all_reduce(torch.zeros(1))
    transport.all_reduce_on_host(connected, torch.zeros(1))
    assert [call.args[-1].key[0] for call in fake.all_reduce.call_args_list] == ["nccl", "gloo"]
    assert not any("synchronize" in name for name, *_ in cuda.mock_calls)
    for call in connected.watchdog.follow.call_args_list:
        call.args[0]()
    assert cuda.Event.return_value.synchronize.call_count == 2


def test_a_stream_that_never_goes_on_ends_its_rank_and_blames_the_stuck_one(monkeypatch):
    causes, exits = queue.SimpleQueue(), queue.SimpleQueue()
    released, store = threading.Event(), dist.HashStore()
    monkeypatch.setattr(watchdog, "dist", types.SimpleNamespace(is_initialized=lambda: True))
    monkeypatch.setattr(watchdog, "os", system := mock.Mock(environ={}))
    system._exit.side_effect = exits.put
    monkeypatch.setattr(watchdog, "_GRACE", 0.0)
    monkeypatch.setattr(watchdog, "_ROLL_CALL", TIMEOUT)
    waiting, stuck = watchdogs = [watchdog.Watchdog(store, rank, 2, 0.2) for rank in range(2)]
    waiting.report, stuck.report = causes.put, lambda _: None
    try:
        waiting.note("between steps")  # for longer than the other has been stuck
        stuck.note("reading a file")
        waiting.follow(released.wait)
        assert causes.get(timeout=TIMEOUT).startswith("Rank 1 has been stuck")
        assert [exits.get(timeout=TIMEOUT) for _ in watchdogs] == [1, 1]
    finally:
        released.set()
        for each in watchdogs:
            each.stop()


class FrozenFirst(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head = torch.nn.BatchNorm1d(3, affine=False), torch.nn.Linear(3, 1)

    def forward(self, rows):
        return self.head(self.norm(rows)).mean()


@pytest.mark.filterwarnings("ignore::autopart.AutopartWarning")
def test_statistics_on_a_device_that_trains_nothing_need_no_group_of_their_own(tmp_path):
    model, rows = FrozenFirst(), torch.randn(8, 3)
    options = {"replicas": 2, "microbatches": 2, "cut_before": ["head"], "schedule": "1f1b"}
    split(model, (rows[:4],), tmp_path / "b", 4, **options)

    def work(pipe):
        pipe.step((rows,))
        assert pipe.transport.groups == {(1, 3)}
        return dict(pipe.named_buffers())

    first, _, second, _ = on_ranks(tmp_path / "b", model.state_dict(), work)
    model(rows[:4])
    close([first, second], [dict(model.named_buffers())] * 2)
