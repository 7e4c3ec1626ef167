"""`autopart run`: a bundle and a data file -> predictions. Read `prediction.py` first."""
