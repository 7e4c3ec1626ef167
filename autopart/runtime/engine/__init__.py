"""Takes a call and a bundle's stage modules, and runs the stages. Read `executor.py` first.

A `Pipeline` and the one-process models in `local/` share how a call is checked (`calls.py`) and
split (`microbatches.py`), how a stage is called (`ports.py`) and recomputed (`replay.py`), and how
outputs are rebuilt (`output_builder.py`). They cannot share the loop over the stages. `Executor`
owns backward: it cuts the autograd graph at each stage, so that a schedule can order the passes. In
one process the caller runs backward, from a loss of their own, so the graph has to stay connected.
"""
