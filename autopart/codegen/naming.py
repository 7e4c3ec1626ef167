"""Choosing names for values: the model's own where it has one, and never a bare op or number."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from autopart.codegen import derived_names
from autopart.codegen.division import ModuleOps
from autopart.ir.generation import CACHE_NAME
from autopart.ir.graph import Graph, Op, Ref
from autopart.ir.module_paths import is_list_member, is_number
from autopart.pysource.names import identifier, unique

RESIDUAL = "residual"
# What helper functions call any tensor at all.
_VAGUE = re.compile(r"(res|ret|results?|outputs?|input|source|tensor|te?mp|args?|self|)_?\d*")
_ROLES = ("query", "key", "value")  # of the first operands of attention
_LAST_RESORTS = ("next", "other", "further")


@dataclasses.dataclass(frozen=True)
class Scope:
    """The method that a name is for."""

    call: int = 0
    variables: Mapping[int, str] = dataclasses.field(default_factory=dict)
    # A whole module's names may depend on nothing outside it, so that its like share its class.
    is_whole: bool = False


class ValueNames:
    """Names the values of one bundle. One that crosses a cut has the same name in every file."""

    def __init__(
        self, graph: Graph, reserved: Collection[str], shares: Sequence[ModuleOps]
    ) -> None:
        self._graph, self._reserved = graph, reserved
        self._chains = [graph.call_chain(call) for call in range(len(graph.calls))]
        self._makers = {value: op for op in graph.ops for value in op.outputs}
        self._readers: dict[int, list[Op]] = collections.defaultdict(list)
        for op in graph.ops:
            for value in op.inputs():
                self._readers[value].append(op)
        self._own = {
            v: each.name for v, each in graph.values.items() if self._says_something(each.name)
        }
        self._own |= graph.inputs
        self._fixed = {*graph.inputs, *graph.results()}
        self._name_attention_operands()
        self._name_inputs_of_blocks()
        self.crossing: dict[int, str] = {}
        self._name_crossing(shares)

    def has_own(self, value: int) -> bool:
        return value in self._own

    def choose(self, value: int, scope: Scope, taken: Collection[str], formal: str = "") -> str:
        """Return the best name that is free. `formal` is the model's own for an argument."""
        first, taken = "", {*taken, *self._reserved}
        for name in map(identifier, filter(None, self._candidates(value, scope, formal))):
            if name not in taken:
                return name
            first = first or name
        others = (f"{word}_{first}" for word in _LAST_RESORTS)
        return next((name for name in others if name not in taken), unique(first, taken))

    def _candidates(self, value: int, scope: Scope, formal: str) -> Iterator[str]:
        if (
            scope.call
            and value in self._fixed
            and (cache := CACHE_NAME.fullmatch(self._own.get(value, "")))
        ):
            yield cache[1]  # without its layer's number, so that the layers share a class
        yield "" if scope.is_whole else self.crossing.get(value, "")
        yield formal
        own = self._known(value, Scope())
        yield own
        if not own:
            yield self._becomes(value, scope)
            yield self._as_output(value, scope)
        yield from self._passed_as(value, scope)
        maker = self._maker(value, scope)
        if own and maker and not self._as_output(value, scope):
            yield derived_names.filled(self._template(maker, value), own)
        yield self._as_output(value, scope)
        yield self._derived(value, scope)
        name = formal or own or self._derived(value, scope)
        chain = self._chains[maker.call] if maker else []
        for call in chain[chain.index(scope.call) + 1 :] if chain else ():
            yield f"{self._module_word(call)}_{name}"

    def _says_something(self, name: str) -> bool:
        return not _VAGUE.fullmatch(name.strip("_")) and name not in self._reserved

    def _known(self, value: int, scope: Scope) -> str:
        if state := self._graph.interface.state.get(value):
            return state.name.rpartition(".")[2]
        return scope.variables.get(value) or self._own.get(value, "")

    def _maker(self, value: int, scope: Scope) -> Op | None:
        maker = self._makers.get(value)
        return maker if maker and scope.call in self._chains[maker.call] else None

    def _readers_in(self, value: int, call: int) -> list[Op]:
        return [op for op in self._readers[value] if call in self._chains[op.call]]

    def _becomes(self, value: int, scope: Scope) -> str:
        """Return the name that a value has once it is in its final shape or fully written."""
        while len(readers := self._readers_in(value, scope.call)) == 1:
            reader = readers[0]
            if not derived_names.restates(reader) or reader.operands()[:1] != [value]:
                break
            value = reader.outputs[0]
            if value in self._own and (not scope.is_whole or self._readers_in(value, scope.call)):
                return self._own[value]
        return ""

    def _passed_as(self, value: int, scope: Scope) -> Iterator[str]:
        """Yield what the modules that take a value call it, outermost first."""
        chains = (self._chains[op.call] for op in self._readers_in(value, scope.call))
        for call in dict.fromkeys(
            c for chain in chains for c in chain[chain.index(scope.call) + 1 :]
        ):
            name = self._graph.calls[call].argument_names.get(value, "")
            if len(name) > 1 and self._says_something(name):
                yield name

    def _as_output(self, value: int, scope: Scope) -> str:
        """Name a value after the outermost module that returns it, if one does."""
        maker = self._maker(value, scope)
        chain = self._chains[maker.call] if maker else [scope.call]
        for call in chain[chain.index(scope.call) + 1 :]:
            # What dropout returns is better named after what it takes.
            if not self._readers_in(value, call) and "dropout" not in self._module_word(call):
                formal = next(iter(self._graph.calls[call].argument_names.values()), "")
                if is_list_member(self._graph.calls[call].path) and self._says_something(formal):
                    return formal
                return f"{self._module_word(call).removesuffix('_output')}_output"
        return ""

    def _module_word(self, call: int) -> str:
        path = self._graph.calls[call].path
        key = path.rpartition(".")[2]
        is_telling = not is_number(key) and self._says_something(key)
        return derived_names.snake_case(key if is_telling else self._graph.modules[path].class_name)

    def _template(self, op: Op, value: int) -> str:
        makers = [self._makers[v] for v in op.operands() if v in self._makers]
        inside = [each for each in makers if op.call in self._chains[each.call]]
        return derived_names.template(self._graph, op, value, inside)

    def _derived(self, value: int, scope: Scope) -> str:
        """Name a value by the last op that changed it, and the nearest named value before it."""
        templates, subject = [], ""
        current: int | None = value
        while current is not None and not subject and (maker := self._maker(current, scope)):
            templates.append((derived_names.restates(maker), self._template(maker, current)))
            current = derived_names.subject(self._graph, maker)
            if current is not None:
                subject = self._known(current, scope) or self._as_output(current, scope)
        if not subject:
            dtype = self._graph.values[value].dtype
            kind = "mask" if dtype == "bool" else "indices" if "int" in dtype else "features"
            subject = templates[-1][1] if templates and "{}" not in templates[-1][1] else kind
        template = min(templates, key=lambda each: each[0], default=(False, "{}"))[1]
        return derived_names.filled(template, subject)

    def _name_attention_operands(self) -> None:
        """The last helper that held them may have called them anything."""
        for op in (op for op in self._graph.ops if op.name.endswith("attention")):
            for role, operand in zip(_ROLES, op.arguments.values(), strict=False):
                if isinstance(operand, Ref) and op.operands().count(operand.value) == 1:
                    words = self._own.get(operand.value, "").split("_")
                    is_own = (maker := self._makers.get(operand.value)) and op.call in self._chains[
                        maker.call
                    ]
                    is_free = is_own and operand.value not in self._fixed
                    if is_free and not any(word.startswith(role[0]) for word in words):
                        self._own[operand.value] = role

    def _name_inputs_of_blocks(self) -> None:
        """A loop over blocks keeps one variable, which must suit all that it holds."""
        for number, call in enumerate(self._graph.calls):
            for value, formal in itertools.islice(call.argument_names.items(), 1):
                readers = self._readers[value]
                is_only_for_it = len(self._readers_in(value, number)) == len(readers) > 0
                is_telling = len(formal) > 1 and self._says_something(formal)
                if (
                    is_list_member(call.path)
                    and is_only_for_it
                    and is_telling
                    and value not in self._fixed
                ):
                    self._own[value] = formal

    def _name_crossing(self, shares: Sequence[ModuleOps]) -> None:
        """Give distinct names to the values that pipeline.py holds at one time."""
        last_use = {
            v: at for at, share in enumerate(shares) for op in share.ops for v in op.inputs()
        }
        last_use |= dict.fromkeys(self._graph.results(), len(shares))
        spans: dict[int, tuple[int, int]] = {}
        for at, share in enumerate(shares):
            for value in share.results:  # the last stage may return again what it was given
                spans.setdefault(value, (at, last_use.get(value, at)))
        self.crossing |= self._graph.inputs
        wanted = {v: self.choose(v, Scope(), ()) for v in spans}

        def meets(value: int) -> list[int]:
            start, stop = spans[value]
            return [
                other
                for other, (first, last) in spans.items()
                if other != value and (first == start or (first < stop and start < last))
            ]

        def is_residual(value: int) -> bool:
            later = (op for share in shares[spans[value][0] + 1 :] for op in share.ops)
            readers = {op.name for op in later if value in op.inputs()}
            rivals = [v for v in meets(value) if wanted[v] == wanted[value]]
            return (
                readers == {"add"} and value not in self._fixed and any(v > value for v in rivals)
            )

        # The caller's values come first, since their names are the model's interface.
        for value in sorted(
            spans.keys() - self.crossing.keys(),
            key=lambda v: (v not in self._fixed, spans[v][0], v),
        ):
            taken = {
                *self._graph.inputs.values(),
                *(self.crossing.get(v, "") for v in meets(value)),
            }
            is_output = self._graph.values[value].name == "output" and value in self._fixed
            formal = "output" if is_output else RESIDUAL if is_residual(value) else ""
            self.crossing[value] = self.choose(
                value, Scope(), taken, formal or self._in_full(value, wanted[value])
            )

    def _in_full(self, value: int, name: str) -> str:
        """A letter or two may do inside a module, but outside they need that module's name."""
        call = self._makers[value].call if value in self._makers else 0
        is_inner = (
            call
            and self._readers_in(value, call)
            and not is_list_member(self._graph.calls[call].path)
        )
        return f"{self._module_word(call)}_{name}" if is_inner and len(name) <= 2 else ""
