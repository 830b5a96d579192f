"""Reading a CSV file's cells as inputs and targets. An error names the line and the column."""

import array
import contextlib
import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from lopt.checks import suggest
from lopt.datasets.layout import Layout, Row, check_quotes, fold, is_missing, read_lines, read_rows
from lopt.datasets.numerals import is_number, parse, parse_all
from lopt.datasets.reading import check_memory

_EMPTY = "is empty. Fill it in, or delete the row."
_LARGEST = float(np.finfo(np.float32).max)
_SUMMARIES = {"total", "totals", "grand total", "sum", "mean", "average"}


def choose_columns(
    names: Sequence[str], target: str | int | None, ignore: Sequence[str | int], has_target: bool
) -> tuple[list[int], int | None]:
    """The indices of the input columns and of the target column, which is by default the last."""
    ignored = {find_name("ignore", column, names) for column in ignore}
    kept = [index for index in range(len(names)) if index not in ignored]
    chosen = None
    if has_target and kept:
        chosen = kept[-1] if target is None else find_name("target", target, names)
    if not (inputs := [index for index in kept if index != chosen]):
        raise ValueError(
            f"Of its {len(names)} column(s), none is left as an input. Check `delimiter` and "
            '`ignore`, or pass `kind="none"` if there is no target.'
        )
    return inputs, chosen


def find_name(argument: str, wanted: str | int, names: Sequence[str]) -> int:
    """The index of a column or array, given by index or by name. An exact name comes first."""
    if isinstance(wanted, int):
        if not -len(names) <= wanted < len(names):
            raise ValueError(f"`{argument}` is {wanted}, but indices end at {len(names) - 1}.")
        return wanted % len(names)
    matches = [index for index, name in enumerate(names) if name == wanted]
    matches = matches or [index for index, name in enumerate(names) if fold(name) == fold(wanted)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise ValueError(f"`{argument}` {wanted!r} fits indices {matches}. Give one of those.")
    if not any(names):
        raise ValueError(
            f"`{argument}` is {wanted!r}, but the columns have no names. Give an index from 0."
        )
    raise ValueError(f"`{argument}` {wanted!r} is not in the file. {suggest(wanted, names)}")


@dataclass(frozen=True)
class Table:
    """The text of a CSV file, and where its table is."""

    text: str
    layout: Layout

    @property
    def names(self) -> list[str]:
        """The name of each column, or `""`."""
        header = self.layout.header
        return [header.cell(column) if header else "" for column in self.layout.columns]

    def read(
        self, inputs: list[int], target: int | None, decimal: str | None, kind: str
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The inputs as numbers, and the target as numbers or as text."""
        columns = [self.layout.columns[index] for index in inputs]
        last = None if target is None else self.layout.columns[target]
        rows = 1 + max(self.text.count("\n"), self.text.count("\r"))
        check_memory(8 * min(rows * len(columns), len(self.text) // 2), "Use fewer examples.")
        check_quotes(self.text, self.layout)
        decimal = decimal or self._find_decimal(columns if last is None else [*columns, last])
        if decimal == "." and (plain := self._read_plain()) is not None:
            return plain[:, inputs], None if target is None else plain[:, target]
        numbers, cells, lines = array.array("d"), [], []
        for row in self._rows():
            numbers.extend(self._numbers(row, columns, decimal))
            if last is not None:
                cells.append(row.cells[last])
                lines.append(row.line)
        if not numbers:
            raise ValueError("It has a header and no rows.")
        x = np.frombuffer(numbers).reshape(-1, len(columns))
        return x, None if last is None else self._targets(cells, lines, last, decimal, kind)

    def _read_plain(self) -> np.ndarray | None:
        """The table, read much faster by NumPy, if it is nothing but rows of plain numbers."""
        delimiter, _, columns, skip_lines = self.layout
        start = sum(map(len, itertools.islice(read_lines(self.text, 0), skip_lines)))
        if re.compile(rf"[^0-9eE+.\-\r\n{re.escape(delimiter)}]").search(self.text, start):
            return None
        with contextlib.suppress(ValueError, TypeError):
            table = np.loadtxt(read_lines(self.text, skip_lines), delimiter=delimiter, ndmin=2)
            fits = table.min() >= -_LARGEST and table.max() <= _LARGEST
            if fits and columns == list(range(table.shape[1])):
                return table
        return None

    def _rows(self) -> Iterator[Row]:
        """The rows of data, each as wide as the table. Comments and repeated headers are not."""
        delimiter, header, columns, skip_lines = self.layout
        width = columns[-1] + 1
        unused = set(range(1 if header else 0, width)).difference(columns)
        # A row that equals a header of numbers, such as "0,1,2", is data all the same.
        names = header.cells if header and not all(map(is_number, header.cells)) else None
        for row in read_rows(self.text, delimiter, skip_lines):
            if row.cells == names:
                continue
            if len(row.cells) != width and row.cells[0].startswith("# "):
                continue
            if len(row.cells) > width:
                raise ValueError(
                    f"Line {row.line} has {len(row.cells)} cells, but the table has {width}. "
                    f"Either a {delimiter!r} inside a cell needs quotes, or other rows lack a cell."
                )
            row.cells.extend([""] * (width - len(row.cells)))
            for column in unused:
                if row.cells[column]:
                    self._refuse(row.line, column, "has a value, but the cells above it are empty.")
            yield row

    def _find_decimal(self, columns: list[int]) -> str:
        """The mark of the first number that only one of the two marks can explain."""
        if self.layout.delimiter == "," and '"' not in self.text:
            return "."
        # Between semicolons, 1.234 may well be a thousand. Elsewhere only 1,234 is in doubt.
        doubtful_marks, doubt = ".," if self.layout.delimiter == ";" else ",", None
        for row in self._rows():
            joined = "".join(row.cells)
            if "." not in joined and "," not in joined:
                continue
            for column in columns:
                cell = row.cells[column]
                by_point, by_comma = parse(cell, "."), parse(cell, ",")
                if (by_point is None) != (by_comma is None):
                    return "." if by_comma is None else ","
                if not doubt and by_point != by_comma and any(m in cell for m in doubtful_marks):
                    readings = f"is {cell!r}, which could be {by_point:g} or {by_comma:g}."
                    doubt = row.line, column, f'{readings} Pass `decimal="."` or `decimal=","`.'
        if doubt:
            self._refuse(*doubt)
        return "."

    def _numbers(self, row: Row, columns: list[int], decimal: str) -> list[float]:
        numbers = parse_all([row.cells[column] for column in columns], decimal)
        if numbers is None or max(numbers) > _LARGEST or min(numbers) < -_LARGEST:
            advice = "Correct it, or name the column in `target` or `ignore`."
            if not any(map(is_number, row.cells)):
                advice = "If the line is a note or gives units, delete it."
            if row.line == self.layout.skip_lines + 1 and not self.layout.header:
                advice += " If the line is no row of data, pass `header=True` or `skip_lines`."
            return [self._number(row.line, c, row.cells[c], decimal, advice) for c in columns]
        return numbers

    def _number(self, line: int, column: int, cell: str, decimal: str, advice: str) -> float:
        number = parse(cell, decimal)
        if not cell:
            self._refuse(line, column, _EMPTY)
        if number is None and is_number(cell):
            self._refuse(line, column, f"is {_show(cell)}, but the decimal mark is {decimal!r}.")
        if number is None:
            self._refuse(line, column, f"is {_show(cell)}, which is not a number. {advice}")
        if abs(number) > _LARGEST:
            self._refuse(line, column, f"is {_show(cell)}, which is too large for a float32.")
        return number

    def _targets(
        self, cells: list[str], lines: list[int], column: int, decimal: str, kind: str
    ) -> np.ndarray:
        first_lines: dict[str, int] = {}
        for cell, line in zip(cells, lines, strict=True):
            first_lines.setdefault(cell, line)
        numeric = {cell for cell in first_lines if is_number(cell)}
        if kind == "auto":
            # Quantities with units, such as "$12.50", have digits and seldom repeat.
            with_digits = sum(any(map(str.isdigit, cell)) for cell in first_lines)
            has_units = with_digits > max(5, len(cells) / 2)
            as_numbers = has_units or 2 * sum(cell in numeric for cell in cells) >= len(cells)
        else:
            as_numbers = kind == "values" or len(numeric) == len(first_lines)
        if as_numbers:
            advice = 'Correct it or, if it is the name of a class, pass `kind="classes"`.'
            numbers = {
                c: self._number(n, column, c, decimal, advice) for c, n in first_lines.items()
            }
            return np.array([numbers[cell] for cell in cells])
        labels = {cell: self._label(line, column, cell) for cell, line in first_lines.items()}
        if kind == "auto":
            self._check_labels({labels[c]: n for c, n in first_lines.items()}, column, lines[-1])
        return np.array([labels[cell] for cell in cells], np.dtypes.StringDType())

    def _label(self, line: int, column: int, cell: str) -> str:
        if not cell:
            self._refuse(line, column, _EMPTY)
        if "\n" in cell or "\r" in cell:
            self._refuse(line, column, "runs over several lines. Is a quote left open?")
        return " ".join(unicodedata.normalize("NFC", cell).split())

    def _check_labels(self, first_lines: dict[str, int], column: int, last_line: int) -> None:
        """Refuses a label that is more likely a slip than a class of its own."""
        spellings: dict[str, str] = {}
        for label, line in first_lines.items():
            plain = fold(label).strip(" .,;:*'\"\u200b\ufeff")
            if is_missing(label):
                doubt = "which marks a missing value"
            elif is_number(label):
                doubt = "a number among names"
            elif spellings.setdefault(plain, label) != label:
                doubt = f"but an earlier line has {_show(spellings[plain])}"
            elif line == last_line and plain in _SUMMARIES:
                doubt = "so the line seems to sum up the others"
            else:
                continue
            advice = 'Correct it, or pass `kind="classes"` to keep it as a class.'
            self._refuse(line, column, f"is {_show(label)}, {doubt}. {advice}")

    def _refuse(self, line: int, column: int, problem: str) -> NoReturn:
        name = self.layout.header and self.layout.header.cell(column)
        place = f"Line {line}, column {column + 1}" + (f" ({_show(name)})" if name else "")
        raise ValueError(f"{place} {problem}")


def _show(cell: str) -> str:
    return repr(cell if len(cell) <= 40 else cell[:37] + "...")
