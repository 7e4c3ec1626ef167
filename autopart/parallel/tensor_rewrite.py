"""Writing out the graph that each rank of a tensor-parallel group runs. It is the same on all."""

import collections
import functools
import operator
import re

from msgspec.structs import replace

from autopart.errors import AutopartError
from autopart.ir.divisions import Exchange, Part
from autopart.ir.graph import Argument, Expression, Graph, Module, Op, Ref, Value, atoms_of
from autopart.ir.sizes import Size
from autopart.kernels import standalone_calls
from autopart.kernels.rewrite import narrowed
from autopart.parallel.axes import SPLITS, Split
from autopart.parallel.tensor_split import Splitting, find_tensor_split

_SHAPES = {"reshape": "shape", "view": "size", "expand": "size", "unflatten": "sizes"}


def with_tensor_parallelism(graph: Graph, degree: int) -> Graph:
    """Return a rank's graph.

    Its ops are those that `solve.cost.tensor_parallel` gives the profile, one for one.
    """
    splitting = find_tensor_split(graph)
    if isinstance(splitting, str) or splitting.recorded().largest_degree % degree:
        raise AutopartError(
            f"The plan has --tensor-parallel {degree}, which this model does not allow. "
            "Profile it and plan again."
        )
    return _Writer(splitting, degree).graph()


def with_heads_by_tokens(graph: Graph) -> Graph:
    """Have each rank run a chunked head and its loss on its own tokens only."""

    def shared(op: Op) -> Op:
        if op.target not in (standalone_calls.CHUNKED_CROSS_ENTROPY, standalone_calls.LOSS_TERMS):
            return op
        moved = {str(int(n) + 1) if n.isdigit() else n: item for n, item in op.arguments.items()}
        arguments = {"0": Expression(op.name), **moved}
        return replace(op, target=standalone_calls.ON_OWN_TOKENS, arguments=arguments)

    return replace(graph, ops=tuple(map(shared, graph.ops)))


class _Writer:
    def __init__(self, splitting: Splitting, degree: int) -> None:
        self._splitting, self._degree, self._whole = splitting, degree, splitting.graph
        self._values = dict(self._whole.values)
        self._calls = [replace(c, argument_names=dict(c.argument_names)) for c in self._whole.calls]
        self._producers = self._whole.producers()

    def graph(self) -> Graph:
        whole, splitting = self._whole, self._splitting
        added: dict[int, list[Exchange]] = collections.defaultdict(list)
        in_place_of: dict[int, dict[int, int]] = collections.defaultdict(dict)
        for each in splitting.exchanges:
            like = whole.values[each.origin]
            self._values[each.output] = replace(like, view_of=None, order=())
            added[each.before].append(each)
            for reader in each.readers:
                in_place_of[reader][each.origin] = each.output
                for call in whole.call_chain(whole.ops[reader].call):
                    names = self._calls[call].argument_names
                    names |= {each.output: names[each.origin]} if each.origin in names else {}
        for value, split in splitting.splits.items():
            self._values[value] = self._part_of(self._values[value], split)

        ops: list[Op] = []
        for index, op in enumerate(whole.ops):
            ops += map(self._exchanging, added[index])
            op = self._resized(index, op) if index in splitting.regions.needs else op
            ops.append(self._reading(op, in_place_of[index]) if index in in_place_of else op)
        ops += map(self._exchanging, added[len(whole.ops)])
        state = {
            value: replace(tensor, shape=self._values[value].shape)
            if value in splitting.splits
            else tensor
            for value, tensor in whole.interface.state.items()
        }
        graph = replace(
            whole,
            interface=replace(whole.interface, state=state),
            values=self._values,
            ops=tuple(ops),
            calls=tuple(self._calls),
            modules=self._modules(),
            gathered_from=None,
            parts={value: Part(value, each) for value, each in splitting.weights.items()},
        )
        return _swapped(graph, splitting.results)

    def _part_of(self, value: Value, split: Split) -> Value:
        shape = list(value.shape or ())
        size, degree = shape[split.axis], self._degree
        if isinstance(size, int):
            shape[split.axis] = -(-size // degree)
        elif not split.sections:  # the last rank's tokens are padded
            shape[split.axis] = f"({size} + {degree - 1}) // {degree}"
        elif (scaled := re.fullmatch(r"(\d+) \* ([\w *]+)", size)) and not int(scaled[1]) % degree:
            shape[split.axis] = f"{int(scaled[1]) // degree} * {scaled[2]}".removeprefix("1 * ")
        else:
            shape[split.axis] = f"({size}) // {degree}"
        return replace(value, shape=tuple(shape))

    def _resized(self, index: int, op: Op) -> Op:
        """Return an op of a region with the sizes among its arguments made those of a part."""
        if not (split := self._splitting.splits.get(op.outputs[0])):
            return op
        sizes = [(self._values[value].shape or ())[split.axis] for value in op.outputs]
        arguments, rank = dict(op.arguments), len(self._values[op.outputs[0]].shape or ())
        dim = arguments.get("dim")
        if name := _SHAPES.get(op.name):
            given = list(atoms_of(arguments[name]))
            at = split.axis
            if op.name == "unflatten":
                assert isinstance(dim, int)
                at -= dim % (rank - len(given) + 1)
            if 0 <= at < len(given) and given[at] != -1:
                given[at] = _as_argument(sizes[0])
            arguments[name] = tuple(given)
        elif isinstance(dim, int) and dim % rank == split.axis:
            if op.name in SPLITS:
                return _in_parts(op, sizes)
            if op.name == "slice":
                arguments |= self._bounds(index, op, int(sizes[0]))
            elif arguments.get("output_size") is not None:
                arguments["output_size"] = _as_argument(sizes[0])
        return replace(op, arguments=arguments)

    def _bounds(self, index: int, op: Op, size: int) -> dict[str, Argument]:
        ((source, need),) = self._splitting.regions.needs[index].items()
        if need.start is None:  # every few elements, up to the end
            return {"end": None}
        start = need.start // self._degree if source in self._splitting.splits else 0
        return {"start": start, "end": start + size}

    def _reading(self, op: Op, others: dict[int, int]) -> Op:
        for value in op.outputs:
            if (base := self._values[value].view_of) in others:
                self._values[value] = replace(self._values[value], view_of=others[base])
        writes = tuple(others.get(value, value) for value in op.writes)
        when = tuple(replace(each, value=others.get(each.value, each.value)) for each in op.when)
        return replace(narrowed(op, op.variants, others), writes=writes, when=when)

    def _exchanging(self, each: Exchange) -> Op:
        whole, split = self._whole, self._splitting.steps[each.output].split
        made = whole.ops[self._producers[each.origin]] if each.origin in self._producers else None
        if each.kind in ("own_tokens", "own_features", "share_of_bias"):
            readers = (whole.ops[reader] for reader in each.readers)
            variants = functools.reduce(
                operator.or_, (_reading_in(op, each.origin) for op in readers)
            )
        else:
            assert made is not None
            variants = made.variants
        target, arguments = standalone_calls.target(each.kind), dict[str, Argument]()
        arguments["0"] = Ref(each.source)
        if each.kind == "share_of_bias":
            target, arguments = "aten.div.Tensor", {"self": Ref(each.source), "other": self._degree}
        elif split:
            arguments["1"] = split.axis
        if split and each.kind == "gather_sequence":
            arguments["2"] = _as_argument((whole.values[each.origin].shape or ())[split.axis])
        elif split and each.kind == "own_features":
            arguments["2"] = split.sections
            arguments |= {} if split.start is None else {"start": split.start}
            if split.start is not None:
                shape = list(self._values[each.output].shape or ())
                shape[split.axis] = sum(split.sections) // self._degree
                self._values[each.output] = replace(self._values[each.output], shape=tuple(shape))
        when = made.conditions if made and each.kind == "from_first_rank" else ()
        return Op(target, arguments, (each.output,), each.call, variants, each.scope, when=when)

    def _modules(self) -> dict[str, Module]:
        """Give the standard layers their parts' sizes. Those that do more are spelled out."""
        whole, modules = self._whole, dict(self._whole.modules)
        shared = {each.call for each in self._splitting.exchanges if each.kind == "share_of_bias"}
        for op in (whole.ops[index] for index in self._splitting.regions.needs):
            path, weight = whole.calls[op.call].path, op.arguments.get("weight")
            if not whole.modules[path].layer or not isinstance(weight, Ref):
                continue
            own = [value for value in op.inputs() if value in whole.interface.state]
            divided = [value in self._splitting.splits for value in own]
            if op.call in shared:
                modules[path] = Module("RowParallelLinear")
            elif all(divided):
                rows, columns = self._values[weight.value].shape or ()
                sizes = f"{columns}, {rows}" if op.name == "linear" else f"{rows}, {columns}"
                source = re.sub(r"\d+, \d+", sizes, whole.modules[path].layer, count=1)
                modules[path] = replace(modules[path], layer=source)
            elif any(divided):
                modules[path] = replace(modules[path], layer="")
        return modules


def _reading_in(op: Op, value: int) -> int:
    """Return the variants in which an op reads a value."""
    bits = (1 << at for at in range(op.variants.bit_length()))
    return sum(bit for bit in bits if bit & op.variants and value in op.inputs(bit))


def _as_argument(size: Size) -> int | Expression:
    return size if isinstance(size, int) else Expression(size)


def _in_parts(op: Op, sizes: list[Size]) -> Op:
    arguments = {"self": op.arguments["self"]}
    if len(set(sizes)) == 1:
        target, arguments["split_size"] = "aten.split.Tensor", _as_argument(sizes[0])
    else:
        target = "aten.split_with_sizes.default"
        arguments["split_sizes"] = tuple(map(_as_argument, sizes))
    return replace(op, target=target, arguments=arguments | {"dim": op.arguments["dim"]})


def _swapped(graph: Graph, results: dict[int, int]) -> Graph:
    """Give each result's number to its whole form, since the interface goes by those numbers."""
    if not results:
        return graph
    other = results | {whole: value for value, whole in results.items()}

    def swapped(op: Op) -> Op:
        outputs, writes = (tuple(other.get(v, v) for v in each) for each in (op.outputs, op.writes))
        when = tuple(replace(each, value=other.get(each.value, each.value)) for each in op.when)
        return replace(narrowed(op, op.variants, other), outputs=outputs, writes=writes, when=when)

    values = {
        other.get(number, number): replace(value, view_of=other[value.view_of])
        if value.view_of in other
        else value
        for number, value in graph.values.items()
    }
    return replace(graph, values=values, ops=tuple(map(swapped, graph.ops)))
