"""The public interface is the one that was released, and all of it is documented."""

import ast
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

from tests import interface, reference_page

ROOT = Path(__file__).parents[1]


def test_whatever_was_pinned_still_works_and_whatever_is_new_is_pinned():
    now = list(interface.qualified(interface.listing()))
    pinned = list(interface.qualified(interface.PINNED.read_text().splitlines()))
    assert [old for old in pinned if not any(interface.accepts(new, old) for new in now)] == []
    assert [line for line in now if line not in pinned] == []


def test_the_pinned_interface_has_every_line_of_the_first_release():
    released = (ROOT / "tests/fixtures/v1/interface.txt").read_text().splitlines()
    pinned = interface.PINNED.read_text().splitlines()
    assert set(interface.qualified(released)) <= set(interface.qualified(pinned))


@pytest.mark.parametrize(
    ("now", "works"),
    [
        ("f(a, b=1, d=3, *, c=2, e=4)", True),
        ("f(a=0, b=1, *, c=2)", True),
        ("f(a, b, *, c=2)", False),
        ("f(a, b=1, *, c=2, d)", False),
        ("f(a, d=3, b=1, *, c=2)", False),
        ("f(a, b=0, *, c=2)", False),
        ("f(a, b=1)", False),
        ("g(a, b=1, *, c=2)", False),
    ],
)
def test_a_signature_may_only_gain_arguments_with_defaults(now, works):
    assert interface.accepts(now, "f(a, b=1, *, c=2)") == works


def test_the_paths_in_the_first_release_s_reference_still_import():
    for path in (ROOT / "tests/fixtures/v1/reference.txt").read_text().split():
        assert callable(pkgutil.resolve_name(path))


def test_every_export_and_method_has_a_docstring_of_its_own():
    documented = dict(interface.exports())
    for name, value in interface.exports().items():
        if isinstance(value, type):
            documented |= {f"{name}.{member}": x for member, x in interface.methods(value).items()}
    # A dataclass without a docstring is given its signature as one.
    bare = [n for n, x in documented.items() if re.fullmatch(r"|\w+\(.*", x.__doc__ or "", re.S)]
    assert bare == []


def test_the_reference_has_the_docstring_of_every_export_and_result():
    is_current = reference_page.PAGE.read_text("utf-8") == reference_page.page()
    assert is_current, "Run `python -m tests.reference_page`."


def test_the_calls_in_the_docstrings_examples_fit_the_signatures():
    """The examples are fragments, whose variables are the reader's, so they cannot be run."""
    exports, checked = interface.exports(), 0
    for value in exports.values():
        for example in re.findall(r"```python\n(.*?)```", inspect.getdoc(value), re.S):
            for call in ast.walk(ast.parse(example)):
                name = ast.unparse(call.func) if isinstance(call, ast.Call) else ""
                if re.fullmatch(r"lopt(\.\w+)+", name):
                    target = exports[name]
                    if inspect.isclass(target):
                        target, call.args = target.__init__, ["self", *call.args]
                    keywords = {keyword.arg: None for keyword in call.keywords}
                    inspect.signature(target).bind(*call.args, **keywords)
                    checked += 1
    assert checked > 50
