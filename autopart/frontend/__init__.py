"""A hub id, a folder or `file.py:function` -> a model, an example batch, and a way to its weights.

Read `sources.py` first.
"""
