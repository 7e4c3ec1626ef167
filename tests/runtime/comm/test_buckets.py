import pytest
import torch

from autopart.ir.communicators import BUCKET_BYTES, SMALL_GRADIENT
from autopart.runtime.comm import buckets
from autopart.runtime.comm.buckets import Summed, in_buckets
from tests.support import models
from tests.support.parity import assert_ranks_hold, gradients, reference, split
from tests.support.ranks import on_ranks


def test_small_gradients_share_a_bucket_until_it_is_full():
    def summed(size, ranks=(0, 1), dtype=torch.float32):
        return Summed(torch.empty(size // dtype.itemsize, dtype=dtype, device="meta"), ranks)

    count = BUCKET_BYTES // (SMALL_GRADIENT // 2)
    others = [summed(SMALL_GRADIENT), summed(8, (0, 2)), summed(8, dtype=torch.float64)]
    how = dict(enumerate([*others, *[summed(SMALL_GRADIENT // 2)] * (count + 1)]))
    assert in_buckets(how, how) == [[0], list(range(3, 3 + count)), [1], [2], [3 + count]]


@pytest.mark.parametrize(("devices", "schedule"), [(2, "1f1b"), (4, "zb-h1")])
def test_a_sum_starts_while_earlier_layers_still_lack_their_gradients(
    devices, schedule, tmp_path, monkeypatch
):
    model, batch = models.Stack(6), models.stack_batch(2)
    split(model, batch, tmp_path, devices, replicas=2, microbatches=2, schedule=schedule)
    monkeypatch.setattr(buckets, "SMALL_GRADIENT", 0)
    start, lacking = buckets.start_sum, {}

    def work(pipe):
        pipe.transport.pipe = pipe
        pipe.step(batch)
        return gradients(pipe)

    def spy(transport, *given):
        held = transport.pipe.parameters()
        lacking.setdefault(transport.rank, sum(each.grad is None for each in held))
        return start(transport, *given)

    monkeypatch.setattr(buckets, "start_sum", spy)
    assert_ranks_hold(
        on_ranks(tmp_path, model.state_dict(), work), reference(model, batch, True)[2]
    )
    assert len(lacking) == devices and min(lacking.values()) > 3
