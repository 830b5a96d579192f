"""The rows of a CSV file, and the numbers and words in their cells."""

import csv
import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence

MISSING = {"", "-", "?", "na", "n/a", "nan", "null", "<na>", "#n/a", "#value!", "#div/0!", "#ref!"}
# Spaces of three widths, apostrophes of two shapes and the other decimal mark may group digits.
_GROUPED = re.compile(r"\0[+-]?[1-9]\d?\d?([, \xa0\u202f'\u2019])\d{3}(\1\d{3})*(?!\d)")
_SWAP_MARKS = str.maketrans(".,", ",.")
# Python would take "1_0", "nan" and "inf" for numbers. Given bytes, it takes no other script's.
_SPOIL = bytes.maketrans(b"_nN", b"???")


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


def parse(cells: Sequence[str], decimal: str) -> list[float]:
    """The number in each cell, or an empty list if any cell holds something else.

    The cells are joined and rewritten in Python's spelling all at once, which is what makes a row
    fast. No cell may hold a zero byte.
    """
    text = "\0" + "\0".join(cells).replace("\u2212", "-")
    if decimal == ",":
        text = text.translate(_SWAP_MARKS)
    text = _GROUPED.sub(lambda number: number[0].replace(number[1], ""), text)
    try:
        return list(map(float, text[1:].encode().translate(_SPOIL).split(b"\0")))
    except ValueError:
        return []


def parse_either(cells: Sequence[str]) -> list[float]:
    """As `parse`, with whichever decimal mark explains the cells."""
    return parse(cells, ".") or parse(cells, ",")


def is_number(cell: str) -> bool:
    return bool(parse_either([cell]))


def fold(name: str) -> str:
    """A name without the differences of case, spacing and composition that people do not mean."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())
