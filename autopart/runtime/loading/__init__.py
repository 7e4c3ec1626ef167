"""Takes a bundle's folder and weights, and gives its stages as modules. Read `bundle.py` first."""
