"""Plumbing that the other packages share. None of it is public."""

import importlib
import sys
from types import ModuleType
from typing import Any


def keep_path(old: str, new: str) -> ModuleType:
    """Makes the module `new` importable as `old`, a path that a release's reference has listed.

    `new` is imported only when a name in it is asked for, so it may lie in a higher layer.
    """

    def find(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module(new), name)

    module = sys.modules[old] = ModuleType(old)
    vars(module)["__getattr__"] = find
    return module
