"""A rank's weights: as its stages use them, and as its optimizer sees them.

Read `held.py` first. `on_mesh.py` takes over where a plan has sharding or tensor parallelism.
"""
