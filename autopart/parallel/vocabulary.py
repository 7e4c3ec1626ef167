"""Dividing the embedding, the head and the loss by words, as stages for each of the devices.

The slices are ordinary stages that do not depend on each other. So the schedule orders their work,
and their values travel as any others do. A tied weight's two uses meet on one device.
"""

import itertools
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from autopart.errors import AutopartError
from autopart.ir.divisions import Part, VocabularySplit, embedding_slice_path, head_slice_path
from autopart.ir.graph import (
    SELECT,
    Argument,
    Condition,
    Expression,
    Graph,
    Op,
    Ref,
    Value,
)
from autopart.ir.manifest import LOSS_ONLY
from autopart.kernels import standalone_calls
from autopart.kernels.heads import (
    LARGE_VOCABULARY,
    Head,
    LossOps,
    chunked_arguments,
    find_heads,
    is_large,
    prefer_own_name,
)
from autopart.kernels.rewrite import Rewrite

_NO_HEAD = (
    "it has no head whose logits go only into a cross-entropy without class weights "
    "(docs/kernels.md has the conditions)"
)


def find_vocabulary(graph: Graph) -> VocabularySplit | str:
    """Return the largest head with the embeddings of its words, or else why there is none."""
    found = _find(Rewrite(graph))
    return found if isinstance(found, str) else found[0]


def _find(rewrite: Rewrite) -> tuple[VocabularySplit, Head] | str:
    graph, state = rewrite.graph, rewrite.state
    heads = find_heads(rewrite, least_words=2)
    if (head := max(heads, key=lambda h: state[h.weight.value].shape[0], default=None)) is None:
        return _NO_HEAD
    product, loss = (graph.ops[head.indices[at]] for at in (0, -1))
    made = rewrite.producer(head.hidden)
    if not _is_local(rewrite, loss.arguments["target"]) or not made or made.scope == "local":
        return "its labels depend on the model's own results, or its head's input does not"
    words, turned = state[head.weight.value].shape[0], _transposition(rewrite, head)
    lookups: dict[int, int] = {}
    for value in (v for v, tensor in state.items() if tensor.shape[:1] == (words,)):
        readers = [graph.ops[index] for index in rewrite.readers[value]]
        others = [op for op in readers if op is not product and op is not turned]
        if all(_is_plain_lookup(rewrite, op) for op in others) and value not in rewrite.results:
            lookups |= {op.outputs[0]: value for op in others}
        elif value == head.weight.value:
            return f"{state[value].name} has another use than in the head and in plain lookups"
    if turned and len(rewrite.readers[turned.outputs[0]]) > 1:
        return f"{state[head.weight.value].name} has another use than in the head"
    chain = tuple(graph.ops[index].outputs[0] for index in head.indices)
    return VocabularySplit(words, head.weight.value, chain, lookups), head


def _transposition(rewrite: Rewrite, head: Head) -> Op | None:
    product = rewrite.graph.ops[head.indices[0]]
    return None if product.name == "linear" else rewrite.producer([*product.arguments.values()][1])


def _is_local(rewrite: Rewrite, argument: Argument) -> bool:
    made = rewrite.producer(argument)
    return isinstance(argument, Ref) and (made is None or made.scope == "local")


def _is_plain_lookup(rewrite: Rewrite, op: Op) -> bool:
    if op.name != "embedding" or op.when or op.scope == "local":
        return False
    is_special = op.arguments.get("sparse") or op.arguments.get("scale_grad_by_freq")
    is_known = rewrite.values[op.outputs[0]].has_known_shape
    return is_known and not is_special and _is_local(rewrite, op.arguments["indices"])


def with_split_vocabulary(
    graph: Graph, count: int, starts: Sequence[int | str], whole_logits: bool
) -> tuple[Graph, list[int]]:
    """Divide the vocabulary into `count` slices. Return the graph, and where its stages start.

    A stage starts at the index of an op, or is named as a slice.
    """
    found = _find(rewrite := Rewrite(graph))
    if isinstance(found, str):
        raise AutopartError(f"The plan has --split-vocabulary, but {found}. Plan again.")
    return _Writer(rewrite, *found, count, whole_logits).result(starts)


class _Writer:
    def __init__(
        self, rewrite: Rewrite, split: VocabularySplit, head: Head, count: int, whole_logits: bool
    ) -> None:
        self._rewrite, self._split, self._head = rewrite, split, head
        self._ranges = [split.division.ranges(index, count)[0] for index in range(count)]
        self._firsts: dict[str, Op] = {}
        graph = rewrite.graph
        product, loss = (graph.ops[head.indices[at]] for at in (0, -1))
        prefer_own_name(rewrite, split.head_weight, rewrite.calls[product.call].path)
        may_chunk = split.words >= LARGE_VOCABULARY and not whole_logits  # as the profile has it
        self._in_chunks = may_chunk and Expression(is_large(rewrite, head))
        self._slices = {value: self._sliced(value) for value in split.weights}
        lookups = [rewrite.producers[value] for value in split.lookups]
        indices = [graph.ops[index].arguments["indices"] for index in lookups]
        self._move_to_the_front([*indices, loss.arguments["target"]])
        self._divide_lookups(sorted(lookups))
        self._divide_head(product, loss)

    def _sliced(self, value: int) -> list[int]:
        rewrite, found = self._rewrite, []
        whole = rewrite.state.pop(value)
        for words in self._ranges:
            shape = (len(words), *whole.shape[1:])
            found.append(rewrite.add(replace(rewrite.values[value], shape=shape)))
            rewrite.state[found[-1]] = replace(whole, shape=shape)
        return found

    def _move_to_the_front(self, arguments: Iterable[Argument]) -> None:
        """The slices come before the ops that prepare their tokens and labels."""
        rewrite = self._rewrite
        refs = (each for each in arguments if isinstance(each, Ref))
        needed = {op.outputs[0] for ref in refs for op in rewrite.ancestors(ref.value, -1)}
        for index in sorted(rewrite.producers[value] for value in needed):
            rewrite.first.append(replace(rewrite.in_place_of[index].pop(), call=0))

    def _divide_lookups(self, indices: list[int]) -> None:
        rewrite, parts = self._rewrite, {index: list[Ref]() for index in indices}
        for (number, words), index in itertools.product(enumerate(self._ranges), indices):
            op = rewrite.graph.ops[index]
            arguments: dict[str, Argument] = {
                "0": op.arguments["indices"],
                "1": Ref(self._slices[self._split.lookups[op.outputs[0]]][number]),
                "start": words.start,
                "words": self._split.words,
            }
            if isinstance(padding := op.arguments.get("padding_idx"), int) and padding in words:
                arguments["padding_idx"] = padding
            made = replace(rewrite.values[op.outputs[0]], name=f"embeddings_{number}")
            parts[index].append(Ref(rewrite.add(made)))
            target, outputs = standalone_calls.EMBEDDING_SLICE, (parts[index][-1].value,)
            rewrite.first.append(Op(target, arguments, outputs, 0, op.variants))
            self._firsts.setdefault(embedding_slice_path(number), rewrite.first[-1])
        for index, own in parts.items():
            op, arguments = rewrite.graph.ops[index], {str(n): ref for n, ref in enumerate(own)}
            call = rewrite.caller(op)
            added = Op(standalone_calls.SUM_OF_SLICES, arguments, op.outputs, call, op.variants)
            rewrite.in_place_of[index] = [added]

    def _divide_head(self, product: Op, loss: Op) -> None:
        rewrite, head = self._rewrite, self._head
        if turned := _transposition(rewrite, head):
            rewrite.in_place_of[rewrite.producers[turned.outputs[0]]] = []
        # Of the ops that make the logits, those are kept that the caller gets something from.
        returned = [at for at, v in enumerate(self._split.head[:-1]) if v in rewrite.results]
        kept = head.indices[: max(returned, default=-1) + 1]
        ops: list[Op] = []
        terms, logits = list[Ref](), list[Ref]()
        for number in range(len(self._ranges)):
            own = LossOps(rewrite, head, replace(loss, call=0))
            terms.append(self._terms(own, number))
            ops += own.ops
            self._firsts[head_slice_path(number)] = own.ops[0]
            if kept:
                ops.append(self._logits(product, number))
                logits.append(Ref(ops[-1].outputs[0]))
        for index in head.indices:
            rewrite.in_place_of[index] = []
        joining = self._joined_logits(product, logits, kept) if kept else []
        rewrite.in_place_of[head.indices[0]], self._ops_of_slices = [*ops, *joining], len(ops)

        joined = LossOps(rewrite, head, loss)
        options = chunked_arguments(rewrite, head, head.hidden)
        arguments = {"0": tuple(terms), "1": loss.arguments["target"], "2": self._split.words}
        arguments |= {n: options[n] for n in ("ignore_index", "label_smoothing") if n in options}
        joined.finish(standalone_calls.LOSS_FROM_TERMS, arguments)
        last = replace(joined.ops[-1], outputs=loss.outputs)
        rewrite.in_place_of[head.indices[-1]] = [*joined.ops[:-1], last]

    def _terms(self, own: LossOps, number: int) -> Ref:
        options = chunked_arguments(self._rewrite, self._head, own.sliced_hidden())
        options.pop("ignore_index", None)
        options["1"] = Ref(self._slices[self._split.head_weight][number])
        options["start"] = self._ranges[number].start
        if options.pop("label_smoothing", None):
            options["with_sum"] = True
        options["in_chunks"] = self._in_chunks
        loss = self._rewrite.values[self._split.head[-1]]
        made = Value(f"terms_{number}", own.wide, (*own.tokens, 3), needs_grad=loss.needs_grad)
        return own.emit(standalone_calls.LOSS_TERMS, made, options)

    def _logits(self, product: Op, number: int) -> Op:
        """Only a caller who wants more than the loss gets these, and then without gradients."""
        whole = self._rewrite.values[product.outputs[0]]
        width = f"0 if {LOSS_ONLY} else {len(self._ranges[number])}"
        made = Value(f"logits_{number}", whole.dtype, (*self._head.tokens, width))
        arguments: dict[str, Argument] = {
            "0": self._head.hidden,
            "1": Ref(self._slices[self._split.head_weight][number]),
            "2": Expression(LOSS_ONLY),
        }
        options = chunked_arguments(self._rewrite, self._head, self._head.hidden)
        arguments |= {"dtype": options["dtype"]} if "dtype" in options else {}
        outputs = (self._rewrite.add(made),)
        return Op(standalone_calls.LOGITS_SLICE, arguments, outputs, 0, product.variants)

    def _joined_logits(self, product: Op, logits: list[Ref], kept: list[int]) -> list[Op]:
        rewrite = self._rewrite
        is_needless, call = rewrite.add(Value("no_logits", "bool", None)), rewrite.caller(product)
        decide = Op(
            SELECT, {"option": Expression(LOSS_ONLY)}, (is_needless,), call, product.variants
        )
        arguments: dict[str, Argument] = {"0": tuple(logits), "1": product.arguments.get("bias")}
        joined = replace(decide, target=standalone_calls.JOINED_LOGITS, arguments=arguments)
        ops = [replace(joined, outputs=product.outputs), *(rewrite.graph.ops[i] for i in kept[1:])]
        ops = [replace(op, when=(Condition(is_needless, False, op.variants),)) for op in ops]
        for index, op in zip(kept[1:], ops[1:], strict=True):
            rewrite.in_place_of[index] = [op]
        return [decide, ops[0]]

    def result(self, starts: Sequence[int | str]) -> tuple[Graph, list[int]]:
        graph, _ = self._rewrite.result()
        lengths = map(len, self._rewrite.in_place_of)
        offsets = list(itertools.accumulate(lengths, initial=len(self._rewrite.first)))
        offsets[self._head.indices[0]] += self._ops_of_slices
        moved = [
            offsets[start] if isinstance(start, int) else graph.ops.index(self._firsts[start])
            for start in starts
        ]
        parts = {
            part: Part(value, self._split.division, (words.start, words.stop))
            for value, slices in self._slices.items()
            for part, words in zip(slices, self._ranges, strict=True)
        }
        return replace(_with_readers_placed(graph), parts=graph.parts | parts), moved


def _with_readers_placed(graph: Graph) -> Graph:
    """What is made from a small table could be made again in each stage. Now it is sent."""
    placed, ops = set[int](), []
    for op in graph.ops:
        is_placed = op.scope == "placed" or not placed.isdisjoint(op.inputs())
        ops.append(replace(op, scope="placed") if is_placed and op.scope != "placed" else op)
        placed.update(op.outputs if is_placed else ())
    return replace(graph, ops=tuple(ops))
