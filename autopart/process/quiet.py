"""Keeping other libraries' chatter off the terminal."""

import contextlib
import io
import logging
import threading
import warnings
from collections.abc import Iterator

_LOCK = threading.RLock()  # what it changes is the whole process's


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hide warnings, logs and the partial graphs that a failed export prints."""
    with _LOCK, warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
        level = logging.root.manager.disable
        logging.disable(logging.CRITICAL)
        try:
            yield
        finally:
            logging.disable(level)
