"""`autopart bench`: a bundle -> a Measurement of its steps. Read `benchmark.py` first."""
