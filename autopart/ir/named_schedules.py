"""The well-known schedules, whose order of work follows from the placement alone.

To add one, write its order here and give it a row in `NAMED_SCHEDULES`. `--schedule` and edited
plans read that table, and the list scheduler adds the transfers and recomputation.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from autopart.ir.schedule import BACKWARD, FORWARD, Action

ONE_F_ONE_B, GPIPE, INTERLEAVED = "1f1b", "gpipe", "interleaved"
# The names that a plan gives to an order that the solver has found itself.
SEARCHED, SEARCHED_SPLIT, FORWARD_ONLY = "searched", "searched, backward split", "forward only"


def stages_by_device(placement: Sequence[int]) -> list[list[int]]:
    found: list[list[int]] = [[] for _ in range(max(placement) + 1)]
    for stage, device in enumerate(placement):
        found[device].append(stage)
    return found


def gpipe(stages: list[int], pp_rank: int, pp_size: int, microbatches: int) -> list[Action]:
    """All forwards, then all backwards."""
    forwards = [Action(FORWARD, s, m) for s in stages for m in range(microbatches)]
    return forwards + [Action(BACKWARD, s, m) for s in stages[::-1] for m in range(microbatches)]


def one_f_one_b(stages: list[int], pp_rank: int, pp_size: int, microbatches: int) -> list[Action]:
    """Some forwards to fill the pipeline, then a forward and a backward in turn."""
    groups = [range(microbatches)[at : at + pp_size] for at in range(0, microbatches, pp_size)]
    forwards = [Action(FORWARD, s, m) for group in groups for s in stages for m in group]
    backwards = [Action(BACKWARD, s, m) for group in groups for s in stages[::-1] for m in group]
    later = pp_size - 1 - pp_rank
    warm_up = later if len(stages) == 1 else 2 * later + (len(stages) - 1) * pp_size
    steady = [a for pair in zip(forwards[warm_up:], backwards, strict=False) for a in pair]
    return forwards[:warm_up] + steady + backwards[len(steady) // 2 :]


class NamedSchedule(NamedTuple):
    order: Callable[[list[int], int, int, int], list[Action]]  # of one device, given its stages
    has_virtual_stages: bool = False  # a device holds several stages
    needs_whole_groups: bool = False  # with virtual stages, a multiple of `pp_size` microbatches
    holds_all_microbatches: bool = False  # at once, and not only those that fill the pipeline

    def work(self, placement: Sequence[int], microbatches: int) -> list[list[Action]]:
        """Return each device's forwards and backwards."""
        held = stages_by_device(placement)
        return [self.order(own, rank, len(held), microbatches) for rank, own in enumerate(held)]

    def suits(self, placement: Sequence[int], microbatches: int) -> bool:
        """Say whether it can run these stages, which must be dealt out to the devices in turn."""
        pp_size = max(placement) + 1
        each = len(placement) // pp_size
        if self.needs_whole_groups and each > 1 and microbatches % pp_size:
            return False
        return list(placement) == list(range(pp_size)) * each


NAMED_SCHEDULES = {
    ONE_F_ONE_B: NamedSchedule(one_f_one_b, needs_whole_groups=True),
    GPIPE: NamedSchedule(gpipe, holds_all_microbatches=True),
    INTERLEAVED: NamedSchedule(one_f_one_b, has_virtual_stages=True, needs_whole_groups=True),
}
