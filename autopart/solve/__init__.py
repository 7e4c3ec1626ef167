"""The solver: takes a Profile and a Cluster, and gives a Plan. No torch.

Read `planner.py` first. `degree_search.py` chooses the replicas and the microbatch size, and for
each choice `pipeline_planner.py` runs `search.py`, which tries candidates: `partition/` proposes
cuts and a placement, `cost/` prices them, `schedule/` orders the work, and `simulate/` judges the
result. `virtual_stages.py` is the part for several stages on a device, and `trials.py` keeps both
within their effort and the `deadline.py`. `advice.py` simulates other options.
`targets/` keeps it within another trainer's limits, and `explain/` writes the winner up.
`generation/` plans for prefill and decode instead.
`stored.py` reads a plan back, with `editing.py` if someone has changed it.
"""

from autopart.solve.degrees import check_request
from autopart.solve.explain.shortfall import check_weights_fit
from autopart.solve.partition.cuts import check_names
from autopart.solve.plan_options import PlanOptions
from autopart.solve.planner import plan
from autopart.solve.targets.layer_stack import check_task

__all__ = ["PlanOptions", "check_names", "check_request", "check_task", "check_weights_fit", "plan"]
