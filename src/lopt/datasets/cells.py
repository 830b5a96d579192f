"""The rows of a CSV file, and the numbers and words in their cells."""

import csv
import itertools
import math
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

_MISSING = {"", "-", "?", "na", "n/a", "nan", "null", "<na>", "#n/a", "#value!", "#div/0!", "#ref!"}
# Spaces of three widths, apostrophes of two shapes and the other decimal mark may group digits.
_NUMBER = {
    decimal: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d?\d?([{other} \xa0\u202f'\u2019])\d\d\d(?:\1\d\d\d)*)"
        rf"(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?",
        re.ASCII,
    )
    for decimal, other in (".,", ",.")
}


class Row(NamedTuple):
    """A record that is not blank. Cells have no padding, and empty ones at the end are dropped."""

    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    @property
    def has_number(self) -> bool:
        return any(map(is_number, self.cells))


def read_lines(text: str, skip_lines: int) -> Iterator[str]:
    """The lines, one at a time. `io.StringIO` would copy the text at four bytes a character."""
    return (match[0] for match in itertools.islice(re.finditer(".+\n?|\n", text), skip_lines, None))


def read_rows(text: str, delimiter: str, skip_lines: int) -> Iterator[Row]:
    # The parser lets an open quote swallow the rest of the file. Then it swallows this zero too.
    lines = itertools.chain(read_lines(text, skip_lines), "\0")
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), skip_lines + 1
    try:
        for record in itertools.takewhile(["\0"].__ne__, reader):
            cells = list(map(str.strip, record))
            while cells and not cells[-1]:
                cells.pop()
            if cells and cells[-1].endswith("\0"):
                raise csv.Error("it is still open at the end of the file")
            if cells:
                yield Row(line, cells)
            line = skip_lines + reader.line_num + 1
    except csv.Error as error:
        problem = f"has a quote that is not closed, or an overlong cell ({error})"
        raise ValueError(f"Line {line} {problem}.") from None


def parse(cell: str, decimals: str = ".,") -> float | None:
    """The finite number in a cell, by the first of these decimal marks that explains it."""
    cell = cell.replace("\u2212", "-")
    for decimal in decimals:
        if match := _NUMBER[decimal].fullmatch(cell):
            number = float(cell.replace(match[1] or " ", "").replace(",", "."))
            return number if math.isfinite(number) else None
    return None


def is_number(cell: str) -> bool:
    return parse(cell) is not None


def is_missing(cell: str) -> bool:
    """Whether a cell is empty, or says that its value is unknown."""
    return cell.casefold() in _MISSING


def fold(name: str) -> str:
    """A name without the differences of case, spacing and composition that people do not mean."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def show(cell: str) -> str:
    return repr(cell if len(cell) <= 40 else cell[:37] + "...")
