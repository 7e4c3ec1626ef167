"""A model and an example batch -> Graph."""

from autopart.capture.variants import Captured, capture

__all__ = ["Captured", "capture"]
