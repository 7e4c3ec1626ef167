"""Graph -> Profile, measured on this machine or estimated from a data sheet."""

from autopart.profiling.profiler import fingerprint, origin, profile

__all__ = ["fingerprint", "origin", "profile"]
