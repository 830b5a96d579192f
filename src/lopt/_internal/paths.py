"""A model's leaves by path: the patterns that name them, and the tables that list them.

A pattern is a path such as `"layers[0]"`, in which `*` stands for any text.
"""

import re
from collections.abc import Callable, Iterable, Sequence


def match_paths(
    paths: list[str], patterns: Iterable[str], describe_miss: Callable[[str], str]
) -> list[str | None]:
    """For each path, the matching pattern with the most characters besides `*`, or `None`.

    A pattern that matches no path is probably misspelt, so it is an error, in the words that
    `describe_miss` gives for it.
    """
    matches: list[str | None] = [None] * len(paths)
    for pattern in sorted(patterns, key=lambda pattern: len(pattern.replace("*", ""))):
        regex = ".*".join(map(re.escape, pattern.removeprefix(".").split("*")))
        # A path also stands for everything beneath it.
        found = [i for i, path in enumerate(paths) if re.fullmatch(rf"{regex}([.\[].*)?", path)]
        if not found:
            raise ValueError(describe_miss(pattern))
        for leaf in found:
            matches[leaf] = pattern
    return matches


def align_columns(lines: Sequence[Sequence[str]]) -> str:
    """A table of leaves as plain text, with one line of cells for each."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
