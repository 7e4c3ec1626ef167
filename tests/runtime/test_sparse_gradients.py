"""`nn.Embedding(sparse=True)` gets the original's gradient, and as sparse a one."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopart
from autopart.apps.verify.comparison import compare
from autopart.runtime.precision import optimizer_for
from tests.support.parity import ESTIMATED, close, gradients, reference, split
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("error::autopart.AutopartWarning")
CUT = {"cut_before": ["second"]}


class Tables(nn.Module):
    """`twice` is read in the first stage and the last, and `tied` is also the head."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.twice = nn.Embedding(50, 8, padding_idx=0, sparse=True)
        self.tied = nn.Embedding(50, 8, sparse=True)
        self.bags = nn.EmbeddingBag(50, 8, sparse=True)
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, ids, labels):
        hidden = self.first(self.twice(ids).mean(1) + self.tied(ids[:, 0]) + self.bags(ids[:, :2]))
        hidden = self.second(hidden.tanh())
        hidden = hidden * self.twice(hidden.argmax(-1) + 40)
        return F.cross_entropy(F.linear(hidden, self.tied.weight), labels)


def batch(rows, seed=0):
    draw = torch.Generator().manual_seed(seed)
    return torch.randint(20, (rows, 3), generator=draw), torch.randint(50, (rows,), generator=draw)


def assert_alike(found, expected):
    for name, gradient in found.items():
        assert gradient.is_sparse == expected[name].is_sparse, name
        close(gradient.to_dense(), expected[name].to_dense())
        if gradient.is_sparse:  # SparseAdam updates just these rows
            assert gradient.coalesce().indices().equal(expected[name].coalesce().indices())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sparse") / "b"
    split(Tables(), batch(2), folder, 4, replicas=2, microbatches=2, **CUT)
    return folder


@pytest.mark.parametrize("rows", [9, 1])
def test_tied_and_replicated_tables_over_two_steps(folder, rows):
    def work(pipe):
        for _ in range(2):
            pipe.step(batch(rows))
        return gradients(pipe)

    expected = {name: 2 * each for name, each in reference(Tables(), batch(rows), True)[2].items()}
    by_rank = on_ranks(folder, Tables().state_dict(), work)
    assert all("twice.weight" in found for found in by_rank)
    for found in by_rank:
        assert_alike(found, expected)


def test_clipping_counts_an_index_that_recurs_once(folder):
    def work(pipe):
        pipe.step(batch(9))
        return pipe.clip_grad_norm_(0.01), gradients(pipe)

    whole = reference(Tables(), batch(9), True)[2]
    norm = torch.cat([each.to_dense().flatten() for each in whole.values()]).norm()
    for found_norm, found in on_ranks(folder, Tables().state_dict(), work):
        close(found_norm, norm)
        assert_alike(found, {name: each * (0.01 / norm) for name, each in whole.items()})


def test_sparse_adam_under_mixed_precision(folder):
    def stepped(holder, backward, wrap=lambda optimizer: optimizer):
        tables = {
            n: p for n, p in holder.named_parameters() if n in ("twice.weight", "bags.weight")
        }
        optimizer = wrap(torch.optim.SparseAdam(list(tables.values()), lr=0.1, eps=1e-3))
        backward()
        optimizer.step()
        return tables

    def work(pipe):
        return stepped(
            pipe, lambda: pipe.step(batch(8)), lambda o: autopart.MixedPrecision(pipe, o)
        )

    model = Tables()
    expected = stepped(model, lambda: model(*batch(8)).backward())
    for found in on_ranks(folder, Tables().state_dict(), work):
        close(found, {name: expected[name] for name in found})


def test_the_planned_optimizer_takes_them(folder):
    def work(pipe):
        optimizer = optimizer_for(pipe, [{"params": list(pipe.parameters())}], lr=0.1)
        pipe.step(batch(8))
        optimizer.step()
        return dict(pipe.named_parameters())["twice.weight"]

    assert not on_ranks(folder, Tables().state_dict(), work)[0].equal(Tables().twice.weight)


def test_loaded_in_one_process(folder):
    module = autopart.load(folder, Tables().state_dict()).train()
    module(*batch(5)).backward()
    assert_alike(gradients(module), reference(Tables(), batch(5), True)[2])


def test_parallelize_with_measured_costs():
    model = Tables()
    parallel = autopart.parallelize(copy.deepcopy(model), batch(2), ["cpu", "cpu"], **CUT)
    parallel(*batch(7)).backward()
    assert_alike(gradients(parallel), reference(model, batch(7), True)[2])


def test_bfloat16_tables(tmp_path):
    model = Tables().bfloat16()
    autopart.partition(model, batch(2), 2, tmp_path / "b", **ESTIMATED | CUT)
    by_rank = on_ranks(
        tmp_path / "b", model.state_dict(), lambda p: (p.step(batch(8)), gradients(p))[1]
    )
    expected = reference(model, batch(8), True)[2]
    assert not compare("", expected, by_rank, "bfloat16", are_gradients=True).wrong


def test_verify_minds_whether_a_gradient_is_sparse():
    expected = {"weight": reference(Tables(), batch(5), True)[2]["twice.weight"]}
    for change, wrong in ((torch.Tensor.coalesce, 0), (torch.Tensor.to_dense, 1), (torch.neg, 1)):
        found = {"weight": change(expected["weight"])}
        assert compare("", expected, [found], "float32", are_gradients=True).wrong == wrong


@pytest.mark.end_to_end
def test_verify_on_real_ranks(folder):
    assert autopart.verify(folder, Tables(), batch(2))
