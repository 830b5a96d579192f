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
# Matches a number with thousands separators, at the start of a cell in `_parse`'s joined text. The
# separator is a comma, one of three kinds of space, or one of two kinds of apostrophe.
_GROUPED_DIGITS = re.compile(r"\0[+-]?[1-9]\d?\d?([, \xa0\u202f'\u2019])\d{3}(\1\d{3})*(?!\d)")
_SWAP_MARKS = str.maketrans(".,", ",.")
# `float` would accept "1_0", "nan" and "inf", so this replaces a character of each. It works on
# bytes, because `float` would also accept the digits of other scripts in a string.
_SPOIL_NON_NUMBERS = bytes.maketrans(b"_nN", b"???")
ColumnKey = str | int
ROW_NAMES = "(row names)"

# Parts of error messages.
_EMPTY = "is empty. Fill it in, delete the row, or leave the column out with `ignore`."
_NO_SUCH_COLUMN = (
    "but the table has no such column. Either a cell with a delimiter in it needs quotes, or other "
    "rows lack a cell."
)
_AMBIGUOUS_NUMBER = (
    'which has two readings. Pass `decimal="."` for {:g}, or `decimal=","` for {:g}.'
)
_NOT_A_NUMBER = "which is not a number. Use no unit or symbol; the decimal mark is {!r}. {}"
_IS_TOTAL_ROW = "so the line seems to sum up the others"
_INPUT_ADVICE = (
    "If the column is no input, name it in `target` or `ignore`. If the line is a note or gives "
    "units, delete it."
)
_CLASS_ADVICE = 'If it is a class, pass `kind="classes"`.'

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_TOTAL = re.compile(r"(?i)\W*(grand[\s_]+total|totals?)\W*")
# What pandas and R call an index that they have read from a file.
_INDEX = re.compile(r"(?i)unnamed: 0(\.\d+)*|\.\.\.1|\(?row.?names\)?")
# A currency symbol before a number, or a currency or percent sign after it.
_SYMBOLS = re.compile(r"^[-+(]?[A-Z]{0,2}[$£¥\u20a0-\u20c0] ?|[\s$£¥\u20a0-\u20c0%‰)]{1,3}$")
# A number with any unit after it, as in "12 kg", or with a currency code before it, as in "USD 12".
_UNIT = re.compile(r"[-+]?\d[\d.,]*+(\D+)|([A-Z]{3} )[-+]?\d[\d.,]*")


def read_lines(text: str, skip_lines: int) -> Iterator[str]:
    """The lines, one at a time. `io.StringIO` would copy the text at four bytes a character."""
    matches = re.finditer(".+\n?|\n", text)
    return (match[0] for match in itertools.islice(matches, skip_lines, None))


def read_rows(text: str, delimiter: str, skip_lines: int) -> Iterator[tuple[int, list[str]]]:
    """Yields the line number and the cells of each row that is not blank.

    The cells are stripped of white space, and empty cells at the end of a row are dropped.
    """
    # After an unclosed quote, the parser silently reads the rest of the file as one cell. So a zero
    # byte is added as a last line: if it turns up inside a cell, a quote was left open.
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
        encoded = text[1:].encode().translate(_SPOIL_NON_NUMBERS)
        return list(map(float, encoded.split(b"\0")))
    except ValueError:
        return []


def parse_either(cells: Sequence[str]) -> list[float]:
    """As `_parse`, with whichever decimal mark explains the cells."""
    return _parse(cells, ".") or _parse(cells, ",")


def is_number(cell: str) -> bool:
    return bool(parse_either([cell]))


def _normalise_name(name: str) -> str:
    """Normalises a name's case, spaces, underscores and Unicode form, for loose comparison."""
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
    inputs = [index for index in inputs if index != chosen]
    if not inputs:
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
    normalise = str if wanted in names else _normalise_name
    matches = [index for index, name in enumerate(names) if normalise(name) == normalise(wanted)]
    match matches:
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
        """Reads the input columns as numbers, and the target column as numbers or as text.

        `inputs` and `target` count the entries of `names`, and not the columns of the file.
        """
        text = self.text
        positions = list(self.names)
        check_memory(min(8 * text.count("\n") * len(inputs), 4 * len(text)), "Use fewer examples.")
        inputs = [positions[index] for index in inputs]
        target = None if target is None else positions[target]
        decimal = decimal or self._find_decimal({*inputs, target})
        with contextlib.suppress(ValueError, TypeError):
            # NumPy is several times as fast, but reads nothing but plain numbers.
            source = read_lines(text, self.skip_lines)
            delimiter = self.delimiter.strip(" ") or None  # `None` splits at any white space.
            table = np.loadtxt(source, delimiter=delimiter, comments=None, ndmin=2)
            is_complete = positions == list(range(table.shape[1]))
            if is_complete and decimal == "." and abs(table).max() <= _FLOAT32_MAX:
                return table[:, inputs], None if target is None else table[:, target]
        numbers = array.array("d")
        lines, labels = [], []
        first_cell = ""
        for line, cells in self._rows():
            row = [cells[column] for column in inputs]
            numbers.extend(self._numbers(row, [line], inputs, decimal, _INPUT_ADVICE))
            lines.append(line)
            first_cell = cells[0]
            labels.append(cells[target or 0])
        if not lines:
            raise ValueError("It has a header and no rows.")
        if target != 0 and _TOTAL.fullmatch(first_cell):
            self._refuse(lines[-1], 0, first_cell, f"{_IS_TOTAL_ROW}. Delete it.")
        y = None if target is None else self._targets(labels, lines, target, decimal, kind)
        return np.reshape(numbers, (len(lines), -1)), y

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """The rows of data, padded to full width, without comments and repeated headers."""
        width = max(self.names) + 1
        # Columns that are not in `names` must be empty, except an unnamed index under a header.
        first_checked = 1 if self.header else 0
        unused = set(range(first_checked, width)).difference(self.names)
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
        """Finds the decimal mark from the first cell that is a number with only one of the two.

        If there is no such cell, it raises about the first ambiguous one, or else returns `"."`.
        """
        # In a file with semicolons, both 1.234 and 1,234 are ambiguous. Elsewhere only 1,234 is.
        ambiguous_marks = "[.,]" if self.delimiter == ";" else ","
        # If the delimiter is a comma, a number can have a comma only inside quotes.
        sign_of_ambiguity = '"' if self.delimiter == "," else ambiguous_marks
        if not re.search(sign_of_ambiguity, self.text):
            return "."
        ambiguity = None
        for line, cells in self._rows():
            for column, cell in enumerate(cells):
                if ("." in cell or "," in cell) and column in columns:
                    match _parse([cell], "."), _parse([cell], ","):
                        case [_], []:
                            return "."
                        case [], [_]:
                            return ","
                        case [point], [comma] if not ambiguity and re.search(ambiguous_marks, cell):
                            ambiguity = line, column, cell, _AMBIGUOUS_NUMBER.format(point, comma)
        return self._refuse(*ambiguity) if ambiguity else "."

    def _numbers(
        self, cells: list[str], lines: list[int], columns: list[int], decimal: str, advice: str
    ) -> list[float]:
        """Parses the cells of one row or of one column, and raises about the first bad one.

        `lines` and `columns` say where the cells are, so one of the two has a single entry.
        """
        numbers = _parse(cells, decimal)
        if not numbers or max(map(abs, numbers)) > _FLOAT32_MAX:
            for cell, place in zip(cells, itertools.product(lines, columns), strict=True):
                number = _parse([cell], decimal)
                if not number:
                    self._refuse(*place, cell, _NOT_A_NUMBER.format(decimal, advice))
                if abs(number[0]) > _FLOAT32_MAX:
                    self._refuse(*place, cell, "which is too large for a float32.")
        return numbers

    def _targets(
        self, cells: list[str], lines: list[int], column: int, decimal: str, kind: str
    ) -> np.ndarray:
        """The target column as numbers if it holds amounts, and otherwise as tidied labels."""
        infers_kind = kind in ("auto", "guess")
        if kind == "values" or _parse(cells, decimal) or (infers_kind and _are_amounts(cells)):
            return np.array(self._numbers(cells, lines, [column], decimal, _CLASS_ADVICE))
        labels, spellings = {}, {}
        for line, cell in zip(lines, cells, strict=True):
            if cell in labels:
                continue
            if not cell or "\n" in cell:
                self._refuse(line, column, cell, "which has several lines. Is a quote left open?")
            label = " ".join(unicodedata.normalize("NFC", cell).split())
            labels[cell] = label
            if infers_kind:
                mistake = _describe_mistake(label, spellings, is_last=line == lines[-1])
                if mistake:
                    self._refuse(line, column, cell, f"{mistake}. Correct it. {_CLASS_ADVICE}")
        return np.array([labels[cell] for cell in cells], np.dtypes.StringDType())

    def _refuse(self, line: int, column: int, cell: str, problem: str) -> NoReturn:
        """Raises about a cell. An empty one has a message of its own, whatever the `problem`."""
        heading = self.names.get(column)
        name = f" ({reprlib.repr(heading)})" if heading else ""
        problem = f"is {reprlib.repr(cell)}, {problem}" if cell else _EMPTY
        raise ValueError(f"Line {line}, column {column + 1}{name} {problem}")


def _are_amounts(cells: list[str]) -> bool:
    """Whether a column seems to hold amounts, and not the names of classes.

    It does if at least half of its cells are like `7`, `$12` or `40%`, if many share a unit such as
    `kg`, or if many distinct cells have digits.
    """
    counts = Counter(cells)
    half = len(cells) / 2
    amounts = sum(counts[cell] for cell in counts if is_number(_SYMBOLS.sub("", cell)))
    units = Counter(match.groups() for match in map(_UNIT.fullmatch, counts) if match)
    share_a_unit = max(units.values(), default=0) > max(5, len(counts) / 2)
    # Dates, and amounts in any other spelling, have digits and seldom repeat.
    with_digits = sum(any(map(str.isdigit, cell)) for cell in counts)
    return amounts >= half or share_a_unit or with_digits > max(5, half)


def _describe_mistake(label: str, spellings: dict[str, str], is_last: bool) -> str:
    """Says why a new label is more likely a mistake than a class, or returns `""` if it is not.

    `spellings` maps each normalised label to its first spelling, and this adds `label` to it.
    `is_last` is whether the label is on the last row.
    """
    if label.casefold() in MISSING:
        return "which marks a missing value"
    if is_number(label):
        return "a number among names"
    if is_last and _TOTAL.fullmatch(label):
        return _IS_TOTAL_ROW
    normalised = _normalise_name(label).strip(" .,;:*'\"\u200b\ufeff")
    earlier = spellings.setdefault(normalised, label)
    return f"but an earlier line has {reprlib.repr(earlier)}" if earlier != label else ""
