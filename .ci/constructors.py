"""Shows mkdocstrings the constructors that Equinox makes from a module's fields.

It reads the source and runs none of it, so it would show those classes with no arguments.
"""

import inspect
import pkgutil
from typing import Any

import equinox as eqx
import griffe


class Constructors(griffe.Extension):
    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        # PyTorch is optional, and none of its classes is a module of Equinox.
        if cls.path.startswith("lopt.torch.") or "__init__" in cls.members:
            return
        real = pkgutil.resolve_name(cls.path)
        if not issubclass(real, eqx.Module) or cls.name.startswith("Abstract"):
            return
        parameters = [
            griffe.Parameter(
                parameter.name,
                kind=griffe.ParameterKind[parameter.kind.name.lower()],
                default=None if parameter.default is parameter.empty else repr(parameter.default),
            )
            for parameter in inspect.signature(real.__init__).parameters.values()
        ]
        constructor = griffe.Function("__init__", parameters=griffe.Parameters(*parameters))
        cls.set_member("__init__", constructor)
