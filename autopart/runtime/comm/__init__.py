"""Takes tensors and small data from one rank to the others, and names the cause of a failure.

Read `transport.py` first. The other files are written against its `Transport`, or serve it.
"""
