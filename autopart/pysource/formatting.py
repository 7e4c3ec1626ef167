"""Tidying generated source."""

import subprocess
from pathlib import Path

from ruff.__main__ import find_ruff_bin

_SETTINGS = ("--isolated", "--no-cache", "--quiet")


def format_folder(folder: Path) -> None:
    paths = list(map(str, folder.glob("*.py")))
    for task in (["check", "--select", "I", "--fix-only"], ["format"]):
        command = [find_ruff_bin(), *task, *_SETTINGS, *paths]
        done = subprocess.run(command, cwd=folder, capture_output=True, timeout=600, check=False)
        if done.returncode:
            raise OSError(f"ruff failed: {done.stderr.decode(errors='replace').strip()}")


def formatted(source: str) -> str:
    """Return a file's source laid out, and with only the imports that it uses."""
    # Where ruff runs must not decide which imports count as the project's own.
    imports = ["check", "--select", "I,F401", "--fix-only", "--config", "src=[]"]
    for task in (imports, ["format"]):
        command = [find_ruff_bin(), *task, *_SETTINGS, "-"]
        source = subprocess.check_output(command, input=source, encoding="utf-8", timeout=120)
    return source


def prose(text: str) -> str:
    """Make a model's own text harmless inside a docstring."""
    return "".join(c if c.isascii() and c.isprintable() and c not in '"\\' else "_" for c in text)
