"""Saves the ranks' state to a folder, and restores it under any split. Read `saving.py` first."""
