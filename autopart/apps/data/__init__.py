"""Takes a data file and a bundle, and gives the batches for `train` and `run`.

Read `rows.py` first. `formats.py` parses a file's lines into rows, and `encoding.py` turns rows
into tensors. A new file format is a `Reader` in `formats.py` and an entry in its `READERS`.
"""
