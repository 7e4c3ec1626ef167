"""Progress on standard error: a live bar on a terminal, a line for each step elsewhere."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

Advance = Callable[[int, int], None]


@contextlib.contextmanager
def step(description: str, shown: bool) -> Iterator[Advance]:
    """Show a step while it runs. What it yields takes the work done so far, and the whole."""
    # The stream is fixed here, because capture hides what torch writes to `sys.stderr`.
    console = Console(file=sys.stderr, markup=False, highlight=False)
    if not shown or not console.is_terminal:
        if shown:
            console.print(description, soft_wrap=True)
        yield lambda done, total: None
        return
    columns = (
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(
        *columns, console=console, transient=True, redirect_stderr=False, redirect_stdout=False
    ) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
