"""One op as the Python that a person would have written for it."""

import inspect
import keyword
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autopart.codegen.code import Binding, Code, binary, negated
from autopart.compat import internals
from autopart.ir.graph import (
    SELECT,
    TO_THE_END,
    TOTAL,
    Argument,
    Expression,
    Op,
    Ref,
    RunningDevice,
    TorchName,
    Value,
)
from autopart.kernels.standalone_calls import is_standalone
from autopart.ops import operators

_SYMBOLS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "truediv": "/",
    "pow": "**",
    "matmul": "@",
    "floor_divide": "//",
    "floordiv": "//",
    "remainder": "%",
    "mod": "%",
    "is_": "is",
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "__and__": "&",
    "bitwise_and": "&",
    "and_": "&",
    "__or__": "|",
    "bitwise_or": "|",
    "or_": "|",
    "__xor__": "^",
    "bitwise_xor": "^",
}
_PREFIXES = {"neg": "-", "bitwise_not": "~"}
_SPREAD = ("view", "reshape", "expand", "permute", "repeat")  # they take sizes one by one
# Functions that are written in Python, so that their signatures need not follow the op's schema.
# These do, apart from the renamed arguments.
_FUNCTIONAL = {
    **dict.fromkeys(("relu", "silu", "mish", "elu", "leaky_relu", "hardtanh", "hardswish"), ""),
    **dict.fromkeys(("dropout", "pad", "glu", "layer_norm", "rms_norm", "group_norm"), ""),
    **dict.fromkeys(("adaptive_avg_pool1d", "adaptive_avg_pool2d", "max_pool1d", "max_pool2d"), ""),
    **dict.fromkeys(("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div"), ""),
    **dict.fromkeys(("binary_cross_entropy", "binary_cross_entropy_with_logits"), ""),
    "cross_entropy_loss": "cross_entropy",
    "nll_loss_nd": "nll_loss",
}
_CONVERSIONS: dict[Argument, str] = {
    TorchName(dtype): method
    for dtype, method in (
        ("float32", "float"),
        ("int64", "long"),
        ("int32", "int"),
        ("bool", "bool"),
    )
}
_RENAMED = {"train": "training"}
_BY_KEYWORD = ("pos_weight",)  # the Python function has it in another place than the schema
_PYTHON_METHODS = ("split", "unflatten")
_AS_FUNCTIONS = (
    "where",
    "min",
    "max",
    "minimum",
    "maximum",
    "addmm",
    "baddbmm",
    "bmm",
    "tanh",
    "rsqrt",
)
_NO_EFFECT: dict[str, tuple[Any, ...]] = {
    "layout": (None, TorchName("strided")),
    "pin_memory": (None, False),
    "cudnn_enable": (True, False),
    "cudnn_enabled": (True, False),
    "implicit": (True, False),
    "memory_format": (None, TorchName("preserve_format")),
}

Render = Callable[[Argument], Code]


def spell(op: Op, render: Render, value_of: Callable[[int], Value]) -> Code:
    """`render` writes an argument, and must be called only for those that end up in the code."""
    arguments = list(op.arguments.values())
    if op.target in (SELECT, TOTAL):
        return render(arguments[0])
    if is_standalone(op):
        named = ((name, render(argument)) for name, argument in op.arguments.items())
        return _call(op.name, [c if n.isdigit() else Code(f"{n}={c}") for n, c in named])
    if operators.is_python(op.target):
        if op.name == "not_":
            return negated(render(arguments[0]))
        if op.name in _SYMBOLS:
            return binary(render(arguments[0]), _SYMBOLS[op.name], render(arguments[1]))
        return _call(op.target, [render(argument) for argument in arguments])

    formals = internals.formals(operators.resolve(op.target))
    given = [f for f in formals if f.name in op.arguments and _matters(op, f)]
    if op.target.startswith("aten."):
        special = (
            _operator(op, given, render)
            or _subscript(op, render, value_of)
            or _resizing(op, render)
        )
        if special:
            return special
        function = _public_name(op, formals, given)
    else:
        function = None
    if function is None:
        given = [
            f
            for f in formals
            if f in given or (f.default is internals.REQUIRED and f.name in op.arguments)
        ]
    elif function.startswith("torch."):
        # torch's bindings take a `reduction` that is left out for none, and its schemas for a mean.
        given = [f for f in formals if f in given or f.name == "reduction"]

    positional: list[Code] = []
    keywords: list[Code] = []
    for formal in given:
        argument = op.arguments[formal.name]
        in_line = len(positional) == formals.index(formal) and not keywords
        by_position = formal.default is internals.REQUIRED and formal.name not in ("train", "dim")
        by_position |= isinstance(argument, Ref) and formal.name not in _BY_KEYWORD
        by_position |= keyword.iskeyword(formal.name)
        if formal.name == "reduction" and function and function.startswith("F."):
            keywords.append(Code(f'reduction="{("none", "mean", "sum")[argument]}"'))  # type: ignore[index]
        elif function and op.name in _SPREAD and isinstance(argument, tuple) and argument:
            positional += map(render, argument)
        elif (
            in_line and not formal.keyword_only and (by_position or _required_later(formal, given))
        ):
            positional.append(render(argument))
        else:
            name = (
                _RENAMED.get(formal.name, formal.name) if function == "F.dropout" else formal.name
            )
            if function and name == "dim" and isinstance(argument, tuple) and len(argument) == 1:
                argument = argument[0]
            keywords.append(Code(f"{name}={render(argument)}"))
    if function == "method":
        function = f"{positional.pop(0).operand()}.{op.name}"
    if function == "F.embedding":
        positional[:2] = positional[1::-1]
    return _call(function or f"torch.ops.{op.target}", positional + keywords)


def as_assignment(op: Op, render: Render) -> str | None:
    """Write an update in place as `x[...] = y` or `x += y`, where that does the same."""
    target, *rest = op.arguments.values()
    if op.name in ("copy_", "fill_") and (written := render(target)).subscript:
        return f"{written} = {render(rest[0])}"
    if op.name == "index_put_" and not op.arguments["accumulate"] and isinstance(rest[0], tuple):
        entries = [":" if index is None else str(render(index)) for index in rest[0]]
        return f"{render(target).operand()}[{', '.join(entries)}] = {render(rest[1])}"
    symbol = _SYMBOLS.get(op.name[:-1]) if op.name in ("add_", "sub_", "mul_", "div_") else None
    if symbol and rest[1:] in ([], [1]) and (written := render(target)).text.isidentifier():
        return f"{written} {symbol}= {render(rest[0])}"
    return None


def _required_later(formal: internals.Formal, given: Sequence[internals.Formal]) -> bool:
    return any(later.default is internals.REQUIRED for later in given[given.index(formal) + 1 :])


def _call(function: str, arguments: Sequence[Code]) -> Code:
    return Code(f"{function}({', '.join(map(str, arguments))})")


def _matters(op: Op, formal: internals.Formal) -> bool:
    argument = op.arguments[formal.name]
    default = tuple(formal.default) if isinstance(formal.default, list) else formal.default
    if argument in _NO_EFFECT.get(formal.name, ()) and default is not internals.REQUIRED:
        return False
    if isinstance(argument, RunningDevice):
        return "self" not in op.arguments
    if formal.name == "dtype" and argument == TorchName("int64") and _counts_in_whole_numbers(op):
        return False
    if formal.keyword_only and argument is None:
        return False
    return default is internals.REQUIRED or argument != default


def _counts_in_whole_numbers(op: Op) -> bool:
    """Say whether a factory would choose int64 by itself."""
    numbers = [op.arguments.get(name, 0) for name in ("start", "end", "step", "fill_value")]
    return op.name in ("arange", "full") and all(
        type(n) is int or (isinstance(n, Expression) and n.text.isidentifier()) for n in numbers
    )


def _public_name(
    op: Op, formals: Sequence[internals.Formal], given: Sequence[internals.Formal]
) -> str | None:
    """Return what to call. A function written in C takes its arguments as the schema says."""
    name = op.name
    if name in _FUNCTIONAL and "out" not in op.arguments:
        function = getattr(F, _FUNCTIONAL[name] or name)
        optional = {f.name for f in given if f.default is not internals.REQUIRED}
        taken = inspect.signature(function).parameters if inspect.isfunction(function) else optional
        return f"F.{_FUNCTIONAL[name] or name}" if optional.issubset(taken) else None
    if name == "embedding":
        return "F.embedding"
    if op.target == "aten.bernoulli.Tensor" or (name == "to" and op.arguments.get("pin_memory")):
        return None  # the method of that name does not take these
    if "out" in op.arguments or (name.startswith("_") and not name.startswith("__i")):
        return None
    is_method = name in _PYTHON_METHODS or inspect.ismethoddescriptor(getattr(Tensor, name, None))
    on_tensor = (
        bool(formals) and formals[0].name == "self" and isinstance(op.arguments["self"], Ref)
    )
    if is_method and on_tensor and name not in _AS_FUNCTIONS:
        return "method"
    for prefix, library in (("F", F), ("torch", torch)):
        if inspect.isbuiltin(getattr(library, name, None)):
            return f"{prefix}.{name}"
    return "torch.einsum" if name == "einsum" and op.arguments["path"] is None else None


def _operator(op: Op, given: Sequence[internals.Formal], render: Render) -> Code | None:
    operands = [op.arguments[formal.name] for formal in given]
    if op.name in _PREFIXES:
        return Code(_PREFIXES[op.name] + render(operands[0]).operand(Binding.POWER), Binding.UNARY)
    if op.name == "rsub" and len(operands) == 2:
        return binary(render(operands[1]), "-", render(operands[0]))
    if (
        op.name in _SYMBOLS
        and len(operands) == 2
        and not any(isinstance(o, bool) for o in operands)
    ):
        return binary(render(operands[0]), _SYMBOLS[op.name], render(operands[1]))
    if op.name == "to" and len(operands) == 2 and operands[1] in _CONVERSIONS:
        return Code(f"{render(operands[0]).operand()}.{_CONVERSIONS[operands[1]]}()")
    if op.name in ("broadcast_tensors", "meshgrid") and isinstance(operands[0], tuple):
        arguments = list(map(render, operands[0]))
        if op.name == "meshgrid":
            arguments.append(Code(f"indexing={render(op.arguments.get('indexing', 'ij'))}"))
        return _call(f"torch.{op.name}", arguments)
    if op.name == "alias":
        return Code(f"{render(operands[0]).operand()}[...]")
    if op.name == "numpy_T":
        return Code(f"{render(operands[0]).operand()}.T")
    if op.name == "sym_size":
        return Code(f"{render(operands[0]).operand()}.shape[{render(operands[1])}]")
    return None


def _resizing(op: Op, render: Render) -> Code | None:
    kind = re.fullmatch(
        r"aten\.upsample_(nearest|linear|bilinear|bicubic|trilinear)\dd\.vec", op.target
    )
    if not kind:
        return None
    names = {
        "output_size": "size",
        "scale_factors": "scale_factor",
        "align_corners": "align_corners",
    }
    given = ((new, op.arguments.get(old)) for old, new in names.items())
    settings = [Code(f"{name}={render(item)}") for name, item in given if item is not None]
    return _call(
        "F.interpolate", [render(op.arguments["input"]), *settings, Code(f'mode="{kind[1]}"')]
    )


def _subscript(op: Op, render: Render, value_of: Callable[[int], Value]) -> Code | None:
    arguments, operand, axis = op.arguments, op.arguments.get("self"), op.arguments.get("dim")
    if op.target == "aten.index.Tensor" and isinstance(indices := arguments["indices"], tuple):
        entries = [":" if index is None else str(render(index)) for index in indices]
        return Code(f"{render(operand).operand()}[{', '.join(entries)}]")
    if op.name not in ("slice", "select", "unsqueeze") or not isinstance(operand, Ref):
        return None
    assert isinstance(axis, int)
    source, rank = render(operand), len(value_of(operand.value).shape or ())
    axis %= rank + (op.name == "unsqueeze")
    if op.name == "slice":
        bounds = [
            (arguments["start"], (0, None)),
            (arguments["end"], (TO_THE_END, None)),
            (arguments["step"], (1,)),
        ]
        parts = ["" if bound in whole else str(render(bound)) for bound, whole in bounds]
        entry = ":".join(parts if parts[2] else parts[:2])
    else:
        entry = "None" if op.name == "unsqueeze" else str(render(arguments["index"]))

    base, before = source.subscript or (source, (":",) * rank)
    entries = list(before)
    axes = [at for at, item in enumerate(entries) if item == "None" or ":" in item] + [len(entries)]
    if op.name == "unsqueeze":
        entries.insert(axes[axis], entry)
    elif entries[axes[axis]] == ":":
        entries[axes[axis]] = entry
    else:
        base, entries = source, [entry if at == axis else ":" for at in range(rank)]
    shown = list(entries)
    while len(shown) > 1 and shown[-1] == ":":
        shown.pop()
    if len(shown) == len(entries) > 2 and set(shown[:-1]) == {":"}:
        shown = ["...", shown[-1]]
    return Code(f"{base.operand()}[{', '.join(shown)}]", subscript=(base, tuple(entries)))
