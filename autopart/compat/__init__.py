"""Every use of torch's or Transformers' private API, behind names of our own.

`internals.py` has the small ones, `patches.py` what capture changes in torch, and `versions.py`
the error for a version on which one fails. Read `internals.py` first.
"""
