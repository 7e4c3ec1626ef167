"""Turning a model's own text into names that are safe in generated code."""

import builtins
import json
import keyword
import re
from collections.abc import Container, Iterable

_RESERVED = frozenset(
    {*dir(builtins), "F", "Tensor", "device", "math", "nn", "operator", "self", "torch", "training"}
)


def is_identifier(text: str) -> bool:
    """Say whether text can stand after a dot. Two underscores in front would be mangled."""
    plain = text.isascii() and text.isidentifier() and not text.startswith("__")
    return plain and not keyword.iskeyword(text)


def identifier(text: str) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:48] or "value"
    if name[0].isdigit():
        name = f"value_{name}"
    return f"{name}_" if name in _RESERVED or keyword.iskeyword(name) or name in "lIO" else name


def quoted(text: str) -> str:
    """Return a string literal, whatever the text holds."""
    return json.dumps(text) if text.isascii() else ascii(text)


def tuple_of(items: Iterable[str]) -> str:
    """Return the source of a tuple, given that of its items."""
    texts = list(items)
    return f"({texts[0]},)" if len(texts) == 1 else f"({', '.join(texts)})"


def unique(name: str, taken: Container[str]) -> str:
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name.rstrip('_')}_{number}"
    return candidate
