"""A compiled function leaves its weights' gradients to `WeightGradients`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autopart.compat import compiler_internals
from autopart.errors import AutopartError, AutopartWarning
from autopart.ops import compiled_function
from autopart.ops.compiled_function import Compiled
from autopart.ops.weight_gradients import WeightGradients
from autopart.runtime.engine.replay import Snapshot, recompute_in_backward
from tests.support.compiling import having, record_graphs
from tests.support.memory import LiveBytes
from tests.support.parity import close, gradients


class EveryLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.wide = nn.Embedding(200, 4), nn.Linear(4, 8)
        self.image, self.points = nn.Conv2d(1, 2, 3, padding=1), nn.Conv2d(2, 1, 1)
        self.matrix, self.offset = nn.Parameter(torch.randn(8, 4)), nn.Parameter(torch.randn(4))

    def forward(self, indices):
        hidden = self.points(self.image(self.wide(self.table(indices))[:, None]))
        hidden = torch.addmm(self.offset, F.dropout(hidden, 0.5).flatten(0, 2), self.matrix)
        return F.linear(hidden, self.table.weight)


def as_compiled(module):
    function = Compiled(type(module).forward, "the module")
    module.forward = lambda *args: function(module, *args)
    return module


def through_autograd(module, examples):
    """Traces and divides forward and backward as inductor does, and generates no code."""
    return torch._dynamo.lookup_backend("aot_eager")(module, examples)


def indices(length):
    return torch.randint(200, (2, length), generator=torch.Generator().manual_seed(length))


def with_deferral(module, given):
    torch.manual_seed(0)
    with WeightGradients(defer=True) as sink:
        loss = module(given).float().sin().mean()
    with sink.collecting():
        loss.backward()
    return sink


@pytest.mark.end_to_end
def test_inductor_defers_every_weight_and_adds_in_place(monkeypatch):
    # Trying out the processor's vector units would start a process for each kind.
    monkeypatch.setitem(compiled_function.CPU_OPTIONS, "cpp.vec_isa_ok", False)
    original = EveryLayer()
    module = as_compiled(copy.deepcopy(original))
    sinks = [with_deferral(module, indices(20).flip(axis)) for axis in (0, 1)]
    waiting = [name for name, gradient in gradients(module).items() if gradient is None]
    assert waiting == ["matrix", "table.weight", "wide.weight", "image.weight", "points.weight"]
    sinks[0].finish()
    first = gradients(module)
    sinks[1].finish()
    assert all(gradient is first[name] for name, gradient in gradients(module).items())
    for axis in (0, 1):
        torch.manual_seed(0)
        original(indices(20).flip(axis)).sin().mean().backward()
    close(gradients(module), gradients(original), 10)


def test_a_recomputation_gets_the_graph_of_its_forward_pass(monkeypatch):
    graphs, original = record_graphs(monkeypatch, through_autograd), Small()
    module, sink = as_compiled(copy.deepcopy(original)), WeightGradients(defer=False)
    recompute_in_backward(module, lambda m: Snapshot(m, (), torch.device("cpu")), lambda: sink)
    given = [torch.randn(rows, 4) for rows in (2, 3, 5)]
    for each in (module, original):
        torch.manual_seed(0)
        with sink:
            losses = [each(rows).sin().sum() for rows in given]
        with sink.collecting():
            for loss in losses:
                loss.backward()
    assert len(graphs) == 2
    close(gradients(module), gradients(original), 10)


class Small(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.layer = nn.Linear(width, width)

    def forward(self, hidden):
        return F.dropout(self.layer(hidden), 0.5).sin()


def test_under_autocast_no_copy_of_a_weight_is_kept(monkeypatch):
    record_graphs(monkeypatch, through_autograd)
    original, given, saved = Small(16), torch.randn(2, 16, requires_grad=True), []
    module = as_compiled(copy.deepcopy(original))
    keeping = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with torch.autocast("cpu", torch.bfloat16):
        with_deferral(original, given).finish()
        with keeping:
            sink = with_deferral(module, given)
    assert module.layer.weight.grad is None
    sink.finish()
    assert [tensor.dtype for tensor in saved if tensor.numel() == 256] == [torch.float32]
    torch.testing.assert_close(gradients(module), gradients(original), rtol=0.03, atol=1e-3)


def test_16_bit_weights_compile_while_they_hold_float32_sums(monkeypatch):
    graphs, original = record_graphs(monkeypatch, through_autograd), Small().bfloat16()
    module = as_compiled(copy.deepcopy(original))
    for each in (module, original):
        for parameter in each.parameters():
            parameter.grad_dtype = torch.float32
            parameter.grad = torch.ones(parameter.shape)
        for rows in (2, 3):
            sink = with_deferral(each, torch.ones(rows, 4, dtype=torch.bfloat16))
            assert sink.pending
            sink.finish()
    assert len(graphs) == having(graphs, "tapped_layer") == 2
    torch.testing.assert_close(gradients(module), gradients(original), rtol=0.02, atol=0.01)


def test_hooks_that_come_later_are_called(monkeypatch):
    record_graphs(monkeypatch)
    module, seen = as_compiled(Small()), []
    with_deferral(module, torch.ones(2, 4))
    module.layer.weight.register_hook(lambda gradient: seen.append("weight"))
    module.layer.register_forward_hook(lambda *_: seen.append("layer"))
    assert not with_deferral(module, torch.ones(2, 4)).pending
    assert seen == ["layer", "weight"]


def test_a_dispatch_mode_that_must_see_every_op_does_not_end_compiling(monkeypatch):
    graphs, module = record_graphs(monkeypatch), as_compiled(Small())
    with LiveBytes():
        assert with_deferral(module, torch.ones(2, 4)).pending
    assert not graphs
    assert with_deferral(module, torch.ones(2, 4)).pending
    assert len(graphs) == 1


def test_it_goes_on_compiling_past_the_limit_of_dynamo_and_says_so(monkeypatch):
    graphs, function = record_graphs(monkeypatch), Compiled(lambda x: x + 1, "the sum")
    monkeypatch.setattr(compiled_function, "_MANY_GRAPHS", 10)
    with pytest.warns(AutopartWarning, match="the sum has been compiled 10 times"):
        for axes in range(10):
            function(torch.ones([1] * axes))
    assert len(graphs) == 10


def test_a_missing_compiler_is_named(monkeypatch):
    compiled_function.check_compiler.cache_clear()
    missing = torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)})
    with missing, pytest.raises(AutopartError, match=r"needs a C\+\+ compiler.*without --compile"):
        as_compiled(Small())(torch.ones(4))


def test_a_failure_of_the_compiler_is_not_blamed_on_the_model(monkeypatch):
    monkeypatch.setattr(compiler_internals, "with_inductor", lambda *_: 1 / 0)
    with pytest.raises(AutopartError, match=r"torch 2.* cannot compile the module: ZeroDivision"):
        as_compiled(Small())(torch.ones(4))
