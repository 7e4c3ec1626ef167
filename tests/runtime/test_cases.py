"""Inputs that break pipeline tools. The right result is the unsplit model's."""

import collections
import copy
import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopart
from autopart.errors import InputError
from tests.support import models
from tests.support.memory import LiveBytes
from tests.support.parity import (
    assert_loaded_matches,
    assert_pipeline_matches,
    assert_ranks_hold,
    assert_same_outputs,
    close,
    gradients,
    split,
)
from tests.support.ranks import on_ranks
from tests.support.shared import split_shared


@dataclasses.dataclass
class Result:
    loss: torch.Tensor
    parts: dict


Named = collections.namedtuple("Named", ["loss", "hidden", "note"])
FORMS = {
    "dict": lambda loss, hidden: {"loss": loss, "more": {"hidden": hidden, "nothing": None}},
    "tuple": lambda loss, hidden: (loss, [hidden, 3]),
    "namedtuple": lambda loss, hidden: Named(loss, hidden, "text"),
    "dataclass": lambda loss, hidden: Result(loss, {"hidden": hidden}),
}


class ManyInputs(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.first, self.second, self.form = nn.Linear(4, 4), nn.Linear(4, 4), form

    def forward(self, x, nothing, repeats, extras):
        hidden = self.first(x) if nothing is None else x
        for _ in range(repeats):
            hidden = torch.tanh(self.second(hidden)) * extras["scales"]["rows"]
        return FORMS[self.form](F.mse_loss(hidden, extras["target"]), hidden)


def many_inputs(rows, repeats=2):
    x, target = models.pair(rows)
    extras = {"scales": {"rows": torch.rand(rows, 1)}, "target": target}
    return {"x": x, "nothing": None, "repeats": repeats, "extras": extras}


@pytest.mark.parametrize("form", FORMS)
def test_nested_inputs_give_the_same_structure_back(form, tmp_path):
    model, batch = ManyInputs(form), many_inputs(5)
    loss_fn = (lambda output: output[0]) if form == "tuple" else None
    split(model, many_inputs(2), tmp_path / "b", loss_fn=loss_fn)
    assert_pipeline_matches(tmp_path / "b", model, batch, loss_fn)
    module = autopart.load(tmp_path / "b", model.state_dict())
    assert_same_outputs(module(*batch.values()), model(**batch))
    with pytest.raises(InputError, match="repeats=3"):
        module(**many_inputs(5, repeats=3))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)

    def forward(self, hidden, mask=None, rotation=None):
        query, key, value = self.qkv(hidden).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        if rotation:
            query, key = (x * rotation[0] + x.flip(-1) * rotation[1] for x in (query, key))
        attended = F.scaled_dot_product_attention(query, key, value, mask)
        return hidden + attended.transpose(1, 2).flatten(2)


class Attending(nn.Module):
    def __init__(self, learned_frequencies=False):
        super().__init__()
        self.embed, self.head = nn.Embedding(models.VOCABULARY, 8), nn.Linear(8, models.VOCABULARY)
        self.layers = nn.ModuleList(Attention() for _ in range(4))
        self.angles = nn.Linear(1, 4).requires_grad_(False) if learned_frequencies else None

    def forward(self, input_ids, labels, mask=None):
        hidden, rotation = self.embed(input_ids), None
        if self.angles:
            angles = self.angles(torch.arange(input_ids.shape[1]).float()[:, None])
            rotation = angles.cos(), angles.sin()
        for layer in self.layers:
            hidden = layer(hidden, mask, rotation)
        return F.cross_entropy(self.head(hidden).transpose(1, 2), labels)


EVERY_LAYER = ["layers.1", "layers.2", "layers.3"]


def test_prefix_language_model_with_a_bool_mask_for_each_row(tmp_path):
    def batch(rows, length):
        positions = torch.arange(length)
        prefixes = torch.arange(rows).view(rows, 1, 1, 1) % length
        mask = (positions <= positions[:, None]) | (positions < prefixes)
        return models.stack_batch(rows, length) | {"mask": mask}

    model = Attending()
    plan = split(model, batch(1, 6), tmp_path / "b", 4, cut_before=EVERY_LAYER)
    assert [transfer.values for transfer in plan.transfers] == [("hidden",)] * 6
    assert_pipeline_matches(tmp_path / "b", model, batch(7, 5))


def test_t5_cut_inside_the_encoder_and_inside_the_decoder(tmp_path):
    model = models.t5()
    cuts = ["encoder.block.1.layer.1", "decoder.block.0.layer.1", "decoder.block.1"]
    plan = split_shared(
        model, models.t5_batch(2, 8), tmp_path / "b", 4, cut_before=cuts, schedule="1f1b"
    )
    readers = [
        t.target
        for t in plan.transfers
        if t.source == 1 and "encoder_last_hidden_state" in t.values
    ]
    assert readers == [2, 3]
    assert_pipeline_matches(tmp_path / "b", model, models.t5_batch(9, 7, seed=1))
    assert_loaded_matches(tmp_path / "b", model, models.t5_batch(1, 11, seed=2))

    unlabelled = models.t5_batch(3, 6)
    unlabelled["decoder_input_ids"] = unlabelled.pop("labels").clamp(min=0)
    module = autopart.load(tmp_path / "b", model.state_dict()).eval()
    assert_same_outputs(module(**unlabelled), model.eval()(**unlabelled, use_cache=False))


def test_tied_gpt2_through_three_clipped_adamw_steps(tmp_path):
    model = models.gpt2().double().eval()
    split_shared(
        model, models.tokens(2, 8), tmp_path / "b", cut_before=["transformer.h.1"], schedule="1f1b"
    )

    def train(holder, step, clip):
        optimizer, norms = torch.optim.AdamW(holder.parameters(), lr=0.01, eps=1e-4), []
        for seed in range(3):
            holder.zero_grad()
            step(models.tokens(6, 8, seed))
            norms.append(clip(0.5).float())
            optimizer.step()
        return norms, {name: parameter.detach() for name, parameter in holder.named_parameters()}

    ranks = on_ranks(
        tmp_path / "b", model.state_dict(), lambda p: train(p.eval(), p.step, p.clip_grad_norm_)
    )
    norms, weights = train(
        model,
        lambda batch: model(**batch).loss.backward(),
        lambda most: nn.utils.clip_grad_norm_(model.parameters(), most),
    )
    assert min(norms) > 0.5
    for found, _ in ranks:
        close(found, norms)
    assert_ranks_hold([own for _, own in ranks], weights)
    assert torch.equal(ranks[0][1]["transformer.wte.weight"], ranks[1][1]["transformer.wte.weight"])


def test_rotary_tables_are_made_again_by_each_of_four_stages(tmp_path):
    model, cuts = models.llama(), [f"model.{name}" for name in EVERY_LAYER]
    plan = split_shared(
        model, models.tokens(2, 8), tmp_path / "b", 4, cut_before=cuts, schedule="1f1b"
    )
    assert all(len(transfer.values) == 1 for transfer in plan.transfers)
    assert_pipeline_matches(tmp_path / "b", model, models.tokens(5, 9))


def test_no_rank_waits_for_the_gradient_of_a_float_that_has_none(tmp_path):
    model = Attending(learned_frequencies=True)
    plan = split(
        model, models.stack_batch(2), tmp_path / "b", 4, cut_before=EVERY_LAYER, schedule="1f1b"
    )
    assert {(0, 2), (0, 3)} <= set(plan.edges)
    assert not {(2, 0), (3, 0)} & set(plan.edges)
    assert_pipeline_matches(tmp_path / "b", model, models.stack_batch(9))


def test_microbatches_with_many_one_and_no_labels(tmp_path):
    model, batch = models.Stack(), models.stack_batch(3, 15)
    batch["labels"] = batch["input_ids"].clone()
    batch["labels"][1, 1:] = batch["labels"][2] = -100
    split_shared(model, models.stack_batch(1), tmp_path / "b", microbatches=3)
    assert_pipeline_matches(tmp_path / "b", model, batch)


def test_lengths_and_row_counts_change_between_steps_and_gradients_add_up(tmp_path):
    model = models.Stack(tied=True)
    split_shared(model, models.stack_batch(3, 8), tmp_path / "b", 4, microbatches=3)
    batches = [models.stack_batch(*sizes) for sizes in ((8, 8), (23, 9), (1, 2))]
    ranks = on_ranks(
        tmp_path / "b", model.state_dict(), lambda p: ([p.step(b) for b in batches], gradients(p))
    )
    losses = [model(**batch)["loss"] for batch in batches]
    sum(losses).backward()
    for found, _ in ranks:
        close(found, losses)
    assert_ranks_hold([own for _, own in ranks], gradients(model))


@pytest.mark.parametrize("cuts", [["blocks.2"], ["blocks.1", "blocks.2", "blocks.3"]])
def test_recomputation_replays_dropout(cuts, tmp_path):
    """On one device, so that no other rank's thread draws from the same generator."""
    model, found = models.Stack(dropout=0.5), []
    for recompute in ("never", "always"):
        options = {"cut_before": cuts, "recompute": recompute, "schedule": "gpipe"}
        plan = split_shared(model, models.stack_batch(2), tmp_path / recompute, 1, **options)
        torch.manual_seed(1)
        found += on_ranks(
            tmp_path / recompute,
            model.state_dict(),
            lambda p: (p.step(models.stack_batch(8)), gradients(p)),
        )
    assert all(stage.recompute or stage.recomputed_blocks for stage in plan.stages)
    close(*found)


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(
                nn.Sequential(
                    nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(inplace=True)
                )
                for _ in range(3)
            )
        )

    def forward(self, images, labels):
        return F.cross_entropy(self.layers(images).mean((2, 3)), labels)


def test_batch_norm_is_announced_and_updated_once_for_each_microbatch(tmp_path):
    model, batch = Convolutional(), (torch.randn(6, 3, 8, 8), torch.arange(6) % 3)
    before = copy.deepcopy(model.state_dict())
    with pytest.warns(autopart.AutopartWarning, match="layers.0.1"):
        options = {"microbatches": 3, "recompute": "always", "bandwidth": "1GB/s"}
        plan = autopart.partition(model, [x[:2] for x in batch], 2, tmp_path / "b", **options)
    assert plan.coupled[0] == "layers.0.1"
    close(model.state_dict(), before)

    ranks = on_ranks(
        tmp_path / "b", before, lambda p: (p.step(batch), gradients(p), dict(p.named_buffers()))
    )
    for part in zip(*(x.split(2) for x in batch), strict=True):
        (model(*part) / 3).backward()
    assert_ranks_hold([own for _, own, _ in ranks], gradients(model))
    assert_ranks_hold([buffers for *_, buffers in ranks], dict(model.named_buffers()))


def test_a_stage_with_nothing_to_train(tmp_path):
    model = models.Stack()
    for frozen in (model.embed, model.blocks[0], model.blocks[2]):
        frozen.requires_grad_(False)
    split_shared(
        model,
        models.stack_batch(2),
        tmp_path / "b",
        4,
        cut_before=["blocks.1", "blocks.2", "blocks.3"],
    )
    assert_pipeline_matches(tmp_path / "b", model, models.stack_batch(7))

    def unfreeze_and_step(pipe):
        for parameter in pipe.parameters():
            parameter.requires_grad_(True)
        pipe.step(models.stack_batch(2))

    with pytest.raises(InputError, match="was frozen"):
        on_ranks(tmp_path / "b", model.state_dict(), unfreeze_and_step)


def test_a_head_is_priced_by_its_time_and_an_embedding_by_its_memory(tmp_path):
    with autopart.without_weights():
        model = models.Stack(blocks=4, width=64, vocabulary=50_000)
    batch = models.stack_batch(4, 128)
    plan = split(model, batch, tmp_path / "b", schedule="1f1b", granularity="block")
    first, last = plan.prediction.stages
    assert first.modules.startswith("embed, blocks.0 to blocks.3")
    assert last.forward > first.forward
    assert all(
        device.memory["optimizer"] >= 2 * 4 * 64 * 50_000 for device in plan.prediction.devices
    )


@pytest.mark.parametrize(("blocks", "devices"), [(7, 3), (3, 4)])
def test_every_op_is_placed_exactly_once(blocks, devices, tmp_path):
    model = models.Stack(blocks)
    plan = split_shared(model, models.stack_batch(2), tmp_path / "b", devices, keep_whole=["Block"])
    assert set(plan.placement) == set(range(devices))
    assert sum(stage.parameters for stage in plan.prediction.stages) == sum(
        map(torch.numel, model.parameters())
    )
    sources = "".join(path.read_text() for path in (tmp_path / "b").glob("stage_*.py"))
    assert sources.count("F.cross_entropy") == 1
    assert math.isfinite(plan.prediction.step_time)
    assert_pipeline_matches(tmp_path / "b", model, models.stack_batch(9))


def test_evaluate_train_evaluate_with_dropout(tmp_path):
    model, batch = models.Stack(dropout=0.5).eval(), models.stack_batch(5)
    split_shared(model, models.stack_batch(2), tmp_path / "b")

    def work(pipe):
        return pipe.eval().predict(batch), pipe.train().step(batch), pipe.eval().predict(batch)

    expected = model(**batch)
    for before, loss, after in on_ranks(tmp_path / "b", model.state_dict(), work):
        close((before, after), (expected, expected))
        assert abs(loss - expected["loss"]) > 1e-4


def test_peak_memory_does_not_grow_with_the_microbatches(tmp_path):
    model, peaks = models.Stack(2, vocabulary=4000), {}  # too few words for chunks

    def work(pipe):
        batch = models.stack_batch(pipe.plan.rows, 16)
        with LiveBytes() as live:
            pipe.step(batch)
        return live.peak

    for count in (4, 64):
        options = {"microbatches": count, "schedule": "1f1b", "cut_before": ["blocks.1"]}
        split_shared(model, models.stack_batch(1, 16), tmp_path / str(count), **options)
        peaks[count] = on_ranks(tmp_path / str(count), model.state_dict(), work)[1]
    assert peaks[4] > 16 * 4000 * 4  # one microbatch's logits
    assert peaks[64] == pytest.approx(peaks[4], rel=0.05)


def test_replicas_predict_with_the_same_statistics(tmp_path):
    model, batch = Convolutional(), (torch.randn(8, 3, 8, 8), torch.arange(8) % 3)
    with pytest.warns(autopart.AutopartWarning, match="affect each other"):
        split(model, [x[:2] for x in batch], tmp_path / "b", replicas=2, microbatches=4)
    ranks = on_ranks(
        tmp_path / "b", model.state_dict(), lambda p: (p.step(batch), dict(p.named_buffers()))[1]
    )
    for rows in (slice(2), slice(2, 4)):
        model(*(x[rows] for x in batch))
    assert_ranks_hold(ranks, dict(model.named_buffers()))


def test_a_cut_before_an_in_place_relu_whose_input_has_a_live_view(tmp_path):
    def function(m, x, y):
        hidden = m.a(x)
        view = hidden[:, :2]
        return F.mse_loss(m.c(m.relu(hidden)), m.b(y)) + view.sum(1).mean()

    model = models.Around(function)
    model.relu = nn.ReLU(inplace=True)
    plan = split(model, models.pair(2), tmp_path / "b", cut_before=["relu"], schedule="1f1b")
    assert plan.stages[1].start.module == "relu"
    assert_pipeline_matches(tmp_path / "b", model, models.pair(7))
