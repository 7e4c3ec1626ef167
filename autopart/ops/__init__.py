"""Running ops and blocks, for the profiler and the runtime alike."""
