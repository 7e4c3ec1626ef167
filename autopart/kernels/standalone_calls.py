"""How a graph names the functions of `standalone.py`, and the source that a file needs for them."""

import inspect
import re
from collections.abc import Iterable

from autopart.ir.graph import Op
from autopart.kernels import standalone

_NAMESPACE = "standalone."
# An op's arguments go by position if their names are digits, and otherwise by keyword.
ALL_HOLD = _NAMESPACE + "all_hold"
IS_CAUSAL_ORDER = _NAMESPACE + "is_causal_order"
GROUPED_ATTENTION = _NAMESPACE + "grouped_attention"
CHUNKED_CROSS_ENTROPY = _NAMESPACE + "chunked_cross_entropy"

_NEEDS = {"chunked_cross_entropy": ["ChunkedCrossEntropy"]}


def is_standalone(op: Op) -> bool:
    return op.target.startswith(_NAMESPACE)


def definitions(ops: Iterable[Op]) -> dict[str, str]:
    """Return the source of all that these ops call, by name."""
    called = sorted({op.name for op in ops if is_standalone(op)})
    names = [name for function in called for name in (*_NEEDS.get(function, ()), function)]
    sources = {name: inspect.getsource(getattr(standalone, name)) for name in names}
    return {name: re.sub(r" +# type: .*", "", text).rstrip() for name, text in sources.items()}
