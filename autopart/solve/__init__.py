"""Profile + Cluster -> Plan, and the simulator that judges plans."""

from autopart.solve.partition.cuts import check_names
from autopart.solve.plan_options import PlanOptions
from autopart.solve.planner import check_request, plan
from autopart.solve.targets.layer_stack import check_task

__all__ = ["PlanOptions", "check_names", "check_request", "check_task", "plan"]
