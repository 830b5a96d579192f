"""Applies a rule written for one tensor to all the tensors of a model.

Small tensors of one shape are stacked and share one copy of the rule, so compile time grows with
the number of distinct shapes and not with the depth of the model. `init_tensors` and
`update_tensors` hide the stacks, and suit a rule that looks at one tensor alone. An optimizer whose
tensors share information uses `stack`, `map_stacks` and `unstack`, and can pool between them.

A complex tensor is handed to the rule as a real one, with its imaginary part after its real part on
the last axis, so that the two share the tensor's statistics. That is right for gradients in optax's
convention, which are the conjugates of those of `jax.grad`.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from lopt._internal.trees import as_arrays, leaf_paths
from lopt.features.tensor_layout import group_alike

Tensor = Float[Array, "..."]

# Stacking copies the tensors. In a stack of more parameters than this, the copy would cost more
# than the compile time that it saves.
_LARGEST_STACK = 2**20

_SETTINGS_ARE_NOT_TRAINED = (
    "A Python float in an Equinox module is a setting, and gets no state. To train it, make it an "
    "array before `init`."
)
STATE_MISMATCH_MESSAGE = f"The state was made for other parameters. {_SETTINGS_ARE_NOT_TRAINED}"


def init_tensors(rule: Callable[[Tensor], PyTree], params: PyTree) -> list[PyTree]:
    """Makes the state of every floating-point tensor that is not empty.

    **Arguments:**

    - `rule`: Maps one tensor, in float32, to its state, which may be any pytree of arrays.
    - `params`: The parameters to be trained.

    **Returns:**

    A list with one state for each stack of tensors, in the form that `update_tensors` takes.
    """
    return [
        jax.vmap(rule)(tensors) if len(tensors) > 1 else rule(jnp.squeeze(tensors, 0))
        for tensors in stack(params, params)
    ]


def update_tensors(
    rule: Callable[..., tuple[Tensor, PyTree]],
    grads: PyTree,
    states: Sequence[PyTree],
    params: PyTree,
    roles: PyTree = None,
) -> tuple[PyTree, list[PyTree]]:
    """Calls `update, state = rule(grad, state, param)` for every floating-point tensor.

    This is one step of momentum:

    ```python
    def rule(grad, velocity, param):
        velocity = 0.9 * velocity + grad
        return -0.01 * velocity, velocity


    params = grads = {"weight": jnp.ones((3, 4)), "bias": jnp.ones(3)}
    states = lopt.features.init_tensors(jnp.zeros_like, params)
    updates, states = lopt.features.update_tensors(rule, grads, states, params)
    ```

    **Arguments:**

    - `rule`: The update of one tensor. It sees float32 arrays, and never an empty one.
    - `grads`: The gradients, in the structure of `params`. A leaf that is `None` gets no update.
    - `states`: What `init_tensors` or the last call returned, for parameters of the same shapes.
    - `params`: The current parameters.
    - `roles`: What `tensor_roles(params)` gave. The rule then gets the tensor's `TensorRole` as a
        fourth argument.

    **Returns:**

    The updates, in the structure of `grads` and the dtypes of `params`, and the next states.
    """

    def update_stack(grads: Array, state: PyTree, *others: PyTree) -> tuple[Array, PyTree]:
        if len(grads) > 1:
            return jax.vmap(rule)(grads, state, *others)
        # A lone tensor's state has no stack axis, which would keep XLA from updating it in place.
        grad, others = jax.tree.map(lambda x: jnp.squeeze(x, 0), (grads, others))
        update, state = rule(grad, state, *others)
        return update[None], state

    groups = _stack_indices(params)
    if len(states) != len(groups):
        raise ValueError(STATE_MISMATCH_MESSAGE)
    stacks: list[Sequence[PyTree]] = [stack(grads, params), states, stack(params, params)]
    if roles is not None:
        _, structure = _flatten_tensors(params)
        flat_roles = structure.flatten_up_to(roles)
        stacks.append([_stack_trees([flat_roles[index] for index in group]) for group in groups])
    results = [update_stack(*arguments) for arguments in zip(*stacks, strict=True)]
    updates = unstack([update for update, _ in results], grads, params)
    return updates, [state for _, state in results]


def by_path(
    states: Sequence[PyTree], params: PyTree, *, stacked: bool = False
) -> dict[str, PyTree]:
    """Takes the stacks of a state apart, so that each tensor's can be found by its path.

    ```python
    params = {"weight": jnp.ones((3, 4)), "bias": jnp.ones(3)}
    states = lopt.features.init_tensors(jnp.zeros_like, params)
    assert lopt.features.by_path(states, params)["['bias']"].shape == (3,)
    ```

    **Arguments:**

    - `states`: What `init_tensors` or `update_tensors` returned.
    - `params`: The parameters.
    - `stacked`: Whether `states` is from `map_stacks` instead.

    **Returns:**

    Each tensor's state, by a path such as `"layers[0].weight"`.
    """
    found = {}
    for group, state in zip(_stack_indices(params), states, strict=True):
        for place, index in enumerate(group):
            has_axis = stacked or len(group) > 1
            found[index] = jax.tree.map(operator.itemgetter(place), state) if has_axis else state
    paths = leaf_paths(params, is_leaf=lambda leaf: leaf is None)
    return {paths[index]: found[index] for index in sorted(found)}


def map_stacks(rule: Callable[..., PyTree], *stacks: Sequence[PyTree]) -> list[PyTree]:
    """Applies a function of one tensor to every tensor of every stack.

    **Arguments:**

    - `rule`: Takes one argument from each of `stacks`, without its first axis.
    - `*stacks`: Lists with one entry for each stack, from `stack` or `map_stacks`. The states from
        `init_tensors` will not do, since that of a lone tensor has no axis for its stack.

    **Returns:**

    A list with the results for each stack, whose first axis runs over the stack's tensors.
    """
    return [_map_stack(rule, arguments) for arguments in zip(*stacks, strict=True)]


def stack(tree: PyTree, params: PyTree) -> list[Float[Array, "_ ..."]]:
    """Gathers the tensors of one shape into stacks, for `map_stacks`.

    **Arguments:**

    - `tree`: The gradients, or anything else in the structure of `params`. `None` counts as zero.
    - `params`: The parameters. Their shapes alone decide which tensors share a stack, so the stacks
        of different trees line up.

    **Returns:**

    A list of float32 arrays, whose first axis runs over tensors. Parameters that are empty or not
    floating-point are left out.
    """
    tensors = as_real_tensors(tree, params)
    return [jnp.stack([tensors[i] for i in group]) for group in _stack_indices(params)]


def unstack(stacks: Sequence[Float[Array, "_ ..."]], grads: PyTree, params: PyTree) -> PyTree:
    """Undoes `stack`, turning stacks of updates into a tree of them.

    **Arguments:**

    - `stacks`: The updates, in the shapes that `stack` gives for `params`.
    - `grads`: The gradients. A leaf that is `None` gets no update.
    - `params`: The parameters.

    **Returns:**

    The updates, in the structure of `grads` and the dtypes of `params`.
    """
    updates = {}
    for group, stacked in zip(_stack_indices(params), stacks, strict=True):
        updates.update(zip(group, jnp.unstack(stacked), strict=True))
    return as_updates(updates, grads, params)


def real_shapes(params: PyTree) -> tuple[list[int], PyTree]:
    """Finds the tensors to train, and the shapes in which a rule sees them.

    Returns their indices, and `params` with a float32 `ShapeDtypeStruct` in place of each of them
    and `None` in place of any other leaf. An index counts every leaf of `params`, and every `None`.
    Empty tensors are left out.
    """
    tensors, structure = _flatten_tensors(params)
    shapes = [
        None if x is None or x.size == 0 else jax.ShapeDtypeStruct(_real_shape(x), jnp.float32)
        for x in tensors
    ]
    indices = [index for index, shape in enumerate(shapes) if shape is not None]
    return indices, structure.unflatten(shapes)


def as_real_tensors(tree: PyTree, params: PyTree, dtype: Any = jnp.float32) -> dict[int, Array]:
    """The leaves of `tree` for each tensor to train, by index. A leaf of `None` becomes zeros.

    With `dtype=None` each keeps its own precision.
    """
    tensors, structure = _flatten_tensors(params)
    leaves = structure.flatten_up_to(as_arrays(tree))

    def as_float(leaf: Any, tensor: Any) -> Array:
        leaf = jnp.zeros_like(tensor) if leaf is None else jnp.asarray(leaf)
        if jnp.iscomplexobj(tensor):
            leaf = jnp.concatenate([jnp.atleast_1d(leaf.real), jnp.atleast_1d(leaf.imag)], -1)
        return leaf if dtype is None else leaf.astype(dtype)

    return {i: as_float(leaves[i], x) for i, x in enumerate(tensors) if x is not None and x.size}


def as_updates(found: Mapping[int, Array], grads: PyTree, params: PyTree) -> PyTree:
    """Undoes `as_real_tensors`, giving the structure of `grads` and the dtypes of `params`."""
    tensors, structure = _flatten_tensors(params)
    # An empty tensor serves as its own update.
    updates = [None if tensor is None or tensor.size else tensor for tensor in tensors]
    for index, update in found.items():
        if jnp.iscomplexobj(tensors[index]):
            real, imaginary = jnp.split(update, 2, -1)
            update = jax.lax.complex(real, imaginary).reshape(tensors[index].shape)
        updates[index] = update.astype(jnp.result_type(tensors[index].dtype))
    grad_leaves = structure.flatten_up_to(grads)
    for index, leaf in enumerate(structure.flatten_up_to(params)):
        is_setting = isinstance(leaf, float) and tensors[index] is None
        if is_setting and eqx.is_array(grad_leaves[index]):
            raise ValueError(f"The number {leaf} has a gradient. {_SETTINGS_ARE_NOT_TRAINED}")
    pairs = zip(updates, grad_leaves, strict=True)
    return structure.unflatten(None if grad is None else update for update, grad in pairs)


def _flatten_tensors(params: PyTree) -> tuple[list[Any], Any]:
    """The leaves of `params`, with `None` for any that cannot be trained, and their structure."""
    leaves, structure = jax.tree.flatten(as_arrays(params), is_leaf=lambda leaf: leaf is None)
    return [leaf if eqx.is_inexact_array(leaf) else None for leaf in leaves], structure


def _real_shape(tensor: Any) -> tuple[int, ...]:
    """The shape of a tensor as the rule sees it. A complex one has its last axis doubled."""
    if not jnp.iscomplexobj(tensor):
        return tensor.shape
    return *tensor.shape[:-1], 2 * math.prod(tensor.shape[-1:])


def _stack_indices(params: PyTree) -> list[list[int]]:
    """For each stack, the indices of its tensors. A stack that is full is followed by a new one."""
    tensors, _ = _flatten_tensors(params)
    shapes = {index: _real_shape(x) for index, x in enumerate(tensors) if x is not None and x.size}
    return group_alike(shapes.items(), lambda index: _LARGEST_STACK // math.prod(shapes[index]))


def _stack_trees(trees: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def _map_stack(rule: Callable[..., PyTree], arguments: tuple[PyTree, ...]) -> PyTree:
    num_tensors = len(jax.tree.leaves(arguments)[0])
    if num_tensors > 1:
        return jax.vmap(rule)(*arguments)
    # A batch axis of one would keep XLA from its fastest matrix products.
    result = rule(*jax.tree.map(lambda leaf: jnp.squeeze(leaf, 0), arguments))
    return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, 0), result)
