"""One call of the model -> a VariantGraph.

Read `exporting.py` first. It runs torch.export under `observer.py`, and `fx_reader.py` reads both.
"""
