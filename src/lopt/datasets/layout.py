"""Finding the table in a CSV file, from its first rows: its delimiter, header and columns."""

import itertools
import re
import statistics
from collections import Counter
from typing import NamedTuple

import numpy as np

from lopt.datasets.cells import Row, is_missing, is_number, parse, read_lines, read_rows, show

ROW_NAMES = "(row names)"
_YEAR = re.compile(r"(19|20)\d\d")


class Layout(NamedTuple):
    """Where a file's table is.

    - `skip_lines`: The number of lines before its first row of data.
    - `names`: Each column's name or `""`, by position, without empty columns or an unnamed index.
    """

    delimiter: str
    skip_lines: int
    header: list[str]
    names: dict[int, str]


def find_layout(text: str, delimiter: str | None, header: bool | None, skip_lines: int) -> Layout:
    if not text or text.isspace():
        raise ValueError("It is empty.")
    if declared := re.match(r'"?sep=([^\n"])"?[,;\t]*\n', text, re.IGNORECASE):
        delimiter, skip_lines = delimiter or declared[1], max(skip_lines, 1)
    if delimiter is None:
        # A comma comes late among equals, as it may be a decimal mark. Spaces are the last resort.
        scores = {mark: _numbers_per_row(text, mark, skip_lines) for mark in "\t;|, "}
        best = max("\t;|,", key=scores.__getitem__)
        delimiter = best if scores[best] else " " if scores[" "] >= 0.5 else ","
    sample = _Sample(list(itertools.islice(read_rows(text, delimiter, skip_lines), 100)))
    top = None if header is False else sample.find_header()
    rows, names = sample.rows, []
    if top is None:
        first = next(row for row in rows if row in sample.body or not sample.is_title(row))
        # NumPy's header is a comment, and need not have the delimiter of the rows.
        comments = [" ".join(row.cells) for row in rows[: rows.index(first)] if _has_hash(row)]
        words = (re.findall(r"[^\s,;|#]+", comment) for comment in reversed(comments))
        names = next((cells for cells in words if len(cells) == sample.width), [])
        if sample.has_row_names(text, first, header):
            top, names = (None if first in sample.body else first), [ROW_NAMES]
        elif header is not False and sample.is_header(first, header, has_names=bool(names)):
            top, names = first, []
        rows = rows[rows.index(first) :]
    elif header is None and sample.begins_with_years():
        raise ValueError(
            f"Line {sample.body[0].line} lists years. If they name the columns, pass `header=True, "
            f"skip_lines={sample.body[0].line - 1}`. If they are data, pass `header=True` alone."
        )
    if top:
        rows = rows[rows.index(top) + 1 :]
        names += [top.cells[0].lstrip("# ") or top.cells[0], *top.cells[1:]]
    if not rows:
        raise ValueError("It has a header and no rows.")
    # Under a header, a first column without a name is the index that pandas and R write.
    filled = {c for row in rows for c, cell in enumerate(row.cells) if cell and (c or not top)}
    names += [""] * (sample.width - len(names))
    kept = {column: name for column, name in enumerate(names) if name or column in filled}
    return Layout(delimiter, rows[0].line - 1, top.cells if top else [], kept)


def _numbers_per_row(text: str, delimiter: str, skip_lines: int) -> float:
    try:
        rows = list(itertools.islice(read_rows(text, delimiter, skip_lines), 100))
    except ValueError:
        return 0.0
    cells = [cell for row in rows if len(row.cells) > 1 for cell in row.cells[:1000]]
    # Padding with tabs would otherwise turn "1,<tab>2" into the numbers "1," and "2".
    return sum(is_number(cell) and cell[-1] != "," for cell in cells) / max(len(rows), 1)


class _Sample:
    """A file's first rows. Those that have numbers and the usual width are its `body`."""

    def __init__(self, rows: list[Row]):
        if not (body := [row for row in rows if row.has_number]):
            raise ValueError(
                "It has no rows of numbers near its top. Numbers must have no unit or symbol, and "
                "a long preamble needs `skip_lines`."
            )
        plain = [row for row in body if not _has_hash(row)]
        body = plain if len(plain) >= min(3, len(body) / 2) else body
        self.rows, self.width = rows, max(statistics.multimode(len(row.cells) for row in body))
        self.body = [row for row in body if len(row.cells) == self.width]
        columns = enumerate(zip(*(row.cells for row in self.body), strict=True))
        self.numeric = {c for c, cells in columns if 2 * sum(map(is_number, cells)) >= len(cells)}
        self.words = set(range(self.width)) - self.numeric

    def recurs(self, row: Row, column: int) -> bool:
        return any(row.cell(column) == r.cell(column) != "" for r in self.rows if r.line > row.line)

    def is_title(self, row: Row) -> bool:
        """Whether a row is a lone text or a comment. A label such as `#ff0000` makes no comment."""
        if not _has_hash(row):
            return sum(map(bool, row.cells)) == 1 and not row.has_number and self.width > 1
        fits = all(is_number(row.cell(c)) or is_missing(row.cell(c)) for c in self.numeric - {0})
        has_label = 0 not in self.numeric or self.recurs(row, 0)
        return not (fits and has_label and row.has_number and len(row.cells) == self.width)

    def find_header(self) -> Row | None:
        """The first row, above any data, that has a word over each column of numbers."""
        widths, comment = [len(row.cells) for row in self.rows if not _has_hash(row)], None
        for row in self.rows:
            if row in self.body and all(is_number(row.cell(column)) for column in self.numeric):
                break
            named = [row.cell(column) for column in self.numeric if column or row.cell(0)]
            # A single word could be a mistyped number. It is one if the row's label comes up again.
            has_label = len(named) < 2 and any(self.recurs(row, c) for c in self.words)
            has_names = all(named) and not any(map(is_number, named))
            is_data = has_label or all(map(is_missing, named or row.cells))
            if len(row.cells) >= self.width and has_names and not is_data:
                if not _has_hash(row):
                    return row
                comment = row if len(row.cells) <= max([self.width, *widths]) else comment
        return comment

    def begins_with_years(self) -> bool:
        """Whether the first row's numbers are different years, and most other rows have none."""
        top, *rest = (len({*filter(_YEAR.fullmatch, row.cells)}) for row in self.body)
        return top >= max(2, len(self.numeric)) and 2 * rest.count(0) > len(rest)

    def has_row_names(self, text: str, first: Row, header: bool | None) -> bool:
        """R begins each row with its name, by default its number, quoted and under no heading."""
        labels = [row.cells[0] for row in self.body]
        line = next(read_lines(text, self.body[0].line - 1))
        is_quoted = line.startswith('"') and line.count('"') < 2 * self.width
        if first in self.body:
            return is_quoted and not header and len({*filter(str.isdigit, labels)}) == len(labels)
        counts = labels == [str(n + 1) for n in range(len(labels))]
        is_short = len(first.cells) == self.width - 1 and (header or not first.has_number)
        are_names = len({*labels}) == len(labels) and (is_quoted or (header and counts))
        return bool(is_short and are_names and header is not False)

    def is_header(self, first: Row, header: bool | None, has_names: bool) -> bool:
        """Whether the first row, which is no plain header, is one. In doubt, it raises."""
        size, skip = len(first.cells), f"skip_lines={first.line}"
        # A header may lack names at its end, and a row of data may lack cells that are ignored.
        is_misfit = size < self.width if header else size != self.width
        if is_misfit and first.has_number == bool(header):
            raise ValueError(
                f"Line {first.line} has {size} names, but the rows have {self.width} cells. Name "
                f"each column, and quote cells with commas. If the line is a title, pass `{skip}`. "
                f"If the first column only names the rows, pass `{skip}, ignore=[0]`."
            )
        if (doubt := self._doubt(first)) and not header:
            raise ValueError(
                f"Line {first.line}{doubt}, so it could be a header. If so, pass `header=True`. If "
                f"it is a row of data, pass `header=False`. If it is neither, pass `{skip}`."
            )
        return bool(header and (doubt or not has_names))

    def _doubt(self, first: Row) -> str:
        """What sets the first row apart from the others, if anything does."""
        if _has_hash(first) and first not in self.body and not self.recurs(first, 0):
            return " begins with '#'"
        if first not in self.body or len(self.body) == 1:
            return ""
        for column, cell in enumerate(first.cells):
            seen = Counter(row.cells[column] for row in self.body[1:])
            is_word = not (is_number(cell) or is_missing(cell))
            if cell not in seen and (is_word if column in self.numeric else min(seen.values()) > 1):
                return f", column {column + 1} is {show(cell)}, unlike the cells below"
        columns = [column for column in sorted(self.numeric)[:100] if first.cells[column]]
        has_label = any(self.recurs(first, column) for column in self.words)
        cells = [[row.cells[column] for column in columns] for row in self.body]
        are_names = not has_label and (self.begins_with_years() or _are_names(cells))
        return " is unlike those below" if are_names else ""


def _has_hash(row: Row) -> bool:
    return row.cells[0].startswith("#") and not is_missing(row.cells[0])


def _are_names(cells: list[list[str]]) -> bool:
    """Whether the first row of numbers counts the columns, is a series, or stands out."""
    table = np.array([list(map(parse, row)) for row in cells], float)
    whole = np.array([list(map(str.isdigit, row)) for row in cells], bool)
    top, rest, steps, size = table[0], table[1:], np.diff(table), len(cells[0])
    # A cell is odd if it alone is whole, or is further from the rest than they are from each other.
    low, high = np.fmin.reduce(rest), np.fmax.reduce(rest)
    is_far = np.fmax(low - top, top - high) > 3 * (high - low) / len(rest)
    odd = is_far | (whole[0] & ~whole[1:].any(0))
    counts = size > 1 and whole[0].all() and (steps[0] == 1).all()
    in_order = np.logical_and(size > 3, (steps > 0).all(1) | (steps < 0).all(1)).ravel()
    is_series = in_order & (steps == steps[:, :1]).all(1)
    are_apart = len({*top}) == size and (whole[0].all() or in_order[0])
    stands_out = are_apart and (counts or odd.all()) and odd.sum() * len(rest) >= 10
    counts_columns = counts and top[0] == 0 and (size > 2 or odd.any())
    return bool(counts_columns or stands_out or (is_series[0] and not is_series[1]))
