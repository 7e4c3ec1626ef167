"""`step(microbatches=...)`: the caller's own split, with the loss of all its rows together."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import autopart
from autopart.errors import InputError
from tests.support import models, parity
from tests.support.parity import assert_pipeline_matches, close, gradients, split
from tests.support.ranks import on_ranks
from tests.support.shared import split_shared


def assert_step_matches(folder, model, microbatches, loss_of_all):
    """`loss_of_all` takes a copy of the model."""

    def work(pipe):
        pipe.eval()
        evaluated = pipe.loss(microbatches=microbatches)
        return evaluated, pipe.step(microbatches=microbatches), gradients(pipe)

    found = on_ranks(folder, model.state_dict(), work)
    loss = loss_of_all(model := copy.deepcopy(model).eval())
    loss.backward()
    for evaluated, stepped, _ in found:
        close((evaluated, stepped), (loss.detach(), loss.detach()))
    parity.assert_ranks_hold([own for *_, own in found], gradients(model))


def stepping(folder, model, *batch, **given):
    return on_ranks(folder, model.state_dict(), lambda pipe: pipe.step(*batch, **given))


def padded(microbatches):
    width = max(each["input_ids"].shape[1] for each in microbatches)
    return {
        name: torch.cat(
            [
                F.pad(each[name], (0, width - each[name].shape[1]), value=-100 * (name == "labels"))
                for each in microbatches
            ]
        )
        for name in ("input_ids", "attention_mask", "labels")
    }


TEXTS = [models.tokens(*size, seed) for seed, size in enumerate([(2, 5), (1, 8), (3, 4), (2, 7)])]
TEXTS[1]["attention_mask"].fill_(1)  # so that this one takes the kernel without a mask


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("llama") / "b", models.llama()
    split_shared(model, models.tokens(2, 8), folder, 4, replicas=2, microbatches=2)
    return folder, model


@pytest.mark.parametrize("count", [1, 4])
def test_lengths_that_differ(llama, count):
    assert_step_matches(*llama, TEXTS[:count], lambda model: model(**padded(TEXTS[:count])).loss)


def test_any_function_of_the_microbatches_own_losses(llama):
    folder, model = llama
    found = on_ranks(folder, model.state_dict(), lambda pipe: parity.weighted_step(pipe, TEXTS))
    parity.assert_weighted_steps_match(found, model, TEXTS)


def test_predict_returns_each_microbatchs_own_outputs(llama):
    folder, model = llama
    for found in on_ranks(
        folder, model.state_dict(), lambda p: p.eval().predict(microbatches=TEXTS)
    ):
        for output, batch in zip(found, TEXTS, strict=True):
            expected = copy.deepcopy(model).eval()(**batch, use_cache=False)
            parity.assert_same_outputs(output, expected)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "either a batch or microbatches"),
        ({"batch": TEXTS[0], "microbatches": TEXTS}, "either a batch or microbatches"),
        ({"microbatches": TEXTS, "loss_weights": [1]}, "one of `loss_weights` for each"),
        ({"batch": TEXTS[0], "loss_weights": [1]}, "one of `loss_weights` for each"),
        ({"microbatches": []}, "list of one or more"),
        ({"microbatches": TEXTS[0]}, "list of one or more"),
        ({"microbatches": [TEXTS[0], TEXTS[1] | {"labels": None}]}, "no loss"),
    ],
)
def test_mistakes(llama, given, message):
    with pytest.raises(InputError, match=message):
        stepping(*llama, **given)


def test_conditions_on_the_rows_are_for_all_microbatches_together(tmp_path):
    class Sized(models.Stack):
        def forward(self, input_ids, labels):
            loss = super().forward(input_ids, labels)["loss"]
            return loss if 2 < input_ids.shape[0] < 7 else -loss

    model, batch = Sized(), models.stack_batch(8)
    split(model, models.stack_batch(3), tmp_path / "b")
    rows = [{name: tensor[row : row + 1] for name, tensor in batch.items()} for row in range(8)]
    first = {name: tensor[:4] for name, tensor in batch.items()}
    assert_step_matches(tmp_path / "b", model, rows[:4], lambda m: m(**first))
    with pytest.raises(InputError, match="the microbatches have 8 rows"):
        stepping(tmp_path / "b", model, microbatches=rows)


@pytest.mark.end_to_end
def test_an_example_of_one_row_without_a_mask_serves_one_row(tmp_path):
    model = models.llama(layers=2)
    split(model, models.stack_batch(1), tmp_path / "b")
    for rows in (1, 3):
        assert_pipeline_matches(tmp_path / "b", model, models.stack_batch(rows, seed=1))


def hidden_of(m, x):
    return m.c(m.b(m.a(x).tanh()))


# Each treats every position alike, so all tokens laid end to end in one row are the oracle.
LOSSES = {
    "mean": lambda h, y: F.mse_loss(h, y),
    "two means": lambda h, y: h.abs().mean() + (h * y).sum(-1).square().mean() + 1,
    "sum over sizes": lambda h, y: h.square().sum() / (h.shape[0] * h.shape[1]),
    "clamped count": lambda h, y: (h.square() * (y > 0)).sum() / (y > 0).sum().clamp(min=1),
    "count and a little": lambda h, y: (h * (y > 0)).sum() / ((y > 0).float().sum() + 0.5),
    "selected": lambda h, y: h[y[..., 0] > 0].square().mean(),
    "largest target": lambda h, y: F.l1_loss(h, y / y.abs().max()),
    "mean target": lambda h, y: F.l1_loss(h, y - y.mean()),
}
SERIES = [models.pair(*size, seed=seed) for seed, size in enumerate([(2, 3), (1, 7), (4, 2)])]


def end_to_end(microbatches):
    return [
        torch.cat([t.flatten(0, 1) for t in each])[None] for each in zip(*microbatches, strict=True)
    ]


@pytest.mark.parametrize("name", LOSSES)
def test_counts_are_taken_over_all_microbatches(name, tmp_path):
    model = models.Around(lambda m, x, y: LOSSES[name](hidden_of(m, x), y))
    split(model, models.pair(4, 7), tmp_path / "b", batch_axes={"x": 0, "y": 0})
    assert_step_matches(tmp_path / "b", model, SERIES, lambda m: m(*end_to_end(SERIES)))


def test_a_coupled_loss_over_lengths_that_differ(tmp_path):
    model = models.Around(lambda m, x, y: F.mse_loss(hidden_of(m, x), y).sqrt())
    split(model, models.pair(4, 7), tmp_path / "b", coupled="exact", batch_axes={"x": 0, "y": 0})
    assert_step_matches(tmp_path / "b", model, SERIES, lambda m: m(*end_to_end(SERIES)))


def test_a_contrastive_loss_over_texts_whose_lengths_differ(tmp_path):
    def contrast(first, second):
        return F.cross_entropy(first @ second.T, torch.arange(len(first)))

    def towers(m, x, y):
        return m.b(m.a(x).tanh()).mean(1), m.c(y).mean(1)

    def loss_of_all(m):
        return contrast(*map(torch.cat, zip(*(towers(m, *each) for each in SERIES), strict=True)))

    model = models.Around(lambda m, x, y: contrast(*towers(m, x, y)))
    split(model, models.pair(4, 7), tmp_path / "b", coupled="exact")
    assert_step_matches(tmp_path / "b", model, SERIES, loss_of_all)


def branching(h, y):
    return h.square().mean() if (y > 0).sum() > 40 else h.abs().mean()


@pytest.mark.parametrize("loss", [lambda h, y: F.l1_loss(h, y / y.std()), branching])
def test_what_needs_all_rows_in_one_tensor_needs_equal_lengths(loss, tmp_path):
    class Whole(models.Stack):  # a stack, so that its branch is not made opaque
        def forward(self, x, y):
            for block in self.blocks:
                x = block(x)
            return loss(x, y)

    model = Whole(width=4)
    split(model, models.pair(4, 7), tmp_path / "b", batch_axes={"x": 0, "y": 0})
    x, y = models.pair(9, 3, seed=1)
    parts = list(zip(x.split([2, 4, 3]), y.split([2, 4, 3]), strict=True))
    assert_step_matches(tmp_path / "b", model, parts, lambda m: m(x, y))
    with pytest.raises(InputError, match=r"all rows of the inputs, and x differs .* Pad"):
        stepping(tmp_path / "b", model, microbatches=SERIES)


def test_an_input_that_the_loss_reads_apart_from_the_rows_must_be_the_same(tmp_path):
    model = models.Around(lambda m, x, y: hidden_of(m, x).square().sum() + m.a(y).square().mean())
    x, y = torch.randn(2, 4), torch.randn(3, 4)
    split(model, (x, y), tmp_path / "b", batch_axes={"x": 0})
    assert_step_matches(tmp_path / "b", model, [(x[:1], y), (x[1:], y.clone())], lambda m: m(x, y))
    with pytest.raises(InputError, match="y differs between the microbatches"):
        stepping(tmp_path / "b", model, microbatches=[(x, y), (x, -y)])


class Bags(nn.Module):
    """Tokens end to end, with where each row starts, and perhaps where the last one ends."""

    def __init__(self, with_end):
        super().__init__()
        self.embed = nn.EmbeddingBag(models.VOCABULARY, 4, include_last_offset=with_end)
        self.blocks = nn.Sequential(models.Block(4), models.Block(4))

    def forward(self, tokens, offsets, labels):
        return F.cross_entropy(self.blocks(self.embed(tokens, offsets)), labels)

    def batch(self, rows):
        ends = torch.tensor([0, *map(len, rows)]).cumsum(0)
        labels = torch.tensor([row[0] % 4 if len(row) > 1 else -100 for row in rows])
        offsets = ends if self.embed.include_last_offset else ends[:-1]
        return torch.tensor([token for row in rows for token in row]), offsets, labels


class Graphs(Bags):
    """Nodes end to end, with the row that each belongs to."""

    def forward(self, tokens, owners, labels):
        nodes = self.blocks[0](self.embed.weight[tokens])
        sums = nodes.new_zeros(labels.shape[0], 4).index_add(0, owners, nodes)
        return F.cross_entropy(self.blocks[1](sums), labels)

    def batch(self, rows):
        tokens, _, labels = super().batch(rows)
        return tokens, torch.tensor([n for n, row in enumerate(rows) for _ in row]), labels


ROWS = [[3, 4, 5], [6, 7], [8], [9, 10, 11, 12], [13, 14], [15, 16, 17], [18, 19], [20, 21]]


@pytest.mark.parametrize(
    "model", [Bags(False), Bags(True), Graphs(False)], ids=["starts", "ends", "owners"]
)
def test_tokens_laid_end_to_end(model, tmp_path):
    with warnings.catch_warnings(action="error", category=autopart.AutopartWarning):
        split(model, model.batch(ROWS[3:6]), tmp_path / "b")
    parts = [model.batch(rows) for rows in (ROWS[:3], ROWS[3:4], ROWS[4:6], ROWS[6:])]
    assert_step_matches(tmp_path / "b", model, parts, lambda m: m(*m.batch(ROWS)))
    with pytest.warns(autopart.AutopartWarning, match=r"does not line up .* step\(microbatches="):
        assert_pipeline_matches(tmp_path / "b", model, model.batch(ROWS), modes=[False])


class WithNodeTerm(Graphs):
    def __init__(self, term):
        super().__init__(with_end=False)
        self.term = term

    def forward(self, tokens, owners, labels):
        nodes = self.blocks[0](self.embed.weight[tokens])
        return super().forward(tokens, owners, labels) + self.term(nodes, tokens)


def split_graphs(term, folder, **options):
    model = WithNodeTerm(term)
    split(model, model.batch(ROWS[3:6]), folder, **options)
    return model, [model.batch(rows) for rows in (ROWS[:3], ROWS[3:4], ROWS[4:6], ROWS[6:])]


@pytest.mark.parametrize(
    "term",
    [
        lambda h, _: h.square().sum() + h.abs().mean(),
        lambda h, _: h.square().sum() / h.shape[0] + F.mse_loss(h, h.detach().cos()),
    ],
)
def test_a_term_over_a_ragged_inputs_items_is_over_all_of_them(term, tmp_path):
    with warnings.catch_warnings(action="error", category=autopart.AutopartWarning):
        model, parts = split_graphs(term, tmp_path / "b")
    assert_step_matches(tmp_path / "b", model, parts, lambda m: m(*m.batch(ROWS)))


@pytest.mark.parametrize(
    "term",
    [
        lambda h, _: (h - h.mean(0)).square().mean(),
        lambda h, _: (h.softmax(0) * h).sum(),
        lambda h, tokens: F.cross_entropy(h, tokens % 4, ignore_index=0),
    ],
)
def test_items_that_affect_each_other_are_coupled(term, tmp_path):
    with pytest.warns(autopart.AutopartWarning, match="affect each other"):
        split_graphs(term, tmp_path / "b", batch_axes={"labels": 0})


@pytest.mark.parametrize(
    "term", [lambda h, t: h.sum() / (t > 4).sum(), lambda h, t: (h / (t > 4).sum()).sum()]
)
def test_a_count_of_a_ragged_inputs_values_is_refused(term, tmp_path):
    model, parts = split_graphs(term, tmp_path / "b")
    with pytest.raises(InputError, match="tokens differs between the microbatches"):
        stepping(tmp_path / "b", model, microbatches=parts)


def test_a_length_that_divides_a_sum_by_itself_must_be_the_same(tmp_path):
    model = models.Around(lambda m, x, y: hidden_of(m, x).sum() / x.shape[0] / x.shape[1])
    split(model, models.pair(4, 7), tmp_path / "b", batch_axes={"x": 0, "y": 0})
    with pytest.raises(InputError, match="calculates with seq alone"):
        stepping(tmp_path / "b", model, microbatches=SERIES)


IMAGE, PER_IMAGE = 1, 4  # the token that stands for an image, and how often it does


def llava():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(
            image_size=8, patch_size=4, num_hidden_layers=2, **sizes
        ),
        text_config=transformers.LlamaConfig(
            vocab_size=models.VOCABULARY, num_hidden_layers=2, use_cache=False, **sizes
        ),
        image_token_index=IMAGE,
        vision_feature_layer=-1,
    )
    return transformers.LlavaForConditionalGeneration(config)


def with_images(counts, length=20, seed=0):
    batch = models.tokens(len(counts), length, seed)
    for row, count in enumerate(counts):
        batch["input_ids"][row, 1 : 1 + count * PER_IMAGE] = IMAGE
    draw = torch.Generator().manual_seed(seed)
    return batch | {"pixel_values": torch.randn(sum(counts), 3, 8, 8, generator=draw)}


@pytest.mark.end_to_end
@pytest.mark.parametrize("example", [[1], [1, 2]], ids=str)
def test_images_that_do_not_line_up_with_rows(example, tmp_path):
    folder, model = tmp_path / "b", llava()
    with warnings.catch_warnings(action="error", category=autopart.AutopartWarning):
        warnings.filterwarnings("ignore", ".*was planned as")
        split(model, with_images(example), folder, 3, microbatches=3)
        # The places of the images in the text show whose they are.
        for counts in ([1] * 5, [2, 1, 1, 2, 2]):
            assert_pipeline_matches(folder, model, with_images(counts, seed=1), modes=[False])
    parts = [with_images([2, 0], 19, seed=1), with_images([1], 12, seed=2), with_images([1, 2])]
    whole = padded(parts) | {"pixel_values": torch.cat([each["pixel_values"] for each in parts])}
    assert_step_matches(folder, model, parts, lambda m: m(**whole).loss)
    with pytest.warns(autopart.AutopartWarning, match="pixel_values does not line up"):
        assert_pipeline_matches(folder, model, with_images([2, 0, 1]), modes=[False])
