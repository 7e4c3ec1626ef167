"""Takes cuts and a placement, and gives a `Candidate`: each device's actions, simulated.

Read `fitting.py` first. To add a schedule such as 1F1B, see `autopart/ir/named_schedules.py`.
"""
