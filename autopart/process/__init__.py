"""Process-wide state."""
