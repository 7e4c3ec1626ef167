"""A module that cannot be traced -> an opaque call: source that builds it, and how it behaves.

Read `selection.py` first. It picks the module, `module_source.py` writes the source, `probing.py`
runs that on sample tensors, and `stand_ins.py` puts a marker in its place in the next trace.
"""
