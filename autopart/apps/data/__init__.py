"""Takes a file, a folder or a hub name, and gives checked rows. It needs no torch.

    sources.py   a name -> its files
    formats.py   a file -> records, which are dicts
    table.py     all records, in a temporary file
    shapes.py    which columns mean what
    rows.py      the records that are used, as cells

A new file format is a function in `formats.py` and an entry in its `READERS`.
"""
