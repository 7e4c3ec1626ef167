"""Takes a bundle, and gives a module that stands in for the original model in one process.

Read `sequential.py` first, which is `autopart.load`. `drop_in.py` builds the model that
`autopart.parallelize` returns. `staged_calls.py` finds or captures the stages for each of its
calls, and `overlap.py` runs them.
"""
