"""Takes a `Job`, runs its function on each rank, and gives the result. Read `start.py` first."""
