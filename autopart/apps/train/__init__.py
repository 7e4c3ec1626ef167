"""`autopart train`: a bundle and a data file -> a checkpoint and a log. Read `loop.py` first."""
