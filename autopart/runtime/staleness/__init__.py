"""Training with steps that overlap, under a plan with `--staleness 1`. Read `periods.py` first.

A `step.py` is one batch in flight, with the weights that it reads. `closing.py` sums its gradients
and finds their norm while the next one runs, and `delayed_update.py` applies them.
"""
