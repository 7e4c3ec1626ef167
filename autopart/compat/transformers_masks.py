"""Having Transformers build its masks by broadcasting, where it would use `torch.vmap`.

A trace cannot follow `vmap`. Transformers takes it for any mask with an overlay, such as Gemma 3's
for images, since a user's overlay need not broadcast. Its own only compare and look up indices.
"""

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from autopart.compat import patches
from autopart.compat.code_origin import is_transformers

_EXPANSION, _INDEXING = "_vmap_expansion_sdpa", "TransformGetItemToIndex"


def broadcasting_masks() -> patches.Patch:
    scope = getattr(sys.modules.get("transformers.masking_utils"), "__dict__", {})
    if not {_EXPANSION, _INDEXING} <= scope.keys():
        return contextlib.nullcontext()
    with_vmap, indexing_mode, thread = scope[_EXPANSION], scope[_INDEXING], threading.get_ident()

    def expansion(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        if threading.get_ident() != thread or not _is_all_transformers(function):
            return with_vmap(function)

        def mask(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            found = function(
                batch[:, None, None, None],
                head[None, :, None, None],
                query[None, None, :, None],
                key[None, None, None, :],
            )
            return found.expand(*(index.shape[0] for index in (batch, head, query, key)))

        return mask

    def indexing() -> Any:
        return contextlib.nullcontext() if threading.get_ident() == thread else indexing_mode()

    return patches.globals_replaced([(scope, _EXPANSION, expansion), (scope, _INDEXING, indexing)])


def _is_all_transformers(item: Any) -> bool:
    """Say whether a function, and each that it is composed of, is Transformers' own."""
    if isinstance(item, tuple | list):
        return all(map(_is_all_transformers, item))
    if not inspect.isfunction(item):
        return not callable(item)
    parts = [cell.cell_contents for cell in item.__closure__ or ()]
    return is_transformers(item.__code__.co_filename) and _is_all_transformers(parts)
