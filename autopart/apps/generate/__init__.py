"""`autopart run`."""
