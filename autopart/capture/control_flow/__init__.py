"""Traces that took different sides of a branch on data -> VariantGraphs that hold both sides.

Read `exploration.py` first. It decides what to trace, and `branches.py` joins the traces.
"""
