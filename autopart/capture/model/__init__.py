"""A model -> what capture reads from it without tracing: its tensors, layers and side effects.

The files stand alone. `state.py` is the one that every trace uses.
"""
