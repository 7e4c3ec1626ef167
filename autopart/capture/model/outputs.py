"""Describing what a model returns."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from autopart.capture.model import pieces
from autopart.errors import CaptureError
from autopart.ir.interface import Output
from autopart.ir.opaque import PIECES


def describe(output: Any, tensors: list[Tensor]) -> Output:
    """Return the structure of an output, and append its tensors, which it refers to by index."""
    if isinstance(output, Tensor):
        tensors.append(output)
        return Output("value", value=len(tensors) - 1)
    if isinstance(output, bool | int | float | str | None):
        return Output("constant", constant=output)

    kind: Any
    if pieces.is_tensors(output):
        kind, parts = type(output).__name__, (output.whole, output.sizes)
        return Output(kind, constant=PIECES, items=tuple(describe(p, tensors) for p in parts))
    output = pieces.resolved(output)
    cls = type(output)
    if isinstance(output, Mapping) and all(isinstance(key, str | int) for key in output):
        kind, children = "dict", dict(output)
    elif dataclasses.is_dataclass(output):
        fields = dataclasses.fields(output)
        kind, children = "dataclass", {field.name: getattr(output, field.name) for field in fields}
    elif isinstance(output, tuple) and hasattr(output, "_asdict"):
        kind, children = "namedtuple", output._asdict()
    elif cls in (tuple, list):
        items = tuple(describe(item, tensors) for item in output)
        return Output("tuple" if cls is tuple else "list", items=items)
    else:
        raise CaptureError(
            f"The model returns a {cls.__name__}, which cannot be sent between devices. Return "
            "tensors, or dicts, tuples, lists or dataclasses of them. For a key-value cache, "
            "pass use_cache=False."
        )
    return Output(
        kind,
        keys=tuple(children),
        items=tuple(describe(item, tensors) for item in children.values()),
        type_name="" if cls is dict else f"{cls.__module__}:{cls.__qualname__}",
    )


def renumber(output: Output, values: Mapping[int, int]) -> Output:
    if output.kind == "value":
        return Output("value", value=values.get(output.value, output.value))
    items = tuple(renumber(item, values) for item in output.items)
    return Output(output.kind, -1, output.constant, output.keys, items, output.type_name)


def names(output: Output, name: str = "output") -> dict[int, str]:
    """Return a name for each value, from the key that it is returned under."""
    if output.kind == "value":
        return {output.value: name}
    keys = output.keys or [f"{name}_{index}" for index in range(len(output.items))]
    if output.constant == PIECES and output.items:
        keys = [name, f"{name}_sizes"]
    pairs = reversed(list(zip(keys, output.items, strict=True)))
    return {value: found for key, item in pairs for value, found in names(item, str(key)).items()}
