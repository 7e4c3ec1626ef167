"""What a stage file needs so that `load_state_dict` alone makes it the model's own part."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import Tensor

from autopart.codegen import constants as literals
from autopart.codegen import support
from autopart.ir.graph import Graph
from autopart.pysource.module_lines import UNLOADED, WEIGHTS_CHECK, indented
from autopart.pysource.names import is_identifier, quoted, tuple_of

_TIE = "tie_weights"
_COUNTER = "num_batches_tracked"  # torch lets a checkpoint lack it
RESERVED = (*dict(inspect.getmembers(support, inspect.isfunction)), literals.FUNCTION, _TIE)


class Loading:
    """The source for one stage's tensors. `state` has the value behind each, by its path."""

    def __init__(
        self,
        graph: Graph,
        state: Mapping[str, int],
        constants: Mapping[str, Tensor],
        built_frozen: Collection[str],
    ) -> None:
        """`built_frozen` are the parameters that the stage's classes already freeze."""
        self._described = {name: graph.interface.state[value] for name, value in state.items()}
        self._built_frozen = built_frozen
        unsaved = {name: each for name, each in self._described.items() if not each.in_checkpoint}
        # Each load sets these again, which a buffer that `forward` updates must be spared.
        updated = {graph.root(value) for op in graph.ops for value in op.writes}
        self._written_out = literals.written_out(
            {
                name: next(constants[alias] for alias in each.names if alias in constants)
                for name, each in unsaved.items()
                if state[name] not in updated
            }
        )
        self._unsaved = list(unsaved)
        self.needs_constants_file = len(self._written_out) < len(unsaved)
        self._aliases = {
            n: each.names for n, each in self._described.items() if len(each.names) > 1
        }
        parts = {name: graph.parts[value] for name, value in state.items() if value in graph.parts}
        self._words = {name: part.words for name, part in parts.items() if part.words}
        self._sections = {n: part.division.sections for n, part in parts.items() if not part.words}
        self.has_parts = bool(self._sections)
        self._ties = tying_lines(graph, {"stage": state}, ("parameter", "buffer"))

    def first_lines(self) -> list[str]:
        """Return what `forward` starts with."""
        return [WEIGHTS_CHECK] if self._described else []

    def setup(self) -> list[str]:
        """Return what `__init__` ends with."""
        if not self._described:
            return []
        names = "self.state_dict()"
        if any(name.endswith(_COUNTER) for name in self._described):
            names = f"(name for name in {names} if not name.endswith({quoted(_COUNTER)}))"
        listed = ", ".join([f"*{names}", *map(quoted, self._unsaved)])
        lines = [*self._freezing(), f"self.{UNLOADED} = {{{listed}}}"]
        if self._aliases:
            entries = (
                f"{quoted(own)}: {tuple_of(quoted(name) for name in names if name != own)}"
                for own, names in self._aliases.items()
            )
            lines.append(f"self._tied = {{{', '.join(entries)}}}")
        if self._sections:  # those of fused projections
            fused = (f"{quoted(n)}: {each}" for n, each in self._sections.items() if each[1:])
            lines.append(f"self._sections = {{{', '.join(fused)}}}")
        if self._words:
            slices = (f"{quoted(name)}: {words}" for name, words in self._words.items())
            lines.append(f"self._words = {{{', '.join(slices)}}}")
        lines += [
            f"self.register_load_state_dict_pre_hook({f.__name__})" for f in self._before_load()
        ]
        # These run again after each load, since `assign=True` and `to_empty` undo them.
        for name in self._after_load():
            lines += [f"self.register_load_state_dict_post_hook({name})", f"{name}(self)"]
        return lines

    def definitions(self) -> list[str]:
        """Return the functions that follow the stage's class."""
        if not self._described:
            return []
        copied: list[Callable[..., None]] = [support.require_weights, *self._before_load()]
        copied += [support.set_buffer] if self._unsaved else []
        return [*self._after_load().values(), *map(source_of, copied)]

    def _before_load(self) -> list[Callable[..., None]]:
        needed: dict[Callable[..., None], object] = {
            support.find_tied: self._aliases,
            support.take_own_parts: self._sections,
            support.take_own_words: self._words,
            support.take_unsaved: self.needs_constants_file,
            support.note_loaded: len(self._described) > len(self._unsaved),
        }
        return [function for function, is_needed in needed.items() if is_needed]

    def _after_load(self) -> dict[str, str]:
        found = {}
        if self._written_out:
            found[literals.FUNCTION] = literals.definition(self._written_out)
        if self._ties:
            header = f"def {_TIE}(stage: Any, *_: Any) -> None:"
            found[_TIE] = "\n".join([header, *indented(self._ties)])
        return found

    def _freezing(self) -> list[str]:
        """Return the lines that freeze the standard layers that the model has frozen."""
        parameters = {n: each for n, each in self._described.items() if each.kind == "parameter"}
        trained = [name for name, each in parameters.items() if each.trainable]
        frozen = [name for name, each in parameters.items() if not each.trainable]
        if all(name in self._built_frozen for name in frozen):
            return []
        if not trained:
            return ["self.requires_grad_(False)"]
        of_trained, of_frozen = _endings(trained, frozen), _endings(frozen, trained)
        negation, endings = (
            ("", of_trained) if len(of_trained) <= len(of_frozen) else ("not ", of_frozen)
        )
        test = f'f"/{{name}}".endswith({tuple_of(map(quoted, endings))})'
        if not any(ending.startswith("/") for ending in endings):
            test = f"name.endswith({tuple_of(map(quoted, endings))})"
        return [
            "for name, parameter in self.named_parameters():",
            f"    parameter.requires_grad_({negation}{test})",
        ]


def tying_lines(
    graph: Graph, states: Mapping[str, Mapping[str, int]], kinds: Collection[str]
) -> list[str]:
    """Return the lines that make tied tensors one. `states` are by the source of their module."""
    first: dict[int, str] = {}
    lines = []
    for owner, state in states.items():
        for name, value in state.items():
            if (kind := graph.interface.state[value].kind) not in kinds:
                continue
            path, _, key = name.rpartition(".")
            is_plain = all(map(is_identifier, name.split(".")))
            getter = f"{owner}.{name}" if is_plain else f"{owner}.get_{kind}({quoted(name)})"
            if (source := first.setdefault(value, getter)) == getter:
                continue
            holder = f"{owner}.get_submodule({quoted(path)})"
            lines.append(
                f"{getter} = {source}"
                if is_plain
                else f"{holder}.register_{kind}({quoted(key)}, {source})"
            )
    return lines


def source_of(definition: Callable[..., Any]) -> str:
    """Return the source of a function of `support.py`."""
    return re.sub(r" +# type: .*", "", inspect.getsource(definition)).rstrip()


def _endings(names: Collection[str], others: Collection[str]) -> list[str]:
    """Return short endings that some paths have and others lack. `/` marks the start of a path."""

    def endings_of(name: str) -> list[str]:
        dots = [at for at, letter in enumerate(name) if letter == "."]
        return [*(name[at + 1 :] for at in reversed(dots)), name, f"/{name}"]

    def is_free(ending: str) -> bool:
        return not any(f"/{other}".endswith(ending) for other in others)

    return list(dict.fromkeys(next(filter(is_free, endings_of(n)), f"/{n}") for n in names))
