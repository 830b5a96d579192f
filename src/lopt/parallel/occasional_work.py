"""Runs an occasional, costly part of a step for just those vectorised problems that are due.

Staggered problems are at different steps, so at almost every step one of them is due for, say, a QR
decomposition. A `cond` would then run it for them all. Here the problems that are due are gathered,
an eighth of the problems at a time. A CPU vectorises only small problems, and keeps the `cond`.

A *lane* is one index of a vectorised axis, which here is one problem.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.core import eval_jaxpr
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, PyTree

from lopt._internal.trees import replace_if
from lopt.parallel import backend

# One pass of the loop gathers 1 / `_MAX_PASSES` of the lanes, for each `vmap` around it.
_MAX_PASSES = 8


def replace_if_due(is_due: Bool[Array, ""], compute: Callable[[], PyTree], old: PyTree) -> PyTree:
    """Returns `compute()` if `is_due`, and otherwise `old`, which must have the same shapes."""
    if backend.on_cpu():
        return replace_if(is_due, compute, old)
    traced = jax.make_jaxpr(compute)()
    # Problems that exchange data, or that call the host, must all go through it together.
    if traced.effects:
        return replace_if(is_due, compute, old)

    # Tracing has turned what `compute` closes over into `traced.consts`. As explicit inputs, those
    # can be gathered by lane.
    def run(inputs: Sequence[Any]) -> list[Array]:
        return eval_jaxpr(traced.jaxpr, inputs)

    @eqx.filter_custom_jvp
    def replace(arrays: PyTree) -> list[Array]:
        is_due, inputs, old = arrays
        # Outside any `vmap` there is a single lane.
        replace_lanes = _replace_due_lanes(run, [False] * len(inputs), lanes_per_pass=1)
        new = replace_lanes(is_due[None], inputs, [jnp.asarray(x)[None] for x in old])
        return [x[0] for x in new]

    def replace_by_cond(arrays: PyTree) -> PyTree:
        is_due, inputs, old = arrays
        return replace_if(is_due, lambda: run(inputs), old)

    @replace.def_jvp
    def differentiate(primals: PyTree, tangents: PyTree) -> PyTree:
        """Differentiates the `cond`, as reverse mode cannot go through a loop of unknown length."""
        return eqx.filter_jvp(replace_by_cond, primals, tangents)

    old_leaves, structure = jax.tree.flatten(old)
    new_leaves = replace((jnp.asarray(is_due), list(traced.consts), old_leaves))
    return structure.unflatten(new_leaves)


def _replace_due_lanes(
    run: Callable[..., list[Array]], has_lanes: Sequence[bool], lanes_per_pass: int
) -> Any:
    """Builds `replace(is_due, inputs, old)`, which puts `run(inputs)` in the lanes that are due.

    The lanes are the first axis of `is_due`, of each array in `old`, and of the inputs for which
    `has_lanes` is true. A loop takes `lanes_per_pass` of the due lanes at a time, until none is
    left. Each `vmap` around the function merges its own axis into the lanes.
    """

    @custom_vmap
    def replace(is_due: Array, inputs: list[Any], old: list[Array]) -> list[Array]:
        in_axes = [0 if has else None for has in has_lanes]

        def any_is_due(carry: tuple[Array, list[Array]]) -> Array:
            still_due, _ = carry
            return still_due.any()

        def one_pass(carry: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            still_due, values = carry
            # If too few lanes are due, the other indices are out of bounds. Reading clips them,
            # and writing drops them.
            [lanes] = jnp.nonzero(still_due, size=lanes_per_pass, fill_value=len(is_due))
            gathered = [
                x.at[lanes].get(mode="clip") if has else x
                for x, has in zip(inputs, has_lanes, strict=True)
            ]
            new = jax.vmap(run, in_axes=(in_axes,), axis_size=lanes_per_pass)(gathered)
            still_due = still_due.at[lanes].set(False, mode="drop")
            values = jax.tree.map(lambda x, y: x.at[lanes].set(y, mode="drop"), values, new)
            return still_due, values

        _, values = lax.while_loop(any_is_due, one_pass, (is_due, old))
        return values

    @replace.def_vmap
    def add_lanes(size: int, is_batched: PyTree, is_due: Array, inputs: Any, old: Any) -> PyTree:
        """The rule for a `vmap` over an axis of this `size`, which multiplies the lanes."""
        due_is_batched, inputs_are_batched, old_is_batched = is_batched
        num_lanes = is_due.shape[-1]

        def merge(x: Array, is_batched: bool, has_lanes: bool = True) -> Array:
            """Gives `x` the new axis and that of the lanes, if it lacks them, and joins the two."""
            x = x if is_batched else x[None]
            x = x if has_lanes else x[:, None]
            shape = x.shape[2:]
            x = jnp.broadcast_to(x, (size, num_lanes, *shape))
            return x.reshape(size * num_lanes, *shape)

        # An input that has neither axis is the same for all lanes, and is not copied for each.
        merged_inputs, merged_has_lanes = [], []
        for x, batched, has in zip(inputs, inputs_are_batched, has_lanes, strict=True):
            varies = bool(batched or has)
            merged_inputs.append(merge(x, batched, has) if varies else x)
            merged_has_lanes.append(varies)
        merged_is_due = merge(is_due, due_is_batched)
        merged_old = [merge(x, batched) for x, batched in zip(old, old_is_batched, strict=True)]

        # If `is_due` does not vary along the new axis, all of that axis is due at once.
        growth = math.ceil(size / _MAX_PASSES) if due_is_batched else size
        replace_merged = _replace_due_lanes(run, merged_has_lanes, lanes_per_pass * growth)
        new = replace_merged(merged_is_due, merged_inputs, merged_old)
        return [x.reshape(size, num_lanes, *x.shape[1:]) for x in new], [True] * len(new)

    return replace
