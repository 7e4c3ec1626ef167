"""Takes the chosen candidate, and gives the Plan with its figures, or the reason that none fits.

Read `summary.py` first. `resimulation.py` goes the other way, from a Plan to a candidate.
"""
