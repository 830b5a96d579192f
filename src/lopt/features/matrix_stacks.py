"""Runs a rule for one matrix over all of a model's matrices, wherever they are sharded.

Leaves of the same shape and reading are joined in a stack of `(count, rows, columns)`, so the rule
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

from lopt.features.axes import read_leaves
from lopt.features.tensor_layout import TensorLayout, group_alike
from lopt.features.tensors import OTHER_PARAMETERS, as_real_tensors, as_updates, real_shapes

Stack = Float[Array, "count rows columns"]
Update = TypeVar("Update", bound=Callable[..., Any])


class StackPlan(NamedTuple):
    """The leaves that share a stack: how each is read, and their indices in the parameters."""

    reading: TensorLayout
    indices: list[int]

    def join(self, tensors: Mapping[int, Array]) -> Stack:
        """The stack of these tensors. Their own stacking axes vary slowest, to stay sharded."""
        count, rows, columns = self.reading.stack_shape
        order = self.reading.axis_order
        parts = [tensors[i].transpose(order).reshape(count, 1, rows, columns) for i in self.indices]
        return jnp.concatenate(parts, 1).reshape(-1, rows, columns)

    def mean_squares(self, tensors: Mapping[int, Array]) -> Float[Array, " count"]:
        """The mean square of each matrix that `join` would give, without the copying."""
        axes = [axis for axis, letter in enumerate(self.reading.letters) if letter != "s"]
        return jnp.stack([jnp.mean(jnp.square(tensors[i]), axes) for i in self.indices], -1).ravel()

    def split(self, stack: Stack) -> dict[int, Array]:
        """Undoes `join`."""
        order = self.reading.axis_order
        shape, inverse = [self.reading.shape[axis] for axis in order], np.argsort(order).tolist()
        parts = jnp.unstack(stack.reshape(-1, len(self.indices), *stack.shape[1:]), axis=1)
        return {
            i: x.reshape(shape).transpose(inverse) for i, x in zip(self.indices, parts, strict=True)
        }


def read_parameters(params: PyTree, axes: Mapping[str, str]) -> dict[int, tuple[str, TensorLayout]]:
    """The path and the reading of each tensor to train, by its index."""
    indices, shapes = real_shapes(params)
    return dict(zip(indices, read_leaves(shapes, axes).items(), strict=True))


def plan_stacks(
    params: PyTree, axes: Mapping[str, str], also_by: Callable[[int], Hashable] = lambda _: None
) -> list[StackPlan]:
    """Sorts the tensors to train into stacks, by their layouts and by `also_by(their index)`."""
    readings = {index: reading for index, (_, reading) in read_parameters(params, axes).items()}
    kinds = {i: (x.shape, x.letters, x.is_table, also_by(i)) for i, x in readings.items()}
    return [StackPlan(readings[group[0]], group) for group in group_alike(kinds.items())]


def init_stacks(
    rule: Callable[[TensorLayout], PyTree], params: PyTree, axes: Mapping[str, str]
) -> list[PyTree]:
    """The state of each stack, from a `rule` that makes one matrix's.

    It warns of the leaves whose reading may be wrong in a way that matters.
    """
    warn_of_guesses(dict(read_parameters(params, axes).values()))
    tensors = as_real_tensors(params, params)

    def init_stack(plan: StackPlan) -> PyTree:
        count = len(plan.indices) * plan.reading.stack_shape[0]

        def repeat(leaf: Array) -> Array:
            return jnp.broadcast_to(leaf, (count, *leaf.shape))

        def make() -> PyTree:
            return jax.tree.map(repeat, rule(plan.reading))

        if (sharding := _known_sharding(tensors[plan.indices[0]])) is None:
            return make()
        like = jax.eval_shape(make)
        return _make_sharded(make, jax.tree.map(lambda x: _like(sharding, plan, x.shape), like))

    return [init_stack(plan) for plan in plan_stacks(params, axes)]


def update_stacks(
    rule: Callable[..., tuple[Array, PyTree]],
    states: Sequence[PyTree],
    grads: PyTree,
    params: PyTree,
    *others: PyTree,
    axes: Mapping[str, str],
) -> tuple[PyTree, list[PyTree]]:
    """Calls `update, state = rule(reading, state, mean_square, grad, *others)` for each matrix.

    The rule sees float32. `mean_square` is that of the matrix's parameters, and `others` are
    further pytrees in the structure of `params`.
    """
    plans = plan_stacks(params, axes)
    if len(states) != len(plans):
        raise ValueError(OTHER_PARAMETERS)

    tensors, *trees = (as_real_tensors(tree, params) for tree in (params, grads, *others))
    updates, next_states = {}, []
    for plan, state in zip(plans, states, strict=True):
        update_stack = jax.vmap(functools.partial(rule, plan.reading))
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
    return {path: found[index] for index, (path, _) in read_parameters(params, axes).items()}


def warn_of_guesses(readings: Mapping[str, TensorLayout]) -> None:
    doubtful = [
        f"{path or 'the array'} {reading.shape} as {reading.letters!r}"
        for path, reading in readings.items()
        if reading.may_mix_layers
    ]
    if doubtful:
        more = f", and {len(doubtful) - 3} more" if len(doubtful) > 3 else ""
        warnings.warn(
            f"By their shapes alone, these are read as matrices: {', '.join(doubtful[:3])}{more}. "
            "If an axis stacks layers, that mixes them. Pass `axes` to say which axis is which.",
            stacklevel=2,
        )


def _known_sharding(tensor: Array) -> NamedSharding | None:
    """How a tensor lies on a mesh. Under `jit`, only explicit axes can be seen."""
    sharding = jax.typeof(tensor).sharding if isinstance(tensor, Tracer) else tensor.sharding
    is_known = isinstance(sharding, NamedSharding) and (
        not isinstance(tensor, Tracer) or sharding.mesh.explicit_axes
    )
    return sharding if is_known else None  # pyright: ignore[reportReturnType]


def _like(sharding: NamedSharding, plan: StackPlan, shape: tuple[int, ...]) -> NamedSharding:
    """Splits an array of a stack's state over the mesh axes that split the stack's first tensor.

    The first axis goes with the stacked ones, and the last two with the rows and the columns. A
    mesh axis that does not divide its length is left out.
    """
    names: list[list[str]] = [[] for _ in shape]
    for letter, entry in zip(plan.reading.letters, sharding.spec, strict=False):
        axis = {"s": 0, "r": -2, "c": -1}[letter]
        for name in jax.tree.leaves(entry) if letter == "s" or len(shape) > 2 else []:
            if shape[axis] % math.prod(sharding.mesh.shape[x] for x in [*names[axis], name]) == 0:
                names[axis].append(name)
    return sharding.update(spec=PartitionSpec(*(tuple(x) or None for x in names)))


def _make_sharded(make: Callable[[], PyTree], shardings: PyTree) -> PyTree:
    """What `make` returns, built in its parts, so that no device has to hold the whole."""
    if isinstance(jax.tree.leaves(shardings)[0].mesh, jax.sharding.Mesh):
        return jax.jit(make, out_shardings=shardings)()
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

        like = eqx.filter(grads, eqx.is_inexact_array), state
        out = jax.tree.map(lambda x: NamedSharding(meshes[0], jax.typeof(x).sharding.spec), like)
        with jax.sharding.use_abstract_mesh(meshes[0]):
            return jax.sharding.auto_axes(call, axes=meshes[0].explicit_axes, out_sharding=out)(
                arrays
            )

    return cast(Update, wrapped)
