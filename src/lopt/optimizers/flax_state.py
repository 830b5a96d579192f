"""Teaches `flax.serialization` the Equinox modules that an optimizer's state is made of."""

import sys
from contextlib import suppress
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PyTree


def register_with_flax(state: PyTree) -> None:
    """Registers the class of every module in `state`, if the program has imported Flax."""
    if (serialization := sys.modules.get("flax.serialization")) is None:
        return

    def save(module: eqx.Module) -> dict[str, Any]:
        return serialization.to_state_dict(_fields(module)[0])

    def restore(module: eqx.Module, saved: dict[str, Any]) -> eqx.Module:
        fields, structure = _fields(module)
        restored = serialization.from_state_dict(fields, saved)
        return structure.unflatten(restored[name] for name in fields)

    for node in jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, eqx.Module)):
        if isinstance(node, eqx.Module):
            with suppress(ValueError):  # It is registered already.
                serialization.register_serialization_state(type(node), save, restore)
            register_with_flax(_fields(node)[0])


def _fields(module: eqx.Module) -> tuple[dict[str, PyTree], Any]:
    """The fields that are not static, by name, and the structure that holds them."""
    fields, structure = jax.tree.flatten_with_path(module, is_leaf=lambda x: x is not module)
    return {jax.tree_util.keystr(path, simple=True): x for path, x in fields}, structure
