"""What each row of `NAMED_SCHEDULES` must do, so that a new one is checked as it is added."""

import itertools

import networkx as nx
import pytest

from autopart.ir.named_schedules import NAMED_SCHEDULES
from autopart.ir.schedule import BACKWARD, FORWARD, Action


@pytest.mark.parametrize("name", NAMED_SCHEDULES)
def test_it_does_all_work_once_and_never_deadlocks(name):
    schedule = NAMED_SCHEDULES[name]
    for pp_size, each, microbatches in itertools.product((1, 2, 4), (1, 2, 3), (1, 3, 4, 8)):
        placement = list(range(pp_size)) * each
        if not schedule.suits(placement, microbatches):
            continue
        case = f"{pp_size} devices with {each} stages each, and {microbatches} microbatches"
        stages, waits = range(len(placement)), nx.DiGraph()
        for microbatch in range(microbatches):
            there = [Action(FORWARD, stage, microbatch) for stage in stages]
            back = [Action(BACKWARD, stage, microbatch) for stage in reversed(stages)]
            nx.add_path(waits, there + back)
        for device, work in enumerate(schedule.work(placement, microbatches)):
            assert sorted(work) == sorted(a for a in waits if placement[a.stage] == device), case
            nx.add_path(waits, work)
        assert nx.is_directed_acyclic_graph(waits), f"it deadlocks on {case}"
