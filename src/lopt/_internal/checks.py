"""The errors that lopt raises, and the checks of arguments that name what is wrong."""

import difflib
import math
from collections.abc import Iterable
from numbers import Integral, Real


class UserError(ValueError):
    """Something the user gave is wrong. The command line prints it without a traceback."""


class DamagedFile(UserError):
    """A file is not as it was written."""


def check_count(name: str, value: object, minimum: int = 1, maximum: int | None = None) -> None:
    """Refuses anything but a whole number from `minimum` to `maximum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"`{name}` must be a whole number of at least {minimum}, got {value!r}.")
    if maximum is not None and int(value) > maximum:
        raise ValueError(f"`{name}` must be at most {maximum}, got {value}.")


def check_depth(depth: int, minimum: int = 1) -> None:
    """Refuses more layers than could be built and compiled one by one."""
    check_count("depth", depth, minimum, maximum=500)


def check_positive(name: str, value: object, *, or_zero: bool = False) -> None:
    """Refuses anything but a finite number above zero."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    is_in_range = number >= 0 if or_zero else number > 0
    if not (math.isfinite(number) and is_in_range):
        bound = "zero or more" if or_zero else "above zero"
        raise ValueError(f"`{name}` must be a finite number, {bound}, got {value!r}.")


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    """Refuses anything but one of `choices`."""
    choices = list(choices)
    if value not in choices:
        raise ValueError(f"`{name}` cannot be {value!r}. {suggest(str(value), choices)}")


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to `word`, or lists them all if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    if nearest:
        return f"Did you mean {by_lower_case[nearest[0]]!r}?"
    if not by_lower_case:
        return "There is nothing to choose from."
    return f"Choose from: {', '.join(sorted(by_lower_case.values()))}."
