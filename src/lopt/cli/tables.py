"""Prints a comparison, fitted to the terminal's width."""

import itertools
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from lopt.runs import table as wording
from lopt.runs.results import Comparison


def print_comparison(comparison: Comparison, console: Console | None = None) -> None:
    """Prints each task's table and what it shows, then how the figures were made."""
    console = console or Console()

    def say(text: str, style: str = "") -> None:
        # A `Text` is never read as markup. What the terminal cannot encode would raise.
        console.print(Text(_encodable(text, console), style), width=min(console.width, 100))

    for task in comparison.tasks:
        console.line()
        say(wording.printable(task.name), "bold")
        if task.results:
            console.print(_fit(wording.columns(task), console), crop=False)
        for sentence in wording.findings(comparison, task):
            say(sentence)
        for warning in task.warnings:
            say(f"Warning: {wording.printable(warning)}", "yellow")
    console.line()
    for sentence in wording.tally(comparison):
        say(sentence, "bold")
    say(wording.method(comparison), "dim")


def _fit(columns: Sequence[wording.Column], console: Console) -> Table:
    """The fullest layout that fits. No figure is ever cut short: in the end, names are folded."""
    essential = [column for column in columns if not column.optional]
    unbounded = console.options.update_width(10_000)
    table, width = Table(), 0
    for compact, chosen in itertools.product([False, True], [columns, essential]):
        table = _table(chosen, compact, console)
        width = console.measure(table, options=unbounded).maximum
        if width <= console.width:
            return table
    shortest = len(essential[0].heading)
    longest = max(shortest, *(Text(cell.text).cell_len for cell in essential[0].cells))
    table.columns[0].width = names = max(shortest, longest + console.width - width)
    table.width = width - longest + names
    return table


def _table(columns: Sequence[wording.Column], compact: bool, console: Console) -> Table:
    """A `compact` table has one word on each line of a heading, and errors below their figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    table.add_column(columns[0].heading, overflow="fold")
    for column in columns[1:]:
        heading = _encodable(column.heading, console)
        words = heading.replace("accuracy", "acc.").split() if compact else heading.rsplit(" ", 1)
        table.add_column(Text("\n".join(words)), justify="right", no_wrap=True)
    before_error = "\n" if compact else " "
    for row in zip(*(column.cells for column in columns), strict=True):
        table.add_row(*(_cell(cell, before_error, console) for cell in row))
    return table


def _cell(cell: wording.Cell, before_error: str, console: Console) -> Text:
    figure = _encodable(cell.text, console), "bold green" if cell.best else ""
    error = _encodable(cell.error and before_error + cell.error, console), "dim"
    return Text.assemble(figure, error)


def _encodable(text: str, console: Console) -> str:
    if console.options.ascii_only:
        text = text.replace("±", "+-").replace("µs", "us")
    return text.encode(console.encoding, "replace").decode(console.encoding)
