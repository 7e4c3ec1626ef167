"""Opening a bundle."""
