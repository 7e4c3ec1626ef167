"""Explaining a plan."""
