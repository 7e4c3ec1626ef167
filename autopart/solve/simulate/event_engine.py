"""The event engine: the clock, the time of each action, and the links, for one step.

Two drivers run on it. The list scheduler asks what a device should do next, and the simulator
follows a written list. They cannot be one driver: the first sends at once, since its job is to find
where receives go, while the second makes a transfer wait until its receive has been posted.
"""

import collections
import heapq
import itertools
from collections.abc import Iterator

from autopart.ir.schedule import Action
from autopart.ir.targets import OWN_RUNTIME
from autopart.solve.cost.costed_pipeline import CostedPipeline


class EventEngine:
    """Iterating gives (time, device, the action it has finished) until nobody is left to wake.

    Devices that wake at the same time come by number, or with `first_come` as they were queued.
    """

    def __init__(self, pipeline: CostedPipeline, first_come: bool = False) -> None:
        self.seconds = [stage.durations() for stage in pipeline.stages]
        self._tickets = itertools.count(pipeline.pp_size) if first_come else itertools.repeat(0)
        self._queue: list[tuple[float, int, int, Action | None]] = [
            (0.0, device if first_come else 0, device, None) for device in range(pipeline.pp_size)
        ]
        # Each device, and between hosts each host, sends one transfer and receives one at a time.
        # Two GPUs under autopart's runtime share one stream for both directions.
        devices = pipeline.cluster.devices
        shares_stream = pipeline.is_gpu and pipeline.target == OWN_RUNTIME
        numbers: dict[object, int] = collections.defaultdict(itertools.count().__next__)
        self._routes: dict[tuple[int, int], tuple[int, int, int, float]] = {}
        for source, target in pipeline.edges:
            pair = pipeline.placement[source], pipeline.placement[target]
            hosts = devices[pair[0]].host, devices[pair[1]].host
            level, ends = ("device", pair) if hosts[0] == hosts[1] else ("host", hosts)
            self._routes[source, target] = (
                numbers["out of", level, ends[0]],
                numbers["into", level, ends[1]],
                numbers[frozenset(pair) if shares_stream else pair],
                pipeline.transfer_seconds(source, target),
            )
        self._free_at = [0.0] * len(numbers)

    def __iter__(self) -> Iterator[tuple[float, int, Action | None]]:
        while self._queue:
            now, _, device, finished = heapq.heappop(self._queue)
            yield now, device, finished

    def wake(self, time: float, device: int, finished: Action | None = None) -> None:
        heapq.heappush(self._queue, (time, next(self._tickets), device, finished))

    def transfer(self, source: int, target: int, now: float) -> float:
        """Book the links between two stages, and return when the transfer arrives."""
        out, into, stream, seconds = self._routes[source, target]
        free_at = self._free_at
        end = max(now, free_at[out], free_at[into], free_at[stream]) + seconds
        free_at[out] = free_at[into] = free_at[stream] = end
        return end
