"""Having a last word when SIGTERM ends the process."""

import contextlib
import signal
from collections.abc import Callable, Iterator
from typing import Any

_callbacks: list[Callable[[], None]] = []


@contextlib.contextmanager
def before_termination(callback: Callable[[], None]) -> Iterator[None]:
    """On SIGTERM, call the newest scope's callback and then end as usual.

    Scopes may overlap in any order. A handler of the program's own is left in place.
    """
    _callbacks.append(callback)
    _swap_handler(signal.SIG_DFL, _terminate)
    try:
        yield
    finally:
        _callbacks.remove(callback)
        if not _callbacks:
            _swap_handler(_terminate, signal.SIG_DFL)


def _swap_handler(old: Any, new: Any) -> None:
    if signal.getsignal(signal.SIGTERM) is old:
        with contextlib.suppress(ValueError):  # only the main thread may
            signal.signal(signal.SIGTERM, new)


def _terminate(number: int, _: Any) -> None:
    if _callbacks:
        _callbacks[-1]()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
