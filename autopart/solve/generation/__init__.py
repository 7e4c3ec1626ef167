"""Plans for generation: one placement of the layers, and the cuts of prefill and of decode for it.

Read `planner.py` first. `pairing.py` finds the cuts that both passes can make, `estimate.py` prices
a choice of them, and `passes.py` has a pass at any size. `following.py` is for placed weights.
"""
