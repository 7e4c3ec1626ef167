"""A batch of equal groups, such as chosen rows and rejected ones, is split within each group."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import autopart
from autopart.errors import InputError
from tests.support import models, parity
from tests.support.parity import ESTIMATED, assert_pipeline_matches, close, gradients, split
from tests.support.ranks import on_ranks


def preferred(chosen, rejected):
    return -F.logsigmoid(chosen - rejected).mean()


# Each has its number of groups, and its loss.
LOSSES = {
    "chunk": (2, lambda scores: preferred(*scores.chunk(2))),
    "halves": (2, lambda s: preferred(s[: len(s) // 2], s[len(s) // 2 :])),
    "view": (2, lambda scores: preferred(*scores.view(2, -1))),
    "in turns": (2, lambda scores: preferred(scores[0::2], scores[1::2])),
    "ranked": (4, lambda scores: -scores.view(-1, 4).log_softmax(1)[:, 0].mean()),
    "triplets": (3, lambda s: F.triplet_margin_loss(*s[:, None].chunk(3))),
    "with a term of all rows": (2, lambda s: preferred(*s.chunk(2)) + s.square().mean()),
}


class Rewards(models.Stack):
    def __init__(self, loss):
        super().__init__(blocks=2)
        self.loss = loss

    def forward(self, input_ids, margin=None):
        hidden = self.embed(input_ids)
        for block in self.blocks:
            hidden = block(hidden)
        scores = self.head(hidden).mean((1, 2)) * 20
        loss = self.loss(scores) if margin is None else self.loss(scores, margin)
        return {"loss": loss, "scores": scores}


def texts(rows, length=6, seed=0):
    return {"input_ids": models.tokens(rows, length, seed)["input_ids"]}


def quietly_split(model, batch, folder, **options):
    with warnings.catch_warnings(action="error", category=autopart.AutopartWarning):
        return split(model, batch, folder, microbatches=3, **options)


@pytest.mark.parametrize("name", LOSSES)
def test_a_step_is_exact_and_pipelined_by_default(name, tmp_path):
    groups, loss = LOSSES[name]
    model = Rewards(loss)
    plan = quietly_split(model, texts(groups), tmp_path / "b")
    assert not plan.gathers and not plan.coupled
    batch = texts(7 * groups, seed=1)
    assert_pipeline_matches(tmp_path / "b", model, batch, modes=[False])
    parity.assert_loaded_matches(tmp_path / "b", model, batch)

    def rows_seen(pipe):
        seen = []
        for runner in pipe._programs[pipe.bundle].runners.values():
            runner.module.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
        pipe.step(batch)
        return set(seen)

    assert on_ranks(tmp_path / "b", model.state_dict(), rows_seen)[0] == {groups}


@pytest.fixture(scope="module")
def with_margins(tmp_path_factory):
    def loss(scores, margin):
        chosen, rejected = scores.chunk(2)
        return preferred(chosen, rejected + margin)

    folder, model = tmp_path_factory.mktemp("margins") / "b", Rewards(loss)
    quietly_split(model, texts(4) | {"margin": torch.rand(2)}, folder)
    return folder, model


def test_an_input_with_a_row_for_each_pair(with_margins):
    assert_pipeline_matches(*with_margins, texts(10, seed=1) | {"margin": torch.rand(5)})


def test_an_odd_number_of_rows_is_refused(with_margins):
    folder, model = with_margins
    with pytest.raises(InputError, match="has 5 rows, and the model needs 2 equal groups"):
        autopart.load(folder, model.state_dict())(**texts(5), margin=torch.rand(2))


def test_groups_that_the_model_joins_itself(tmp_path):
    def loss(m, x, y):
        return preferred(*m.c(m.b(m.a(torch.cat([x, y])).tanh())).sum(-1).chunk(2))

    model = models.Around(loss)
    quietly_split(model, models.pair(2), tmp_path / "b")
    assert_pipeline_matches(tmp_path / "b", model, models.pair(7, seed=1), modes=[False])


def test_two_views_of_each_example_against_all_others(tmp_path):
    def loss(scores):
        first, second = scores.chunk(2)
        return F.cross_entropy(first[:, None] * second, torch.arange(len(first)))

    model = Rewards(loss)
    assert quietly_split(model, texts(4), tmp_path / "b", coupled="exact").gathers
    assert_pipeline_matches(tmp_path / "b", model, texts(14, seed=1), modes=[False])


def test_in_one_process():
    model, batch = Rewards(LOSSES["chunk"][1]), texts(12, seed=1)
    spread = autopart.parallelize(model, texts(2), ["cpu"] * 2, **ESTIMATED)
    with warnings.catch_warnings(action="error"):
        output = spread(**batch)
    output["loss"].backward()
    expected, _, of_weights = parity.reference(model, batch, training=True)
    parity.assert_same_outputs(output, expected)
    close(gradients(spread), of_weights)
