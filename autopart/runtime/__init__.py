"""Runs a bundle: takes its folder, weights and batches, and gives outputs, losses and gradients.

Read `pipeline.py` first: it is one rank of a pipeline. `local/` runs a bundle in one process
instead, and `launch/` starts ranks. All three build on `engine/`, `comm/` and `loading/`.
`generation/` is behind the `generate` of the first two, and `staleness/` behind `train_step`.
"""
