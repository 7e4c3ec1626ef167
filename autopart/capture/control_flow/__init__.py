"""Branches on data."""
