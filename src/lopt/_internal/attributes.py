"""Declares an attribute that a base class reads, and that a subclass may leave out."""

from typing import Any, Generic, TypeVar

_Value = TypeVar("_Value")


class DefaultVar(Generic[_Value]):
    """Like `eqx.AbstractVar`, but with a value for a subclass that has no such field or property.

    A plain class attribute would not do. Dataclasses would take it for the default of a subclass's
    field, and would then refuse any later field that has none.
    """

    def __init__(self, default: _Value):
        self._default = default

    def __get__(self, instance: Any, owner: Any = None) -> _Value:
        if instance is None:
            raise AttributeError("A `DefaultVar` has a value only on an instance.")
        return self._default
