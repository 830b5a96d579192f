"""Reads a CSV file's cells as inputs and targets, once `csv_layout.py` has found the table.

Plain numbers go through NumPy. Anything else is read row by row, so that an error can name the line
and the column. A cell that could be read in two ways is refused, and never guessed at.
"""

import array
import contextlib
import csv
import itertools
import re
import reprlib
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from lopt._internal.checks import suggest
from lopt.datasets.file_contents import check_memory

MISSING = {"", "-", "?", "na", "n/a", "nan", "null", "<na>", "#n/a", "#value!", "#div/0!", "#ref!"}
# Spaces of three widths, apostrophes of two shapes and the other decimal mark may group digits.
_GROUPED_DIGITS = re.compile(r"\0[+-]?[1-9]\d?\d?([, \xa0\u202f'\u2019])\d{3}(\1\d{3})*(?!\d)")
_SWAP_MARKS = str.maketrans(".,", ",.")
# Python would take "1_0", "nan" and "inf" for numbers. Given bytes, it takes no other script's.
_SPOIL_NON_NUMBERS = bytes.maketrans(b"_nN", b"???")
ColumnKey = str | int
ROW_NAMES = "(row names)"
_EMPTY = "is empty. Fill it in, delete the row, or leave the column out with `ignore`."
_NO_SUCH_COLUMN = (
    "but the table has no such column. Either a cell with a delimiter in it needs quotes, or other "
    "rows lack a cell."
)
_TWO_READINGS = 'which has two readings. Pass `decimal="."` for {:g}, or `decimal=","` for {:g}.'
_NOT_A_NUMBER = "which is not a number. Use no unit or symbol; the decimal mark is {!r}. {}"
_SUMS_UP = "so the line seems to sum up the others"
_INPUT_ADVICE = (
    "If the column is no input, name it in `target` or `ignore`. If the line is a note or gives "
    "units, delete it."
)
_CLASS_ADVICE = 'If it is a class, pass `kind="classes"`.'
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_TOTAL = re.compile(r"(?i)\W*(grand[\s_]+total|totals?)\W*")
# What pandas and R call an index that they have read from a file.
_INDEX = re.compile(r"(?i)unnamed: 0(\.\d+)*|\.\.\.1|\(?row.?names\)?")
# The signs of money and of shares, which stand before or after a number, and any other unit.
_SYMBOLS = re.compile(r"^[-+(]?[A-Z]{0,2}[$£¥\u20a0-\u20c0] ?|[\s$£¥\u20a0-\u20c0%‰)]{1,3}$")
_UNIT = re.compile(r"[-+]?\d[\d.,]*+(\D+)|([A-Z]{3} )[-+]?\d[\d.,]*")


def read_lines(text: str, skip_lines: int) -> Iterator[str]:
    """The lines, one at a time. `io.StringIO` would copy the text at four bytes a character."""
    return (match[0] for match in itertools.islice(re.finditer(".+\n?|\n", text), skip_lines, None))


def read_rows(text: str, delimiter: str, skip_lines: int) -> Iterator[tuple[int, list[str]]]:
    """The line and the cells of each row that is not blank, without padding or empty last cells."""
    # The parser lets an open quote swallow the rest of the file. Then it swallows this zero too.
    lines = itertools.chain(read_lines(text, skip_lines), "\0")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = skip_lines + 1
    try:
        while (record := next(reader)) != ["\0"]:
            cells = list(map(str.strip, record))
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                if "\0" in cells[-1]:
                    raise csv.Error("it is still open at the end of the file")
                yield line, cells
            line = skip_lines + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"Line {line} has a quote that is not closed, or an overlong cell ({error})."
        ) from None


def _parse(cells: Sequence[str], decimal: str) -> list[float]:
    """The number in each cell, or an empty list if any cell holds something else.

    The cells are joined and rewritten in Python's spelling all at once, which is what makes a row
    fast. No cell may hold a zero byte.
    """
    text = "\0" + "\0".join(cells).replace("\u2212", "-")
    if decimal == ",":
        text = text.translate(_SWAP_MARKS)
    text = _GROUPED_DIGITS.sub(lambda number: number[0].replace(number[1], ""), text)
    try:
        return list(map(float, text[1:].encode().translate(_SPOIL_NON_NUMBERS).split(b"\0")))
    except ValueError:
        return []


def parse_either(cells: Sequence[str]) -> list[float]:
    """As `_parse`, with whichever decimal mark explains the cells."""
    return _parse(cells, ".") or _parse(cells, ",")


def is_number(cell: str) -> bool:
    return bool(parse_either([cell]))


def _fold_name(name: str) -> str:
    """A name without the differences of case, spacing and composition that people do not mean."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def choose_columns(
    names: list[str], target: ColumnKey | None, ignore: Sequence[ColumnKey], has_target: bool
) -> tuple[list[int], int | None]:
    """The indices of the input columns and of the target column, which is by default the last."""
    ignored = {find_name("ignore", column, names) for column in ignore}
    inputs = [i for i, name in enumerate(names) if i not in ignored and not _INDEX.fullmatch(name)]
    chosen = None
    if has_target and inputs:
        chosen = inputs[-1] if target is None else find_name("target", target, names)
        if names[chosen] == ROW_NAMES:
            raise ValueError("`target` is 0, but that column names the rows. The next one is 1.")
    if not (inputs := [index for index in inputs if index != chosen]):
        raise ValueError(
            f"Of its {len(names)} column(s), none is left as an input. Check `delimiter` and "
            '`ignore`, or pass `kind="none"` if there is no target.'
        )
    return inputs, chosen


def find_name(argument: str, wanted: ColumnKey, names: list[str]) -> int:
    """The index of a column or array, given by index or by name. An exact name comes first."""
    if isinstance(wanted, int):
        with contextlib.suppress(IndexError):
            return range(len(names))[wanted]
        raise ValueError(f"`{argument}` is {wanted}, but indices end at {len(names) - 1}.")
    spell = str if wanted in names else _fold_name
    match [index for index, name in enumerate(names) if spell(name) == spell(wanted)]:
        case [index]:
            return index
        case [] if any(names):
            problem = f"is not in the file. {suggest(wanted, names)}"
        case []:
            problem = "is a name, but the columns have no names. Give an index from 0."
        case indices:
            problem = f"fits indices {indices}. Give one of those."
    raise ValueError(f"`{argument}` {wanted!r} {problem}")


class CSVTable(NamedTuple):
    """The text of a CSV file, and where its table is.

    - `skip_lines`: The number of lines before the first row of data.
    - `header`: The cells of the header, which may come up again among the rows.
    - `names`: Each column's name or `""`, by position, without empty columns or an unnamed index.
    """

    text: str
    delimiter: str
    skip_lines: int
    header: list[str]
    names: dict[int, str]

    def read(
        self, inputs: list[int], target: int | None, decimal: str | None, kind: str
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The inputs as numbers, and the target as numbers or as text. Both index `names`."""
        text, positions = self.text, list(self.names)
        check_memory(min(8 * text.count("\n") * len(inputs), 4 * len(text)), "Use fewer examples.")
        inputs = [positions[index] for index in inputs]
        target = None if target is None else positions[target]
        decimal = decimal or self._find_decimal({*inputs, target})
        with contextlib.suppress(ValueError, TypeError):
            # NumPy is several times as fast, but reads nothing but plain numbers.
            source, mark = read_lines(text, self.skip_lines), self.delimiter.strip(" ") or None
            table = np.loadtxt(source, delimiter=mark, comments=None, ndmin=2)
            is_complete = positions == list(range(table.shape[1]))
            if is_complete and decimal == "." and abs(table).max() <= _FLOAT32_MAX:
                return table[:, inputs], None if target is None else table[:, target]
        numbers, lines, labels, first_cell = array.array("d"), [], [], ""
        for line, cells in self._rows():
            row = [cells[column] for column in inputs]
            numbers.extend(self._numbers(row, [line], inputs, decimal, _INPUT_ADVICE))
            lines.append(line)
            first_cell = cells[0]
            labels.append(cells[target or 0])
        if not lines:
            raise ValueError("It has a header and no rows.")
        if target != 0 and _TOTAL.fullmatch(first_cell):
            self._refuse(lines[-1], 0, first_cell, f"{_SUMS_UP}. Delete it.")
        y = None if target is None else self._targets(labels, lines, target, decimal, kind)
        return np.reshape(numbers, (len(lines), -1)), y

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """The rows of data, padded to full width, without comments and repeated headers."""
        width = max(self.names) + 1
        unused = set(range(bool(self.header), width)).difference(self.names)
        for line, cells in read_rows(self.text, self.delimiter, self.skip_lines):
            # A row that equals a header of numbers, such as "0,1,2", is data all the same.
            if cells == self.header and not all(map(is_number, cells)):
                continue
            is_comment = self.delimiter.join(cells[:2])[:2] in ("#", "# ")
            if is_comment and (len(cells) != width or not any(map(is_number, cells))):
                continue
            cells += [""] * (width - len(cells))
            for column in (*unused, *range(width, len(cells))):
                if cells[column]:
                    self._refuse(line, column, cells[column], _NO_SUCH_COLUMN)
            yield line, cells

    def _find_decimal(self, columns: set[int | None]) -> str:
        """The mark of the first number that only one of the two marks can explain."""
        # Between semicolons, 1.234 may well be a thousand. Elsewhere only 1,234 is in doubt.
        doubtful, doubt = "[.,]" if self.delimiter == ";" else ",", None
        if not re.search('"' if self.delimiter == "," else doubtful, self.text):
            return "."
        for line, cells in self._rows():
            for column, cell in enumerate(cells):
                if ("." in cell or "," in cell) and column in columns:
                    match _parse([cell], "."), _parse([cell], ","):
                        case [_], []:
                            return "."
                        case [], [_]:
                            return ","
                        case [point], [comma] if not doubt and re.search(doubtful, cell):
                            doubt = line, column, cell, _TWO_READINGS.format(point, comma)
        return self._refuse(*doubt) if doubt else "."

    def _numbers(
        self, cells: list[str], lines: list[int], columns: list[int], decimal: str, advice: str
    ) -> list[float]:
        """The numbers in the cells of a row or of a column, which `lines` and `columns` locate."""
        numbers = _parse(cells, decimal)
        if not numbers or max(map(abs, numbers)) > _FLOAT32_MAX:
            for cell, place in zip(cells, itertools.product(lines, columns), strict=True):
                if not (number := _parse([cell], decimal)):
                    self._refuse(*place, cell, _NOT_A_NUMBER.format(decimal, advice))
                if abs(number[0]) > _FLOAT32_MAX:
                    self._refuse(*place, cell, "which is too large for a float32.")
        return numbers

    def _targets(
        self, cells: list[str], lines: list[int], column: int, decimal: str, kind: str
    ) -> np.ndarray:
        """The target column as numbers if it holds amounts, and otherwise as tidied labels."""
        is_open = kind in ("auto", "guess")
        if kind == "values" or _parse(cells, decimal) or (is_open and _are_amounts(cells)):
            return np.array(self._numbers(cells, lines, [column], decimal, _CLASS_ADVICE))
        labels, spellings = {}, {}
        for line, cell in zip(lines, cells, strict=True):
            if cell in labels:
                continue
            if not cell or "\n" in cell:
                self._refuse(line, column, cell, "which has several lines. Is a quote left open?")
            labels[cell] = label = " ".join(unicodedata.normalize("NFC", cell).split())
            if is_open and (slip := _describe_slip(label, spellings, line == lines[-1])):
                self._refuse(line, column, cell, f"{slip}. Correct it. {_CLASS_ADVICE}")
        return np.array([labels[cell] for cell in cells], np.dtypes.StringDType())

    def _refuse(self, line: int, column: int, cell: str, problem: str) -> NoReturn:
        """Raises about a cell. An empty one has a message of its own, whatever the `problem`."""
        name = f" ({reprlib.repr(name)})" if (name := self.names.get(column)) else ""
        problem = f"is {reprlib.repr(cell)}, {problem}" if cell else _EMPTY
        raise ValueError(f"Line {line}, column {column + 1}{name} {problem}")


def _are_amounts(cells: list[str]) -> bool:
    """Whether cells are mostly such as `7`, `$12` or `40%`, or many share a unit such as `kg`."""
    counts, half = Counter(cells), len(cells) / 2
    amounts = sum(counts[cell] for cell in counts if is_number(_SYMBOLS.sub("", cell)))
    units = Counter(match.groups() for match in map(_UNIT.fullmatch, counts) if match)
    share_a_unit = max(units.values(), default=0) > max(5, len(counts) / 2)
    # Dates, and amounts in any other spelling, have digits and seldom repeat.
    with_digits = sum(any(map(str.isdigit, cell)) for cell in counts)
    return amounts >= half or share_a_unit or with_digits > max(5, half)


def _describe_slip(label: str, spellings: dict[str, str], is_last: bool) -> str:
    """Why a new label is more likely a slip than a class, if it is. It is added to `spellings`."""
    if label.casefold() in MISSING:
        return "which marks a missing value"
    if is_number(label):
        return "a number among names"
    if is_last and _TOTAL.fullmatch(label):
        return _SUMS_UP
    earlier = spellings.setdefault(_fold_name(label).strip(" .,;:*'\"\u200b\ufeff"), label)
    return f"but an earlier line has {reprlib.repr(earlier)}" if earlier != label else ""
