"""Comparing a bundle, run on real processes, with the original model."""

from autopart.verification.verifier import verify

__all__ = ["verify"]
