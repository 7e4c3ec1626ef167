"""A Graph and a Plan -> a bundle of stage files.

Read `bundle_writer.py` first. `division.py` gives each stage its ops, `frames.py` nests those by
module call, `classes.py` and `functions.py` write the classes, and `spelling.py` each op.
`naming.py` names the values. `loading.py` and `header.py` add what a file needs to be used alone.
"""

from autopart.codegen.bundle_writer import Decode, check_destination, edited_files, write_bundle

__all__ = ["Decode", "check_destination", "edited_files", "write_bundle"]
