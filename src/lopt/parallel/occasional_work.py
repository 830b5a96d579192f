"""Runs an occasional, costly part of a step for just those vectorised problems that are due.

Staggered problems are at different steps, so at almost every step one of them is due for, say, a QR
decomposition. A `cond` would then run it for them all. Here the problems that are due are gathered,
an eighth of the problems at a time. A CPU vectorises only small problems, and keeps the `cond`.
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

_TURNS = 8


def replace_if_due(is_due: Bool[Array, ""], compute: Callable[[], PyTree], old: PyTree) -> PyTree:
    """`compute()` if `is_due`, else `old`."""
    if backend.on_cpu():
        return replace_if(is_due, compute, old)
    traced = jax.make_jaxpr(compute)()
    # Problems that exchange data, or that call the host, must all go through it together.
    if traced.effects:
        return replace_if(is_due, compute, old)

    def run(inputs: Sequence[Any]) -> list[Array]:
        return eval_jaxpr(traced.jaxpr, inputs)

    @eqx.filter_custom_jvp
    def replace(arrays: PyTree) -> list[Array]:
        is_due, inputs, old = arrays
        in_lanes = _in_lanes(run, [False] * len(inputs), 1)
        return [x[0] for x in in_lanes(is_due[None], inputs, [jnp.asarray(x)[None] for x in old])]

    @replace.def_jvp
    def differentiate(primals: PyTree, tangents: PyTree) -> PyTree:
        """Reverse mode cannot go through a loop of unknown length."""
        return eqx.filter_jvp(
            lambda x: replace_if(x[0], lambda: run(x[1]), x[2]), primals, tangents
        )

    leaves, structure = jax.tree.flatten(old)
    return structure.unflatten(replace((jnp.asarray(is_due), list(traced.consts), leaves)))


def _in_lanes(run: Callable[..., list[Array]], has_lanes: Sequence[bool], at_once: int) -> Any:
    """`replace_if_due` over a first axis of lanes, which only the marked inputs have.

    Each `vmap` around it adds its own axis to the lanes.
    """

    @custom_vmap
    def replace(is_due: Array, inputs: list[Any], old: list[Array]) -> list[Array]:
        def replace_some(left: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            [lanes] = jnp.nonzero(left[0], size=at_once, fill_value=len(is_due))
            pairs = zip(inputs, has_lanes, strict=True)
            own = [x.at[lanes].get(mode="clip") if has else x for x, has in pairs]
            new = jax.vmap(run, ([0 if has else None for has in has_lanes],), axis_size=at_once)(
                own
            )
            return jax.tree.map(lambda x, y: x.at[lanes].set(y, mode="drop"), left, (False, new))

        return lax.while_loop(lambda left: left[0].any(), replace_some, (is_due, old))[1]

    @replace.def_vmap
    def add_lanes(size: int, is_batched: PyTree, is_due: Array, inputs: Any, old: Any) -> PyTree:
        count = is_due.shape[-1]

        def merge(x: Array, is_batched: bool, has_lanes: bool = True) -> Array:
            x = x if is_batched else x[None]
            x = x if has_lanes else x[:, None]
            return jnp.broadcast_to(x, (size, count, *x.shape[2:])).reshape(
                size * count, *x.shape[2:]
            )

        marks = list(zip(is_batched[1], has_lanes, strict=True))
        inputs = [
            merge(x, *mark) if any(mark) else x for x, mark in zip(inputs, marks, strict=True)
        ]
        more = math.ceil(size / _TURNS) if is_batched[0] else size
        new = _in_lanes(run, list(map(any, marks)), at_once * more)(
            merge(is_due, is_batched[0]), inputs, list(map(merge, old, is_batched[2]))
        )
        return [x.reshape(size, count, *x.shape[1:]) for x in new], [True] * len(new)

    return replace
