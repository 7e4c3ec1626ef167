"""Graph + Plan -> a bundle of stage files."""

from autopart.codegen.bundle_writer import check_destination, write_bundle

__all__ = ["check_destination", "write_bundle"]
