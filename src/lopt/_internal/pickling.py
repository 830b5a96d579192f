"""Lets `pickle` take modules that hold functions or devices, as worker processes need."""

import pickle
from typing import Any

import cloudpickle
import equinox as eqx
import jax
import numpy as np
import optax
from jax.sharding import Mesh


class AbstractPicklable(eqx.Module):
    """A module whose activations, optax optimizers and mesh survive `pickle`.

    `pickle` refuses all three: JAX's activations are not the functions that their names lead to,
    optax's optimizers are closures, and devices belong to one process.
    """

    def __getstate__(self) -> dict[str, Any]:
        def wrap(leaf: Any) -> Any:
            needs_help = callable(leaf) or _is_transformation(leaf) or isinstance(leaf, Mesh)
            return _PortableLeaf(leaf) if needs_help else leaf

        return jax.tree.map(wrap, dict(vars(self)), is_leaf=_is_transformation)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # `copy` hands back the wrappers, where `pickle` has replaced them by what they held.
        def unwrap(leaf: Any) -> Any:
            return leaf.value if isinstance(leaf, _PortableLeaf) else leaf

        vars(self).update(jax.tree.map(unwrap, state, is_leaf=_is_transformation))


class _PortableLeaf:
    """Wraps a leaf that `pickle` refuses. Unpickling gives the leaf, and not the wrapper."""

    def __init__(self, value: Any):
        self.value = value

    def __deepcopy__(self, memo: dict[int, Any]) -> "_PortableLeaf":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self.value, Mesh):
            device_ids = [device.id for device in self.value.devices.flat]
            return _find_mesh, (device_ids, self.value.axis_names)
        # By name where possible, so that an optimizer is still recognised as a built-in one.
        for name, activation in _activations().items():
            if activation is self.value:
                return _find_activation, (name,)
        return pickle.loads, (cloudpickle.dumps(self.value),)


def _is_transformation(node: Any) -> bool:
    return isinstance(node, optax.GradientTransformation)


def _activations() -> dict[str, Any]:
    """JAX's activations, and the one that ends an `eqx.nn.MLP` by default."""
    mlp = eqx.filter_eval_shape(lambda: eqx.nn.MLP(1, 1, 1, 0, key=jax.random.key(0)))
    return {**vars(jax.nn), "": mlp.final_activation}


def _find_activation(name: str) -> Any:
    return _activations()[name]


def _find_mesh(ids: list[int], axis_names: tuple[str, ...]) -> Mesh:
    """A mesh of this process's devices that have these ids, or of all of them if none has."""
    devices = [device for device in jax.devices() if device.id in ids] or jax.devices()
    return Mesh(np.array(devices), axis_names)
