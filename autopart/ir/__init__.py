"""The data that the passes exchange: typed, immutable, and stored as versioned JSON. No torch.

Read them in the order in which a model meets them: `graph.py` (from capture), `profile.py` (its
costs), `cluster.py` (the devices), `plan.py` with `schedule.py` (the solver's decisions), and
`manifest.py` (the stage files). `files.py` reads and writes them all. Two tables are meant to grow:
`named_schedules.py` has the choices of `--schedule`, and `targets.py` those of `--for`.
"""
