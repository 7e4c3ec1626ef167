"""Steps that overlap, against the unsplit model under the same rule."""

import copy
import functools
import math

import pytest
import torch
from torch import nn

import autopart
from autopart.api import read_plan
from autopart.errors import InputError
from autopart.ir.periods import PREDICTION, STALE_RULES, TWO_VERSIONS, early_forwards
from autopart.solve.schedule.orders import GREEDY, ScheduleSettings
from tests.support import models, ranks
from tests.support.forced_plans import forced_plan, recomputing_ops
from tests.support.models import Stack, stack_batch
from tests.support.parity import close, split
from tests.support.ranks import Pending, on_ranks, on_transports
from tests.support.shared import split_shared
from tests.support.stale_rules import (
    CLIP,
    adamw,
    assert_same_training,
    trained,
    with_prediction,
    with_two_versions,
)

pytestmark = pytest.mark.timeout(120)

# As planned, fewer than the microbatches, and more than one period holds.
ROWS = (8, 8, 1, 8, 19, 3, 8, 8)
BATCHES = [stack_batch(rows, 4 + seed % 3, seed) for seed, rows in enumerate(ROWS)]
STEPS = [
    [stack_batch(2, seed=9 * at + m) for m in range(n)] for at, n in enumerate((4, 4, 1, 4, 9, 4))
]


def stale_bundle(model, folder, rule=TWO_VERSIONS, devices=2, **options):
    options = {"microbatches": 4, "staleness": 1, "stale_rule": rule} | options
    split_shared(model, stack_batch(2), folder, devices, **options)


def with_virtual_stages(model, folder, rule, devices=2, recompute="never"):
    settings = ScheduleSettings(GREEDY, split=True, slack=3.0)
    plan, profile = forced_plan(
        model, stack_batch(2), devices, 2, settings, recompute, stale_rule=rule
    )
    autopart.partition(model, stack_batch(2), out=folder, plan=plan, profile=profile)
    return plan


def run(folder, model, steps, between=lambda *_: None):
    return on_ranks(folder, model.state_dict(), lambda pipe: trained(pipe, steps, between))


@pytest.mark.parametrize(
    ("devices", "options"),
    [
        (1, {}),
        (3, {"schedule": "1f1b"}),
        (2, {"recompute": "always"}),
        (4, {"replicas": 2}),
        (2, {"replicas": 2}),
    ],
    ids=str,
)
def test_two_versions_follow_the_delayed_rule_step_for_step(tmp_path, devices, options):
    stale_bundle(model := Stack(tied=True), tmp_path, devices=devices, **options)
    assert_same_training(run(tmp_path, model, BATCHES), with_two_versions(model, BATCHES))


@pytest.mark.parametrize(("devices", "recompute"), [(2, "never"), (3, "always")])
def test_that_holds_where_the_later_step_runs_backward_too(tmp_path, devices, recompute):
    model = Stack(6, tied=True)
    plan = with_virtual_stages(model, tmp_path, TWO_VERSIONS, devices, recompute)
    later = [a for own in plan.schedule.actions() for a in own if a.microbatch >= 2 * devices]
    assert {action.kind for action in later} & {"B", "I"}
    assert_same_training(run(tmp_path, model, BATCHES), with_two_versions(model, BATCHES))


def test_that_holds_for_t5_with_recomputed_ops_and_frozen_weights(tmp_path):
    model, batches = models.t5().eval(), [models.t5_batch(5, 8, seed) for seed in range(5)]
    model.encoder.block[1].requires_grad_(False)
    with recomputing_ops():
        split(model, models.t5_batch(2, 8), tmp_path, 3, microbatches=3, staleness=1)
    found = on_ranks(tmp_path, model.state_dict(), lambda pipe: trained(pipe.eval(), batches))
    assert_same_training(found, with_two_versions(model, batches))


@pytest.mark.parametrize("kind", ["plain", "virtual", "recomputing"])
def test_prediction_computes_what_the_manual_says(tmp_path, kind):
    model = Stack(6, tied=True)
    if kind == "virtual":
        with_virtual_stages(model, tmp_path, PREDICTION)
    else:
        recompute = "always" if kind == "recomputing" else "never"
        stale_bundle(
            model,
            tmp_path,
            PREDICTION,
            recompute=recompute,
            cut_before=["blocks.3"],
            schedule="1f1b",
        )
    plan = read_plan(tmp_path)
    assert any(early_forwards(plan.schedule.actions(), 4))
    assert any(stage.recomputed_blocks for stage in plan.stages) == (kind == "recomputing")
    assert_same_training(run(tmp_path, model, STEPS), with_prediction(model, STEPS, tmp_path))


class Positions(nn.Module):
    """Its first stage hands on a view of a weight."""

    def __init__(self):
        super().__init__()
        self.table, self.rest = nn.Parameter(torch.randn(9, 8)), Stack(2)

    def forward(self, input_ids, labels):
        positions = self.table[: input_ids.shape[1]]
        hidden = self.rest.blocks[0](self.rest.embed(input_ids))
        logits = self.rest.head(self.rest.blocks[1](hidden) + positions)
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


def test_a_predicted_weight_keeps_its_prediction_on_the_way_to_the_next_stage(tmp_path):
    stale_bundle(
        model := Positions(), tmp_path, PREDICTION, cut_before=["rest.blocks.1"], schedule="1f1b"
    )
    assert_same_training(run(tmp_path, model, STEPS), with_prediction(model, STEPS, tmp_path))


def assert_identical(by_rank, expected):
    torch.testing.assert_close(by_rank, expected, rtol=0, atol=0)


@pytest.mark.parametrize("rule", STALE_RULES)
def test_draining_changes_no_bit_and_evaluation_sees_every_update(tmp_path, rule):
    with_virtual_stages(model := Stack(6, tied=True), tmp_path, rule)
    losses = {}

    def evaluate(pipe, optimizer, number):
        if number in (0, 2, 3):
            losses[number] = pipe.loss(BATCHES[0]).item()

    assert_identical(run(tmp_path, model, BATCHES, evaluate), run(tmp_path, model, BATCHES))
    for _, weights in run(tmp_path, model, BATCHES[:3]):
        model.load_state_dict(weights, strict=False)
    model.head.weight = model.embed.weight
    assert losses[2] == pytest.approx(model(**BATCHES[0])["loss"].item(), rel=1e-5)


@pytest.mark.parametrize("rule", STALE_RULES)
def test_a_restored_run_goes_on_as_the_unbroken_one(tmp_path, rule):
    stale_bundle(model := Stack(tied=True), bundle := tmp_path / "bundle", rule)

    def train(pipe, batches, saves_at=None, restores=False):
        optimizer = adamw(pipe.parameters())
        if restores:
            pipe.restore(tmp_path / "saved", optimizer)
        for number, batch in enumerate(batches):
            if number == saves_at:
                pipe.save(tmp_path / "saved", optimizer)
            pipe.train_step(optimizer, batch, clip=CLIP)
        return dict(pipe.full_parameters())

    def on(folder, **given):
        return on_ranks(folder, model.state_dict(), functools.partial(train, **given))[0]

    unbroken = on(bundle, batches=BATCHES)
    on(bundle, batches=BATCHES[:5], saves_at=3)
    assert_identical(on(bundle, batches=BATCHES[3:], restores=True), unbroken)
    if rule == TWO_VERSIONS:
        stale_bundle(model, tmp_path / "other", rule, 3)
        found = on(tmp_path / "other", batches=BATCHES[3:], restores=True)
        torch.testing.assert_close(found, unbroken, rtol=1e-3, atol=2e-5)


def test_dropout_is_the_same_with_and_without_draining(tmp_path):
    stale_bundle(model := Stack(dropout=0.5), tmp_path, devices=1, recompute="always")

    def seeded(between):
        torch.manual_seed(1)
        return run(tmp_path, model, [BATCHES[0]] * 4, between)

    ((figures, _),) = overlapping = seeded(lambda *_: None)
    assert_identical(seeded(lambda pipe, *_: pipe.eval().train()), overlapping)
    assert figures[0] != figures[1], "both steps read the first weights, so only dropout differs"


class WithoutBarriers(ranks.ThreadTransport):
    """Its sums can be posted without waiting, and it counts those that are not."""

    barriers = 0

    def all_reduce(self, *args, **kwargs):
        self.barriers += 1
        super().all_reduce(*args, **kwargs)

    def start_all_reduce(self, tensor, group):
        index = self.network.post((group, self.rank), tensor.clone())
        everyone = group or range(self.size)
        return Pending(
            lambda: tensor.copy_(sum(self.network.fetch((group, r), index) for r in everyone))
        )


def test_a_steady_step_has_no_barrier(tmp_path, monkeypatch):
    monkeypatch.setattr(ranks, "ThreadTransport", WithoutBarriers)
    stale_bundle(model := Stack(tied=True), tmp_path, devices=4, replicas=2)
    counts = []

    def work(transport):
        pipe = autopart.Pipeline(tmp_path, model.state_dict(), transport=transport)
        return trained(
            pipe, BATCHES, lambda *_: counts.append((transport.rank, transport.barriers))
        )

    found = on_transports(tmp_path, work, posts_block=False)
    assert_same_training(found, with_two_versions(model, BATCHES))
    assert len(set(counts)) == 4, "no rank's count has grown since its first step"


def test_an_overflow_on_one_rank_skips_that_step_on_all_and_halves_the_scale_once(tmp_path):
    stale_bundle(model := Stack().half(), tmp_path)

    def work(pipe, drains=False):
        optimizer, done = autopart.MixedPrecision(pipe, adamw(pipe.parameters())), []
        pipe.loss_scale, calls = 8.0, iter(range(99))
        if pipe.rank == 0:  # each microbatch of the second and third steps
            weight = dict(pipe.named_parameters())["embed.weight"]
            weight.register_hook(lambda g: g * math.inf if next(calls) // 4 in (1, 2) else g)
        for _ in range(6):
            done += pipe.train_step(optimizer, BATCHES[0], clip=CLIP)
            done += pipe.drain() if drains else []
        return [(each.updated, each.loss_scale, each.loss) for each in done + pipe.drain()]

    first, second = on_ranks(tmp_path, model.state_dict(), work)
    assert (
        first
        == second
        == on_ranks(tmp_path, model.state_dict(), functools.partial(work, drains=True))[0]
    )
    updated, scales, losses = zip(*first, strict=True)
    assert updated == (True, False, False, True, True, True)
    assert scales == (8, 8, 8, 4, 4, 4)
    assert losses[1] > losses[2] == losses[3] == losses[4] > losses[5]


@pytest.mark.parametrize("rule", STALE_RULES)
def test_16_bit_weights_follow_their_master_copies(tmp_path, rule):
    stale_bundle(model := Stack(tied=True).bfloat16(), tmp_path, rule)

    def work(pipe):
        optimizer = autopart.MixedPrecision(pipe, adamw(pipe.parameters()))
        done = [
            each for _ in range(8) for each in pipe.train_step(optimizer, BATCHES[0], clip=CLIP)
        ]
        pipe.drain()
        assert all(w.equal(master.bfloat16()) for w, master in optimizer.masters.items())
        return done[-1].loss / done[0].loss

    assert max(on_ranks(tmp_path, model.state_dict(), work)) < 0.8


def test_a_learning_rate_that_is_a_tensor_is_each_steps_own(tmp_path):
    stale_bundle(model := Stack(), tmp_path)
    found = on_ranks(
        tmp_path, model.state_dict(), lambda pipe: trained(pipe, BATCHES, lr=torch.tensor(0.03))
    )
    assert_same_training(found, with_two_versions(model, BATCHES))


@pytest.mark.parametrize("part", ["embed", "blocks.1", "blocks.3", "head"])
def test_a_step_in_flight_trains_the_weights_that_it_began_with(tmp_path, part):
    stale_bundle(model := Stack(), tmp_path, schedule="1f1b")

    def freeze_for_a_while(holder, _, number):
        for name, parameter in holder.named_parameters():
            parameter.requires_grad_(not (name.startswith(part) and number in (1, 2, 4)))

    expected = with_two_versions(model, BATCHES, freeze_for_a_while)
    assert_same_training(run(tmp_path, model, BATCHES, freeze_for_a_while), expected)


@pytest.mark.parametrize("rule", STALE_RULES)
def test_weights_that_are_set_after_a_drain_start_a_new_run(tmp_path, rule):
    stale_bundle(model := Stack(tied=True), tmp_path, rule)

    def twice(pipe):
        first, _ = trained(pipe, BATCHES[:3])
        with torch.no_grad():
            for name, parameter in pipe.named_parameters():
                parameter.copy_(model.get_parameter(name))
        return first == trained(pipe, BATCHES[:3])[0]

    assert all(on_ranks(tmp_path, model.state_dict(), twice))


def test_an_optimizer_that_counts_in_its_groups_is_refused(tmp_path):
    stale_bundle(model := Stack(), tmp_path, devices=1)

    class Counting(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["k"] = self.param_groups[0].get("k", 0) + 1

    def work(pipe):
        pipe.train_step(Counting(pipe.parameters()), BATCHES[0])
        pipe.drain()

    with pytest.raises(InputError, match="Counting keeps 'k' in its groups"):
        on_ranks(tmp_path, model.state_dict(), work)


def test_a_batch_may_be_filled_again_while_it_is_in_flight(tmp_path):
    stale_bundle(model := Stack(), tmp_path)
    batches = [stack_batch(8, seed=seed) for seed in range(4)]

    def refilled():
        own = copy.deepcopy(batches[0])
        for batch in batches:
            yield {name: own[name].copy_(tensor) for name, tensor in batch.items()}

    found = on_ranks(tmp_path, model.state_dict(), lambda pipe: trained(pipe, refilled()))
    assert_same_training(found, with_two_versions(model, batches))


def test_different_batches_change_no_weight_and_all_ranks_say_so(tmp_path):
    stale_bundle(model := Stack(), tmp_path)

    def work(pipe):
        optimizer = adamw(pipe.parameters())
        pipe.train_step(optimizer, BATCHES[0])
        pipe.train_step(optimizer, stack_batch(8, seed=pipe.rank))
        before = [each.detach().clone() for each in pipe.parameters()]
        with pytest.raises(InputError, match=r"different batches.*changed no weight"):
            pipe.drain()
        return all(map(torch.equal, pipe.parameters(), before))

    assert on_ranks(tmp_path, model.state_dict(), work) == [True, True]


def test_a_bad_batch_leaves_the_step_in_flight_as_it_is(tmp_path):
    stale_bundle(model := Stack(), tmp_path)

    def mistake(pipe, optimizer, _):
        with pytest.raises(InputError):
            pipe.train_step(optimizer, {"input_ids": BATCHES[0]["input_ids"].float()})

    assert_same_training(run(tmp_path, model, BATCHES, mistake), with_two_versions(model, BATCHES))


def test_replicas_take_the_first_ones_statistics_after_each_step(tmp_path):
    model = models.Around(lambda m, x, y: (m.c(m.norm(m.b(m.a(x)))) - y).square().mean())
    model.norm = nn.BatchNorm1d(4)
    with pytest.warns(autopart.AutopartWarning):
        split(model, models.pair(4), tmp_path, 4, replicas=2, microbatches=4, staleness=1)

    def work(pipe):
        trained(pipe, [models.pair(16, seed=seed) for seed in range(3)])
        return dict(pipe.named_buffers())

    first, second = filter(None, on_ranks(tmp_path, model.state_dict(), work))
    assert_identical(first, second)
    assert first["norm.num_batches_tracked"] == 6


def test_step_gives_the_unsplit_models_gradients_and_says_that_nothing_overlaps(tmp_path):
    with_virtual_stages(model := Stack(6, tied=True), tmp_path, TWO_VERSIONS)

    def work(pipe):
        return pipe.step(BATCHES[4]), dict(pipe.full_gradients())

    with pytest.warns(autopart.AutopartWarning, match="call `train_step`"):
        (loss, gradients), _ = on_ranks(tmp_path, model.state_dict(), work)
    (expected := model(**BATCHES[4])["loss"]).backward()
    close((loss, gradients), (expected, {n: each.grad for n, each in model.named_parameters()}))


def test_train_step_is_a_whole_step_under_a_synchronous_plan(tmp_path):
    split_shared(model := Stack(tied=True), stack_batch(2), tmp_path)
    found = run(tmp_path, model, BATCHES[:3])
    optimizer, figures = adamw(model.parameters()), []
    for batch in BATCHES[:3]:
        (loss := model(**batch)["loss"]).backward()
        figures.append((loss.item(), nn.utils.clip_grad_norm_(model.parameters(), CLIP).item()))
        optimizer.step()
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] *= 0.9
    assert_same_training(found, (figures, dict(model.named_parameters())))


def test_train_step_refuses_what_it_would_misread(tmp_path):
    stale_bundle(model := Stack().bfloat16(), tmp_path, devices=1)

    def work(pipe):
        inner = adamw(pipe.parameters())
        with pytest.raises(InputError, match="the optimizer, and then the batch"):
            pipe.train_step(BATCHES[0], inner)
        with pytest.raises(InputError, match="above 0"):
            pipe.train_step(inner, BATCHES[0], clip=0)
        autopart.MixedPrecision(pipe, inner)
        with pytest.raises(InputError, match="not the optimizer in it"):
            pipe.train_step(inner, BATCHES[0])

    on_ranks(tmp_path, model.state_dict(), work)
