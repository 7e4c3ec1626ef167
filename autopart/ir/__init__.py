"""The data that the passes exchange: typed, immutable, and stored as versioned JSON."""
