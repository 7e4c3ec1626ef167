"""Text and tables for the terminal. A model's own text is never read as markup or as controls."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

WIDTH = 100
_WRAPPING = ("Modules", "Values", "Stages", "Worst", "To", "Op")
_LEFT = (*_WRAPPING, "Plan", "Pass", "Check", "Result", "Link", "Bottleneck")


def console() -> Console:
    found = Console(markup=False, emoji=False, highlight=False)
    found.width = min(found.width, WIDTH) if found.is_terminal else WIDTH
    return found


def print_lines(out: Console, *lines: str, style: str = "") -> None:
    for line in lines:
        for part in Text(_printable(line), style).wrap(out, out.width):
            part.rstrip()
            out.print(part)


def print_command(out: Console, command: str) -> None:
    """Keep it on one line, however long, so that it can be copied."""
    out.print(Text(f"  {_printable(command)}"), soft_wrap=True)


def print_table(out: Console, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        table.add_column(
            header,
            justify="left" if header in _LEFT else "right",
            no_wrap=header not in _WRAPPING,
            overflow="fold",
        )
    for row in rows:
        table.add_row(*(Text(_printable(str(cell))) for cell in row))
    out.print()
    for line in out.render_lines(table, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        out.print(text)


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)
