"""Comparing a bundle, run on real processes, with the original model."""
