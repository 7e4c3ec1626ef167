"""Made-up prompts, on which generation with a cache and without must agree."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autopart.ir.manifest import Manifest
from autopart.ir.plan import Plan
from autopart.ops.dtypes import dtype_named
from autopart.runtime.generation.request import Request
from autopart.runtime.generation.session import Session

_ROWS, _LENGTH = 3, 6
_TOLERANCES = {"float16": 2e-2, "bfloat16": 1e-1}
_FLOAT32_TOLERANCE = 1e-3


def made_up_request(
    prefill: Manifest, words: int, rows: int, length: int, is_padded: bool = False
) -> Request:
    """Return random prompts for a pass. With `is_padded`, they differ in length."""
    assert prefill.cache is not None
    draw, source = torch.Generator("cpu").manual_seed(0), prefill.cache.source
    tokens = torch.randint(words, (rows, length), generator=draw, device="cpu")
    padding = torch.arange(rows, device="cpu")[:, None] * is_padded % max(length - 1, 1)
    mask = (torch.arange(length, device="cpu") >= padding).long()
    if source == "input_ids":
        return Request(tokens[:, :1], source=tokens, source_mask=mask.flip(1))
    if source:
        (given,) = (each for each in prefill.interface.variants[0].inputs if each.name == source)
        features = torch.randn(rows, *map(int, given.shape[1:]), generator=draw, device="cpu")
        return Request(tokens[:, :1], source=features.to(dtype_named(given.dtype)))
    return Request(tokens, mask, (mask.cumsum(1) - 1).clamp(min=0))


def last_logits(prefill: Manifest, config: Any) -> Callable[[Session], Tensor]:
    """Return work that gives the logits after a prefill and a decode."""
    request = made_up_request(prefill, config.vocab_size, _ROWS, _LENGTH, is_padded=True)
    return lambda session: session.last_logits(request, [int(request.input_ids[-1, -1])])


def agree(found: Tensor, expected: Tensor, plan: Plan) -> bool:
    """The median row decides, since rounding can send one token to another expert."""
    if found.shape != expected.shape:
        return False
    dtypes = plan.dtype, plan.autocast, *plan.inner_autocast
    tolerance = max(_TOLERANCES.get(dtype, _FLOAT32_TOLERANCE) for dtype in dtypes)
    found, expected = (each.cpu().float().nan_to_num(0, 0, 0) for each in (found, expected))
    errors = (found - expected).norm(dim=1) - tolerance * expected.norm(dim=1)
    return bool(errors.median() <= 0)
