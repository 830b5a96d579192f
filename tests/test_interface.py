"""The public interface is the one that was released, and all of it is documented."""

import re
from pathlib import Path

from tests import interface

ROOT = Path(__file__).parents[1]


def test_names_and_signatures_are_those_pinned():
    assert list(interface.listing()) == (ROOT / "tests/interface.txt").read_text().splitlines()


def test_every_export_and_method_has_a_docstring_of_its_own():
    documented = dict(interface.exports())
    for name, value in interface.exports().items():
        if isinstance(value, type):
            documented |= {f"{name}.{member}": x for member, x in interface.methods(value).items()}
    # A dataclass without a docstring is given its signature as one.
    bare = [n for n, x in documented.items() if re.fullmatch(r"|\w+\(.*", x.__doc__ or "", re.S)]
    assert bare == []


def test_the_reference_lists_every_export_and_result():
    listed = re.findall(r"^::: (\S+)", (ROOT / "docs/reference.md").read_text(), re.M)
    results = [f"lopt.{name}" for name in interface.RESULTS]
    assert sorted(listed) == sorted([*interface.exports(), *results])
