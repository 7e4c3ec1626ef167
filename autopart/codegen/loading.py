"""What a stage file needs so that `load_state_dict` alone makes it the model's own part."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import Tensor

from autopart.codegen import constants as literals
from autopart.codegen import support
from autopart.ir.graph import Graph
from autopart.pysource.module_lines import GUARD_ATTRIBUTE, WEIGHTS_CHECK
from autopart.pysource.names import quoted, tuple_of

RESERVED = (support.WeightsGuard.__name__, literals.FUNCTION)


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
        self.needs_constants_file = len(self._written_out) < len(unsaved)

    def first_lines(self) -> list[str]:
        """Return what `forward` starts with."""
        return [WEIGHTS_CHECK] if self._described else []

    def setup(self) -> list[str]:
        """Return what `__init__` ends with."""
        if not self._described:
            return []
        arguments = ["self", *([literals.FUNCTION] if self._written_out else [])]
        tied = {each.names: None for each in self._described.values() if len(each.names) > 1}
        if tied:
            arguments.append(f"tied={tuple_of(tuple_of(map(quoted, names)) for names in tied)}")
        guard = f"{support.WeightsGuard.__name__}({', '.join(arguments)})"
        return [*self._freezing(), f"self.{GUARD_ATTRIBUTE} = {guard}"]

    def definitions(self) -> list[str]:
        """Return what follows the stage's class."""
        found = [literals.definition(self._written_out)] if self._written_out else []
        return [*found, source_of(support.WeightsGuard)] if self._described else []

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


def source_of(definition: Callable[..., Any]) -> str:
    """Return the source of a class or a function of `support.py`."""
    return re.sub(r" +# type: .*", "", inspect.getsource(definition)).rstrip()


def _endings(names: Collection[str], others: Collection[str]) -> list[str]:
    """Return short endings that some paths have and others lack. `/` marks the start of a path."""

    def endings_of(name: str) -> list[str]:
        dots = [at for at, letter in enumerate(name) if letter == "."]
        return [*(name[at + 1 :] for at in reversed(dots)), name, f"/{name}"]

    def is_free(ending: str) -> bool:
        return not any(f"/{other}".endswith(ending) for other in others)

    return list(dict.fromkeys(next(filter(is_free, endings_of(n)), f"/{n}") for n in names))
