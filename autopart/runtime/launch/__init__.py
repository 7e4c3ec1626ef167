"""Running a function on each of a bundle's ranks."""
