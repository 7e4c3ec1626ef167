import signal
import sys

import pytest

from autopart.process.termination import before_termination
from tests.support.processes import finished

SCRIPT = """
import contextlib, signal
from autopart.process.termination import before_termination

first = contextlib.ExitStack()
first.enter_context(before_termination(lambda: print("first", flush=True)))
with before_termination(lambda: print("second", flush=True)):
    first.close()
    signal.raise_signal(signal.SIGTERM)
print("survived")
"""


def test_the_open_scope_has_the_last_word_and_the_signal_still_ends_the_process():
    assert finished(sys.executable, "-c", SCRIPT)[:2] == (-signal.SIGTERM, "second\n")


@pytest.mark.parametrize("handler", [signal.SIG_DFL, print])
def test_only_the_default_handler_is_replaced_and_it_comes_back(handler):
    original = signal.signal(signal.SIGTERM, handler)
    try:
        with before_termination(print):
            is_replaced = signal.getsignal(signal.SIGTERM) is not handler
        assert is_replaced == (handler is signal.SIG_DFL)
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, original)
