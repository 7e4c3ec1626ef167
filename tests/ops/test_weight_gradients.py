"""Adding straight into `.grad` gives what autograd gives."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autopart.errors import AutopartError
from autopart.ops import split_layers
from autopart.ops.weight_gradients import WeightGradients
from tests.support.memory import LiveBytes
from tests.support.parity import close, gradients

INDICES = torch.tensor([[3, 1, 3], [19, 0, 3]])


class Applying(nn.Module):
    def __init__(self, function, weight):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(weight)

    def forward(self, given):
        return self.function(given, self.weight)


def tied_to_sparse(indices, weight):
    return F.embedding(indices, weight, sparse=True).sum() + F.linear(weight[:2].detach(), weight)


def with_own_backward(features, weight):
    (slope,) = torch.autograd.grad(
        F.linear(features, weight).tanh().sum(), weight, create_graph=True
    )
    return slope


def channels_last(*arguments):
    return nn.Conv2d(*arguments).to(memory_format=torch.channels_last)


# Each with its input, and whether its weight's gradient can be deferred.
CASES = {
    "linear": (lambda: nn.Linear(4, 5), (2, 3, 4), True),
    "one row": (lambda: nn.Linear(4, 5), (4,), True),
    "no rows": (lambda: nn.Linear(4, 5), (0, 4), False),
    "transposed": (lambda: Applying(F.linear, torch.randn(4, 5).t()), (3, 4), True),
    "addmm": (lambda: Applying(lambda x, w: torch.addmm(x, x, w), torch.randn(4, 4)), (3, 4), True),
    "scaled": (
        lambda: Applying(lambda x, w: torch.addmm(x, x, w, alpha=2), torch.randn(4, 4)),
        (3, 4),
        False,
    ),
    "complex": (
        lambda: Applying(
            lambda x, w: F.linear(x * (1 + 2j), w).abs(), torch.randn(4, 4) * (1 - 1j)
        ),
        (3, 4),
        False,
    ),
    "embedding": (lambda: nn.Embedding(20, 4), INDICES, True),
    "int32": (lambda: nn.Embedding(20, 4, padding_idx=3), INDICES.int(), True),
    "last pads": (
        lambda: Applying(lambda i, w: F.embedding(i, w, -1), torch.randn(20, 4)),
        INDICES,
        True,
    ),
    "by frequency": (lambda: nn.Embedding(20, 4, scale_grad_by_freq=True), INDICES, False),
    "max norm": (lambda: nn.Embedding(20, 4, max_norm=1), INDICES, False),
    "sparse": (lambda: Applying(tied_to_sparse, torch.randn(20, 4)), INDICES, True),
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, groups=2), (2, 4, 7), True),
    "conv2d": (lambda: nn.Conv2d(3, 4, 3), (2, 3, 7, 7), True),
    "patches": (lambda: nn.Conv2d(3, 40, (3, 2), (2, 1), (1, 0), (1, 2)), (2, 3, 5, 6), True),
    "channels last": (lambda: channels_last(3, 40, 3), (1, 3, 5, 5), True),
    "conv3d": (lambda: nn.Conv3d(2, 3, 2, bias=False), (1, 2, 3, 3, 3), True),
    "same": (lambda: nn.Conv2d(3, 4, 3, padding="same"), (2, 3, 5, 5), False),
    "own backward": (lambda: Applying(with_own_backward, torch.randn(4, 4)), (3, 4), True),
}


def run(module, given, defer):
    with WeightGradients(defer) as sink:
        output = module(given).mul_(2)
    with sink.collecting():
        output.sin().sum().backward()
    was_deferred = bool(sink.pending)
    sink.finish()
    return output, was_deferred


@pytest.mark.parametrize("defer", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_over_two_microbatches(case, defer):
    build, shape, is_deferrable = CASES[case]
    original = copy.deepcopy(module := build())
    for _ in range(2):
        given = torch.randn(shape, requires_grad=True) if isinstance(shape, tuple) else shape
        output, was_deferred = run(module, own := copy.deepcopy(given), defer)
        (expected := original(given) * 2).sin().sum().backward()
        assert was_deferred == (defer and is_deferrable)
        close([output, own.grad], [expected, given.grad], 10)
    close(gradients(module), gradients(original), 10)
    assert module.weight.grad.stride() == module.weight.stride()


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_weight_s_hooks_are_called(register):
    module, seen = nn.Linear(4, 5), []
    getattr(module.weight, register)(lambda tensor: seen.append(tensor.shape))
    run(module, torch.randn(3, 4), defer=True)
    assert seen == [(5, 4)]


@pytest.mark.parametrize(
    ("module", "given"),
    [
        (nn.Linear(200, 200), torch.ones(2, 200)),
        (nn.Embedding(200, 200), INDICES),
        (nn.Conv2d(50, 200, 2), torch.ones(1, 50, 3, 3)),
    ],
)
def test_a_later_microbatch_makes_no_tensor_of_the_weight_s_size(module, given):
    run(module, given, defer=False)
    with LiveBytes() as live:
        run(module, given, defer=False)
    assert live.peak < module.weight.nbytes / 4


def test_a_frequent_index_keeps_its_gradient_in_half_precision():
    module, indices = nn.Embedding(2000, 2).bfloat16(), torch.tensor([7, 3, 7, 7] * 400)
    with WeightGradients(False) as sink:
        output = module(indices)
    with sink.collecting():
        output.sum().backward()
    assert module.weight.grad[:, 0].tolist() == [{3: 400, 7: 1200}.get(i, 0) for i in range(2000)]


def test_an_input_that_changes_before_the_weight_gradient_is_an_error():
    with WeightGradients(True) as sink:
        output = nn.Linear(2, 2)(features := torch.ones(1, 2))
    with sink.collecting():
        output.sum().backward()
    features += 1
    with pytest.raises(AutopartError, match="changed in place"):
        sink.finish()


def test_a_custom_function_that_differentiates_by_itself_is_left_alone():
    layer = nn.Linear(4, 4)

    class Implicit(torch.autograd.Function):
        @staticmethod
        def forward(ctx, features):
            with torch.enable_grad():
                ctx.ends = layer(leaf := features.detach().requires_grad_()), leaf
            return ctx.ends[0].detach().clone()

        @staticmethod
        def backward(ctx, gradient):
            return torch.autograd.grad(*ctx.ends, gradient)

    run(Implicit.apply, torch.ones(1, 4, requires_grad=True), defer=False)
    assert layer.weight.grad is None


WIDENED = ["linear", "addmm", "transposed", "embedding", "conv2d", "patches", "channels last"]


@pytest.mark.parametrize("case", WIDENED)
@pytest.mark.parametrize("how", ["autocast", "grad_dtype"])
def test_16_bit_gradients_are_deferred_and_add_up_in_float32(case, how, monkeypatch):
    monkeypatch.setattr(split_layers, "CHUNK_ELEMENTS", 8)
    build, shape, _ = CASES[case]
    dtype = torch.float32 if how == "autocast" else torch.bfloat16
    original = copy.deepcopy(module := build().to(dtype))
    module.weight.grad_dtype = torch.float32
    given = torch.randn(shape, dtype=dtype) if isinstance(shape, tuple) else shape
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast")
    with autocast:
        expected = original(given)
    expected.sum().backward()
    count = 300  # a sum in bfloat16 stops growing at 256 times its terms
    for _ in range(count):
        with WeightGradients(True) as sink, autocast:
            output = module(given)
        with sink.collecting():
            output.sum().backward()
        assert sink.pending
        sink.finish()
    assert torch.equal(output, expected)
    assert module.weight.grad.dtype == torch.float32
    right = original.weight.grad.float() * count
    assert (module.weight.grad - right).norm() < 0.01 * right.norm()


def test_autocast_keeps_no_copy_of_a_weight_for_backward():
    module = nn.Linear(200, 200)
    with LiveBytes() as live, WeightGradients(False), torch.autocast("cpu", torch.bfloat16):
        outputs = [module(torch.ones(1, 200)) for _ in range(8)]
    assert outputs[0].dtype == torch.bfloat16
    assert live.peak < module.weight.nbytes


def test_dtypes_that_differ_without_autocast_are_refused_as_ever():
    with WeightGradients(False), pytest.raises(RuntimeError, match="dtype"):
        nn.Linear(2, 2)(torch.ones(1, 2, dtype=torch.bfloat16))
