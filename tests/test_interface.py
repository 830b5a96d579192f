"""All of the public interface is documented, and the source is laid out as its manual says."""

import collections
import dataclasses
import importlib.metadata
import inspect
import re
from pathlib import Path

import lopt

REFERENCE = Path(__file__).parents[1] / "docs/reference.md"
# They are not in `lopt.__all__`, since PyTorch is optional.
FOR_PYTORCH = {"lopt.torch.Pretrained", "lopt.torch.FromJax", "lopt.torch.TrainerCallback"}


def find_exports(module=lopt):
    """Every exported class and function, by its full name."""
    found = {}
    for name in module.__all__:
        value = getattr(module, name)
        is_module = inspect.ismodule(value)
        found |= find_exports(value) if is_module else {f"{module.__name__}.{name}": value}
    return found


def own_methods(cls):
    """The public methods and properties that a class adds to those of its bases."""
    inherited = {name for base in cls.__mro__[1:] for name in dir(base)}
    fields = [x.name for x in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    names = [x for x in vars(cls) if not (x.startswith("_") or x in inherited or x in fields)]
    members = {name: getattr(cls, name, None) for name in names}
    return {name: x for name, x in members.items() if callable(x) or isinstance(x, property)}


def test_every_export_and_method_has_a_docstring_of_its_own():
    documented = dict(find_exports())
    for name, value in find_exports().items():
        if isinstance(value, type):
            documented |= {f"{name}.{member}": x for member, x in own_methods(value).items()}
    # A dataclass without a docstring is given its signature as one.
    bare = [n for n, x in documented.items() if re.fullmatch(r"|\w+\(.*", x.__doc__ or "", re.S)]
    assert bare == []


def test_the_reference_lists_every_export_once():
    listed = re.findall(r"^::: (\S+)$", REFERENCE.read_text("utf-8"), re.M)
    assert sorted(listed) == sorted({*find_exports(), *FOR_PYTORCH})


def test_what_a_public_function_returns_is_exported():
    exported = set(find_exports().values())
    functions = [x for x in exported if not inspect.isclass(x)]
    functions += [x for cls in filter(inspect.isclass, exported) for x in own_methods(cls).values()]
    returned = {inspect.signature(x).return_annotation for x in functions if callable(x)}
    ours = {x for x in returned if inspect.isclass(x) and x.__module__.startswith("lopt.")}
    assert lopt.Comparison in ours and not ours - exported


def test_the_version_is_the_installed_one():
    assert lopt.__version__ == importlib.metadata.version("lopt")


def test_no_two_source_files_share_a_name():
    files = Path(lopt.__file__).parent.rglob("*.py")
    counts = collections.Counter(file.name for file in files if "bundled" not in file.parts)
    assert [name for name, count in counts.items() if count > 1] == ["__init__.py"]
