"""Runs a recipe's Python files, with the helpers beside them, as they were when they were read.

Each folder's files become a package of their own, which is named by their contents. So two recipes
may each have a `common.py`, a file that was edited is run afresh, and one that was not is run once.
"""

import ast
import builtins
import importlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from lopt._internal.checks import suggest
from lopt._internal.records import checksum


class UserCode:
    """The source of some files, and of those beside them that they import. It can be pickled."""

    def __init__(self, files: Iterable[Path]):
        # For each folder: the source of each file, and the names of the helpers that they import.
        self._folders: dict[Path, dict[Path, bytes]] = {}
        self._helpers: dict[Path, set[str]] = {}
        pending = [(file.parent, file) for file in files]
        while pending:
            folder, file = pending.pop()
            sources = self._folders.setdefault(folder, {})
            if file in sources:
                continue
            sources[file] = file.read_bytes()
            helpers = self._helpers.setdefault(folder, set())
            imported = {x: _helper_files(folder, x) for x in _imported_names(sources[file])}
            for name, helper_files in imported.items():
                if helper_files:
                    helpers.add(name)
                    pending += [(folder, helper) for helper in helper_files]

    def run(self, file: Path) -> ModuleType:
        """Imports one of the files, and returns its module."""
        folder = file.parent
        sources = self._folders.get(folder, {})
        if file not in sources:
            nearby = [other.name for other in folder.glob("*.py")]
            hint = suggest(file.name, nearby) if nearby else ""
            raise ValueError(f"{file} does not exist. {hint}")
        digest = checksum(repr(sorted(sources.items())).encode())
        package = f"lopt_recipe_{digest[:12]}"
        if package not in sys.modules:
            sys.meta_path.insert(0, _Importer(package, folder, sources, self._helpers[folder]))
        if str(folder) not in sys.path:  # For imports whose names are computed at run time.
            sys.path.append(str(folder))
        return importlib.import_module(_module_name(package, Path(file.name)))


class _Importer:
    """An import hook for one folder's sources, in which `import helper` finds its own file."""

    def __init__(self, package: str, folder: Path, sources: dict[Path, bytes], helpers: set[str]):
        self._package, self._sources, self._helpers = package, sources, helpers
        self._files = {_module_name(package, x.relative_to(folder)): x for x in sources}

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        is_package = any(other.startswith(f"{name}.") for other in self._files)
        is_package |= name in self._files and self._files[name].stem == "__init__"
        if not (is_package or name in self._files):
            return None
        return ModuleSpec(name, self, is_package=is_package)  # pyright: ignore[reportArgumentType]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if file := self._files.get(module.__name__):
            # The file gets its own `__import__`, which sends its helpers' names to this package.
            own = vars(builtins) | {"__import__": self._import}
            vars(module).update(__file__=str(file), __builtins__=own)
            exec(compile(self._sources[file], file, "exec"), vars(module))

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level or top not in self._helpers:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self._package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self._package}.{top}"]


def _module_name(package: str, file: Path) -> str:
    parts = [part.replace(".", "_") for part in file.with_suffix("").parts]
    return ".".join([package, *parts]).removesuffix(".__init__")


def _imported_names(source: bytes) -> Iterator[str]:
    """The first part of each name that a file imports. A syntax error is reported when it runs."""
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.module:
                yield node.module.partition(".")[0]
            elif isinstance(node, ast.Import | ast.ImportFrom):
                yield from (alias.name.partition(".")[0] for alias in node.names)


def _helper_files(folder: Path, name: str) -> list[Path]:
    """The files of the module or the package `name` in a folder, unless one is installed."""
    file, package = folder / f"{name}.py", folder / name
    if not (file.is_file() or package.is_dir()) or name in ("lopt", *sys.stdlib_module_names):
        return []
    spec = importlib.util.find_spec(name) if name.isidentifier() else None
    places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
    places = [place for place in places if place and folder not in Path(place).parents[:2]]
    is_regular = file.is_file() or (package / "__init__.py").is_file()
    # As in Python, a folder with no `__init__.py` gives way to any other module of its name.
    if any("-packages" in place or (place.endswith(".py") and not is_regular) for place in places):
        return []
    return [file] if file.is_file() else list(package.rglob("*.py"))
