"""How one `Pipeline` generates: with a cache if it can have one, and otherwise without."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from autopart.errors import CaptureError, InputError
from autopart.frontend import skeleton
from autopart.frontend.generation_inputs import takes_positions
from autopart.ir.files import StrPath
from autopart.ir.manifest import Pretrained
from autopart.ops import autocast
from autopart.process.quiet import quietly
from autopart.runtime.comm.collectives import anywhere, gather, on_all
from autopart.runtime.comm.sharing import connect
from autopart.runtime.comm.transport import has_host_transfers
from autopart.runtime.engine.calls import check_autocast
from autopart.runtime.engine.intake import checking
from autopart.runtime.generation import trial
from autopart.runtime.generation.limits import limits_of
from autopart.runtime.generation.progress import Progress
from autopart.runtime.generation.ranks import CachedRanks, Outcome
from autopart.runtime.generation.session import (
    FINISHED,
    Notify,
    Session,
    advance_seed,
    for_caller,
    next_seed,
    streaming_to,
)
from autopart.runtime.generation.stages import PassBundles, Passes
from autopart.runtime.generation.uncached import Select, Uncached
from autopart.runtime.rank_state import RankState


class Generator:
    """Every rank makes the same calls on it."""

    def __init__(
        self,
        state: RankState,
        checkpoint: StrPath,
        select: Select,
        find_passes: Callable[[], PassBundles],
        warn: Callable[[str], None],
    ) -> None:
        """`find_passes` raises `CaptureError` where there can be no cache."""
        self._state, self._transport, self._bundle = state, state.transport, state.bundle
        self._select, self._find_passes, self._warn = select, find_passes, warn
        self._cached = functools.cache(self._prepare_cache)
        recorded = state.bundle.manifest.pretrained
        check_generates(state.plan.model, recorded)
        assert recorded is not None
        # PEFT tells such a model no positions, so that its padding counts.
        self._tunes_prompt = bool((recorded.adapter_config or {}).get("num_virtual_tokens"))
        self.config = transformers.GenerationConfig.from_dict(recorded.generation_config)
        if checkpoint and not Path(checkpoint).is_file():
            with contextlib.suppress(OSError), quietly():
                self.config = transformers.GenerationConfig.from_pretrained(checkpoint)

    @functools.cached_property
    def _skeleton(self) -> Any:
        assert self._bundle.manifest.pretrained is not None
        return skeleton.for_generation(self._bundle.manifest.pretrained, self._bundle.source)

    def model(self) -> Any:
        """Return the model without weights, which only prepares calls."""
        self._skeleton.generation_config = self.config
        return self._skeleton

    @property
    def ignores_padding(self) -> bool:
        """Whether a prompt's logits are the same if it is padded on the left."""
        cached = self._cached()
        return cached.passes.layout.ignores_padding if cached else self._is_told_positions()

    def _is_told_positions(self) -> bool:
        return not self._tunes_prompt and takes_positions(self.model())

    def generate(self, args: Sequence[Any], arguments: Mapping[str, Any]) -> Any:
        with checking(self._transport, "generate") as comparison:
            check_autocast(self._bundle.interface)
            for name, item in (*enumerate(args), *sorted(arguments.items())):
                if isinstance(item, Tensor) and item.numel():
                    comparison(repr((name, item.shape)).encode())
                    comparison.sample([item.cpu()])
                elif isinstance(item, bool | int | float | str):
                    comparison(repr((name, item)).encode())
        streamer = arguments.get("streamer")
        streams = anywhere(self._transport, streamer is not None)
        found = self.run(
            lambda session: session.generate(args, arguments, streams), streaming_to(streamer)
        )
        return for_caller(found, args, arguments)

    def run(self, work: Callable[[Session], Any], listen: Notify) -> Any:
        """Return on every rank what `work` gives where the logits are."""
        seed = gather(self._transport, next_seed())[0]
        cached = self._cached()
        with torch.no_grad(), autocast.turned_off():
            if cached:
                result, has_drawn = self._with_cache(cached, work, listen, seed)
            else:
                result, has_drawn = self._without_cache(work, listen, seed)
        if has_drawn:
            advance_seed()
        return result

    def _with_cache(
        self, cached: CachedRanks, work: Callable[[Session], Any], listen: Notify, seed: int
    ) -> Outcome:
        weights, state = self._state.weights, self._bundle.interface.state
        weights.refresh()
        held = {name: tensor for v, tensor in weights.used.items() for name in state[v].names}
        pp_rank = cached.mesh.coordinates(self._transport.rank).pp_rank
        cached.passes.fill(held, {pp_rank: self._transport.device})
        return cached.run(work, self.model, listen, seed)

    def _without_cache(self, work: Callable[[Session], Any], listen: Notify, seed: int) -> Outcome:
        model = self.model()
        source = model.main_input_name if model.config.is_encoder_decoder else ""
        uncached = Uncached(self._bundle.interface, self._select, source, self._is_told_positions())

        def complete(prompts: Sequence[Progress], _: bool) -> None:
            if prompts[0].search.is_timed and self._transport.size > 1:
                raise InputError("Without a cache, each rank would stop at its own max_time.")
            uncached.complete(prompts, functools.partial(listen, FINISHED))

        session = Session(model, self._transport.device, complete, listen, seed)
        return Outcome(work(session), session.has_drawn)

    def _prepare_cache(self) -> CachedRanks | None:
        plan, transport = self._bundle.plan, self._transport
        found: list[Passes] = []

        def find() -> str:
            try:
                own = plan.mesh.coordinates(transport.rank).pp_rank
                found.append(Passes.of(self._find_passes(), [own]))
            except CaptureError as error:
                return str(error)
            return ""

        reason = next(filter(None, on_all(transport, "preparing to generate", find)), "")
        if not reason:
            (passes,) = found
            channels = passes.prefill.channels() | passes.decode.channels()
            if not has_host_transfers(transport):
                channels |= {
                    (passes.driver, at) for at in range(plan.pp_size) if at != passes.driver
                }
            connect(self._bundle, self._state.slices, transport, channels)
            cached = CachedRanks(
                passes,
                limits_of(plan, passes.layout),
                transport,
                plan.mesh,
                lambda: self._state.timeline,
            )
            if plan.generation or not (reason := self._why_not_alike(cached)):
                return cached
        self._warn(without_cache(plan.model, reason))
        return None

    def _why_not_alike(self, cached: CachedRanks) -> str:
        """Passes that were captured from the config alone are tried against the bundle's stages."""
        work = trial.last_logits(
            cached.passes.prefill.manifest, self.model().config.get_text_config(decoder=True)
        )
        with torch.no_grad(), autocast.turned_off():
            found = self._with_cache(cached, work, lambda *_: None, 0).result
            try:
                expected = self._without_cache(work, lambda *_: None, 0).result
            except InputError as error:
                return f"Its passes could not be checked against the stage files: {error}"
        if anywhere(self._transport, not trial.agree(found, expected, self._bundle.plan)):
            return "The stage files do not compute what a model built from its config does."
        return ""


def check_generates(model: str, recorded: Pretrained | None) -> None:
    """Raise unless the model's `generate` can be built again from what a bundle records."""
    if recorded is None or recorded.generation_config is None:
        raise InputError(f"{model} is no Transformers model that can generate.")
    if recorded.own_generation:
        raise InputError(
            f"{model} has its own `{recorded.own_generation[0]}`, which a bundle does not hold. "
            "Pass its settings as arguments instead, or use autopart.parallelize."
        )


def without_cache(model: str, reason: str) -> str:
    return (
        f"{model} generates without a key-value cache, so each token takes a pass over all before "
        f"it. {reason}"
    )
