"""A bundle -> one file that hands its plan to another trainer. It needs no trainer, and no torch.

Read `writing.py` first. It checks the trainer's limits, and calls the file named after it.
"""

from autopart.export.writing import export

__all__ = ["export"]
