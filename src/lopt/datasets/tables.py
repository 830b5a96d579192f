"""Reading a CSV file's cells as inputs and targets. An error names the line and the column."""

import array
import contextlib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from lopt._internal.checks import suggest
from lopt.datasets.cells import Row, fold, is_missing, is_number, parse, read_lines, read_rows, show
from lopt.datasets.layout import ROW_NAMES, Layout
from lopt.datasets.reading import check_memory

_EMPTY = "is empty. Fill it in, delete the row, or leave the column out with `ignore`."
_TOO_LARGE = "which is too large for a float32."
_PLAIN = "Write a number with no unit or symbol"
_LARGEST = float(np.finfo(np.float32).max)
_SUMMARIES = {"total", "totals", "grand total", "sum", "mean", "average"}
# What pandas and R call an index that they have read from a file.
_INDEX = re.compile(r"(?i)unnamed: 0(\.\d+)*|\.\.\.1|\(?row.?names\)?")
_SYMBOLS = re.compile(r"^[-+(]?[A-Z]{0,2}[$£¥\u20a0-\u20c0] ?|[\s$£¥\u20a0-\u20c0%‰)]{1,3}$")
_UNIT = re.compile(r"[-+]?\d[\d.,]*+(\D+)|([A-Z]{3} )[-+]?\d[\d.,]*")


def choose_columns(
    names: Sequence[str], target: str | int | None, ignore: Sequence[str | int], has_target: bool
) -> tuple[list[int], int | None]:
    """The indices of the input columns and of the target column, which is by default the last."""
    ignored = {find_name("ignore", column, names) for column in ignore}
    kept = [i for i, name in enumerate(names) if i not in ignored and not _INDEX.fullmatch(name)]
    last = kept[-1] if has_target and kept else None
    chosen = last if last is None or target is None else find_name("target", target, names)
    if chosen == 0 and names[0] == ROW_NAMES:
        raise ValueError("`target` is 0, but that column names the rows. The next one is 1.")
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


class Table(NamedTuple):
    """The text of a CSV file, and where its table is."""

    text: str
    layout: Layout

    def read(
        self, inputs: list[int], target: int | None, decimal: str | None, kind: str
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The inputs as numbers, and the target as numbers or as text."""
        positions = list(self.layout.names)
        columns = [positions[index] for index in inputs]
        last = [] if target is None else [positions[target]]
        size = min((1 + self.text.count("\n")) * len(columns), len(self.text) // 2)
        check_memory(8 * size, "Use fewer examples.")
        # The parser would read the cell "2"3 as 23.
        if glued := re.search(r'"(?<![^\s,;|]")[+-]?\d[\d.,]*+"[.eE]?\d', self.text):
            line = 1 + self.text.count("\n", 0, glued.start())
            raise ValueError(f"Line {line} has a quote inside a number: {glued[0][-40:]}.")
        decimal = decimal or self._find_decimal(columns + last)
        with contextlib.suppress(ValueError, TypeError):
            # NumPy is much the fastest on a table of nothing but plain numbers.
            source, mark = read_lines(self.text, self.layout.skip_lines), self.layout.delimiter
            table = np.loadtxt(source, delimiter=mark.strip(" ") or None, comments=None, ndmin=2)
            fits = table.min() >= -_LARGEST and table.max() <= _LARGEST
            if fits and decimal == "." and positions == list(range(table.shape[1])):
                return table[:, inputs], None if target is None else table[:, target]
        numbers, lines = array.array("d"), array.array("q")
        texts = {column: [] for column in (0, *last) if column not in columns}
        for row in self._rows():
            numbers.extend(self._numbers(row, columns, decimal))
            lines.append(row.line)
            for column, cells in texts.items():
                cells.append(row.cells[column])
        if not lines:
            raise ValueError("It has a header and no rows.")
        for column, cells in texts.items():
            is_sum = fold(cells[-1]).strip(".:*") in _SUMMARIES and cells.count(cells[-1]) == 1
            if is_sum and not (column in last and kind == "classes"):
                keep = ' If it is a class, pass `kind="classes"`.' * (column in last)
                problem = f"is {show(cells[-1])}, so the line seems to sum up the others"
                self._refuse(lines[-1], column, f"{problem}. Delete it.{keep}")
        y = self._targets(texts[last[0]], lines, last[0], decimal, kind) if last else None
        return np.frombuffer(numbers).reshape(len(lines), -1), y

    def _rows(self) -> Iterator[Row]:
        """The rows of data, each as wide as the table. Comments and repeated headers are not."""
        delimiter, skip_lines, header, names = self.layout
        width = max(names) + 1
        unused = set(range(bool(header), width)).difference(names)
        for line, cells in read_rows(self.text, delimiter, skip_lines):
            # A row that equals a header of numbers, such as "0,1,2", is data all the same.
            if cells == header and not all(map(is_number, cells)):
                continue
            is_remark = delimiter.join(cells[:2]).startswith("# ") or cells == ["#"]
            if is_remark and (len(cells) != width or not any(map(is_number, cells))):
                continue
            if len(cells) > width:
                raise ValueError(
                    f"Line {line} has {len(cells)} cells, but the table has {width}. Either a "
                    f"{delimiter!r} inside a cell needs quotes, or other rows lack a cell."
                )
            cells += [""] * (width - len(cells))
            for column in filter(cells.__getitem__, unused):
                self._refuse(line, column, "has a value, but the cells above it are empty.")
            yield Row(line, cells)

    def _find_decimal(self, columns: list[int]) -> str:
        """The mark of the first number that only one of the two marks can explain."""
        if self.layout.delimiter == "," and '"' not in self.text:
            return "."
        # Between semicolons, 1.234 may well be a thousand. Elsewhere only 1,234 is in doubt.
        doubtful_marks, doubt = ".," if self.layout.delimiter == ";" else ",", None
        for line, cells in self._rows() if any(m in self.text for m in doubtful_marks) else ():
            for column in (c for c in columns if "." in cells[c] or "," in cells[c]):
                cell = cells[column]
                point, comma = parse(cell, "."), parse(cell, ",")
                if (point is None) != (comma is None):
                    return "." if comma is None else ","
                if not doubt and point != comma and any(m in cell for m in doubtful_marks):
                    advice = f'Pass `decimal="."` for {point:g}, or `decimal=","` for {comma:g}.'
                    doubt = line, column, f"is {cell!r}, which has two readings. {advice}"
        return self._refuse(*doubt) if doubt else "."

    def _numbers(self, row: Row, columns: list[int], decimal: str) -> list[float]:
        cells = [row.cells[column] for column in columns]
        # `float` is fast, but also takes underscores, other scripts' digits, "nan" and "inf".
        with contextlib.suppress(ValueError):
            if not "".join(cells).encode().translate(None, b"0123456789eE+-" + decimal.encode()):
                numbers = [float(cell.replace(",", ".")) for cell in cells]
                if max(map(abs, numbers)) <= _LARGEST:
                    return numbers
        advice = f"{_PLAIN}, or name the column in `target` or `ignore`."
        advice = advice if row.has_number else "If the line is a note or gives units, delete it."
        if row.line == self.layout.skip_lines + 1 and not self.layout.header:
            advice += f" If the line is a header or a title, pass `skip_lines={row.line}`."
        return [self._number(row.line, c, row.cells[c], decimal, advice) for c in columns]

    def _number(self, line: int, column: int, cell: str, decimal: str, advice: str) -> float:
        if (number := parse(cell, decimal)) is not None and abs(number) <= _LARGEST:
            return number
        problem = f"which is not a number. {advice}"
        if is_number(cell):
            problem = _TOO_LARGE if number else f"but the decimal mark is {decimal!r}."
        self._refuse(line, column, f"is {show(cell)}, {problem}" if cell else _EMPTY)

    def _targets(
        self, cells: list[str], lines: Sequence[int], column: int, decimal: str, kind: str
    ) -> np.ndarray:
        first_lines: dict[str, int] = {}
        for cell, line in zip(cells, lines, strict=True):
            first_lines.setdefault(cell, line)
        are_numbers = kind == "values" or all(map(is_number, first_lines))
        if are_numbers or (kind == "auto" and _are_quantities(Counter(cells))):
            advice = f'{_PLAIN}. If the column holds names of classes, pass `kind="classes"`.'
            known = {c: self._number(n, column, c, decimal, advice) for c, n in first_lines.items()}
            return np.array([known[cell] for cell in cells])
        labels, spellings = {}, {}
        for cell, line in first_lines.items():
            if not cell or "\n" in cell:
                problem = "runs over several lines. Is a quote left open?" if cell else _EMPTY
                self._refuse(line, column, problem)
            labels[cell] = label = " ".join(unicodedata.normalize("NFC", cell).split())
            if kind == "auto" and (slip := _slip(label, spellings)):
                advice = 'Correct it or, if it is a class of its own, pass `kind="classes"`.'
                self._refuse(line, column, f"is {show(label)}, {slip}. {advice}")
        return np.array([labels[cell] for cell in cells], np.dtypes.StringDType())

    def _refuse(self, line: int, column: int, problem: str) -> NoReturn:
        name = self.layout.names.get(column)
        place = f"Line {line}, column {column + 1}" + (f" ({show(name)})" if name else "")
        raise ValueError(f"{place} {problem}")


def _are_quantities(counts: Counter[str]) -> bool:
    """Whether cells are mostly amounts, such as `7`, `$12` or `40%`, or many share a unit."""
    amounts = sum(count for cell, count in counts.items() if is_number(_SYMBOLS.sub("", cell)))
    units = Counter(match[1] or match[2] for cell in counts if (match := _UNIT.fullmatch(cell)))
    # Dates, and amounts in any other spelling, have digits and seldom repeat.
    with_digits = sum(any(map(str.isdigit, cell)) for cell in counts)
    share_a_unit = max(units.values(), default=0) > max(5, len(counts) / 2)
    return 2 * amounts >= counts.total() or share_a_unit or with_digits > max(5, counts.total() / 2)


def _slip(label: str, spellings: dict[str, str]) -> str:
    """Why a label is more likely a slip than a class, if it is. It is added to `spellings`."""
    earlier = spellings.setdefault(fold(label).strip(" .,;:*'\"\u200b\ufeff"), label)
    if is_missing(label) or is_number(label):
        return "which marks a missing value" if is_missing(label) else "a number among names"
    return f"but an earlier line has {show(earlier)}" if earlier != label else ""
