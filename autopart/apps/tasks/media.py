"""Reading the image or the sound of a row."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from autopart.apps.data.columns import BadRowError
from autopart.apps.data.rows import Row
from autopart.errors import first_line


@contextlib.contextmanager
def _file_of(row: Row, kind: str) -> Iterator[Path | io.BytesIO]:
    """A path counts from the folder of the file that has the row."""
    given = row.cells[0]
    if isinstance(given, str) and not (row.file.parent / given).is_file():
        raise BadRowError(f"there is no file {row.file.parent / given}.")
    try:
        yield row.file.parent / given if isinstance(given, str) else io.BytesIO(given)
    except Exception as error:  # the decoders raise many kinds
        raise BadRowError(f"this is no {kind} that can be read: {first_line(error)}") from None


def check_image(row: Row) -> None:
    """Decode it, as small as its format allows, since a header does not show a file's damage."""
    from PIL import Image

    with _file_of(row, "image") as file, Image.open(file) as image:
        image.draft(None, (1, 1))
        image.load()


def image_of(row: Row, channels: int) -> Any:
    from PIL import Image, ImageOps

    with _file_of(row, "image") as file, Image.open(file) as image:
        return ImageOps.exif_transpose(image).convert("L" if channels == 1 else "RGB")


def seconds_of(row: Row) -> float:
    import soundfile

    if isinstance(row.cells[0], tuple):
        samples, rate = row.cells[0]
        if not (isinstance(rate, int) and rate > 0):
            raise BadRowError("these samples have no `sampling_rate`.")
        return len(samples) / rate
    with _file_of(row, "sound") as file:
        return soundfile.info(file).duration


def sound_of(row: Row, rate: int) -> np.ndarray:
    """Return one channel at this sampling rate."""
    import soundfile
    import soxr

    if isinstance(row.cells[0], tuple):
        samples, own_rate = np.array(row.cells[0][0], np.float32), row.cells[0][1]
    else:
        with _file_of(row, "sound") as file:
            channels, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
        samples = channels.mean(axis=1)
    return samples if own_rate == rate else soxr.resample(samples, own_rate, rate)
