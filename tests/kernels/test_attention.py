"""A stage asks for the attention that the original would, and stays exact where it needs a mask."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import autopart
from autopart.kernels.standalone import grouped_attention
from tests.support import parity
from tests.support.ranks import on_ranks
from tests.support.spies import AttentionCalls, Shapes

SMALL = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
GROUPED = SMALL | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}
MASKED, CAUSAL_GROUPED = (True, False, False), (False, True, True)


def text(rows, length, **more):
    ids = torch.randint(64, (rows, length))
    return {"input_ids": ids, "labels": ids, **more}


def unpadded(rows, length):
    return text(rows, length, attention_mask=torch.ones(rows, length, dtype=torch.long))


def padded(rows, length, at):
    batch = unpadded(rows, length)
    batch["attention_mask"][-1, at] = 0
    return batch


def positioned(*rows):
    return text(len(rows), len(rows[0]), position_ids=torch.tensor(rows))


def kinds_in_step(folder, model, batch):
    def work(pipe):
        with AttentionCalls() as spy, Shapes() as shapes:
            pipe.step(batch)
        length = batch["input_ids"].shape[1]
        made_mask = any(
            dtype == torch.bool and shape[-2:] == (length, length) for dtype, shape in shapes.made
        )
        assert made_mask == any(masked for masked, _, _ in spy.kinds())
        return spy.kinds()

    return {kind for own in on_ranks(folder, model.state_dict(), work) for kind in own}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**GROUPED, use_cache=False))
    folder, others = tmp_path_factory.mktemp("llama"), [positioned([*range(12)], [*range(12)])]
    parity.split(model, unpadded(2, 12), folder, other_batches=others, granularity="block")
    return folder, model


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda: unpadded(5, 9), CAUSAL_GROUPED),
        (lambda: padded(5, 9, slice(7, None)), MASKED),
        (lambda: padded(5, 9, slice(2)), MASKED),
        (lambda: positioned([*range(7)], [*range(3, 10)]), CAUSAL_GROUPED),
        (lambda: positioned([*range(7)], [0, 1, 2, 0, 1, 2, 3]), MASKED),
        (lambda: positioned([*range(7)], [0, 1, 2, 5, 6, 7, 8]), MASKED),
    ],
    ids=["unpadded", "right", "left", "positions", "packed", "gap"],
)
def test_the_whole_batch_decides_and_the_result_is_exact(llama, make, kind):
    folder, model = llama
    batch = make()
    assert kinds_in_step(folder, model, batch) == {kind}
    parity.assert_pipeline_matches(folder, model, batch, modes=(True,))


def test_one_process_does_the_same(llama):
    folder, model = llama
    with AttentionCalls() as spy:
        autopart.load(folder, model.state_dict())(**unpadded(2, 5))
    assert spy.kinds() == [CAUSAL_GROUPED] * 2
    parity.assert_loaded_matches(folder, model, unpadded(2, 5))
    parity.assert_tidy(folder)


def test_a_window_needs_its_mask_only_when_the_text_is_longer(tmp_path):
    shape = GROUPED | {"num_hidden_layers": 1}
    config = transformers.MistralConfig(**shape, sliding_window=8, use_cache=False)
    model = transformers.MistralForCausalLM(config)
    parity.split(model, unpadded(2, 12), tmp_path, granularity="block")
    for length, kind in ((8, CAUSAL_GROUPED), (9, MASKED)):
        assert kinds_in_step(tmp_path, model, unpadded(3, length)) == {kind}
        parity.assert_pipeline_matches(tmp_path, model, unpadded(3, length), modes=(True,))


class Attending(nn.Module):
    def __init__(self, mask_of):
        super().__init__()
        self.embed, self.out, self.mask_of = nn.Embedding(64, 8), nn.Linear(8, 8), mask_of

    def forward(self, input_ids):
        x = self.embed(input_ids)[:, None]
        at = torch.arange(input_ids.shape[1])
        mask = self.mask_of(at[None, :], at[:, None], input_ids[:, None, None, :])
        return self.out(F.scaled_dot_product_attention(x, x, x, mask)).square().mean()


@pytest.mark.parametrize(
    ("mask_of", "short", "long"),
    [
        (lambda key, query, ids: (query >= key) & (ids >= 0), (False, True), (False, True)),
        (lambda key, query, ids: (key - query).abs() <= 4, (False, False), (True, False)),
        (lambda key, query, ids: key // 5 == query // 5, (False, False), (True, False)),
        (lambda key, query, ids: key // 2 <= query // 2, (True, False), (True, False)),
        (lambda key, query, ids: key <= query + 1, (True, False), (True, False)),
        (lambda key, query, ids: key >= query, (True, False), (True, False)),
        (lambda key, query, ids: (key <= query) | (ids < 30), (True, False), (True, False)),
    ],
    ids=["causal", "window", "chunks", "blocks", "look ahead", "reversed", "prefix"],
)
def test_a_mask_goes_only_where_it_is_causal_or_hides_nothing(tmp_path, mask_of, short, long):
    model = Attending(mask_of)
    parity.split(model, (torch.randint(64, (2, 7)),), tmp_path)
    loaded = autopart.load(tmp_path, model.state_dict())
    for length, expected in ((5, short), (6, long)):
        ids = torch.randint(64, (3, length))
        with AttentionCalls() as spy:
            parity.close(loaded(ids), Attending.forward(model, ids))
        assert spy.kinds()[0][:2] == expected


def test_shared_heads_are_copied_beside_a_mask():
    query, key = torch.randn(2, 6, 5, 4), torch.randn(2, 2, 5, 4)
    mask = torch.ones(5, 5, dtype=torch.bool).triu()
    with AttentionCalls() as spy:
        found = grouped_attention(query, key, key, mask)
    assert spy.kinds() == [MASKED]
    parity.close(found, F.scaled_dot_product_attention(query, key, key, mask, enable_gqa=True))


def test_a_profile_has_the_examples_time_and_a_masks_memory():
    model = Attending(lambda key, query, ids: (key <= query) & (ids > 0))

    def cost(ids):
        profile = autopart.profile(model, (ids,), hardware="a100-40gb")
        return next(profile.costs[node.cost] for node in profile.nodes if "attention" in node.op)

    fast, masked = (cost(torch.arange(first, first + 32).repeat(2, 1)) for first in (1, 0))
    assert 2 * fast.work[0].flops == masked.work[0].flops
    assert fast.saved_bytes == masked.saved_bytes > 4 * 2 * 32 * 32


class Choosing(Attending):
    def forward(self, input_ids, kept=None):
        x = self.embed(input_ids)[:, None]
        at = torch.arange(input_ids.shape[1])
        mask = at[None, :] <= at[:, None]
        if not self.training:
            mask = 1 / (1 + (at[None, :] - at[:, None]).abs())
        elif kept is not None:
            mask = mask & kept[:, None, None, :]
        return self.out(F.scaled_dot_product_attention(x, x, x, mask)).square().mean()


def test_each_variant_is_judged_by_its_own_mask(tmp_path):
    model, ids = Choosing(None), torch.randint(64, (2, 7))
    everything = torch.ones_like(ids, dtype=torch.bool)
    parity.split(model, (ids,), tmp_path, other_batches=[(ids, everything)])
    loaded = autopart.load(tmp_path, model.state_dict())
    for training, batch, has_mask in (
        (True, (ids,), False),
        (True, (ids, everything), False),
        (True, (ids, everything & (torch.arange(7) != 3)), True),
        (False, (ids,), True),
    ):
        with AttentionCalls() as spy:
            parity.close(loaded.train(training)(*batch), model.train(training)(*batch))
        assert spy.kinds()[0][:2] == (has_mask, not has_mask)
