"""The code of the exported builders. `export/builder.py` copies it out, and autopart never runs it.

A builder is `builder_base.py` followed by one trainer's file. Each annotated constant there is a
table: it is empty here, and gets the plan's value in the copy.

A builder must run without autopart. That is why loading weights, checking a batch and calling a
stage are written here as well as in `runtime/`. The order of work is the trainer's own.
"""
