"""Profile + Cluster -> Plan, and the simulator that judges plans."""

from autopart.solve.layers import check_task
from autopart.solve.options import PlanOptions
from autopart.solve.planner import plan

__all__ = ["PlanOptions", "check_task", "plan"]
