"""What each task makes of rows: examples to learn from, predictions, and scores.

Read `task.py` first. A new task is a subclass of its `Task`, and an entry in `choice.py`.
"""
