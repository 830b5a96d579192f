"""A model's leaves by path: the patterns that name them, and the tables that list them.

A pattern is a path such as `"layers[0]"`, in which `*` stands for any text.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence


def match_path(path: str, patterns: Iterable[str]) -> str | None:
    """The matching pattern with the most characters besides `*`, or `None`. The last wins a tie."""
    found = [pattern for pattern in patterns if _matches(pattern, path)]
    return max(reversed(found), key=lambda pattern: len(pattern.replace("*", "")), default=None)


def match_paths(
    paths: list[str], patterns: Collection[str], describe_miss: Callable[[str], str]
) -> list[str | None]:
    """`match_path`, for all of a model's paths.

    A pattern that matches no path is probably misspelt, so it is an error, in the words that
    `describe_miss` gives for it.
    """
    for pattern in patterns:
        if not any(_matches(pattern, path) for path in paths):
            raise ValueError(describe_miss(pattern))
    return [match_path(path, patterns) for path in paths]


def align_columns(lines: Sequence[Sequence[str]]) -> str:
    """A table of leaves as plain text, with one line of cells for each."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _matches(pattern: str, path: str) -> bool:
    """Whether the pattern names this path, or something that it lies beneath."""
    regex = ".*".join(map(re.escape, pattern.removeprefix(".").split("*")))
    return re.fullmatch(rf"{regex}([.\[].*)?", path) is not None
