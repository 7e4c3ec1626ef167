"""Running opaque code on sample tensors, to learn what a trace would have shown."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autopart.capture.model import effects
from autopart.capture.opaque import coupling
from autopart.capture.opaque.literals import CannotBeOpaqueError
from autopart.capture.opaque.probe_operands import (
    Operands,
    ProbeOperands,
    Sizes,
    ValueReadDetector,
    value_at,
)
from autopart.compat import internals
from autopart.errors import CaptureError, first_line
from autopart.ir.opaque import ATTRIBUTE
from autopart.ops.fixed_draws import FixedDraws
from autopart.ops.opaque_code import ArgumentChangedError
from autopart.pysource.names import is_identifier, quoted

Rule = Callable[[Sequence[Any]], Any]  # from the operands' sizes to one of a result
Run = Callable[[Sequence[Tensor], Sequence[Any]], Any]
_ROWS = 3
_MOST_OTHER_SIDES = 4
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class ProbeError(CannotBeOpaqueError):
    """The code raised on sample inputs, which may be no fault of its own."""


@dataclasses.dataclass
class Behaviour:
    """What opaque code does for one kind of call."""

    output: Any = None  # as returned once, for its structure
    results: dict[str, tuple[torch.dtype, list[Rule]]] = dataclasses.field(default_factory=dict)
    nones: tuple[str, ...] = ()
    fixed: set[Any] = dataclasses.field(default_factory=set)  # symbols that cannot vary
    equal: set[frozenset[Any]] = dataclasses.field(default_factory=set)  # or only together
    written: set[str] = dataclasses.field(default_factory=set)  # buffers
    assigned: set[str] = dataclasses.field(default_factory=set)  # other attributes
    mixes_rows: bool = False
    decides: bool = False  # it branches on the values of rows
    has_shortcuts: bool = False  # it trusts flags that say which work its masks leave


def _leaves(output: Any, accessor: str = "") -> dict[str, Tensor | None]:
    """Return each result by the source that picks it out. pytree knows no user's dataclass."""
    children: dict[str, Any]
    if output is None or isinstance(output, Tensor):
        return {accessor: output}
    if isinstance(output, Mapping) and all(isinstance(key, str) for key in output):
        children = {f"[{quoted(key)}]": item for key, item in output.items()}
    elif isinstance(output, tuple | list):
        children = {f"[{index}]": item for index, item in enumerate(output)}
    elif dataclasses.is_dataclass(output) and all(map(is_identifier, vars(output))):
        children = {f".{f.name}": getattr(output, f.name) for f in dataclasses.fields(output)}
    else:
        raise CannotBeOpaqueError(f"it returns a {type(output).__name__}, and not only tensors")
    found = (_leaves(item, accessor + key) for key, item in children.items())
    return {key: leaf for each in found for key, leaf in each.items()}


class Probe:
    def __init__(
        self, run: Run, module: nn.Module, state: Mapping[str, Tensor], operands: Operands
    ) -> None:
        """`run` calls `module` with `state` as its tensors. A function has an empty module."""
        self._run, self._module, self._state, self._operands = run, module, state, operands
        self._samples, self._found = ProbeOperands(operands), Behaviour()

    def behaviour(self, example: Sizes) -> Behaviour:
        try:
            with torch.random.fork_rng(), torch.no_grad(), FixedDraws():
                sizes, results, answers = self._first_run(example)
                self._try_other_sides(sizes, results, answers)
                self._find_shapes(sizes, results)
                found, trial = self._found, (self._results, self._samples, sizes)
                found.has_shortcuts = coupling.needs_true_flags(*trial)
                is_apart = coupling.keeps_rows_apart(*trial, found.has_shortcuts)
                found.mixes_rows = bool(found.written) or not is_apart
                return found
        except (CaptureError, ArgumentChangedError) as error:
            raise CannotBeOpaqueError(str(error).rstrip(".").replace("The model", "it")) from error

    def _first_run(self, example: Sizes) -> tuple[Sizes, dict[str, Tensor], list[bool]]:
        few = {s: _ROWS if s in self._operands.rows else size for s, size in example.items()}
        errors = []
        for self._samples.least, sizes in itertools.product((0, 1), (few, example)):
            try:
                return sizes, *self._observed(sizes)
            except (CannotBeOpaqueError, CaptureError, ArgumentChangedError):
                raise
            except Exception as error:
                errors.append(error)
        raise ProbeError(f"it fails on sample inputs: {first_line(errors[0])}") from errors[0]

    def _try_other_sides(self, sizes: Sizes, usual: dict[str, Tensor], answers: list[bool]) -> None:
        output, nones = self._found.output, self._found.nones
        for count, answer in enumerate(answers[:_MOST_OTHER_SIDES]):
            try:
                results, _ = self._observed(sizes, [*answers[:count], not answer])
            except (CannotBeOpaqueError, CaptureError, ArgumentChangedError):
                raise
            except Exception:  # that side may need other values
                continue
            if results.keys() != usual.keys() or self._found.nones != nones:
                raise CannotBeOpaqueError("what it returns or sets changes with its inputs")
        self._found.output, self._found.nones = output, nones

    def _observed(
        self, sizes: Sizes, answers: Sequence[bool] = ()
    ) -> tuple[dict[str, Tensor], list[bool]]:
        """Run once, note its effects, and return its results and the answer to each branch."""
        found, tensors = self._found, self._samples.tensors(sizes)
        numbers = self._operands.numbers_at(sizes)
        before = [internals.version(tensor) for tensor in (*tensors, *self._state.values())]
        with (
            effects.watching_python_state(self._module) as changed,
            ValueReadDetector(self._operands.with_rows(tensors), answers) as reading,
        ):
            output = self._run(tensors, numbers)
            attributes = self._tensor_attributes()
        after = [internals.version(tensor) for tensor in (*tensors, *self._state.values())]
        if before[: len(tensors)] != after[: len(tensors)]:
            raise CannotBeOpaqueError("it changes its input in place")
        if changed:
            self._check_unread(changed, tensors, numbers)
        # BatchNorm's statistics change without a new version.
        for at, name in enumerate(self._state, start=len(tensors)):
            if before[at] != after[at] or (self._module.training and name.endswith(_STATISTICS)):
                found.written.add(name)
        found.assigned.update(path for _, _, path in changed)
        found.decides |= reading.happened
        found.output, leaves = output, _leaves(output)
        found.nones = tuple(key for key, leaf in leaves.items() if leaf is None)
        results = {key: leaf for key, leaf in leaves.items() if leaf is not None}
        return results | attributes, reading.answers

    def _check_unread(self, changed: list[effects.Attribute], *operands: Any) -> None:
        try:
            with effects.unreadable(changed):
                self._run(*operands)
        except Exception as error:
            raise CannotBeOpaqueError(
                f"it reads and changes its attribute {changed[0][2]}"
            ) from error

    def _tensor_attributes(self) -> dict[str, Tensor]:
        """Return what it has left for its caller to read, such as a router's loss."""
        return {
            f"{ATTRIBUTE}{f'{path}.{name}'.lstrip('.')}": item
            for path, module in self._module.named_modules()
            for name, item in effects.own_attributes(module).items()
            if isinstance(item, Tensor)
        }

    def _results(self, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> dict[str, Tensor]:
        with effects.watching_python_state(self._module):
            leaves = _leaves(self._run(tensors, numbers)) | self._tensor_attributes()
        return {key: leaf for key, leaf in leaves.items() if leaf is not None}

    def _find_shapes(self, base: Sizes, usual: dict[str, Tensor]) -> None:
        seen = [(base, usual)]
        for symbol, size in base.items():
            # The trace may not know yet that two sizes are one, such as the mask's and the input's.
            for together in ({symbol}, {other for other in base if base[other] == size}):
                others = dict.fromkeys((size // 2, size - 1, 2 * size, size + 1))
                tried = ({**base, **dict.fromkeys(together, n)} for n in others if n > 1)
                if more := list(itertools.islice(self._results_at(tried), 2)):
                    self._found.equal.add(frozenset(together))
                    break
            seen += more
            self._found.fixed |= set() if more else {symbol}
        ranks = [{key: tensor.dim() for key, tensor in results.items()} for _, results in seen]
        if any(each != ranks[0] for each in ranks):
            raise CannotBeOpaqueError("what it returns or sets changes with its inputs")
        sizes = [[value_at(size, at) for size in self._operands.sizes] for at, _ in seen]
        for key, tensor in usual.items():
            found = zip(*(results[key].shape for _, results in seen), strict=True)
            self._found.results[key] = tensor.dtype, [_rule(sizes, list(each)) for each in found]

    def _results_at(self, each: Iterator[Sizes]) -> Iterator[tuple[Sizes, dict[str, Tensor]]]:
        for sizes in each:
            with contextlib.suppress(Exception):
                results = self._results(
                    self._samples.tensors(sizes), self._operands.numbers_at(sizes)
                )
                yield sizes, {key: tensor.to("meta") for key, tensor in results.items()}


def _rule(sizes: list[list[int]], found: list[int]) -> Rule:
    """Return the simplest formula that gives a result's size in every run."""
    varying = [i for i in range(len(sizes[0])) if len({each[i] for each in sizes}) > 1]
    rules: list[Rule] = [lambda _: found[0]]
    rules += [lambda s, i=i: s[i] for i in varying]
    rules += [lambda s, i=i, j=j: s[i] * s[j] for i in varying for j in varying if i <= j]
    for i in varying:
        times, parts = found[0] // sizes[0][i], round(sizes[0][i] / max(found[0], 1))
        for factor in (1, times):
            rules.append(lambda s, i=i, k=factor: k * s[i] + found[0] - k * sizes[0][i])  # type: ignore[misc]
        for up in (0, parts - 1) if parts > 1 else ():
            rules.append(lambda s, i=i, k=parts, up=up: (s[i] + up) // k)  # type: ignore[misc]
    for rule in rules:
        if all(rule(each) == size for each, size in zip(sizes, found, strict=True)):
            return rule
    raise CannotBeOpaqueError("the size of its result does not follow from those of its inputs")
