"""What `bench` saw on real ranks, beside the plan that predicted it."""

import itertools
import statistics
from typing import NamedTuple

from msgspec.structs import replace

from autopart.ir.cluster import ClusterFile, DeviceEntry, HostEntry
from autopart.ir.data_sheet_file import LinkEntry
from autopart.ir.files import Record
from autopart.ir.hardware import Link
from autopart.ir.plan import Plan
from autopart.ir.schedule import CLOSING, FORWARD, TRANSFERS, Action
from autopart.ir.units import format_bandwidth

EXCHANGE = "exchange"  # summing the loss and shared gradients, after the last action


class Span(NamedTuple):
    name: str  # an action as the schedule writes it, or `EXCHANGE`
    start: float  # seconds since the step's first action, which all ranks reach together
    stop: float

    @property
    def work(self) -> Action | None:
        """Its action, unless the rank only moved data or waited."""
        action = None if self.name == EXCHANGE else Action.parse(self.name)
        return action if action and action.kind not in (*TRANSFERS, *CLOSING) else None


class TimedStep(Record, frozen=True):
    seconds: float
    update_seconds: float  # the optimizer's, which follows the step
    spans: tuple[Span, ...]
    pace: float  # as in a profile
    start: float = 0.0  # under staleness, on a clock that the ranks share


class RankMeasurement(Record, frozen=True):
    steps: tuple[TimedStep, ...]
    peak_memory: int
    reserved_memory: int  # by a GPU's allocator, or on the CPU the process's peak resident size


class LinkSurvey(Record, frozen=True):
    hosts: tuple[int, ...]  # how many ranks each has, in the ranks' order
    memory: tuple[int, ...]  # of each rank
    within: tuple[Link | None, ...]  # each host
    network: Link | None

    def as_cluster(self) -> ClusterFile:
        firsts = itertools.accumulate(self.hosts, initial=0)
        each = []
        for count, first, link in zip(self.hosts, firsts, self.within, strict=False):
            devices = DeviceEntry(count, memory=f"{self.memory[first] >> 20}MiB")
            each.append(HostEntry((devices,), link=_entry(link)))
        hosts = (replace(host, count=len(list(alike))) for host, alike in itertools.groupby(each))
        return ClusterFile(tuple(hosts), _entry(self.network), "Measured by `autopart links`.")


def _entry(link: Link | None) -> LinkEntry | None:
    if link is None:
        return None
    rate, summing = map(format_bandwidth, (link.bandwidth, link.sum_bandwidth or link.bandwidth))
    return LinkEntry(rate, f"{link.latency * 1e6:.0f}us", summing, link.load)


class Measurement(Record, frozen=True):
    plan: Plan
    setting: str
    links: LinkSurvey
    ranks: tuple[RankMeasurement, ...]
    profiled_pace: float  # zero unless it is of a CPU like this one
    notes: tuple[str, ...] = ()

    @property
    def step_times(self) -> list[float]:
        """Each step's, on the rank that took longest. Where they overlap, on the mean rank."""
        by_step = zip(*(rank.steps for rank in self.ranks), strict=True)
        of_all = statistics.fmean if self.plan.staleness else max
        return [of_all(own.seconds for own in step) for step in by_step]

    @property
    def step_time(self) -> float:
        return statistics.median(self.step_times)

    @property
    def update_time(self) -> float:
        return max(statistics.median(s.update_seconds for s in r.steps) for r in self.ranks)

    @property
    def slowdown(self) -> float | None:
        """How much longer fixed work took during the steps than while the ops were profiled."""
        by_step = zip(*(rank.steps for rank in self.ranks), strict=True)
        paces = [statistics.fmean(own.pace for own in step) for step in by_step]
        return statistics.median(paces) / self.profiled_pace if self.profiled_pace else None

    def idle_time(self, rank: int) -> float:
        """Under staleness, this includes the actions that close a step."""
        steps = zip(self.step_times, self.ranks[rank].steps, strict=True)
        return statistics.median(
            whole - sum(span.stop - span.start for span in step.spans if span.work)
            for whole, step in steps
        )

    def stage_times(self) -> list[tuple[float, float]]:
        """Return each stage's forward and backward time for a microbatch, with recomputation."""
        count = len(self.ranks[0].steps)
        forward, backward = ([[0.0] * count for _ in self.plan.stages] for _ in range(2))
        for number, step in (pair for rank in self.ranks for pair in enumerate(rank.steps)):
            for span in step.spans:
                if action := span.work:
                    sums = forward if action.kind == FORWARD else backward
                    sums[action.stage][number] += span.stop - span.start
        passes = self.plan.schedule.microbatches * self.plan.replicas * self.plan.tensor_parallel
        pairs = zip(forward, backward, strict=True)
        return [(statistics.median(f) / passes, statistics.median(b) / passes) for f, b in pairs]
