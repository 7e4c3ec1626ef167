"""Placing a row of units on devices so that the largest load is least."""

from autopart.solve.partition.placement.contiguous import best_contiguous
from autopart.solve.partition.placement.graphs import place_graph
from autopart.solve.partition.placement.ilp import solve_ilp
from autopart.solve.partition.placement.local_search import improve
from autopart.solve.partition.placement.problem import Net, Problem

__all__ = ["Net", "Problem", "best_contiguous", "improve", "place_graph", "solve_ilp"]
