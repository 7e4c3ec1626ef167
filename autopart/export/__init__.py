"""A bundle's plan in the form that another trainer takes. No trainer, and no torch, is needed."""

from autopart.export.writing import export

__all__ = ["export"]
