"""The solver: takes a Profile and a Cluster, and gives a Plan. No torch.

Read `planner.py` first. It runs `search.py`, which tries candidates: `partition/` proposes cuts and
a placement, `cost/` prices them, `schedule/` orders the work, and `simulate/` judges the result.
`targets/` keeps it within another trainer's limits, and `explain/` writes the winner up.
`stored.py` reads a plan back, with `editing.py` if someone has changed it.
"""

from autopart.solve.partition.cuts import check_names
from autopart.solve.plan_options import PlanOptions
from autopart.solve.planner import check_request, plan
from autopart.solve.targets.layer_stack import check_task

__all__ = ["PlanOptions", "check_names", "check_request", "check_task", "plan"]
