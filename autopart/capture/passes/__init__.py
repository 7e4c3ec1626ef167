"""Rewrites of a VariantGraph."""
