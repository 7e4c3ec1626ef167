"""Where the tracker says that rows stay apart, joining the parts gives the whole batch's result."""

import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from autopart.capture import capture, tracer
from autopart.capture.passes.row_tracking import RowTracker
from autopart.capture.trace.device import TracedDevice
from autopart.capture.trace.exporting import Shapes
from autopart.frontend.model_with_loss import ModelWithLoss
from autopart.ir.sizes import UNKNOWN, evaluate
from autopart.ops.fixed_draws import FixedDraws
from tests.support import models

MIXES = None


@torch.library.custom_op("row_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


@torch.library.custom_op("row_tests::barely_centred", mutates_args=())
def barely_centred(x: torch.Tensor) -> torch.Tensor:
    return x - 1e-6 * x.mean(0)


@torch.library.custom_op("row_tests::centred_backward", mutates_args=())
def centred_backward(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@torch.library.custom_op("row_tests::over_row_count", mutates_args=())
def over_row_count(x: torch.Tensor) -> torch.Tensor:
    return x / len(x)


@torch.library.custom_op("row_tests::clipped", mutates_args=())
def clipped(x: torch.Tensor) -> torch.Tensor:
    return x / (x.abs().max() / 10).clamp(min=1)


@torch.library.custom_op("row_tests::failing", mutates_args=())
def failing(x: torch.Tensor) -> torch.Tensor:
    raise ValueError("needs a GPU")


for each in (doubled, barely_centred, centred_backward, over_row_count, clipped, failing):
    each.register_fake(torch.empty_like)
doubled.register_autograd(lambda _, gradient: 2 * gradient)
centred_backward.register_autograd(lambda _, gradient: gradient - gradient.mean(0))


def numbers(x):
    return torch.arange(x.shape[0])


def shifted(x):
    result = x.new_zeros(x.shape)
    result[:, 0] = 1
    result[:, 1:] = x[:, :-1]
    return result


def assigned(x, where, values):
    result = x.clone()
    result[where] = values
    return result


def halves(x):
    return x[: x.shape[0] // 2], x[x.shape[0] // 2 :]


def draws(x):
    return x.new_empty(x.shape[0], 1, 1).bernoulli_(0.9) * torch.rand(x.shape[0], 1, 1)


def read_both_ways(x):
    drawn = draws(x)
    return drawn.chunk(2)[0] + drawn[::2]


def by_length(x):
    return x.transpose(0, 1).flatten(0, 1)


# Each takes [rows, seq, 4]. Beside it is the result's `repeats`.
PLAIN = {
    "rows first": (lambda x: x.flatten(0, 1), 1),
    "length first": (by_length, "seq"),
    "all but one place": (lambda x: x[:, 1:, 0].T.flatten(), "seq - 1"),
    "and back": (lambda x: by_length(x).view(x.shape[1], -1, 4), 1),
    "back the wrong way": (lambda x: by_length(x).view(x.shape), MIXES),
    "unlike layouts": (lambda x: by_length(x) + x.flatten(0, 1), MIXES),
    "zeros of any layout": (lambda x: by_length(x) + x.new_ones(x.numel() // 4, 4).exp(), "seq"),
    "layers": (lambda x: torch.cat([(n * x).flatten(0, 1) for n in (2, 3, 4)]), 3),
    "unlike layers": (lambda x: torch.cat([x.flatten(0, 1), x[:, 0]]), MIXES),
    "one more row": (lambda x: torch.cat([x, x.new_ones(1, *x.shape[1:])]), MIXES),
    "repeated": (lambda x: x.repeat(3, 1, 2), 3),
    "repeated in place": (lambda x: x.repeat_interleave(3, 0), 1),
    "joined and parted": (lambda x: torch.cat([x, -x, x.exp()]).split(x.shape[0])[2], 1),
    "first places": (lambda x: by_length(x)[: 2 * x.shape[0]], 2),
    "a place by the row count": (
        lambda x: x.new_ones(x.shape[0], 99).narrow(1, x.shape[0], 2),
        MIXES,
    ),
    "flipud": (torch.flipud, MIXES),
    "fliplr": (torch.fliplr, 1),
    "padded and cropped": (lambda x: F.pad(x[:, 0], (0, 0, 1, -1)), MIXES),
    "summed beside": (lambda x: torch.einsum("bsi,csi->bs", x, x), MIXES),
    "own rows": (lambda x: x[numbers(x), x[:, 0].argmax(-1)], 1),
    "other rows": (lambda x: x[x[:, 0].argmax(-1) % 2], MIXES),
    "a table by row": (lambda x: x[:, 0] + torch.ones(64, 4).cumsum(0)[numbers(x)], MIXES),
    "a table cut to size": (lambda x: x[:, 0] + torch.ones(64, 4).cumsum(0)[: x.shape[0]], MIXES),
    "a table by gather": (lambda x: torch.eye(64).gather(1, (x[:, 0] > 0).long()), MIXES),
    "row numbers": (lambda x: numbers(x)[:, None], MIXES),
    "eye": (lambda x: x[:, 0] * torch.eye(x.shape[0], 4), MIXES),
    "places": (lambda x: (x > 0).nonzero(), MIXES),
    "selected": (lambda x: x[x[..., 0] > 0].flatten().view(-1, x.shape[2]), 1),
    "selected twice": (lambda x: x[x[..., 0] > 0] * x.view(-1, 4)[x[..., 0].reshape(-1) > 0], 1),
    "selected by length": (lambda x: by_length(x)[by_length(x)[:, 0] > 0], UNKNOWN),
    "selected otherwise": (lambda x: x[x[..., 0] > 0] * x[x[..., 1] > 0], MIXES),
    "selected and scrambled": (lambda x: x[x[..., 0] > 0].view(4, -1), MIXES),
    "selected and summed up": (lambda x: x[x[..., 0] > 0].cumsum(0), MIXES),
    "put back": (lambda x: assigned(x, kept := x[..., 0] > 0, x[kept].exp()), 1),
    "put elsewhere": (lambda x: assigned(x, x[..., 0] > 0, x[x[..., 1] > 0]), MIXES),
    "first row set": (lambda x: assigned(x, 0, 1), MIXES),
    "custom": (doubled, 1),
    "custom by length": (lambda x: doubled(by_length(x)), "seq"),
    "custom and barely mixing": (barely_centred, MIXES),
    "custom and mixing backward": (centred_backward, MIXES),
    "custom and counting": (over_row_count, MIXES),
    "custom and mixing large values": (clipped, MIXES),
    "custom and failing": (failing, MIXES),
}
# Two groups of rows. Beside each is `repeats` if they follow each other, and if they take turns.
GROUPED = {
    "as given": (lambda x: x.exp().flatten(0, 1), 2, 1),
    "chunk": (lambda x: torch.sub(*x.chunk(2)), 1, MIXES),
    "split": (lambda x: torch.sub(*x.split(x.shape[0] // 2)), 1, MIXES),
    "tensor_split": (lambda x: torch.sub(*x.tensor_split(2)), 1, MIXES),
    "tensor_split at": (lambda x: torch.sub(*x.tensor_split([x.shape[0] // 2])), 1, MIXES),
    "narrow": (lambda x: x.narrow(0, x.shape[0] // 2, x.shape[0] // 2), 1, MIXES),
    "halves": (lambda x: torch.sub(*halves(x)), 1, MIXES),
    "halves swapped": (lambda x: torch.cat(halves(x)[::-1]), 2, MIXES),
    "from the end": (lambda x: x[-(x.shape[0] // 2) :], 1, MIXES),
    "astride": (lambda x: x[1 : x.shape[0] // 2 + 1], MIXES, MIXES),
    "groups first": (lambda x: torch.sub(*x[:, 0, 0].view(2, -1).unbind()), 1, MIXES),
    "every other": (lambda x: x[0::2] - x[1::2], MIXES, 1),
    "pairs": (lambda x: x[:, 0, 0].view(-1, 2).diff(), MIXES, 1),
    "shifted into zeros": (shifted, 2, 1),
    "own rows": (lambda x: x[numbers(x), x[:, 0].argmax(-1)], 2, 1),
    "a class token": (
        lambda x: torch.cat([torch.ones(1, 1, 4).expand(x.shape[0], -1, -1), x], 1),
        2,
        1,
    ),
    "a draw for each row": (lambda x: x * (draws(x) > 0.5), 2, 1),
    "a draw read both ways": (read_both_ways, MIXES, MIXES),
    "tried": (torch.fliplr, 2, 1),
}


@functools.cache
def tracked(groups=1, is_interleaved=False):
    """Trace a table at once. Return where each result's rows are, unless some op mixes them."""
    table = PLAIN if groups == 1 else GROUPED
    model = models.Around(lambda _, x, y: [function(x) for function, *_ in table.values()])
    batch = models.pair(2, 6)
    original = ModelWithLoss(model, None, batch)
    named = original.named(batch)
    shapes = Shapes({"x": 0}, 5, tuple(named), groups={"x": groups}, is_interleaved=is_interleaved)
    tracing = tracer.Tracer(model, [False], TracedDevice("cpu", "cpu", ""))
    with mock.patch.object(tracer, "split_over_microbatches"):
        (variant,) = tracing.variants(original, named, shapes, False)
    rows = RowTracker(variant)
    mixed = {value for op in variant.ops if rows.visit(op) for value in op.outputs}
    return {
        name: MIXES if mixed & variant.ancestors([value]) else rows.axes[value]
        for name, value in zip(table, variant.output.values(), strict=True)
    }


def assert_joins(function, found, given):
    """`given` is [groups, rows, together, seq, 4], at another length than the traced one."""
    with FixedDraws():
        parts = [function(part.flatten(0, 2)) for part in given.split([1, 2, 3], 1)]
        whole = function(given.flatten(0, 2))
    repeats = evaluate(found.repeats, {"seq": given.shape[3]})
    joined = torch.cat([p.unflatten(found.axis, (repeats, -1)) for p in parts], found.axis + 1)
    torch.testing.assert_close(joined.flatten(found.axis, found.axis + 1), whole)


@pytest.mark.parametrize("name", PLAIN)
def test_rows_are_followed(name):
    function, repeats = PLAIN[name]
    found = tracked()[name]
    assert (found and found.repeats) == repeats
    if repeats not in (MIXES, UNKNOWN):
        assert_joins(function, found, torch.randn(1, 6, 1, 9, 4))


@pytest.mark.parametrize("is_interleaved", [False, True])
@pytest.mark.parametrize("name", GROUPED)
def test_groups_of_rows_are_followed(name, is_interleaved):
    function, following, interleaved = GROUPED[name]
    found = tracked(2, is_interleaved)[name]
    assert (found and found.repeats) == (interleaved if is_interleaved else following)
    if found:
        assert_joins(
            function, found, torch.randn(*(1, 6, 2) if is_interleaved else (2, 6, 1), 9, 4)
        )


def test_an_op_without_a_rule_is_found_to_couple_rows():
    """It was taken to keep them apart, and the loss was wrong with no warning."""
    model = models.Around(lambda m, x, y: (m.c(m.b(m.a(x))) * torch.flipud(m.a(x))).mean())
    graph = capture(model, models.pair(2, 3), batch_axes={"x": 0, "y": 0}).graph
    assert graph.interface.variants[0].coupled == ("",)
