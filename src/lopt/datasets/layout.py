"""Finding the table in a CSV file: its delimiter, its header, and the line where its rows begin."""

import csv
import itertools
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from lopt.datasets.numerals import is_number

# In order of preference. A comma comes late because it may be a decimal mark.
_DELIMITERS = ("\t", ";", "|", ",")
_SAMPLE_ROWS = 100
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_END = "\0"
_MISSING = {"", "-", "?", "na", "n/a", "nan", "null", "<na>", "#n/a", "#value!", "#div/0!", "#ref!"}


class Row(NamedTuple):
    """A record that is not blank. Cells have no padding, and empty ones at the end are dropped."""

    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Layout(NamedTuple):
    """Where a file's table is.

    - `columns`: The positions of its columns. Empty ones, and an unnamed index, are left out.
    - `skip_lines`: The number of lines before its first row of data.
    """

    delimiter: str
    header: Row | None
    columns: list[int]
    skip_lines: int


def read_lines(text: str, skip_lines: int) -> Iterator[str]:
    """The lines, one at a time, whichever of the three ways they end."""
    return (match[0] for match in itertools.islice(_LINE.finditer(text), skip_lines, None))


def read_rows(text: str, delimiter: str, skip_lines: int) -> Iterator[Row]:
    lines = read_lines(text, skip_lines)
    # The parser lets an open quote swallow the rest of the file. Then it swallows `_END` too.
    reader = csv.reader(itertools.chain(lines, [_END]), delimiter=delimiter, skipinitialspace=True)
    line = skip_lines + 1
    try:
        for record in reader:
            if record == [_END]:
                return
            if record and record[-1].endswith(_END):
                raise csv.Error("it is still open at the end of the file")
            cells = list(map(str.strip, record))
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(line, cells)
            line = skip_lines + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"Line {line} has a quote that is not closed, or an overlong cell ({error})."
        ) from None


def find_layout(text: str, delimiter: str | None, header: bool | None, skip_lines: int) -> Layout:
    if not text or text.isspace():
        raise ValueError("It is empty.")
    if declared := re.match(r'"?sep=([^\r\n"])"?[,;\t]*[\r\n]', text, re.IGNORECASE):
        delimiter, skip_lines = delimiter or declared[1], max(skip_lines, 1)
    delimiter = delimiter or _find_delimiter(text, skip_lines)
    rows = _sample(text, delimiter, skip_lines)
    body = [row for row in rows if _has_number(row) and not _is_comment(row)]
    if not body:
        where = f" in its first {rows[-1].line} lines" if len(rows) == _SAMPLE_ROWS else ""
        raise ValueError(f"It has no rows of numbers{where}.")
    width = _usual_width(body)
    body = [row for row in body if len(row.cells) == width]
    numeric = [c for c in range(width) if 2 * sum(is_number(r.cell(c)) for r in body) >= len(body)]
    names = None if header is False else _find_header(rows, body, numeric)
    if names is None:
        first = next(row for row in rows if row in body or not _is_title(row, width))
        if header is None:
            _check_is_data(first, body, numeric)
        names = first if header else None
    else:
        first = names
    rows = [row for row in rows if row.line > first.line or (row is first and names is None)]
    if not rows:
        raise ValueError("It has a header and no rows.")
    return Layout(delimiter, names, _find_columns(names, rows, width), rows[0].line - 1)


def check_quotes(text: str, layout: Layout) -> None:
    """Refuses a cell such as `"2"3`, which the parser would read as 23."""
    if '"' not in text:
        return
    glued = re.compile(rf'(?:^|{re.escape(layout.delimiter)}) *("[+-]?\d[\d.,]*"[.eE]?\d)')
    for number, line in enumerate(read_lines(text, layout.skip_lines), layout.skip_lines + 1):
        if match := glued.search(line):
            raise ValueError(f"Line {number} has a quote inside a number: {match[1][-40:]}.")


def is_missing(cell: str) -> bool:
    """Whether a cell is empty, or says that its value is unknown."""
    return cell.casefold() in _MISSING


def fold(name: str) -> str:
    """A name without the differences of case, spacing and composition that people do not mean."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def _sample(text: str, delimiter: str, skip_lines: int) -> list[Row]:
    return list(itertools.islice(read_rows(text, delimiter, skip_lines), _SAMPLE_ROWS))


def _find_delimiter(text: str, skip_lines: int) -> str:
    """The delimiter that cuts the most numbers out of a usual row. Spaces are the last resort."""

    def numbers_per_row(delimiter: str) -> float:
        try:
            rows = _sample(text, delimiter, skip_lines)
        except ValueError:
            return 0.0
        # Padding with tabs would otherwise turn "1,<tab>2" into the numbers "1," and "2".
        counts = [
            sum(is_number(cell) and cell[-1] != "," for cell in row.cells)
            for row in rows
            if len(row.cells) > 1
        ]
        return sum(counts) / len(rows) if rows else 0.0

    scores = {delimiter: numbers_per_row(delimiter) for delimiter in _DELIMITERS}
    best = max(scores, key=scores.__getitem__)
    return best if scores[best] else " " if numbers_per_row(" ") >= 0.5 else ","


def _usual_width(rows: list[Row]) -> int:
    return max(statistics.multimode(len(row.cells) for row in rows))


def _has_number(row: Row) -> bool:
    return any(map(is_number, row.cells))


def _is_comment(row: Row) -> bool:
    return row.cells[0].startswith("#") and not is_missing(row.cells[0])


def _is_title(row: Row, width: int) -> bool:
    lone_text = sum(map(bool, row.cells)) == 1 and not _has_number(row)
    return _is_comment(row) or (lone_text and width > 1)


def _find_header(rows: list[Row], body: list[Row], numeric: list[int]) -> Row | None:
    """The first row, above any data, that has a name over each column of numbers."""
    width, candidates = len(body[0].cells), []
    seen = {entry for row in body for entry in enumerate(row.cells) if entry[1]}
    for row in rows:
        if row in body and all(is_number(row.cell(column)) for column in numeric):
            break
        # The index that pandas and R write has no name.
        named = [row.cell(column) for column in numeric if column or row.cell(0)]
        has_names = not any(is_number(cell) or not cell for cell in named)
        # A single word could be a mistyped number. It is one if the row's label comes up again.
        has_label = len(named) < 2 and not seen.isdisjoint(enumerate(row.cells))
        is_data = has_label or all(map(is_missing, named or row.cells))
        if len(row.cells) >= width and has_names and not is_data:
            candidates.append(row)
    plain = [row for row in candidates if not _is_comment(row)]
    if plain or not candidates:
        return plain[0] if plain else None
    # NumPy writes its header as a comment.
    line, (first, *rest) = candidates[-1]
    return Row(line, [first.lstrip("# ") or first, *rest])


def _check_is_data(first: Row, body: list[Row], numeric: list[int]) -> None:
    """Refuses a first row that may just as well be a header with numbers for names."""
    width, others = len(body[0].cells), [row for row in body if row is not first]
    if len(first.cells) != width and not _has_number(first):
        raise ValueError(
            f"Line {first.line} has {len(first.cells)} names, but the rows have {width} cells. "
            "Commas inside a cell need quotes. If the line is a title, pass `skip_lines`."
        )
    numbers = [first.cell(column) for column in numeric if first.cell(column)]
    counts_up = len(numbers) > 2 and numbers == [str(n) for n in range(len(numbers))]
    lone_label = False
    for column in set(range(width)).difference(numeric):
        seen = Counter(row.cell(column) for row in others)
        label = first.cell(column)
        lone_label |= label not in seen and min(seen.values(), default=0) > 1
    if first in body and (counts_up or lone_label):
        raise ValueError(
            f"Line {first.line} could be a header or a row of data. Pass `header=True` or "
            "`header=False`."
        )


def _find_columns(header: Row | None, rows: list[Row], width: int) -> list[int]:
    if header is None:
        return [column for column in range(width) if any(row.cell(column) for row in rows)]
    return [
        column
        for column in range(max(width, len(header.cells)))
        if header.cell(column) or (column > 0 and any(row.cell(column) for row in rows))
    ]
