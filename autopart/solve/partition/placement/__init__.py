"""Takes a `Problem`, a row of units, and gives each a device so that the largest load is least.

Read `problem.py` first. It knows nothing of schedules, so its answers are only first guesses.
"""

from autopart.solve.partition.placement.contiguous import best_contiguous, evenly_filled
from autopart.solve.partition.placement.ilp import solve_ilp
from autopart.solve.partition.placement.local_search import improve
from autopart.solve.partition.placement.problem import Net, Problem

__all__ = ["Net", "Problem", "best_contiguous", "evenly_filled", "improve", "solve_ilp"]
