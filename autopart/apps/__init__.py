"""The commands that run a bundle on real ranks, one subpackage for each.

`train` and `generate` read their files through `data`. Read `train/loop.py` first.
"""
