"""Finds the class or function that a recipe names."""

import functools
import importlib
import importlib.util
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import optax

import lopt
from lopt.checks import suggest
from lopt.recipes.code import OWN_NAME


def find_callable(name: str) -> Callable[..., Any]:
    """Resolves `PES`, `datasets.load`, `optax.adam`, `file.py:Name` or `package.module:Name`."""
    if ":" not in name:
        return _built_in(name.removeprefix("lopt."))
    if not (own := OWN_NAME.fullmatch(name)):
        raise ValueError(f"{name!r} is neither 'file.py:Name' nor 'package.module:Name'.")
    source, attribute = own["source"], own["attribute"]
    found: Any = _run_file(Path(source)) if source.endswith(".py") else _import(source)
    for part in attribute.split("."):
        if not hasattr(found, part):
            raise ValueError(f"{source} has no {attribute!r}. {suggest(part, _public(found))}")
        found = getattr(found, part)
    if not callable(found):
        raise ValueError(f"{name} is neither a class nor a function.")
    return found


def _built_in(name: str) -> Callable[..., Any]:
    owners: dict[str, Any] = {x: lopt for x in dir(lopt) if _is_class(x)}
    owners |= {"load": lopt, "pretrained": lopt}
    owners |= dict.fromkeys(lopt.tasks.__all__, lopt.tasks)
    if name not in owners:
        modules = {x: getattr(lopt, x) for x in ["datasets", "features", "kfac", "tasks"]}
        for prefix, module in (modules | {"optax": optax, "optax.contrib": optax.contrib}).items():
            owners |= {f"{prefix}.{x}": module for x in _public(module)}
    if name in owners:
        return getattr(owners[name], name.rpartition(".")[2])
    namesakes = [x for x in owners if x.rpartition(".")[2].lower() == name.lower()]
    hint = f"Did you mean {namesakes[0]!r}?" if namesakes else suggest(name, owners)
    if not hint.startswith("Did"):
        hint = suggest(name, [x for x in owners if "." not in x])
    raise ValueError(f"There is no type {name!r}. {hint} A class of your own is 'file.py:Name'.")


def _is_class(name: str) -> bool:
    return name[0].isupper() and not name.startswith("Abstract")


def _public(owner: object) -> list[str]:
    return [x for x in dir(owner) if not x.startswith("_") and callable(getattr(owner, x, None))]


def _import(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise ValueError(
            f"There is no module {module!r}. Install it, or name its file, as in 'file.py:Name'."
        ) from None


def _run_file(file: Path) -> ModuleType:
    if not file.is_file():
        nearby = [other.name for other in file.parent.glob("*.py")]
        raise ValueError(f"{file} does not exist. {suggest(file.name, nearby) if nearby else ''}")
    return _run_once(file, file.read_bytes())


@functools.cache
def _run_once(file: Path, source: bytes) -> ModuleType:
    """Once for each version of the file, or its classes would differ from one use to the next."""
    # As for a script, its neighbours can be imported. Their classes are the ones that they import.
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    name = file.stem
    if name in sys.modules or not name.isidentifier() or _origin(name) != str(file):
        name = f"lopt_recipe_{zlib.crc32(bytes(file)):08x}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file)
    exec(compile(source, file, "exec"), module.__dict__)
    return module


def _origin(name: str) -> str | None:
    spec = importlib.util.find_spec(name)
    return spec.origin if spec else None
