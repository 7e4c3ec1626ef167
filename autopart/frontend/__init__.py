"""Building an original model from its name, and reading its weights."""
