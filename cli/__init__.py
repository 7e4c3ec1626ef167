"""The `autopart` command. It takes flags, calls `autopart.api`, and prints with `autopart.report`.

Read `main.py` first. `flags.py` has the flags that several commands share.
"""
