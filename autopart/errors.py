"""The errors and the warning that autopart raises on purpose."""

import difflib
from collections.abc import Iterable


class AutopartError(Exception):
    """Something the user can put right. The message gives the cause and the remedy."""


class CaptureError(AutopartError):
    """The model cannot be turned into a graph that is sure to compute the same thing."""


class DoesNotFitError(AutopartError):
    """No plan stays within the devices' memory."""


class FileError(AutopartError):
    """A file is missing, damaged or of the wrong kind."""


class InputError(AutopartError):
    """A call breaks something that capture assumed."""


class UncapturedCall(InputError):
    """The model may well take a call, but no graph was captured for its arguments or sizes."""


class RankError(AutopartError):
    """A rank has died, got stuck or raised. The message gives the first cause."""


class AutopartWarning(UserWarning):
    """The work goes on, but with a consequence that the user should know."""


def check_counts(options: object, *names: str) -> None:
    """Refuse any of these options that is given, and is not a positive whole number."""
    for name in names:
        count = getattr(options, name)
        if count is not None and (not isinstance(count, int) or count < 1):
            raise AutopartError(f"{name} must be 1 or more, not {count!r}.")


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the nearest choice, or nothing if none is near."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    longer = sorted(
        (each for each in by_lowercase if each.startswith(word.lower())),
        key=lambda each: (len(each), each),
    )
    completions = longer if len(word) > 2 else []
    nearest = completions or difflib.get_close_matches(word.lower(), by_lowercase, n=1)
    return f" Did you mean {by_lowercase[nearest[0]]!r}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """Return the gist of another library's error, for quoting in one of ours."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), repr(error))
