"""Profile + Cluster -> Plan, and the simulator that judges plans."""

from autopart.solve.options import PlanOptions
from autopart.solve.planner import plan

__all__ = ["PlanOptions", "plan"]
