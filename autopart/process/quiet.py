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


@contextlib.contextmanager
def without_remarks_of(library: str) -> Iterator[None]:
    """Hide its log below errors. This takes no lock, so a rank may wait for others meanwhile."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    handlers = list(logging.getLogger(library).handlers)
    for handler in handlers:
        handler.addFilter(is_error)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_error)
