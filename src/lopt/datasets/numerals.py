"""Numbers as spreadsheets write them: with either decimal mark, and perhaps grouped digits."""

import contextlib
import math
import re
from collections.abc import Sequence

# Spaces of three widths and apostrophes of two shapes group digits beside either decimal mark.
_GROUP_MARKS = " \u00a0\u202f'\u2019"
_OTHER_MARK = {".": ",", ",": "."}


def _pattern(decimal: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?P<mark>[{_OTHER_MARK[decimal]}{_GROUP_MARKS}])\d{{3}}"
    whole = rf"\d+|{grouped}(?:(?P=mark)\d{{3}})*"
    number = rf"(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+"
    return re.compile(rf"[+-]?(?:{number})(?:[eE][+-]?\d+)?", re.ASCII)


_PATTERNS = {decimal: _pattern(decimal) for decimal in _OTHER_MARK}


def parse(cell: str, decimal: str) -> float | None:
    """The finite number in a cell, or `None` if it holds anything else."""
    cell = cell.replace("\u2212", "-")
    if not (match := _PATTERNS[decimal].fullmatch(cell)):
        return None
    digits = cell.replace(match["mark"], "") if match["mark"] else cell
    number = float(digits.replace(",", "."))
    return number if math.isfinite(number) else None


def is_number(cell: str) -> bool:
    """Whether a cell is a number with one decimal mark or the other."""
    return parse(cell, ".") is not None or parse(cell, ",") is not None


def parse_all(cells: Sequence[str], decimal: str) -> list[float] | None:
    """`parse` for a whole row, and much faster on plain numbers. `None` if any cell fails."""
    joined = "".join(cells)
    # `float` also takes underscores, other scripts' digits, "nan" and "inf".
    if joined.isascii() and "_" not in joined and _OTHER_MARK[decimal] not in joined:
        with contextlib.suppress(ValueError):
            plain = cells if decimal == "." else [cell.replace(",", ".") for cell in cells]
            numbers = list(map(float, plain))
            if math.isfinite(sum(numbers)):
                return numbers
    numbers = [number for cell in cells if (number := parse(cell, decimal)) is not None]
    return numbers if len(numbers) == len(cells) else None
