"""Profile + Cluster -> Plan, and the simulator that judges plans."""

from autopart.solve.cuts import check_names
from autopart.solve.layers import check_task
from autopart.solve.options import PlanOptions
from autopart.solve.planner import check_request, plan

__all__ = ["PlanOptions", "check_names", "check_request", "check_task", "plan"]
