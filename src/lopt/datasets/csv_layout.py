"""Finds the table in a CSV file, from its first hundred rows.

1. The delimiter is the one that splits the rows into the most numbers.
2. The body is the rows that have numbers and the usual width. A column is numeric if at least half
   of the body has a number in it.
3. The header is a row above the body that has a name over each numeric column.
4. Without one, the table begins after any titles and comments. If its first row is unlike the
   others, it could be a header all the same, and the caller has to say which it is.
"""

import functools
import itertools
import re
import reprlib
import statistics
from collections import Counter
from collections.abc import Sequence

from lopt.datasets import csv_values
from lopt.datasets.csv_values import MISSING, ROW_NAMES, CSVTable, is_number, parse_either

# Python's parser would read the malformed cell "2"3 as 23. This matches the opening quote of such a
# cell. With that quote removed, the cell is read as 2"3, and is refused as not a number.
_STRAY_QUOTE = re.compile(r'"(?<![^\s,;|]")(?=[+-]?\d[\d.,]*+"[.eE]?\d)')


class _CSVRow:
    """A row of the file, with its columns grouped by what they hold.

    **Attributes:**

    - `filled`: The columns that are not empty.
    - `numbers`: The columns that hold a number.
    - `words`: The columns that hold any other text, except a marker for a missing value.
    - `has_hash`: Whether the first cell is a word that begins with `#`, as a comment does.
    """

    def __init__(self, line: int, cells: list[str]):
        self.line, self.cells, self.width = line, cells, len(cells)
        self.filled = {column for column, cell in enumerate(cells) if cell}
        all_numbers = parse_either(cells)  # For a row of numbers, this saves a call for each cell.
        self.numbers = {column for column in self.filled if all_numbers or is_number(cells[column])}
        self.words = {c for c in self.filled - self.numbers if cells[c].casefold() not in MISSING}
        self.has_hash = cells[0].startswith("#") and 0 in self.words


def find_table(text: str, delimiter: str | None, header: bool | None, skip_lines: int) -> CSVTable:
    """Works out whichever option is `None`, and raises if the file can be read in two ways."""
    text = _STRAY_QUOTE.sub("", text)
    # Excel declares the delimiter in a first line such as "sep=;".
    declared = re.match(r'(?i)"?sep=([^\n"])"?[,;\t]*\n', text)
    if declared:
        delimiter = delimiter or declared[1]
        skip_lines = skip_lines or 1
    delimiter = delimiter or _find_delimiter(text, skip_lines)
    rows = _first_rows(text, delimiter, skip_lines)
    body = _TableBody(rows)

    # Drop what stands above the table, and settle whether `rows` then begins with a header.
    names, heading = [], []
    top = None if header is False else body.find_header(rows)
    if top is not None:
        del rows[: rows.index(top)]
        header = True
    else:
        has_title = body.is_title(rows[0])
        while body.is_title(rows[0]):
            title = rows.pop(0)
            # The header that NumPy writes is a comment, and need not have the rows' delimiter.
            words = re.findall(r"[^\s,;|#]+", " ".join(title.cells))
            if title.has_hash and len(words) == body.width:
                names = words
        top = rows[0]
        if body.has_row_names(text, top, header):
            names = [ROW_NAMES]
            header = top is not body.first
        elif header is not False:
            header = body.is_header(top, header, names, has_title)
            if header:
                names = []

    if header:
        heading = rows.pop(0).cells
        names += [heading[0].lstrip("# ") or heading[0], *heading[1:]]
        # Under a header, a first column without a name is the index that pandas and R write.
        body.filled.discard(0)
    if not rows:
        raise ValueError("It has a header and no rows.")
    names += [""] * body.width
    columns = {column: name for column, name in enumerate(names) if name or column in body.filled}
    return CSVTable(text, delimiter, rows[0].line - 1, heading, columns)


def _first_rows(text: str, delimiter: str, skip_lines: int) -> list[_CSVRow]:
    rows = csv_values.read_rows(text, delimiter, skip_lines)
    return [_CSVRow(*row) for row in itertools.islice(rows, 100)]


def _find_delimiter(text: str, skip_lines: int) -> str:
    @functools.cache
    def numbers_per_row(delimiter: str) -> float:
        try:
            # A number that ends in a comma does not count. Otherwise "1,<tab>2", which is only
            # padded with a tab, would be split at the tab into the numbers "1," and "2".
            return statistics.fmean(
                sum(row.cells[column][-1] != "," for column in row.numbers if row.width > 1)
                for row in _first_rows(text, delimiter, skip_lines)
            )
        except ValueError:
            return 0.0

    # A comma loses any tie, as it may be a decimal mark. Spaces are tried only if all else fails.
    best = max("\t;|,", key=numbers_per_row)
    if numbers_per_row(best):
        return best
    return " " if numbers_per_row(" ") >= 0.5 else ","


class _TableBody:
    """The rows that are taken for data. Any other row is judged by how it compares with them.

    **Attributes:**

    - `counts`: How often each `(column, cell)` occurs in the rows that hold any number.
    - `width`: The most common number of cells in those rows, apart from comments.
    - `rows`, `first`: Those of them that have this width, and the first of these.
    - `labels`: The first cell of each of `rows`.
    - `filled`: The columns in which any of `rows` has something.
    - `numeric`: The columns in which at least half of `rows` have a number.
    """

    def __init__(self, rows: list[_CSVRow]):
        rows = [row for row in rows if row.numbers]
        if not rows:
            raise ValueError(
                "It is empty, or has no rows of numbers near its top. Numbers must have no unit or "
                "symbol, and a long preamble needs `skip_lines`."
            )
        self.counts = Counter(entry for row in rows for entry in enumerate(row.cells))
        # If every row begins with "#", those are labels and not comments.
        rows = [row for row in rows if not row.has_hash] or rows
        self.width = max(statistics.multimode(row.width for row in rows))
        rows = [row for row in rows if row.width == self.width]
        self.rows = rows
        self.first = rows[0]
        self.labels = [row.cells[0] for row in rows]
        self.filled = {column for row in rows for column in row.filled}
        numbers = Counter(column for row in rows for column in row.numbers)
        self.numeric = {column for column in numbers if 2 * numbers[column] >= len(rows)}

    def find_header(self, rows: list[_CSVRow]) -> _CSVRow | None:
        """The first row that names every numeric column, or else the last comment that does."""
        comment = None
        for row in rows:
            if row in self.rows and self.numeric <= row.numbers:
                break
            named = self.numeric if row.cells[0] else self.numeric - {0}
            has_names = named <= row.filled - row.numbers and named & row.words
            # A single word could be a mistyped number. It is taken for one if any cell of the row,
            # such as its class label, also occurs in the data.
            is_typo = len(named) < 2 and self.recurring(row)
            if row.width >= self.width and has_names and not is_typo:
                if not row.has_hash:
                    return row
                if any(row.width <= other.width for other in rows if not other.has_hash):
                    comment = row
        return comment

    def is_title(self, row: _CSVRow) -> bool:
        """Whether a row is a title, which is a single cell of text, or a comment.

        A row of data is not taken for a comment just because it begins with a label like `#ff0000`.
        """
        if row is self.first:
            return False
        if row.has_hash:
            return row.width != self.width or bool(row.words & self.numeric)
        return len(row.filled) == 1 and not row.numbers and self.width > 1

    def has_row_names(self, text: str, top: _CSVRow, header: bool | None) -> bool:
        """Whether the first column holds row names, as in the files that R writes.

        R begins each row with its name in quotes, which is by default its number. That column has
        no heading, so a header has one cell fewer than the rows.
        """
        line = next(csv_values.read_lines(text, self.first.line - 1))
        is_quoted = line.startswith('"') and line.count('"') < 2 * self.width
        if not is_quoted or len(set(self.labels)) < len(self.labels):
            return False
        if top is self.first:
            return not header and all(map(str.isdigit, self.labels))
        is_header = not top.numbers if header is None else header
        return top.width == self.width - 1 and is_header

    def is_header(
        self, top: _CSVRow, header: bool | None, names: list[str], has_title: bool
    ) -> bool:
        """Whether `top` is a header although `find_header` found none. It raises if in doubt.

        `header` is the user's option. `names` are the column names that were found in a comment, if
        any, and `has_title` is whether a title or a comment stood above `top`.
        """
        line = top.line
        if header:
            # A header may lack names at its end, unless that would make inputs of row numbers.
            has_row_numbers = self.labels[:2] == ["1", "2"]
            has_wrong_width = top.width < self.width and (top.numbers or has_row_numbers)
        else:
            has_wrong_width = top.width != self.width and not top.numbers
        if has_wrong_width:
            raise ValueError(
                f"Line {line} has {top.width} names, but the rows have {self.width} cells. Name "
                "each column, and quote cells with commas. If the line is a title, pass "
                f"`skip_lines={line}`. If the first column only names the rows, pass "
                f"`skip_lines={line}, ignore=[0]`."
            )
        difference = self.describe_difference(top)
        if difference and not header:
            raise ValueError(
                f"Line {line}{difference}, so it could be a header. If so, pass `header=True`. If "
                "it is a row of data, pass `header=False`. If it is a comment or a title, pass "
                f"`skip_lines={line}`."
            )
        if header and has_title and top is self.first and not (difference or names):
            raise ValueError(
                f"Line {line} looks like data, but would be the header, as what is above it was "
                f"taken for a title. If it is the header, add `skip_lines={line - 1}`. If it is "
                "data, pass `header=False`."
            )
        return bool(difference or (header and not names))

    def describe_difference(self, top: _CSVRow) -> str:
        """Says how the top row differs from the others, or returns `""` if it does not.

        The text is written to follow "Line 1" in an error message.
        """
        recurring = self.recurring(top)
        unusual = {0} if top.has_hash else top.words & self.numeric
        below = self.rows[1:]
        if top is self.first and below:
            if recurring <= self.numeric and self.begins_with_numbered_names():
                return " is unlike those below"
            # A text column in which every cell below recurs holds classes. There, a top cell that
            # does not recur is unusual.
            unique = (row.filled - self.recurring(row) for row in below)
            unusual |= top.filled.difference(self.numeric, *unique)
        column = next(iter(unusual - recurring), None)
        if column is None:
            return ""
        return f", column {column + 1} is {reprlib.repr(top.cells[column])}, unlike the rest"

    def recurring(self, row: _CSVRow) -> set[int]:
        """The columns in which another row of numbers has the same cell as this row."""
        own_count = 1 if row.numbers else 0  # A row with numbers is itself in `counts`.
        return {
            column for column in row.filled if self.counts[column, row.cells[column]] > own_count
        }

    def begins_with_numbered_names(self) -> bool:
        """Whether the first row's numbers could name the columns, as 0, 1, 2 or some years would.

        They must be distinct whole numbers, and one of these must hold:

        - None of the second row's cells in those columns is a whole number.
        - They count up in equal steps, the second row's do not, and at least one of them does not
            recur in its column.
        """
        columns = sorted(self.first.numbers & self.numeric)
        first, second = ([row.cells[column] for column in columns] for row in self.rows[:2])
        if len(columns) < 2 or len(set(first)) < len(first) or not all(map(str.isdecimal, first)):
            return False
        if not any(cell.lstrip("+-").isdecimal() for cell in second):
            return True
        is_like_data = self.recurring(self.first).issuperset(columns) or _counts_up(second)
        return _counts_up(first) and not is_like_data


def _counts_up(cells: Sequence[str]) -> bool:
    """Whether some numbers rise in equal steps. If there are only two, the step must be 1."""
    steps = {b - a for a, b in itertools.pairwise(parse_either(cells))}
    return steps == {1} or (len(cells) > 2 and len(steps) == 1 and min(steps) > 0)
