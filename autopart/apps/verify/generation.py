"""Checking generation's two passes against the original's pass over whole sequences."""

import inspect
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from autopart.ir.sizes import SEQ
from autopart.ops.autocast import Autocast
from autopart.runtime.comm.transport import Transport
from autopart.runtime.generation.request import Request
from autopart.runtime.generation.trial import made_up_request
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.pipeline import Pipeline

_PROMPT, _NEW_TOKENS = 24, 8  # at most, which keeps a run on the CPU quick


def trial_for(bundle: Bundle, model: Any) -> tuple[Request, list[int]]:
    """Return prompts for all groups, and the tokens that each is then given."""
    plan, words = bundle.plan, model.config.get_text_config(decoder=True).vocab_size
    assert plan.generation is not None
    rows, length = 2 * plan.schedule.microbatches + 1, min(plan.sizes.get(SEQ, 1), _PROMPT)
    count = min(plan.generation.new_tokens - 1, _NEW_TOKENS)
    tokens = torch.randint(words, (count,), generator=torch.Generator().manual_seed(1))
    return made_up_request(bundle.manifest, words, rows, length, is_padded=True), tokens.tolist()


def _lengths(tokens: list[int]) -> dict[str, int]:
    return {"prefill": 0} | ({"decode": len(tokens)} if tokens else {})


def logits_of_pipeline(
    folder: Path, weights: Path | None, request: Request, tokens: list[int], transport: Transport
) -> dict[str, list[list[float]]]:
    """One rank's work. It gives the logits after the prompts, and after the last of the tokens."""
    with warnings.catch_warnings(action="ignore"):
        pipeline = Pipeline(folder, weights, transport=transport)
        return pipeline.generator.run(
            lambda session: {
                name: session.last_logits(request, tokens[:count]).float().tolist()
                for name, count in _lengths(tokens).items()
            },
            lambda *_: None,
        )


@torch.no_grad()
def logits_of_original(
    model: Any, bundle: Bundle, request: Request, tokens: list[int]
) -> dict[str, Tensor]:
    assert bundle.manifest.cache is not None
    layout, device = bundle.manifest.cache, bundle.interface.device_type or "cpu"
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    found = {}
    for name, count in _lengths(tokens).items():
        new = torch.tensor(tokens[:count], dtype=torch.int64).expand(len(request.input_ids), -1)
        inputs: dict[str, Any] = {
            f"{layout.prefix}input_ids": torch.cat([request.input_ids, new], 1)
        }
        if layout.source:
            inputs |= {layout.source: request.source, "attention_mask": request.source_mask}
        elif request.mask is not None:
            inputs["attention_mask"] = mask = torch.cat([request.mask, torch.ones_like(new)], 1)
            if "position_ids" in inspect.signature(inner.forward).parameters:
                inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
        given = {key: each.to(device) for key, each in inputs.items() if each is not None}
        with Autocast(bundle.interface.autocast, device):
            logits = model.to(device).eval()(**given, use_cache=False).logits
        found[name] = logits[:, -1].float().cpu()
    return found
