"""Takes a bundle, and gives a module that stands in for the original model in one process.

Read `sequential.py` first, which is `autopart.load`. `drop_in.py` is the model that
`autopart.parallelize` returns, and `overlap.py` runs its stages.
"""
