"""`python -m autopart`, which is how torchrun starts the command."""

import runpy

runpy.run_module("autopart_cli", run_name="__main__")
