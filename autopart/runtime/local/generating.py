"""`generate` of a model whose tensors are spread over the devices of one process."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from autopart.errors import AutopartWarning, CaptureError, UncapturedCall
from autopart.ir.plan import Plan
from autopart.ops import autocast
from autopart.runtime.generation.batching import Batcher
from autopart.runtime.generation.driver import Driver, StageError
from autopart.runtime.generation.engine import Engine
from autopart.runtime.generation.generator import without_cache
from autopart.runtime.generation.limits import limits_of
from autopart.runtime.generation.progress import Progress
from autopart.runtime.generation.session import (
    Session,
    advance_seed,
    for_caller,
    next_seed,
    streaming_to,
)
from autopart.runtime.generation.stages import Passes
from autopart.runtime.generation.stand_in import check_arguments
from autopart.runtime.loading.tensors import slots_of

# With these, Transformers' own loop cannot do without a cache either.
_NEED_OWN_CACHE = (
    *("cache", "past_key_values", "inputs_embeds"),
    *("assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens"),
)


def generate(
    model: Any,
    plan: Plan,
    devices: Sequence[torch.device],
    find_passes: Callable[[], Passes],
    args: Sequence[Any],
    arguments: Mapping[str, Any],
) -> Any:
    """What the passes cannot serve goes through Transformers' own loop, and so `forward`."""
    try:
        check_arguments(model, arguments)
        passes = find_passes()
    except (CaptureError, UncapturedCall) as error:
        if any(arguments.get(name) is not None for name in _NEED_OWN_CACHE):
            raise
        warnings.warn(without_cache(plan.model, str(error)), AutopartWarning, stacklevel=4)
        return type(model).generate(model, *args, **{**arguments, "use_cache": False})
    own = dict(enumerate(devices))
    passes.fill({slot.name: slot.tensor for slot in slots_of(model)}, own)
    driver, limits = Driver(passes, Engine(passes, own), None), limits_of(plan, passes.layout)

    def complete(prompts: Sequence[Progress], _: bool) -> None:
        Batcher(driver, limits, prompts).run(lambda _: None)

    streamer = arguments.get("streamer")
    session = Session(model, devices[passes.driver], complete, streaming_to(streamer), next_seed())
    try:
        with torch.no_grad(), autocast.turned_off():
            found = session.generate(args, arguments, streams=streamer is not None)
    except StageError as error:
        raise error.__cause__ or error from None
    finally:
        passes.empty()
    if session.has_drawn:
        advance_seed()
    return for_caller(found, args, arguments)
