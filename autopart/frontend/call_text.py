"""A call written as text, so that a message can name it and a command line can ask for it.

    input_ids, labels, position_ids=int64[batch, seq], logits_to_keep=1

A bare name is that input of the example. Any other tensor has a dtype and a shape.
"""

import ast
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autopart.errors import InputError, suggestion
from autopart.ir.interface import Input, Variant
from autopart.ir.sizes import BATCH, Size, evaluate, format_shape
from autopart.ops.dtypes import dtype_name

PACKED_CALL = "input_ids, labels, position_ids=int64[batch, seq]"
_SAMPLE = "input_ids, position_ids=int64[batch, seq], logits_to_keep=1"


def call_as_text(
    known: Sequence[Input], tensors: Mapping[str, Tensor], constants: Mapping[str, str]
) -> str | None:
    """Write a call in the terms of the example's inputs. One with nested inputs has no text."""
    if not tensors or not all(path.isidentifier() for path in (*tensors, *constants)):
        return None
    same = [given for given in known if _is_like(given, tensors.get(given.path))]
    # With none of the example's inputs, the first new one is taken to stand for the first of those.
    pairs = [(given.shape, tensors[given.path]) for given in same]
    sizes: dict[str, int] = {}
    for shape, tensor in pairs or [(known[0].shape, next(iter(tensors.values())))]:
        named = zip(shape, tensor.shape, strict=False)
        sizes = {size: n for size, n in named if isinstance(size, str)} | sizes
    names = [given.path for given in same]
    new = [
        _tensor_as_text(path, dtype_name(tensor.dtype), _shape_in(sizes, tensor))
        for path, tensor in tensors.items()
        if path not in names
    ]
    return ", ".join([*names, *new, *(f"{path}={value}" for path, value in constants.items())])


def variant_as_text(variant: Variant) -> str:
    """Write a captured call, with no reference to an example."""
    tensors = (_tensor_as_text(given.path, given.dtype, given.shape) for given in variant.inputs)
    return ", ".join([*tensors, *(f"{path}={value}" for path, value in variant.constants.items())])


def _tensor_as_text(name: str, dtype: str, shape: Sequence[Size]) -> str:
    return f"{name}={dtype}{format_shape(shape) if shape else '[()]'}"


def _is_like(given: Input, tensor: Tensor | None) -> bool:
    if tensor is None or (given.dtype, len(given.shape)) != (
        dtype_name(tensor.dtype),
        tensor.dim(),
    ):
        return False
    pairs = zip(given.shape, tensor.shape, strict=True)
    return all(isinstance(size, str) or size == actual for size, actual in pairs)


def _shape_in(sizes: Mapping[str, int], tensor: Tensor) -> list[Size]:
    """Name the sizes that are the call's. A width that happens to equal a length is not."""
    shape: list[Size] = []
    for actual in tensor.shape:
        names = [name for name, size in sizes.items() if size == actual]
        unused = [name for name in names if name not in shape]
        again = [name for name in names if name != BATCH] if tensor.dim() > 3 else []  # as in masks
        shape.append(next(iter([*unused, *again]), actual))
    return shape


def call_from_text(
    text: str, example: Mapping[str, Any], sizes: Mapping[str, int]
) -> dict[str, Any]:
    """Return the arguments that a text stands for. A tensor that it describes holds ones."""
    try:
        call = ast.parse(f"call({text})", mode="eval").body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
            raise ValueError("it is no list of arguments")
        named = {}
        for name in map(ast.unparse, call.args):
            if name not in example:
                raise ValueError(f"the example has no input {name}.{suggestion(name, example)}")
            named[name] = example[name]
        return named | {str(item.arg): _value(item.value, sizes) for item in call.keywords}
    except (SyntaxError, ValueError, TypeError, RuntimeError) as error:
        problem = str(error.msg if isinstance(error, SyntaxError) else error).rstrip(".")
        raise InputError(
            f"Cannot read the call {text!r}: {problem}\nWrite it like {_SAMPLE!r}. The example's "
            f"inputs are {', '.join(example)}, and its sizes are {', '.join(sizes) or 'fixed'}."
        ) from error


def _value(node: ast.expr, sizes: Mapping[str, int]) -> Any:
    if not isinstance(node, ast.Subscript):
        try:
            return ast.literal_eval(node)
        except ValueError:
            raise ValueError(f"{ast.unparse(node)} is no tensor and no constant") from None
    if not isinstance(dtype := getattr(torch, ast.unparse(node.value), None), torch.dtype):
        raise ValueError(f"there is no dtype {ast.unparse(node.value)}")
    items = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    return torch.ones([evaluate(ast.unparse(item), sizes) for item in items], dtype=dtype)
