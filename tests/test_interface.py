"""All of the public interface is documented."""

import ast
import inspect
import re

from tests import interface, reference_page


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
