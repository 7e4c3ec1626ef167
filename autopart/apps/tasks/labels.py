"""The classes of a classification task, as a data file names them."""

import math
import re
from collections.abc import Sequence
from typing import Any

from autopart.apps.data.columns import BadFileError, BadRowError
from autopart.errors import FileError

_INTEGER = re.compile(r"[+-]?\d+(\.0*)?")


def _key(text: str) -> str:
    is_integer = _INTEGER.fullmatch(text := text.strip()) and len(text) < 16
    return str(int(float(text))) if is_integer else text.casefold()


class Labels:
    """Turns a file's labels into targets. A new head has no class names, and takes the file's."""

    def __init__(self, config: Any, may_rename: bool = False) -> None:
        """With `may_rename`, a trained head takes the file's names too, if those are others."""
        self.names = self._own = [config.id2label[index] for index in range(config.num_labels)]
        self.is_regression = len(self.names) == 1
        self._has_names = not all(re.fullmatch(r"LABEL_\d+", name) for name in self.names)
        self._takes_new_names = may_rename or not self._has_names
        self._seen: dict[str, str] = {}
        self._has_seen_numbers = False
        self._index()

    @property
    def warning(self) -> str:
        """Say how a file's labels have met the classes of a trained head, unless by their names."""
        numbered = ", ".join(f"{at} {name}" for at, name in enumerate(self.names[:10]))
        if self._has_names and self.names != self._own:
            return f"The data's classes take the place of the model's own: {numbered}."
        takes_numbers = not (self.is_regression or any(map(_INTEGER.fullmatch, self.names)))
        if self._has_names and takes_numbers and self._has_seen_numbers:
            return f"Labels that are numbers are taken in the model's order: {numbered}."
        return ""

    def _index(self) -> None:
        self._classes = {_key(name): index for index, name in enumerate(self.names)}
        if not any(map(_INTEGER.fullmatch, self.names)):
            self._classes |= {str(index): index for index in range(len(self.names))}

    def declare(self, names: Sequence[str]) -> None:
        """Take the classes that a file lists, in its order, if the head is new."""
        are_known = self._has_names and all(_key(name) in self._classes for name in names)
        if names and self._takes_new_names and not are_known:
            if len(names) != len(self.names):
                raise FileError(
                    f"The data has {len(names)} classes, and the model has {len(self.names)}. "
                    f"Partition with --num-labels {len(names)}."
                )
            self.names, self._takes_new_names = list(names), False
            self._index()
        elif names and not any(_key(name) in self._classes for name in names):
            raise FileError(
                f"The data has the classes {', '.join(names[:10])}, and the model has "
                f"{', '.join(self.names[:10])}. For a new head, partition with --num-labels."
            )

    def name(self, index: int) -> str | int:
        """A head that was trained on numbers has no names for them."""
        return index if self.names[index] == f"LABEL_{index}" else self.names[index]

    def see(self, text: str) -> None:
        """Check one label of the file. Call `settle` after the last."""
        self._has_seen_numbers |= bool(_INTEGER.fullmatch(text.strip()))
        if not self._takes_new_names or self.is_regression:
            self.value(text)
            return
        if _key(text) not in self._seen and len(self._seen) == len(self.names):
            # Not a fault of this row alone: skipping it would drop whichever class came last.
            raise BadFileError(
                f"the label {text!r} makes {len(self._seen) + 1} classes, after "
                f"{', '.join(map(repr, list(self._seen.values())[:10]))}, and the model has "
                f"{len(self.names)}. Mend it, or partition with --num-labels."
            )
        self._seen.setdefault(_key(text), text.strip())

    def settle(self) -> None:
        """Number the names that were seen, in sorted order."""
        if self._seen.keys() - self._classes.keys():
            if len(self._seen) < len(self.names):
                raise FileError(
                    f"The data has the classes {', '.join(self._seen.values())}, and the model has "
                    f"{len(self.names)}. Number them from 0, or partition with --num-labels."
                )
            is_numeric = all(map(_INTEGER.fullmatch, self._seen))
            keys = sorted(self._seen, key=float if is_numeric else str)
            self.names = [key if is_numeric else self._seen[key] for key in keys]
            self._index()
        self._takes_new_names = False

    def value(self, text: str) -> int | float:
        if self.is_regression:
            try:
                if math.isfinite(number := float(text)):
                    return number
            except ValueError:
                pass
            raise BadRowError(f"the target {text!r} is not a number, such as 3.5.")
        if _key(text) not in self._classes:
            listed = ", ".join(self.names[:10])
            raise BadRowError(
                f"the label {text!r} is none of the model's classes: {listed}. "
                "For other classes, partition with --num-labels."
            )
        return self._classes[_key(text)]
