"""The one syntax for naming leaves, as in `sigma`, `trainable`, `axes` and `blocks`.

A *pattern* names each leaf whose path it equals, and each leaf beneath that. The parts of a path
are joined by dots, or are written in brackets as JAX prints them: `layers.0.weight` is the same as
`layers[0].weight`, and `dense.bias` as `['dense']['bias']`. A `*` stands for any text.

Where several patterns name one leaf, the most specific counts: the one with the most characters
besides `*`. So `"*"` alone stands for all the rest.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence

_SEPARATORS = re.compile(r"[.\[\]'\"]+")


def match_path(path: str, patterns: Iterable[str]) -> str | None:
    """The most specific pattern that names this path, or `None`. The last wins a tie."""
    found = [pattern for pattern in patterns if _matches(pattern, path)]
    return max(reversed(found), key=_specificity, default=None)


def dotted(path: str) -> str:
    """A path or a pattern with dots between its parts, and no brackets."""
    return _SEPARATORS.sub(".", path).strip(".")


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


def _specificity(pattern: str) -> int:
    return len(dotted(pattern).replace("*", ""))


def _matches(pattern: str, path: str) -> bool:
    """Whether the pattern names this path, or something that it lies beneath.

    Both get a dot at each end, so that `layers.1` does not match `layers.10`.
    """
    if not dotted(pattern):
        return True
    pattern = _SEPARATORS.sub(".", f".{pattern}.")
    # A `*` at either end may stand for no text at all, so it takes the place of the dot.
    pattern = re.sub(r"^\.\*|\*\.$", "*", pattern)
    regex = ".*".join(map(re.escape, pattern.split("*")))
    return re.match(regex, f".{dotted(path)}.") is not None
