"""`autopart train` and `autopart run`: data files, and the loops over them."""
