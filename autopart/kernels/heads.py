"""A large vocabulary's head and its cross-entropy, run in chunks where only the loss is wanted."""

import dataclasses
import math
from collections.abc import Iterator

from msgspec.structs import replace

from autopart.ir.graph import (
    EITHER,
    NO_REDUCTION,
    SELECT,
    SUM,
    Argument,
    Condition,
    Expression,
    Op,
    Ref,
    TorchName,
    Value,
    atoms_of,
)
from autopart.ir.manifest import LOSS_ONLY
from autopart.ir.sizes import Size
from autopart.kernels import standalone_calls
from autopart.kernels.rewrite import Rewrite

LARGE_VOCABULARY = 4096
# Chunks cost a second product, which logits that are few and smaller than the head are not worth.
_FEW_LOGITS = 2**23
_CROSS_ENTROPY, _NLL = "cross_entropy_loss", ("nll_loss_nd", "nll_loss")
_SCALINGS = ("mul", "div", "add", "sub")
_TRANSPOSES = ("t", "numpy_T")


@dataclasses.dataclass
class Head:
    """The ops from a product with a parameter to the loss that is its only use."""

    indices: list[int]
    hidden: Ref
    weight: Ref
    bias: Argument
    tokens: tuple[Size, ...]  # the leading sizes of the product
    slices: list[int] = dataclasses.field(default_factory=list)  # of tokens, such as a shift
    transform: str = ""  # what each logit goes through, as a chain of method calls


def find_heads(rewrite: Rewrite, least_words: int = LARGE_VOCABULARY) -> Iterator[Head]:
    """Yield each head that can run in chunks."""
    if LOSS_ONLY in rewrite.graph.inputs.values():  # the model has taken the flag's name
        return
    for index, op in enumerate(rewrite.graph.ops):
        head = _product(rewrite, index, op, least_words)
        if head and _follow_to_loss(rewrite, head) and rewrite.share_a_stage(head.indices):
            yield head


def _product(rewrite: Rewrite, index: int, op: Op, least_words: int) -> Head | None:
    arguments, graph = op.arguments, rewrite.graph
    if op.target == "aten.linear.default":
        hidden, weight, bias = arguments["input"], arguments["weight"], arguments["bias"]
    elif op.name in ("matmul", "mm") and (turn := rewrite.producer(list(arguments.values())[1])):
        hidden, bias = arguments["self"], None
        weight = turn.arguments["self"] if turn.name in _TRANSPOSES else None
    else:
        return None
    if not isinstance(hidden, Ref) or not isinstance(weight, Ref):
        return None
    state, logits = graph.interface.state.get(weight.value), graph.values[op.outputs[0]]
    if state is None or state.kind != "parameter" or len(state.shape) != 2:
        return None
    if state.shape[0] < least_words or not logits.has_known_shape or logits.other_shapes:
        return None
    if isinstance(bias, Ref) and graph.values[bias.value].shape != state.shape[:1]:
        return None
    if any(map(rewrite.is_written, op.inputs())) or len(logits.shape or ()) < 2:
        return None
    return Head([index], hidden, weight, bias, (logits.shape or ())[:-1])


def _follow_to_loss(rewrite: Rewrite, head: Head) -> bool:
    """Add the ops after the product to `head`. Say whether all of them can run in chunks."""
    graph = rewrite.graph
    words = graph.interface.state[head.weight.value].shape[0]
    is_reshaped = is_normalised = is_transposed = False
    while True:
        last = graph.ops[head.indices[-1]]
        logits = graph.values[last.outputs[0]]
        readers = rewrite.readers[last.outputs[0]]
        if last.when or len(readers) != 1 or rewrite.is_written(last.outputs[0]):
            return False
        head.indices.append(readers[0])
        op, rank = graph.ops[readers[0]], len(logits.shape or ())
        if op.arguments.get("self") != Ref(last.outputs[0]) or len(op.outputs) != 1:
            return False
        shape, other = graph.values[op.outputs[0]].shape or (), op.arguments.get("other")
        is_plain = op.arguments.get("alpha", 1) == 1 and not op.arguments.get("rounding_mode")
        if op.name == _CROSS_ENTROPY or (op.name in _NLL and is_normalised):
            return (rank == 2) != is_transposed and _is_plain_loss(rewrite, op)
        if op.name == "contiguous":
            continue
        if is_transposed:
            return False
        if op.name in ("reshape", "flatten") and shape[-1:] == (words,):
            is_reshaped = True
        elif op.name == "slice" and not is_reshaped and _axes(op, rank) != [rank - 1]:
            head.slices.append(readers[0])
        elif rank == 3 and (op.name, _axes(op, rank)) in _CLASSES_SECOND:
            is_transposed = True
        elif is_normalised:
            return False
        elif op.name == "log_softmax" and _axes(op, rank) == [rank - 1]:
            is_normalised = True
        elif op.name == "tanh":
            head.transform += ".tanh()"
        elif op.name == "to" and "float" in (dtype := graph.values[op.outputs[0]].dtype):
            head.transform += f".to(torch.{dtype})"
        elif op.name in _SCALINGS and is_plain and type(other) in (int, float):
            head.transform += f".{op.name}({other!r})"
        elif op.name == "add" and is_plain and _can_be_bias(rewrite, head, other, words):
            head.bias = other
        else:
            return False


_CLASSES_SECOND = (("transpose", [1, 2]), ("transpose", [2, 1]), ("permute", [0, 2, 1]))


def _axes(op: Op, rank: int) -> list[int]:
    given = (op.arguments.get(name) for name in ("dim", "dim0", "dim1", "dims"))
    axes = (axis for each in given for axis in (each if isinstance(each, tuple) else [each]))
    return [axis % rank for axis in axes if isinstance(axis, int)]


def _can_be_bias(rewrite: Rewrite, head: Head, other: Argument, words: int) -> bool:
    if head.bias is not None or head.transform or not isinstance(other, Ref):
        return False
    state = rewrite.graph.interface.state.get(other.value)
    is_fixed = state is not None and not rewrite.is_written(other.value)
    return is_fixed and rewrite.values[other.value].shape in ((words,), (1, words))


def _is_plain_loss(rewrite: Rewrite, op: Op) -> bool:
    arguments, labels = op.arguments, op.arguments["target"]
    options = (arguments.get(name) for name in ("ignore_index", "label_smoothing"))
    return (
        not any(isinstance(atom, Ref | Expression) for item in options for atom in atoms_of(item))
        and isinstance(labels, Ref)
        and rewrite.values[labels.value].has_known_shape
        and rewrite.values[labels.value].dtype == "int64"
        and arguments["weight"] is None
        and arguments["reduction"] in (NO_REDUCTION, SUM)
        and not op.when
    )


def is_large(rewrite: Rewrite, head: Head) -> str:
    """Return the condition on the sizes under which the logits are worth chunking."""
    words, width = rewrite.state[head.weight.value].shape
    sizes = (f"({size})" for size in head.tokens)
    return f"{' * '.join(sizes)} > {min(width, math.ceil(_FEW_LOGITS / words))}"


def chunked_arguments(rewrite: Rewrite, head: Head, hidden: Ref) -> dict[str, Argument]:
    """Return the arguments of the op that calls `chunked_cross_entropy`."""
    product, loss = (rewrite.graph.ops[head.indices[at]] for at in (0, -1))
    options: dict[str, Argument] = {"0": hidden, "1": head.weight, "2": loss.arguments["target"]}
    if head.bias is not None:
        options["bias"] = head.bias
    if transform := head.transform.removesuffix(".to(torch.float32)"):
        options["transform"] = Expression(f"lambda logits: logits{transform}")
    for name, default in {"ignore_index": -100, "label_smoothing": 0.0}.items():
        if loss.arguments.get(name, default) != default:
            options[name] = loss.arguments[name]
    dtype = rewrite.values[product.outputs[0]].dtype
    if {rewrite.values[ref.value].dtype for ref in (head.hidden, head.weight)} != {dtype}:
        options["dtype"] = TorchName(dtype)
    return options


def chunk_losses(rewrite: Rewrite) -> None:
    """Put each head's ops under `if not in_chunks`, and one chunked call in the other branch."""
    for head in list(find_heads(rewrite)):
        product, loss = (rewrite.graph.ops[head.indices[at]] for at in (0, -1))
        in_chunks = rewrite.add(Value("in_chunks", "bool", None))
        for index in head.indices:
            when = (Condition(in_chunks, False, loss.variants),)
            rewrite.in_place_of[index] = [replace(rewrite.graph.ops[index], when=when)]
        test = Expression(f"{LOSS_ONLY} and {is_large(rewrite, head)}")
        decide = replace(product, target=SELECT, arguments={"option": test}, outputs=(in_chunks,))
        decide = replace(decide, call=rewrite.caller(product), recomputed=False)
        rewrite.in_place_of[head.indices[0]].insert(0, decide)

        when = (Condition(in_chunks, True, loss.variants),)
        plain = rewrite.add(rewrite.values[loss.outputs[0]])
        written = LossOps(rewrite, head, replace(loss, when=when))
        arguments = chunked_arguments(rewrite, head, written.sliced_hidden())
        written.finish(standalone_calls.CHUNKED_CROSS_ENTROPY, arguments)
        chunked = written.ops
        taken = Ref(chunked[-1].outputs[0])
        options: dict[str, Argument] = {"taken": taken, "otherwise": Ref(plain)}
        rewrite.in_place_of[head.indices[-1]] = [
            replace(rewrite.in_place_of[head.indices[-1]][0], outputs=(plain,)),
            *chunked,
            replace(loss, target=EITHER, arguments=options, when=when),
        ]
        prefer_own_name(rewrite, head.weight.value, rewrite.calls[product.call].path)


class LossOps:
    """Writes the ops that stand in for a head and its `loss`."""

    def __init__(self, rewrite: Rewrite, head: Head, loss: Op) -> None:
        self.ops: list[Op] = []
        self._rewrite, self._head, self._loss = rewrite, head, loss
        self._features, labels = rewrite.values[head.hidden.value], loss.arguments["target"]
        assert isinstance(labels, Ref)
        self.wide = "float64" if self._features.dtype == "float64" else "float32"
        self.tokens = rewrite.values[labels.value].shape or ()

    def emit(self, target: str, made: Value, arguments: dict[str, Argument]) -> Ref:
        value, call = self._rewrite.add(made), self._rewrite.caller(self._loss)
        # Without autocast, since it is told the dtype that the head's product has.
        like = replace(self._loss, call=call, autocast="", recomputed=False)
        self.ops.append(replace(like, target=target, arguments=arguments, outputs=(value,)))
        return Ref(value)

    def sliced_hidden(self) -> Ref:
        """Return the head's input, with only the tokens whose logits the loss reads."""
        rewrite, hidden, features = self._rewrite, self._head.hidden, self._features
        for op in (rewrite.graph.ops[index] for index in self._head.slices):
            shape = (*(rewrite.values[op.outputs[0]].shape or ())[:-1], (features.shape or ())[-1])
            made = Value("", features.dtype, shape)
            hidden = self.emit(op.target, made, op.arguments | {"self": hidden})
        return hidden

    def finish(self, target: str, arguments: dict[str, Argument]) -> None:
        """Add the call that gives each token's loss, and reduce that as the model does."""
        result = self._rewrite.values[self._loss.outputs[0]]
        found = self.emit(target, Value("", self.wide, self.tokens), arguments)
        if self._loss.arguments["reduction"] == SUM:
            found = self.emit("aten.sum.default", Value("", self.wide, ()), {"self": found})
        if result.dtype != self.wide:
            self.emit("aten.to.dtype", result, {"self": found, "dtype": TorchName(result.dtype)})
        self._rewrite.values[self.ops[-1].outputs[0]] = replace(result, name="chunked_loss")


def prefer_own_name(rewrite: Rewrite, weight: int, path: str) -> None:
    """Name a tied weight by the head's path first, since the stage has that module anyway."""
    state = rewrite.state[weight]
    names = sorted(state.names, key=lambda name: name.rpartition(".")[0] != path)
    rewrite.state[weight] = replace(state, names=tuple(names))
