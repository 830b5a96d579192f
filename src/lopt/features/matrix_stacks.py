"""Runs a rule for one matrix over all of a model's matrices, wherever they are sharded.

Leaves of the same shape and layout are joined in a stack of `(count, rows, columns)`, so the rule
is compiled once for each. A vector is a matrix of one column. The rule's state stays in these
stacks, and is split over devices along the same axes as the parameters. Which leaves share a stack
does not depend on that split, so a state can be restored on any mesh.
"""

import functools
import math
import operator
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, PyTree

from lopt.features.axes import leaf_layouts
from lopt.features.tensor_layout import TensorLayout, group_alike
from lopt.features.tensors import STATE_MISMATCH_MESSAGE, as_real_tensors, as_updates, real_shapes

Stack = Float[Array, "count rows columns"]
Update = TypeVar("Update", bound=Callable[..., Any])


class StackPlan(NamedTuple):
    """The leaves that share a stack.

    `reading` is the layout that they have in common, and `indices` are their places among the
    leaves of the parameters, as `real_shapes` counts them.
    """

    tensor_layout: TensorLayout
    indices: list[int]

    def join(self, tensors: Mapping[int, Array]) -> Stack:
        """Joins this plan's tensors into one stack.

        A tensor's own stacking axes vary slowest along the stack's first axis, so that a tensor
        that is sharded along them stays sharded.
        """
        count, rows, columns = self.tensor_layout.stack_shape
        order = self.tensor_layout.axis_order
        parts = [tensors[i].transpose(order).reshape(count, 1, rows, columns) for i in self.indices]
        return jnp.concatenate(parts, 1).reshape(-1, rows, columns)

    def mean_squares(self, tensors: Mapping[int, Array]) -> Float[Array, " count"]:
        """The mean square of each matrix that `join` would give, without the copying."""
        axes = [axis for axis, letter in enumerate(self.tensor_layout.letters) if letter != "s"]
        return jnp.stack([jnp.mean(jnp.square(tensors[i]), axes) for i in self.indices], -1).ravel()

    def split(self, stack: Stack) -> dict[int, Array]:
        """Undoes `join`."""
        order = self.tensor_layout.axis_order
        shape = [self.tensor_layout.shape[axis] for axis in order]
        inverse = np.argsort(order).tolist()
        parts = jnp.unstack(stack.reshape(-1, len(self.indices), *stack.shape[1:]), axis=1)
        return {
            i: x.reshape(shape).transpose(inverse) for i, x in zip(self.indices, parts, strict=True)
        }


def layouts_by_index(
    params: PyTree, axes: Mapping[str, str]
) -> dict[int, tuple[str, TensorLayout]]:
    """The path and the layout of each tensor to train, by its index."""
    indices, shapes = real_shapes(params)
    return dict(zip(indices, leaf_layouts(shapes, axes).items(), strict=True))


def plan_stacks(
    params: PyTree, axes: Mapping[str, str], also_by: Callable[[int], Hashable] = lambda _: None
) -> list[StackPlan]:
    """Sorts the tensors to train into stacks, by their layouts and by `also_by(their index)`."""
    layouts = {index: layout for index, (_, layout) in layouts_by_index(params, axes).items()}
    kinds = {i: (x.shape, x.letters, x.is_table, also_by(i)) for i, x in layouts.items()}
    return [StackPlan(layouts[group[0]], group) for group in group_alike(kinds.items())]


def init_stacks(
    rule: Callable[[TensorLayout], PyTree], params: PyTree, axes: Mapping[str, str]
) -> list[PyTree]:
    """The state of each stack, from a `rule` that makes one matrix's.

    It warns of the leaves whose layout may be wrong in a way that matters.
    """
    layouts_by_path = dict(layouts_by_index(params, axes).values())
    warn_of_guesses(layouts_by_path)
    tensors = as_real_tensors(params, params)

    def init_stack(plan: StackPlan) -> PyTree:
        count = len(plan.indices) * plan.tensor_layout.stack_shape[0]

        def repeat(leaf: Array) -> Array:
            return jnp.broadcast_to(leaf, (count, *leaf.shape))

        def make() -> PyTree:
            return jax.tree.map(repeat, rule(plan.tensor_layout))

        sharding = _known_sharding(tensors[plan.indices[0]])
        if sharding is None:
            return make()
        shapes = jax.eval_shape(make)
        shardings = jax.tree.map(lambda x: _state_sharding(sharding, plan, x.shape), shapes)
        return _make_sharded(make, shardings)

    return [init_stack(plan) for plan in plan_stacks(params, axes)]


def update_stacks(
    rule: Callable[..., tuple[Array, PyTree]],
    states: Sequence[PyTree],
    grads: PyTree,
    params: PyTree,
    *others: PyTree,
    axes: Mapping[str, str],
) -> tuple[PyTree, list[PyTree]]:
    """Calls `update, state = rule(layout, state, mean_square, grad, *others)` for each matrix.

    The rule sees float32. `mean_square` is that of the matrix's parameters, and `others` are
    further pytrees in the structure of `params`.
    """
    plans = plan_stacks(params, axes)
    if len(states) != len(plans):
        raise ValueError(STATE_MISMATCH_MESSAGE)

    tensors = as_real_tensors(params, params)
    trees = [as_real_tensors(tree, params) for tree in (grads, *others)]
    updates, next_states = {}, []
    for plan, state in zip(plans, states, strict=True):
        update_stack = jax.vmap(functools.partial(rule, plan.tensor_layout))
        # An accelerator rounds a product's inputs by default, which would blur small eigenvalues.
        with jax.default_matmul_precision("highest"):
            stack, state = update_stack(state, plan.mean_squares(tensors), *map(plan.join, trees))
        updates |= plan.split(stack)
        next_states.append(state)
    return as_updates(updates, grads, params), next_states


def stacks_by_path(
    states: Sequence[PyTree], params: PyTree, axes: Mapping[str, str]
) -> dict[str, PyTree]:
    """Each tensor's state by its path. Its arrays have a first axis over the tensor's matrices."""
    found = {}
    for plan, state in zip(plan_stacks(params, axes), states, strict=True):
        for place, index in enumerate(plan.indices):
            own_matrices = operator.itemgetter(slice(place, None, len(plan.indices)))
            found[index] = jax.tree.map(own_matrices, state)
    return {path: found[index] for index, (path, _) in layouts_by_index(params, axes).items()}


def warn_of_guesses(layouts: Mapping[str, TensorLayout]) -> None:
    """Warns of the leaves whose guessed layout may put several layers in one matrix."""
    doubtful = [
        f"{path or 'the array'} {layout.shape} as {layout.letters!r}"
        for path, layout in layouts.items()
        if layout.may_mix_layers
    ]
    if doubtful:
        more = f", and {len(doubtful) - 3} more" if len(doubtful) > 3 else ""
        warnings.warn(
            f"By their shapes alone, these are read as matrices: {', '.join(doubtful[:3])}{more}. "
            "If an axis stacks layers, that mixes them. Pass `axes` to say which axis is which.",
            stacklevel=2,
        )


def _known_sharding(tensor: Array) -> NamedSharding | None:
    """How a tensor is sharded over a mesh, or `None` if it is on no mesh or that cannot be seen.

    Under `jit`, only a mesh's explicit axes can be seen.
    """
    is_traced = isinstance(tensor, Tracer)
    sharding = jax.typeof(tensor).sharding if is_traced else tensor.sharding
    if not isinstance(sharding, NamedSharding):
        return None
    if is_traced and not sharding.mesh.explicit_axes:
        return None
    return sharding


def _state_sharding(
    sharding: NamedSharding, plan: StackPlan, shape: tuple[int, ...]
) -> NamedSharding:
    """How to shard an array of a stack's state, given the `sharding` of the stack's first tensor.

    The array's first axis is split as the tensor's stacking axes are. If the array holds matrices,
    its last two axes are split as the tensor's rows and columns are. A mesh axis that would not
    divide the array evenly is left out.
    """
    holds_matrices = len(shape) > 2
    mesh_axes: list[list[str]] = [[] for _ in shape]
    for letter, entry in zip(plan.tensor_layout.letters, sharding.spec, strict=False):
        if letter != "s" and not holds_matrices:
            continue
        axis = {"s": 0, "r": -2, "c": -1}[letter]
        for name in jax.tree.leaves(entry):
            num_shards = math.prod(sharding.mesh.shape[x] for x in [*mesh_axes[axis], name])
            if shape[axis] % num_shards == 0:
                mesh_axes[axis].append(name)
    return sharding.update(spec=PartitionSpec(*(tuple(names) or None for names in mesh_axes)))


def _make_sharded(make: Callable[[], PyTree], shardings: PyTree) -> PyTree:
    """Calls `make`, building each shard on its own device, so that none has to hold the whole."""
    if isinstance(jax.tree.leaves(shardings)[0].mesh, jax.sharding.Mesh):
        return jax.jit(make, out_shardings=shardings)()
    # The mesh is abstract, so this is already being traced.
    return jax.sharding.reshard(make(), shardings)


def on_automatic_axes(update: Update) -> Update:
    """Decorates an optimizer's `update`, to leave the sharding inside it to the compiler.

    On a mesh's explicit axes, JAX would ask how every product and reshape is to be sharded. The
    updates come out sharded as the gradients are, and the state as it was.
    """

    @functools.wraps(update)
    def wrapped(self: Any, grads: PyTree, state: PyTree, params: PyTree, **extra: Any) -> PyTree:
        arrays, rest = eqx.partition((self, grads, state, params, extra), eqx.is_array)
        meshes = [
            jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays) if isinstance(x, Array)
        ]
        meshes = [mesh for mesh in meshes if mesh.explicit_axes]
        if not meshes:
            return update(self, grads, state, params, **extra)

        def call(arrays: PyTree) -> PyTree:
            *arguments, extra = eqx.combine(arrays, rest)
            return update(*arguments, **extra)

        mesh = meshes[0]
        like_outputs = eqx.filter(grads, eqx.is_inexact_array), state
        shardings = jax.tree.map(
            lambda x: NamedSharding(mesh, jax.typeof(x).sharding.spec), like_outputs
        )
        with jax.sharding.use_abstract_mesh(mesh):
            automatic = jax.sharding.auto_axes(
                call, axes=mesh.explicit_axes, out_sharding=shardings
            )
            return automatic(arrays)

    return cast(Update, wrapped)
