"""Applies a rule written for one tensor to all the tensors of a model.

Small tensors of one shape are stacked and share one copy of the rule, so compile time grows with
the number of distinct shapes and not with the depth of the model.

A complex tensor is handed to the rule as a real one, with its imaginary part after its real part on
the last axis, so that the two share the tensor's statistics. That is right for gradients in optax's
convention, which are the conjugates of those of `jax.grad`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from lopt._internal.trees import as_arrays

Tensor = Float[Array, "..."]

# Stacking copies. Beyond this many parameters, the copy costs more than the compiling it saves.
_LARGEST_STACK = 2**20

_SETTINGS_ARE_NOT_TRAINED = (
    "A Python float in an Equinox module is a setting, and gets no state. To train it, make it an "
    "array before `init`."
)


def init_tensors(rule: Callable[[Tensor], PyTree], params: PyTree) -> list[PyTree]:
    """Makes the state of every tensor with `rule(param)`, in the form `update_tensors` takes."""
    return [
        jax.vmap(rule)(tensors) if len(tensors) > 1 else rule(jnp.squeeze(tensors, 0))
        for tensors in stack(params, params)
    ]


def update_tensors(
    rule: Callable[[Tensor, PyTree, Tensor], tuple[Tensor, PyTree]],
    grads: PyTree,
    states: Sequence[PyTree],
    params: PyTree,
) -> tuple[PyTree, list[PyTree]]:
    """Calls `update, state = rule(grad, state, param)` for every floating-point tensor.

    The rule sees float32 arrays, and never an empty one. Updates get their parameters' dtypes.

    **Returns:**

    The updates, in the structure of `grads`, and the next states.
    """

    def update_stack(grads: Array, state: PyTree, tensors: Array) -> tuple[Array, PyTree]:
        if len(tensors) > 1:
            return jax.vmap(rule)(grads, state, tensors)
        # A lone tensor's state has no axis for the stack, or XLA would not update it in place.
        update, state = rule(jnp.squeeze(grads, 0), state, jnp.squeeze(tensors, 0))
        return update[None], state

    if len(states) != len(_groups(_flatten(params)[0])):
        raise ValueError(f"The state was made for other parameters. {_SETTINGS_ARE_NOT_TRAINED}")
    stacks = zip(stack(grads, params), states, stack(params, params), strict=True)
    results = [update_stack(*arguments) for arguments in stacks]
    updates = unstack([update for update, _ in results], grads, params)
    return updates, [state for _, state in results]


def map_stacks(rule: Callable[..., PyTree], *stacks: Sequence[PyTree]) -> list[PyTree]:
    """Maps `rule` over the tensors of each stack."""
    return [_map_stack(rule, arguments) for arguments in zip(*stacks, strict=True)]


def stack(tree: PyTree, params: PyTree) -> list[Float[Array, "_ ..."]]:
    """The leaves of `tree`, which mirrors `params`, as float32 stacks. `None` counts as zero."""
    tensors, structure = _flatten(params)
    leaves = structure.flatten_up_to(as_arrays(tree))

    def as_float(index: int) -> Array:
        if leaves[index] is None:
            return jnp.zeros(_real_shape(tensors[index]), jnp.float32)
        leaf = jnp.asarray(leaves[index])
        if jnp.iscomplexobj(tensors[index]):
            leaf = jnp.concatenate([jnp.atleast_1d(leaf.real), jnp.atleast_1d(leaf.imag)], -1)
        return leaf.astype(jnp.float32)

    return [jnp.stack([as_float(index) for index in group]) for group in _groups(tensors)]


def unstack(stacks: Sequence[Float[Array, "_ ..."]], grads: PyTree, params: PyTree) -> PyTree:
    """Undoes `stack`, giving an update wherever `grads` has a gradient."""
    tensors, structure = _flatten(params)
    updates = [None if tensor is None or tensor.size else tensor for tensor in tensors]
    for group, stacked in zip(_groups(tensors), stacks, strict=True):
        for index, update in zip(group, jnp.unstack(stacked), strict=True):
            if jnp.iscomplexobj(tensors[index]):
                update = jax.lax.complex(*jnp.split(update, 2, -1)).reshape(tensors[index].shape)
            updates[index] = update.astype(jnp.result_type(tensors[index].dtype))
    given = structure.flatten_up_to(grads)
    for index, leaf in enumerate(structure.flatten_up_to(params)):
        if isinstance(leaf, float) and tensors[index] is None and eqx.is_array(given[index]):
            raise ValueError(f"The number {leaf} has a gradient. {_SETTINGS_ARE_NOT_TRAINED}")
    pairs = zip(updates, given, strict=True)
    return structure.unflatten(None if grad is None else update for update, grad in pairs)


def _flatten(params: PyTree) -> tuple[list[Any], Any]:
    leaves, structure = jax.tree.flatten(as_arrays(params), is_leaf=lambda leaf: leaf is None)
    return [leaf if eqx.is_inexact_array(leaf) else None for leaf in leaves], structure


def _real_shape(tensor: Any) -> tuple[int, ...]:
    """The shape of a tensor as the rule sees it."""
    if not jnp.iscomplexobj(tensor):
        return tensor.shape
    return *tensor.shape[:-1], 2 * math.prod(tensor.shape[-1:])


def _groups(tensors: list[Any]) -> list[list[int]]:
    groups: list[list[int]] = []
    growing: dict[tuple[int, ...], list[int]] = {}
    for index, tensor in enumerate(tensors):
        if tensor is None or tensor.size == 0:
            continue
        shape = _real_shape(tensor)
        group = growing.get(shape)
        if group is None or (len(group) + 1) * math.prod(shape) > _LARGEST_STACK:
            group = growing[shape] = []
            groups.append(group)
        group.append(index)
    return groups


def _map_stack(rule: Callable[..., PyTree], arguments: tuple[PyTree, ...]) -> PyTree:
    if len(jax.tree.leaves(arguments)[0]) > 1:
        return jax.vmap(rule)(*arguments)
    # A batch axis of one would keep XLA from its fastest matrix products.
    result = rule(*jax.tree.map(lambda x: jnp.squeeze(x, 0), arguments))
    return jax.tree.map(lambda x: jnp.expand_dims(x, 0), result)
