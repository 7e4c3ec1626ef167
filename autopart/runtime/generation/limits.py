"""How many sequences a plan leaves room for, and how long they may be."""

from collections.abc import Mapping
from typing import NamedTuple

from autopart.ir.generation import CacheLayout
from autopart.ir.plan import Plan
from autopart.ir.sizes import BATCH, SEQ

# For a plan that was made for other work.
_GROUP_SIZE, _PREFILL_TOKENS = 32, 512
_CACHE_SHARE = 0.5  # of what its activations had. The rest is for the passes themselves.
_WORKING = ("activations", "transfers", "temporary")


class Limits(NamedTuple):
    groups: int
    group_size: int
    prefill_tokens: int
    room: Mapping[int, float]  # the bytes that the cache may take, by `pp_rank`
    longest: int | None = None  # the tokens of a decoder's sequence, if they were planned for
    longest_source: int | None = None

    def why_too_long(self, length: int, steps: int, source: int) -> str:
        """Say how a prompt is beyond what was planned, if it is. `source` is an encoder's."""
        if self.longest_source and source > self.longest_source:
            return (
                f"has {source:,} tokens, and the cache is for {self.longest_source:,}. "
                "Shorten it, or partition with a larger --seq-len."
            )
        if self.longest and length + steps > self.longest:
            flags = (
                "--max-new-tokens"
                if self.longest_source is not None
                else "--seq-len or --max-new-tokens"
            )
            return (
                f"has {length:,} tokens and may get {steps:,} more, and the cache is for "
                f"{self.longest:,} in all. Shorten it, ask for fewer new tokens, or partition "
                f"with a larger {flags}."
            )
        return ""


def limits_of(plan: Plan, layout: CacheLayout) -> Limits:
    devices, seq = list(enumerate(plan.prediction.devices)), plan.sizes.get(SEQ, 0)
    spare = {at: plan.usable_memory(at) - each.peak_memory for at, each in devices}
    tokens = plan.sizes.get(BATCH, 1) * (seq or 2 * max(each.columns for each in layout.tensors))
    if planned := plan.generation:
        room = {at: spare[at] + each.memory["cache"] for at, each in devices}
        longest = layout.prompt_length(seq) + planned.new_tokens
        groups, source = plan.schedule.microbatches, seq if layout.source else None
        return Limits(groups, planned.group_size, tokens, room, longest, source)
    free = {at: spare[at] + sum(each.memory.get(k, 0) for k in _WORKING) for at, each in devices}
    shares = {at: _CACHE_SHARE * size for at, size in free.items()}
    return Limits(plan.pp_size, _GROUP_SIZE, max(tokens, _PREFILL_TOKENS), shares)
