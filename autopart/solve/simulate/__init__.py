"""Takes a costed pipeline and its actions, and gives step time and memory. See `simulator.py`."""
