"""Running the commands that an example or a page shows."""

import ast
import re
import shlex
import sys

from tests.support.processes import AUTOPART, ROOT, finished, torchrun


def run_shown(line, folder, timeout=800):
    """Run a command as it is shown, in a folder that stands for a clone. Return its output."""
    for name in ("examples", "profiles"):
        if not (folder / name).exists():
            (folder / name).symlink_to(ROOT / name)
    program, *arguments = shlex.split(line, comments=True)
    if program == "torchrun":
        command = [
            *torchrun(int(arguments[arguments.index("--nproc-per-node") + 1])),
            arguments[-1],
        ]
    else:
        command = [*{"autopart": AUTOPART, "python": [sys.executable]}[program], *arguments]
    status, out, err = finished(*command, timeout=timeout, cwd=folder)
    assert not status, f"{line}\n{err}"
    return out


def run_example(name, folder):
    """Run the commands in an example's docstring, and return what each printed."""
    docstring = ast.get_docstring(ast.parse((ROOT / "examples" / name).read_text()))
    return [run_shown(line, folder) for line in docstring.splitlines()[2:]]


def assert_learns(printed):
    first, *_, last = map(float, re.findall(r"loss (\d+\.\d+)", printed))
    assert last < 0.7 * first
