"""Code that cannot be traced, and is called as it is."""
