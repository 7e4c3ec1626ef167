"""What `row_tracking.py` asks about one op: whether it keeps rows apart, and how they then lie.

Read `layouts.py` first. `rules.py` lists the ops that have a rule, and `trial.py` runs any other.
"""
