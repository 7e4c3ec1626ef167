"""State that a model derives from a length, against the original given the same calls in turn."""

import copy
import inspect

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from transformers.modeling_rope_utils import dynamic_rope_update

import autopart
from autopart.capture import capture
from autopart.errors import CaptureError
from tests.support import models
from tests.support.parity import (
    ESTIMATED,
    assert_ranks_hold,
    assert_tidy,
    close,
    gradients,
    split,
)
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*not standalone")
LENGTHS = (10, 40, 20, 10, 20)
ROPES = {
    "dynamic": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0},
    "longrope": {
        "rope_type": "longrope",
        "rope_theta": 100.0,
        "short_factor": [1.0, 1.5, 2.0, 2.5],
        "long_factor": [3.0, 5.0, 7.0, 9.0],
        "original_max_position_embeddings": 12,
    },
}


def decoder(name, rope):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 2, "vocab_size": models.VOCABULARY, "initializer_range": 0.3}
    sizes |= {"max_position_embeddings": 12 if rope == "dynamic" else 48}
    sizes |= {"pad_token_id": 0, "eos_token_id": 2, "rope_parameters": dict(ROPES[rope])}
    if name == "phi3":
        sizes["original_max_position_embeddings"] = 12
    config = transformers.AutoConfig.for_model(name, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config)


def with_positions(rows, length):
    """Only the last row reaches `length`, so that microbatches would disagree on it."""
    positions = torch.arange(8).repeat(rows, 1)
    positions[-1] += length - 8
    return models.tokens(rows, 8, length) | {"position_ids": positions}


def in_turn(module, batches):
    """Return each call's loss and gradients. All backward passes come after the last forward."""
    losses = [module(**batch)["loss"] for batch in batches]
    found = []
    for loss in losses:
        module.zero_grad()
        loss.backward()
        found.append((loss.detach(), gradients(module)))
    return found


def assert_follows(model, make_batch, folder, **options):
    """Compare `load` and the ranks with the original, and return the plan."""
    batches = [make_batch(4, length) for length in LENGTHS]
    expected = in_turn(copy.deepcopy(model), batches)
    plan = split(model, make_batch(2, 10), folder, microbatches=2, **options)
    close(in_turn(autopart.load(folder, model.state_dict()), batches), expected)

    def work(pipe):
        found = []
        for batch in batches:
            pipe.zero_grad()
            found.append((pipe.step(batch), gradients(pipe)))
        return found

    by_call = zip(*on_ranks(folder, model.state_dict(), work), strict=True)
    for ranks, (loss, own) in zip(by_call, expected, strict=True):
        close([found for found, _ in ranks], [loss] * len(ranks))
        assert_ranks_hold([found for _, found in ranks], own)
    assert_tidy(folder)
    assert not plan.coupled
    return plan


def is_standalone(folder):
    return not any("Original" in path.read_text() for path in folder.glob("stage_*.py"))


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    ("name", "rope", "make_batch"),
    [
        ("llama", "dynamic", with_positions),
        ("phi3", "longrope", with_positions),
    ],
)
def test_rotary_embeddings_follow_the_length(name, rope, make_batch, tmp_path):
    assert_follows(decoder(name, rope), make_batch, tmp_path / "b", recompute="always")
    # Older Transformers choose longrope's table with an `if`, which makes it opaque too.
    has_no_branch = "torch.where" in inspect.getsource(dynamic_rope_update)
    assert is_standalone(tmp_path / "b") == (rope == "longrope" and has_no_branch)


@pytest.mark.end_to_end
def test_parallelize_starts_from_what_the_model_has_seen_and_recomputes_as_it_ran():
    model = decoder("llama", "dynamic")
    model(**models.tokens(1, 30))
    options = ESTIMATED | {"recompute": "always"}
    module = autopart.parallelize(model, models.tokens(2, 10), ["cpu", "cpu"], **options)
    batches = [models.tokens(4, length) for length in (20, *LENGTHS)]
    del batches[3]["attention_mask"]  # a new kind of call, which must know of the one at 40
    close(in_turn(module, batches), in_turn(model, batches))


@pytest.mark.end_to_end
def test_sinusoidal_positions_beyond_the_table_of_a_transformers_model(tmp_path):
    sizes = {"d_model": 8, "ffn_dim": 8, "num_layers": 2, "attention_heads": 2}
    sizes |= {"vocab_size": models.VOCABULARY, "max_position_embeddings": 12}
    config = transformers.XGLMConfig(**sizes, dropout=0.0, attention_dropout=0.0)
    model = transformers.XGLMForCausalLM(config).eval()
    split(model, models.tokens(2, 10), tmp_path / "b", inference=True)
    module = autopart.load(tmp_path / "b", model.state_dict())
    for batch in (models.tokens(3, length) for length in LENGTHS):
        close(module(**batch).logits, model(**batch).logits)


class Table(nn.Module):
    """Cosines of positions, which are built again for a longer input, and perhaps rescaled."""

    def __init__(self, length, rescales, is_buffer):
        super().__init__()
        self.rescales, self.is_buffer = rescales, is_buffer
        self.grow(length)

    def grow(self, length):
        self.length = length
        angles = torch.arange(length)[:, None] * torch.linspace(0.1, 1, 8)
        cos = (angles / length if self.rescales else angles).cos()
        if self.is_buffer:
            self.register_buffer("cos", cos, persistent=False)
        else:
            self.cos = cos

    def forward(self, hidden):
        if hidden.shape[1] > self.length:
            self.grow(hidden.shape[1])
        return self.cos[: hidden.shape[1]]


class Positioned(models.Stack):
    def __init__(self, table):
        super().__init__(blocks=2)
        self.table = table

    def forward(self, input_ids, labels):
        hidden = self.embed(input_ids)
        hidden = hidden + self.positions(hidden)
        for block in self.blocks:
            hidden = block(hidden)
        logits = self.head(hidden).flatten(0, 1)
        return {"loss": nn.functional.cross_entropy(logits, labels.flatten())}

    def positions(self, hidden):
        return self.table(hidden)


@pytest.mark.parametrize(
    ("length", "rescales", "is_buffer"),
    [(12, False, True), (12, True, True), (1, True, False)],
)
@pytest.mark.end_to_end
def test_a_table_that_grows(length, rescales, is_buffer, tmp_path):
    model = Positioned(Table(length, rescales, is_buffer))
    assert_follows(model, models.stack_batch, tmp_path / "b", recompute="always")
    assert is_standalone(tmp_path / "b") != rescales


def test_a_table_that_grows_far_beyond_the_example(tmp_path):
    model = Positioned(Table(200, rescales=True, is_buffer=True))
    split(model, models.stack_batch(2, 10), tmp_path / "b")
    batches = [models.stack_batch(1, length) for length in (10, 300, 10)]
    close(
        in_turn(autopart.load(tmp_path / "b", model.state_dict()), batches), in_turn(model, batches)
    )


class CachedMask(Positioned):
    mask = None

    def positions(self, hidden):
        length = hidden.shape[1]
        if self.mask is None or len(self.mask) < length:
            self.mask = hidden.new_ones(length, length).tril()
        return self.mask[:length, :length] @ hidden / length


def test_a_mask_that_the_model_itself_caches(tmp_path):
    assert_follows(CachedMask(None), models.stack_batch, tmp_path / "b")


class FirstLength(Positioned):
    scale = None

    def positions(self, hidden):
        if self.scale is None:
            self.scale = torch.ones(hidden.shape[1]).sum()
        return hidden / self.scale


class FirstBatch(Positioned):
    centre = None

    def positions(self, hidden):
        if self.centre is None:
            self.centre = hidden.detach().mean()
        return hidden - self.centre


class NotTheFirstCall(Positioned):
    previous = None

    def positions(self, hidden):
        factor = 1 if self.previous is None else 2
        self.previous = "a call"
        return hidden * factor


class Counter(nn.Module):
    calls = 0

    def forward(self, hidden):
        self.calls += 1
        return hidden / self.calls


class Peak(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("peak", torch.zeros(()))

    def forward(self, hidden):
        if hidden.max() > self.peak:
            self.peak = hidden.detach().max()
        return hidden / self.peak


class ReadFromOutside(Positioned):
    def positions(self, hidden):
        self.table(hidden)
        return self.table.cos[: hidden.shape[1]]


@pytest.mark.parametrize(
    "build",
    [
        lambda: FirstLength(None),
        lambda: FirstBatch(None),
        lambda: NotTheFirstCall(None),
        lambda: Positioned(Counter()),
        lambda: ReadFromOutside(Table(1, rescales=True, is_buffer=False)),
    ],
)
@pytest.mark.end_to_end
def test_state_that_the_stages_cannot_keep_is_refused(build):
    with pytest.raises(CaptureError, match=r"attribute"):
        capture(build(), models.stack_batch(2, 10), batch_axes={"input_ids": 0, "labels": 0})


def test_a_buffer_that_is_assigned_from_activations_is_not_kept_apart_from_the_checkpoint():
    captured = capture(Positioned(Peak()), models.stack_batch(2, 10))
    assert not captured.graph.opaque_calls
    assert captured.assumed


class Switching(Positioned):
    factor = 1

    def positions(self, hidden):
        if hidden.shape[1] < 6:
            self.factor = 2
        return hidden * self.factor


def test_a_model_that_switches_for_good_is_followed_until_it_would_differ(tmp_path):
    model = Switching(None)
    split(model, models.stack_batch(2, 10), tmp_path / "b")
    module = autopart.load(tmp_path / "b", model.state_dict())
    batches = [models.stack_batch(2, length) for length in (10, 12, 4, 5)]
    close(in_turn(module, batches), in_turn(model, batches))
    with pytest.raises(RuntimeError, match="changed the model's factor"):
        module(**batches[0])


class Shuffled(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.seed = seed

    def forward(self, hidden):
        if self.seed:
            np.random.seed(self.seed)
        return hidden[:, torch.tensor(np.random.permutation(int(hidden.shape[1])))]


def test_an_opaque_module_may_draw_with_numpy_only_if_it_seeds_it(tmp_path):
    assert_follows(Positioned(Shuffled(seed=3)), models.stack_batch, tmp_path / "b")
    with pytest.raises(CaptureError, match="NumPy"):
        capture(Positioned(Shuffled(seed=None)), models.stack_batch(2, 10))
