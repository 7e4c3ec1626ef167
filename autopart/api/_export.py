"""`autopart.export_to`: a bundle's plan for another trainer."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from autopart.ir.files import StrPath

if TYPE_CHECKING:
    from autopart.export.writing import Export


def export_to(
    folder: StrPath, to: str, out: StrPath | None = None, *, force: bool = False
) -> Export:
    """Write a bundle's plan for another trainer. Return the file's `path`, and its `usage`."""
    from autopart.export import export

    return export(Path(folder), to, None if out is None else Path(out), force)
