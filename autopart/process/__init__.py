"""Changes to what a whole process shares: malloc, signals, the environment, logging and threads.

Each file gives a context manager that makes one change and undoes it. They stand alone, so start
with any. docs/process-state.md says where each is used.
"""
