"""Running kept code on made-up tensors, to learn what a trace would have shown."""

import contextlib
import dataclasses
import itertools
import linecache
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from autopart.capture import effects
from autopart.capture.literals import NotKeepableError
from autopart.common import internals
from autopart.common.fixed_draws import FixedDraws
from autopart.common.names import is_identifier, quoted
from autopart.errors import CaptureError, first_line

Sizes = Mapping[Any, int]  # by symbol
Rule = Callable[[Sequence[Any]], Any]  # from the operands' sizes to one of a result
Run = Callable[[Sequence[Tensor], Sequence[Any]], Any]
_ROWS = 3
_READS = ("__bool__", "__int__", "__float__", "item", "tolist", "equal", "allclose")


class Operands(NamedTuple):
    """A call's tensors and symbolic numbers. Sizes and whole numbers are sympy expressions."""

    tensors: tuple[tuple[torch.dtype, tuple[Any, ...]], ...]
    numbers: tuple[Any, ...]  # True stands for any flag, and 0.5 for any fraction
    rows: frozenset[Any]  # the symbols that count rows
    masks: frozenset[int] = frozenset()  # the tensors that the callee names so

    @property
    def sizes(self) -> list[Any]:
        counts = (number for number in self.numbers if not isinstance(number, bool | float))
        return [*(size for _, shape in self.tensors for size in shape), *counts]


@dataclasses.dataclass(frozen=True)
class Behaviour:
    output: Any  # as returned once, for its structure
    results: dict[str, tuple[torch.dtype, list[Rule]]]  # by accessor
    fixed: frozenset[Any]  # the symbols that it takes only one value of
    equal: frozenset[frozenset[Any]]  # those that it takes only with one value for all
    written: frozenset[str]
    mixes_rows: bool
    decides: bool
    has_shortcuts: bool


def tensors_by_accessor(output: Any, accessor: str = "") -> dict[str, Tensor]:
    children: dict[str, Any]
    if isinstance(output, Tensor):
        return {accessor: output}
    if output is None:
        return {}
    if isinstance(output, Mapping) and all(isinstance(key, str) for key in output):
        children = {f"[{quoted(key)}]": item for key, item in output.items()}
    elif isinstance(output, tuple | list):
        children = {f"[{index}]": item for index, item in enumerate(output)}
    elif dataclasses.is_dataclass(output) and all(map(is_identifier, vars(output))):
        children = {f".{f.name}": getattr(output, f.name) for f in dataclasses.fields(output)}
    else:
        raise NotKeepableError(f"it returns a {type(output).__name__}, and not only tensors")
    found = (tensors_by_accessor(item, accessor + key) for key, item in children.items())
    return {key: tensor for each in found for key, tensor in each.items()}


class Probe:
    def __init__(
        self, run: Run, module: nn.Module, state: Mapping[str, Tensor], operands: Operands
    ) -> None:
        """`run` calls `module` with `state` as its tensors. A function has an empty module."""
        self._run, self._module, self._state, self._operands = run, module, state, operands
        self._draw = np.random.default_rng(0)  # torch's own draws are fixed while the code runs
        self._device = "cuda" if torch.cuda.is_available() else "cpu"

    def behaviour(self, example: Sizes) -> Behaviour:
        base = {s: _ROWS if s in self._operands.rows else size for s, size in example.items()}
        try:
            with torch.random.fork_rng(), torch.no_grad(), FixedDraws():
                return self._behaviour(base if self._runs_at(base) else example)
        except NotKeepableError:
            raise
        except CaptureError as error:
            raise NotKeepableError(str(error).rstrip(".").replace("The model", "it")) from error
        except Exception as error:
            raise NotKeepableError(f"it fails on made-up inputs: {first_line(error)}") from error

    def _runs_at(self, sizes: Sizes) -> bool:
        self._first: Any = None
        with contextlib.suppress(RuntimeError, ValueError, IndexError, AssertionError):
            self._first = self._observed(sizes)
        return self._first is not None

    def _behaviour(self, base: Sizes) -> Behaviour:
        output, written, decides = self._first or self._observed(base)
        seen, fixed, equal = [(base, tensors_by_accessor(output))], set(), set()
        for symbol, size in base.items():
            # The trace may not know yet that two sizes are one, such as the mask's and the input's.
            for together in ({symbol}, {other for other in base if base[other] == size}):
                others = dict.fromkeys((size // 2, size - 1, 2 * size, size + 1))
                tried = ({**base, **dict.fromkeys(together, n)} for n in others if n > 1)
                if found := list(itertools.islice(self._results_at(tried), 2)):
                    equal.add(frozenset(together))
                    break
            seen += found
            fixed |= set() if found else {symbol}
        if any(results.keys() != seen[0][1].keys() for _, results in seen):
            raise NotKeepableError("what it returns changes with its inputs")
        sizes = [[_value(size, at) for size in self._operands.sizes] for at, _ in seen]
        results = {
            key: (
                t.dtype,
                [_rule(sizes, [r[key].shape[a] for _, r in seen]) for a in range(t.dim())],
            )
            for key, t in seen[0][1].items()
        }
        has_shortcuts = self._needs_true_flags(base)
        mixes = bool(written) or not self._keeps_rows_apart(base, has_shortcuts)
        return Behaviour(
            output,
            results,
            frozenset(fixed),
            frozenset(equal),
            written,
            mixes,
            decides,
            has_shortcuts,
        )

    def _results_at(self, each: Iterator[Sizes]) -> Iterator[tuple[Sizes, dict[str, Tensor]]]:
        for sizes in each:
            with contextlib.suppress(Exception):
                results = tensors_by_accessor(self._run(*self._made_up(sizes)))
                yield sizes, {key: tensor.to("meta") for key, tensor in results.items()}

    def _observed(self, sizes: Sizes) -> tuple[Any, frozenset[str], bool]:
        """Return the output, the buffers that change, and whether Python reads the rows' values."""
        tensors, numbers = self._made_up(sizes)
        versions = {name: internals.version(tensor) for name, tensor in self._state.items()}
        before = [internals.version(tensor) for tensor in tensors]
        rows = [
            t
            for t, (_, shape) in zip(tensors, self._operands.tensors, strict=True)
            if self._row_axes(shape)
        ]
        with effects.watching_python_state(self._module) as changed, _Reading(rows) as reading:
            output = self._run(tensors, numbers)
        if before != [internals.version(tensor) for tensor in tensors]:
            raise NotKeepableError("it changes its input in place")
        if changed:
            try:
                with effects.unreadable(changed):
                    self._run(tensors, numbers)
            except Exception as error:
                raise NotKeepableError(
                    f"it reads and changes its attribute {changed[0][2]}"
                ) from error
        # BatchNorm's statistics change without a new version, and may lie on a side not taken.
        written = {
            name
            for name, tensor in self._state.items()
            if internals.version(tensor) != versions[name]
            or (
                self._module.training and name.endswith(("running_mean", "running_var", "_tracked"))
            )
        }
        return output, frozenset(written), reading.happened

    def _made_up(self, sizes: Sizes, varied: bool = False) -> tuple[list[Tensor], list[Any]]:
        """Whole numbers are 0, or 0 and 1 if `varied`, since those are valid as any index."""
        tensors = []
        for index, (dtype, described) in enumerate(self._operands.tensors):
            shape = [_value(size, sizes) for size in described]
            if dtype.is_floating_point and shape and index in self._operands.masks:
                # Whether 0 keeps a place or hides it, each row has one that is kept.
                made = (torch.arange(shape[-1]) == shape[-1] - 1).expand(shape)
            elif dtype.is_floating_point or dtype.is_complex:
                made = torch.tensor(self._draw.standard_normal(shape))
            else:
                made = torch.tensor(self._draw.random(shape)) < (
                    0.5 if varied else dtype == torch.bool
                )
            tensors.append(made.to(self._device, dtype).contiguous())
        return tensors, self._numbers(sizes)

    def _numbers(self, sizes: Sizes, flags: bool = True) -> list[Any]:
        return [
            flags if n is True else n if isinstance(n, float) else _value(n, sizes)
            for n in self._operands.numbers
        ]

    def _row_axes(self, shape: Sequence[Any]) -> list[int]:
        return [a for a, size in enumerate(shape) if size.free_symbols & self._operands.rows]

    def _needs_true_flags(self, sizes: Sizes) -> bool:
        """Say whether it fails if its flags promise work that its masks do not have."""
        if not any(number is True for number in self._operands.numbers):
            return False
        tensors = [t & False if t.dtype == torch.bool else t for t in self._made_up(sizes)[0]]
        try:
            self._run(tensors, self._numbers(sizes))
        except Exception:
            return True
        return False

    def _keeps_rows_apart(self, sizes: Sizes, has_shortcuts: bool) -> bool:
        """Compare a batch's first row with that row alone, when it takes the same branches."""
        rows = [symbol for symbol in sizes if symbol in self._operands.rows]
        alone = {**sizes, **dict.fromkeys(rows, 1)}
        for varied, flags in [(False, True), (True, True), *[(True, False)] * has_shortcuts]:
            try:
                tensors, numbers = self._made_up(sizes, varied)
                firsts = [
                    tensor[tuple(slice(_value(size, alone)) for size in shape)]
                    for tensor, (_, shape) in zip(tensors, self._operands.tensors, strict=True)
                ]
                for first in (t for t in firsts if t.dtype == torch.bool and not flags):
                    first.fill_(False)
                with _Reading(tensors) as reading:
                    together = tensors_by_accessor(self._run(tensors, numbers))
                parts = [first.contiguous() for first in firsts]
                with _Reading(parts, reading.answers if flags else ()):
                    apart = tensors_by_accessor(self._run(parts, self._numbers(alone, flags)))
            except Exception:
                return not rows
            for key, part in apart.items():
                same = together[key][tuple(map(slice, part.shape))].double()
                noise = 64 * torch.finfo(part.dtype).eps if part.is_floating_point() else 0
                scale = float(same.nan_to_num(0, 0, 0).abs().max()) if same.numel() else 0
                has_rows = part.shape != together[key].shape
                if has_rows and not same.allclose(part.double(), 0, noise * scale, equal_nan=True):
                    return False
        return True


class _Reading(TorchFunctionMode):
    """Notices when Python reads a value that derives from some tensors.

    A size that is read does not count, since comparing rows shows if it matters.
    """

    def __init__(self, sources: Sequence[Tensor], answers: Sequence[bool] = ()) -> None:
        """`answers` are given to the first branches, in place of the true ones."""
        super().__init__()
        self.answers: list[bool] = []
        self._given = iter(answers)
        self.happened = False
        self._derived = WeakIdKeyDictionary(dict.fromkeys(sources))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if any(tensor in self._derived for tensor in internals.tensors_in((args, kwargs))):
            name = getattr(func, "__name__", "")
            caller = sys._getframe(1)
            line = linecache.getline(caller.f_code.co_filename, caller.f_lineno)
            if name in _READS and not line.lstrip().startswith("assert"):
                self.happened = True
                if name == "__bool__":
                    self.answers.append(result := next(self._given, result))
            for tensor in internals.tensors_in(args[0] if name == "__setitem__" else result):
                self._derived[tensor] = None
        return result


def _value(size: Any, sizes: Sizes) -> int:
    return int(size.xreplace({symbol: sympy.Integer(n) for symbol, n in sizes.items()}))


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
    raise NotKeepableError("the size of its result does not follow from those of its inputs")
