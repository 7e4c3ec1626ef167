"""Python's plain data as JSON, which lacks infinities, tuples and keys other than strings."""

import collections
import math
from typing import Any

from autopart.errors import InputError

# pytree would not do here: it needs torch, and its stored form is not this one.
_READERS = {
    "$float": float,
    "$tuple": tuple,
    "$dict": dict,
    "$counter": lambda pairs: collections.Counter(dict(pairs)),
}


def to_json(data: Any, path: str = "extra") -> Any:
    if isinstance(data, float) and not math.isfinite(data):
        return {"$float": str(data)}
    if isinstance(data, str | int | float | None):
        return data
    if isinstance(data, list | tuple):
        items = [to_json(item, f"{path}[{index}]") for index, item in enumerate(data)]
        return items if isinstance(data, list) else {"$tuple": items}
    if not isinstance(data, dict):
        raise InputError(
            f"{path} is a {type(data).__name__}. Only numbers, strings, lists, tuples and dicts "
            "can be saved there."
        )
    pairs = [[to_json(key, path), to_json(item, f"{path}[{key!r}]")] for key, item in data.items()]
    if isinstance(data, collections.Counter):
        return {"$counter": pairs}
    is_plain = all(isinstance(key, str) and key not in _READERS for key in data)
    return dict(pairs) if is_plain else {"$dict": pairs}


def from_json(data: Any) -> Any:
    if isinstance(data, list):
        return [from_json(item) for item in data]
    if not isinstance(data, dict):
        return data
    for tag in data.keys() & _READERS.keys():
        return _READERS[tag](from_json(data[tag]))  # type: ignore[operator]
    return {key: from_json(item) for key, item in data.items()}
