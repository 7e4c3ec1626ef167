"""Keeping the weight gradients of layers out of a compiled graph.

`WeightGradients` needs each layer's input and its result's gradient, and a compiler reuses their
memory as soon as its own code is done with them. So the graph gets two more inputs for each layer,
its taps, and its backward pass returns those two tensors as the taps' gradients.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from autopart.compat import compiler_internals, internals
from autopart.compat.compiler_internals import example_of
from autopart.ops.split_layers import RECOGNIZERS, LayerCall, SplitLayer, recognized
from autopart.ops.weight_gradients import WeightGradients, is_plain

_INDEX_DTYPE = torch.float64  # a gradient cannot be of integers, and this holds any index exactly


class _TappedLayer(NamedTuple):
    layer: SplitLayer
    position: int  # of its weight among the graph's inputs


class Taps:
    """Rewrites a graph that dynamo has traced, and makes the further inputs for each call."""

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any]) -> None:
        self.module = compiler_internals.copy_of(module)
        graph = self.module.graph
        self._inputs = list(graph.find_nodes(op="placeholder"))
        self._parameters = {
            node for node, e in zip(self._inputs, examples, strict=True) if type(e) is nn.Parameter
        }
        self._symbols = {
            internals.expression_of(example_of(node)): position
            for position, node in enumerate(self._inputs)
            if isinstance(example_of(node), torch.SymInt)
        }
        self._layers: list[_TappedLayer] = []
        self.examples: list[Tensor] = []  # of the taps
        for node in list(graph.nodes):
            if node.op == "call_function" and node.target in RECOGNIZERS:
                self._tap(graph, node)
        self.module.recompile()
        self._kinds = [(list(map(_expression, e.shape)), e.dtype, e.device) for e in self.examples]
        self._kinds_at = functools.lru_cache(maxsize=256)(self._with_sizes)

    def _tap(self, graph: fx.Graph, node: fx.Node) -> None:
        examples = {id(example_of(each)): each for each in node.all_input_nodes}
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), example_of)
        result, call = example_of(node), recognized(node.target, args, kwargs)
        if call is None or not result.requires_grad or len(examples) < len(node.all_input_nodes):
            return
        weight, sizes = examples[id(call.weight)], (*call.operand.shape, *result.shape)
        if weight not in self._parameters or not all(map(self._follows_from_inputs, sizes)):
            return
        dtype = result.dtype if call.operand.is_floating_point() else _INDEX_DTYPE
        taps = [
            compiler_internals.add_input(graph, (1, *call.operand.shape), dtype, result),
            compiler_internals.add_input(graph, result.shape, result.dtype, result),
        ]
        self.examples += map(example_of, taps)
        self._layers.append(_TappedLayer(call.layer, self._inputs.index(weight)))
        bias = None if call.bias is None else examples[id(call.bias)]
        node.target = _tapped(call.layer)
        node.args, node.kwargs = (examples[id(call.operand)], weight, bias, *taps), {}

    def _follows_from_inputs(self, size: Any) -> bool:
        return isinstance(size, int) or _expression(size).free_symbols <= self._symbols.keys()

    def _with_sizes(self, *sizes: int) -> list[tuple[list[int], torch.dtype, torch.device]]:
        known = dict(zip(self._symbols, sizes, strict=True))
        return [
            ([s if isinstance(s, int) else int(s.subs(known)) for s in shape], dtype, device)
            for shape, dtype, device in self._kinds
        ]

    def made_for(self, inputs: Sequence[Any], sink: WeightGradients) -> tuple[Tensor, ...]:
        if not self._layers:
            return ()
        kinds = self._kinds_at(*(inputs[position] for position in self._symbols.values()))
        weights = [inputs[position] for _, position in self._layers]
        return _Collect.apply(sink, self._layers, kinds, *weights)


def _expression(size: Any) -> Any:
    return size if isinstance(size, int) else internals.expression_of(size)


class _Collect(torch.autograd.Function):
    """Runs outside the graph: it makes the taps, and hands on what comes back through them."""

    @staticmethod
    def forward(
        ctx: Any, sink: WeightGradients, layers: Any, kinds: Any, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.settings = sink, layers, weights
        return tuple(
            torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)
            for shape, dtype, device in kinds
        )

    @staticmethod
    def backward(ctx: Any, *tapped: Tensor | None) -> tuple[Tensor | None, ...]:
        sink, layers, weights = ctx.settings
        found: list[Tensor | None] = [None] * len(weights)
        for index, ((layer, _), weight) in enumerate(zip(layers, weights, strict=True)):
            operand, gradient = tapped[2 * index : 2 * index + 2]
            if operand is None or gradient is None:
                continue
            operand = operand[0] if layer.follows_autocast else operand[0].long()
            if sink.is_collecting and is_plain(weight):
                sink.take(layer, weight, operand, gradient)
            else:
                found[index] = layer.weight_gradient(weight, operand, gradient)
        return None, None, None, *found


def _tapped(layer: SplitLayer) -> Callable[..., Tensor]:
    def tapped_layer(operand: Tensor, weight: Tensor, bias: Tensor | None, *taps: Tensor) -> Tensor:
        call = LayerCall(layer, operand, weight, bias)
        if layer.follows_autocast:
            call = call.cast(taps[1].dtype)
        return _Tapped.apply(call.operand, weight.detach(), call.bias, layer, *taps)

    return tapped_layer


class _Tapped(torch.autograd.Function):
    """Replaces a layer in the graph. Unlike `_Split` it is traced, so it has no side effects."""

    @staticmethod
    def forward(
        ctx: Any, operand: Tensor, weight: Tensor, bias: Tensor | None, layer: SplitLayer, *_: Any
    ) -> Tensor:
        ctx.save_for_backward(operand, weight)
        ctx.settings = None if bias is None else bias.shape, layer
        return layer.forward(operand, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (operand, weight), (bias_shape, layer) = ctx.saved_tensors, ctx.settings
        of_operand = of_bias = None
        if ctx.needs_input_grad[0]:
            if weight.dtype != gradient.dtype:
                weight = torch.ops.autopart.cast_like(weight, gradient)
            of_operand = layer.input_gradient(operand, weight, gradient)
        if ctx.needs_input_grad[2]:
            of_bias = layer.bias_gradient(bias_shape, gradient)
        # Whatever backward returns, it must compute. With one more axis that is only a view.
        handed = operand if operand.is_floating_point() else operand.to(_INDEX_DTYPE)
        return of_operand, None, of_bias, None, handed.unsqueeze(0), gradient


def _cast_like(weight: Tensor, gradient: Tensor) -> Tensor:
    """Cast again in backward. The compiler would save a plain cast's copy for each microbatch."""
    return weight.to(gradient.dtype, copy=True)


torch.library.define("autopart::cast_like", "(Tensor weight, Tensor gradient) -> Tensor")
torch.library.impl("autopart::cast_like", "default", _cast_like)
torch.library.register_fake("autopart::cast_like", _cast_like)
