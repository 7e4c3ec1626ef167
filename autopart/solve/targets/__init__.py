"""Takes a candidate and a `Target`, and says whether that trainer can run it. See `limits.py`."""
