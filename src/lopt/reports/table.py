"""Tables of figures with their standard errors, fitted to the width of a terminal.

The cells are plain text, so the page's template can lay out the same table in HTML.
"""

import io
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


class TableCell(NamedTuple):
    """A figure, its standard error if it has one, and whether it is its column's best."""

    text: str
    error: str = ""
    best: bool = False


class TableColumn(NamedTuple):
    """One figure for each optimizer. An `optional` column may be dropped for lack of room."""

    heading: str
    cells: list[TableCell]
    optional: bool = False


EMPTY_CELL = TableCell("-")


def print_table(columns: Sequence[TableColumn], console: Console) -> None:
    """Prints a table in the fullest layout that fits the console."""
    console.print(_fit_to_width(columns, console), crop=False)


def say(console: Console, text: str, style: str = "") -> None:
    """Prints a paragraph. It is never read as markup, and what cannot be encoded is replaced."""
    console.print(Text(_encodable(text, console), style), width=min(console.width, 100))


def as_text(print_to: Callable[[Console], None]) -> str:
    """What a function prints to a console, without colours."""
    file = io.StringIO()
    print_to(Console(file=file, width=120, force_jupyter=False, force_terminal=False))
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines()).strip("\n")


def format_number(value: float, digits: int = 3) -> str:
    """A number to `digits` significant figures, as briefly as it can be read."""
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    if -3 <= int(exponent) < 5:
        return f"{value:.{max(0, digits - 1 - int(exponent))}f}"
    return f"{mantissa}e{int(exponent)}"


def printable(text: str) -> str:
    """Replaces what a terminal would obey or a page could not hold, such as an escape code."""
    return "".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in text)


def loss_cells(rows: Sequence[Sequence[float]]) -> list[TableCell]:
    """A cell for each optimizer's losses over its seeds, with the lowest mean marked as best."""
    # Only an optimizer that diverged on no seed can be the best.
    means = [np.mean(row) if len(row) and np.isfinite(row).all() else math.inf for row in rows]
    least = min(means) if len(rows) > 1 else math.nan
    return [
        mean_cell(row)._replace(best=math.isfinite(mean) and bool(mean == least))
        for row, mean in zip(rows, means, strict=True)
    ]


def mean_cell(values: Sequence[float], digits: int = 3) -> TableCell:
    """The mean and the standard error of the finite values, to the same decimal place."""
    finite = [value for value in values if math.isfinite(value)]
    if not finite:
        return EMPTY_CELL
    mean = format_number(float(np.mean(finite)), digits)
    if len(finite) == 1:
        return TableCell(mean)
    error = float(np.std(finite, ddof=1)) / math.sqrt(len(finite))
    if "e" in mean or mean == "0":
        return TableCell(mean, f"±{format_number(error, 1)}")
    _, _, decimals = mean.partition(".")
    return TableCell(mean, f"±{error:.{len(decimals)}f}")


def _fit_to_width(columns: Sequence[TableColumn], console: Console) -> Table:
    """Lays out the table in the fullest way that fits the console.

    It tries the normal layout and then the compact one, each first with the optional columns and
    then without. If none fits, the names in the first column are wrapped. No figure is cut short.
    """
    essential = [column for column in columns if not column.optional]
    unbounded = console.options.update_width(10_000)
    table, width = Table(), 0
    for compact, chosen in itertools.product([False, True], [columns, essential]):
        table = _lay_out(chosen, compact, console)
        width = console.measure(table, options=unbounded).maximum
        if width <= console.width:
            return table
    # Narrow the first column by as much as the table is too wide, but not below its heading.
    heading_width = len(essential[0].heading)
    full_width = max(heading_width, *(Text(cell.text).cell_len for cell in essential[0].cells))
    narrowed_width = max(heading_width, full_width + console.width - width)
    table.columns[0].width = narrowed_width
    table.width = width - full_width + narrowed_width
    return table


def _lay_out(columns: Sequence[TableColumn], compact: bool, console: Console) -> Table:
    """A `compact` table has one word on each line of a heading, and errors below their figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    table.add_column(Text(_encodable(columns[0].heading, console)), overflow="fold")
    for column in columns[1:]:
        heading = _encodable(column.heading, console)
        words = heading.replace("accuracy", "acc.").split() if compact else heading.rsplit(" ", 1)
        table.add_column(Text("\n".join(words)), justify="right", no_wrap=True)
    before_error = "\n" if compact else " "
    for row in zip(*(column.cells for column in columns), strict=True):
        table.add_row(*(_cell_text(cell, before_error, console) for cell in row))
    return table


def _cell_text(cell: TableCell, before_error: str, console: Console) -> Text:
    figure = _encodable(cell.text, console)
    style = "bold green" if cell.best else ""
    error = _encodable(before_error + cell.error if cell.error else "", console)
    return Text.assemble((figure, style), (error, "dim"))


def _encodable(text: str, console: Console) -> str:
    """Replaces the characters of `text` that the console's encoding lacks."""
    if console.options.ascii_only:
        text = text.replace("±", "+-").replace("µs", "us")
    return text.encode(console.encoding, "replace").decode(console.encoding)
