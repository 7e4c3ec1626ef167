"""torch's private API, behind names of our own.

`internals.py` has the small ones, `patches.py` what capture changes in torch, and `versions.py`
the error for a version on which one fails. Read `internals.py` first.

Two kinds of use are elsewhere. `Module._apply` and Transformers' `_init_weights` are hooks that
subclasses are meant to define. `export/support/` is copied out, and cannot import autopart.
"""
