"""A model and an example batch -> Graph."""

from autopart.capture.captured import Captured
from autopart.capture.variants import capture

__all__ = ["Captured", "capture"]
