"""Environment variables, for settings that torch takes in no other way."""

import contextlib
import os
from collections.abc import Iterator, Mapping


@contextlib.contextmanager
def environment_defaults(variables: Mapping[str, str]) -> Iterator[None]:
    """Set those of the variables that the user has not, and unset them again afterwards."""
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
