"""Takes a stage, and gives it a compiled `forward`. Read `stage_compiler.py` first."""
