"""Rules for ops that work across some axes, and treat each place along the others alike."""

from collections.abc import Callable, Collection

from autopart.capture.passes.rows.layouts import Layout, Operand, RowOp, Rule
from autopart.ir.graph import Ref, atoms_of
from autopart.ir.sizes import UNKNOWN

Across = Callable[
    [RowOp, Operand], Collection[int]
]  # the axes of an operand that are worked across


def keeping(across: Across) -> Rule:
    """Make a rule for an op that leaves rows as they are, unless it works across their axis."""

    def rule(call: RowOp) -> list[Layout] | None:
        if any(operand.rows.axis in across(call, operand) for operand in call.operands):
            return None
        return call.each(call.shared_layout())

    return rule


def elementwise(call: RowOp) -> list[Layout] | None:
    # A size that depends on data may happen to equal that of an operand without rows.
    for result in (result for result in call.results if result.size == UNKNOWN):
        from_end = result.axis - len(result.shape)
        for value in call.op.operands():
            shape = call.variant.shape(Ref(value))
            if not call.operand(Ref(value)) and len(shape) >= -from_end and shape[from_end] != 1:
                return None
    return call.each(call.shared_layout())


def named_axes(argument: str) -> Rule:
    return keeping(lambda call, operand: call.axes(argument, len(operand.shape)))


def last_axes(count: int) -> Rule:
    return keeping(lambda _, operand: _last(operand, count))


def _last(operand: Operand, count: int) -> range:
    return range(len(operand.shape) - count, len(operand.shape))


def _all_but(operand: Operand, axis: int | None) -> set[int]:
    return set(range(len(operand.shape))) - {axis}


@keeping
def each_sample(call: RowOp, operand: Operand) -> Collection[int]:
    """The op treats each place along the first axis of its first argument by itself."""
    return _all_but(operand, 0 if operand.argument == next(iter(call.op.arguments)) else None)


@keeping
def convolution(call: RowOp, operand: Operand) -> Collection[int]:
    is_batched = operand.argument == "input" and len(operand.shape) == len(call.shape("weight"))
    return _all_but(operand, 0 if is_batched else None)


@keeping
def batch_norm(call: RowOp, operand: Operand) -> Collection[int]:
    is_fixed = operand.argument == "input" and not call.op.arguments["training"]
    return {1} if is_fixed else _all_but(operand, None)


@keeping
def layer_norm(call: RowOp, operand: Operand) -> Collection[int]:
    return _last(operand, len(call.sizes("normalized_shape")))


@keeping
def padding(call: RowOp, operand: Operand) -> Collection[int]:
    widths, last = call.sizes("pad"), len(operand.shape) - 1
    return {last - index // 2 for index, width in enumerate(widths) if width != 0}


@keeping
def product_of_matrices(call: RowOp, operand: Operand) -> Collection[int]:
    *_, left, right = (name for name, item in call.op.arguments.items() if isinstance(item, Ref))
    last = len(operand.shape) - 1
    return {left: {last}, right: {max(last - 1, 0)}}.get(operand.argument, ())


@keeping
def linear(call: RowOp, operand: Operand) -> Collection[int]:
    return () if operand.argument == "bias" else _last(operand, 1)


@keeping
def einsum(call: RowOp, operand: Operand) -> Collection[int]:
    inputs, has_output, output = str(call.op.arguments["equation"]).replace(" ", "").partition("->")
    if not has_output:
        output = "." + "".join(letter for letter in inputs if inputs.count(letter) == 1)
    summed = set()
    for term, tensor in zip(inputs.split(","), atoms_of(call.op.arguments["tensors"]), strict=True):
        if tensor == Ref(operand.value):
            letters = term.replace("...", "." * (len(operand.shape) - len(term) + 3))
            summed |= {axis for axis, letter in enumerate(letters) if letter not in output}
    return summed


@keeping
def attention(call: RowOp, operand: Operand) -> Collection[int]:
    is_query = operand.argument in ("query", "attn_mask") and not call.op.arguments["is_causal"]
    return _last(operand, 1 if is_query else 2)


@keeping
def recurrent(call: RowOp, operand: Operand) -> Collection[int]:
    arguments = call.op.arguments
    if "batch_first" not in arguments:  # packed sequences
        return _all_but(operand, None)
    axes = {"input": 0 if arguments["batch_first"] else 1, "hx": 1}
    return _all_but(operand, axes.get(operand.argument))


@keeping
def classifying(call: RowOp, operand: Operand) -> Collection[int]:
    scores = call.shape("self")
    if operand.argument == "weight":
        return {0}
    return {min(1, len(scores) - 1)} if len(operand.shape) == len(scores) else ()


@keeping
def channel_dropout(call: RowOp, operand: Operand) -> Collection[int]:
    """One draw serves all places along the axes after the second."""
    return range(2, len(operand.shape))
