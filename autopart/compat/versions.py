"""Telling a fault of the installed torch or Transformers from one of the model."""

import contextlib
import importlib.metadata
from collections.abc import Iterator

from autopart.errors import AutopartError, first_line

# For each library whose private parts autopart uses, the version that constraints.txt pins.
WORKING = {"torch": "2.13.0", "transformers": "5.27.1"}


class VersionError(AutopartError):
    """The installed version of a library does not behave as autopart needs."""

    @classmethod
    def of(cls, library: str, problem: str) -> "VersionError":
        return cls(
            f"autopart does not work with {library} {installed(library)}: {problem.rstrip('.')}. "
            f"Install a version that works: pip install {library}=={WORKING[library]}"
        )


def installed(library: str) -> str:
    return importlib.metadata.version(library).partition("+")[0]


@contextlib.contextmanager
def relying_on(library: str) -> Iterator[None]:
    """Wrap a use of a library's private API, which may have been moved, removed or changed."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        raise VersionError.of(library, first_line(error)) from error
