"""Placing a row of units on devices so that the largest load is least."""

from autopart.solve.placement.contiguous import best_contiguous
from autopart.solve.placement.graphs import place_graph
from autopart.solve.placement.ilp import solve_ilp
from autopart.solve.placement.local_search import improve
from autopart.solve.placement.problem import Net, Problem

__all__ = ["Net", "Problem", "best_contiguous", "improve", "place_graph", "solve_ilp"]
