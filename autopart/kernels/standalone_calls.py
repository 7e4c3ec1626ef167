"""The ops that call a function that is copied into stage files: their targets and their source."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from autopart.ir.graph import Argument, Expression, Op
from autopart.kernels import standalone
from autopart.ops import operators

_NAMESPACE = "standalone."
# An op's arguments go by position if their names are digits, and otherwise by keyword.
ALL_HOLD = _NAMESPACE + "all_hold"
IS_CAUSAL_ORDER = _NAMESPACE + "is_causal_order"
GROUPED_ATTENTION = _NAMESPACE + "grouped_attention"
CHUNKED_CROSS_ENTROPY = _NAMESPACE + "chunked_cross_entropy"
LOSS_TERMS = _NAMESPACE + "loss_terms"
LOSS_FROM_TERMS = _NAMESPACE + "loss_from_terms"
EMBEDDING_SLICE = _NAMESPACE + "embedding_slice"
SUM_OF_SLICES = _NAMESPACE + "sum_of_slices"
LOGITS_SLICE = _NAMESPACE + "logits_slice"
JOINED_LOGITS = _NAMESPACE + "joined_logits"
ON_OWN_TOKENS = _NAMESPACE + "on_own_tokens"

TENSOR_PARALLEL = "TensorParallel"  # the class that holds a stage file's mesh
_NEEDS = {
    "chunked_cross_entropy": ["loss_terms", "loss_from_terms"],
    "loss_terms": ["ChunkedCrossEntropy"],
    "on_own_tokens": ["own_tokens", "gather_sequence"],
    "from_first_rank": ["sum_over_ranks"],
    "own_tokens": ["padded"],
    "scatter_sequence": ["padded"],
    **{
        name: [TENSOR_PARALLEL]
        for name in ("padded", "gather_sequence", "sum_over_ranks", "own_features")
    },
}


def target(function: str) -> str:
    return _NAMESPACE + function


def is_standalone(op: Op) -> bool:
    return op.target.startswith(_NAMESPACE)


def bound(
    op: Op, value_of: Callable[[int], Any], sizes: Mapping[str, int], device: torch.device
) -> Callable[[], list[Any]]:
    """As `operators.bound`, but also for these ops."""
    if not is_standalone(op):
        return operators.bound(op, value_of, sizes, device)

    def concrete(argument: Argument) -> Any:
        if isinstance(argument, Expression):  # a head's `transform`, which is a lambda
            return eval(argument.text, {"torch": torch})
        return operators.concrete(argument, value_of, sizes, device)

    args = [concrete(item) for name, item in op.arguments.items() if name.isdigit()]
    kwargs = {name: concrete(item) for name, item in op.arguments.items() if not name.isdigit()}
    return lambda: [getattr(standalone, op.name)(*args, **kwargs)]


def definitions(ops: Sequence[Op], others: Sequence[str] = ()) -> dict[str, str]:
    """Return the source of all that these ops call, and of some other functions, by name."""
    called = {*(op.name for op in ops if is_standalone(op)), *others}
    passed = (op.arguments["0"] for op in ops if op.target == ON_OWN_TOKENS)
    called.update(function.text for function in passed if isinstance(function, Expression))
    names = dict.fromkeys(name for function in sorted(called) for name in _with_needs(function))
    return {name: _source(name) for name in names}


def _with_needs(name: str) -> list[str]:
    return [*(each for needed in _NEEDS.get(name, ()) for each in _with_needs(needed)), name]


@functools.cache
def _source(name: str) -> str:
    if not (definition := getattr(standalone, name, None)):
        from autopart.kernels import collectives  # DTensor is slow to import

        definition = getattr(collectives, name)
    return re.sub(r" +# type: .*", "", inspect.getsource(definition)).rstrip()
