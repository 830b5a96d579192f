"""Runs one step of the rule on JAX's arrays: measure every stack, decide, move, and maybe turn."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from lopt._internal.trees import replace_if, select
from lopt._pretrained import control, direction, packed_state, rule, trained
from lopt._pretrained.array_library import Backend, round_updates
from lopt._pretrained.direction import Knobs, Sizes
from lopt._pretrained.jax_stacks import Stack, hidden_range, map_parts, take_leaves
from lopt._pretrained.moments import PROGRESS_SIZE, Progress
from lopt._pretrained.packed_state import Record
from lopt._pretrained.rate_schedule import Moment
from lopt.features.matrix_stacks import StackPlan
from lopt.optimizers.soap.eigenbases import orthonormalise
from lopt.parallel import backend
from lopt.parallel.occasional_work import replace_if_due

Leaves = dict[int, Array]


class Tensors(NamedTuple):
    """The arrays that go with each leaf, by its index."""

    grads: Leaves
    params: Leaves
    momentum: Leaves
    records: Leaves


def take_step(
    weights: Array,
    stacks: Sequence[Stack],
    tensors: Tensors,
    settings: rule.Settings,
    totals: rule.Totals,
    now: Moment,
    step: Array,
    refresh_every: int | None,
) -> tuple[Leaves, Tensors, rule.Totals]:
    """The updates, the tensors with their next momentum and records, and the next totals."""
    parts, counts = [part for x in stacks for part in x.parts], [x.num_matrices for x in stacks]
    shapes = control.read_shapes(JAX, [stack.layout for stack in stacks], counts)
    sizes = Sizes(*jnp.concatenate([_measure(x, tensors) for x in stacks], 1))
    starts = [packed_state.join(part, tensors.records, PROGRESS_SIZE) for part in parts]
    past = packed_state.read_progress(jnp.concatenate(starts))

    def judge() -> Array:
        evidence = trained.Evidence(*jnp.concatenate([_examine(x, tensors) for x in stacks], 1))
        return trained.judge(JAX, evidence, shapes, settings.fine_tune, past).trained

    past = past._replace(trained=replace_if((past.first_rms == 0).any(), judge, past.trained))
    knobs, progress, totals = rule.decide(JAX, weights, shapes, sizes, past, settings, totals, now)

    table, updates, momentum, kept = jnp.stack([*knobs, *progress], 1), {}, {}, {}
    after, places = None, hidden_range(max(len(stack.indices) for stack in stacks))
    for stack, end in zip(stacks, itertools.accumulate(counts), strict=True):
        own = table[end - stack.num_matrices : end]
        timing = direction.plan_turn(stack.layout, step, refresh_every)
        compute = functools.partial(_move, stack, *timing)
        results = map_parts(compute, functools.partial(_read, tensors), stack, own, after)
        after = results[2][0, 0, 0] if len(stack.parts) > 1 else after
        for index, (update, mean, packed) in take_leaves(stack, results, places).items():
            alone = stack.plan._replace(indices=[index])
            updates |= alone.split(update)
            momentum |= alone.split(mean)
            kept |= packed_state.split(alone, packed)
    # The old arrays are never chosen, but the compiler now shards the new ones as they were.
    momentum, kept = select(step >= 0, (momentum, kept), (tensors.momentum, tensors.records))
    return updates, tensors._replace(momentum=momentum, records=kept), totals


def _measure(stack: Stack, tensors: Tensors) -> Array:
    def read(part: StackPlan) -> tuple[Array, Array]:
        return _join(part, tensors.grads), _join(part, tensors.params)

    sizes = map_parts(lambda x, _: direction.measure(JAX, stack.layout, *x), read, stack)
    return jnp.stack(sizes).reshape(len(sizes), -1)


def _examine(stack: Stack, tensors: Tensors) -> Array:
    samples = [trained.sample(_join(part, tensors.params)) for part in stack.parts]
    return jnp.stack(trained.examine(JAX, jax.lax.stop_gradient(jnp.concatenate(samples))))


def _read(tensors: Tensors, part: StackPlan) -> tuple[Array, ...]:
    return *(_join(part, leaves) for leaves in tensors[:3]), packed_state.join(
        part, tensors.records
    )


def _move(
    stack: Stack,
    is_due: Array,
    period: Any,
    arrays: tuple[Array, ...],
    table: Array,
) -> tuple[Array, Array, Array]:
    """A part's updates, and its next momentum and records.

    `table` has a row for each matrix, of its `Knobs` and then its `Progress`.
    """
    (grads, params, mean, packed), layout = arrays, stack.layout
    knobs, progress = Knobs(*table.T[:-PROGRESS_SIZE]), Progress(*table.T[-PROGRESS_SIZE:])
    _, remainder, moments = packed_state.unpack(layout, stack.half is not None, packed)
    updates, mean, moments, signals = direction.move(
        JAX, layout, knobs, (grads, params, mean, moments)
    )
    progress = direction.watch(progress, knobs, signals)
    if remainder is not None:
        # The compiler may skip a conversion to a lower precision and back, but not this.
        bits = {"exponent_bits": 8, "mantissa_bits": jnp.finfo(stack.half).nmant}
        rounded = functools.partial(jax.lax.reduce_precision, **bits)
        updates, remainder = round_updates(jnp, rounded, params, updates, remainder)
    packed = packed_state.overwrite(packed, Record(progress, remainder, moments), with_bases=False)

    def turn() -> tuple[Array, Array]:
        old = packed_state.unpack(layout, stack.half is not None, packed)
        turned, sides = direction.turn(JAX, knobs, progress, period, (grads, mean, old.moments))
        return turned, packed_state.overwrite(packed, old._replace(moments=sides), with_bases=True)

    if layout.is_rotated:
        mean, packed = replace_if_due(is_due, turn, (mean, packed))
    return updates.astype(stack.half or jnp.float32), mean, packed


def _join(part: StackPlan, leaves: Mapping[int, Array]) -> Array:
    return part.join({i: leaves[i].astype(jnp.float32) for i in part.indices})


def _einsum(letters: str, first: Array, second: Array) -> Array:
    """Leaves out the axes of length one, which would keep XLA from its fastest products."""
    operands, result = letters.split("->")
    lengths = dict(zip(operands.replace(",", ""), first.shape + second.shape, strict=True))
    kept = "".join(x for x in letters if lengths.get(x) != 1)
    # An accelerator rounds a product's inputs by default, which would blur small eigenvalues.
    product = jnp.einsum(kept, first.squeeze(), second.squeeze(), precision="highest")
    return product.reshape([lengths[x] for x in result])


def _orthonormalise(matrices: Array) -> Array:
    batch = matrices.reshape(-1, *matrices.shape[2:])
    return backend.divide_among_devices(jax.vmap(orthonormalise), batch).reshape(matrices.shape)


JAX = Backend(
    xp=jnp,
    array=lambda values: jnp.asarray(np.asarray(values, np.float32)),
    identity=packed_state.identity,
    einsum=_einsum,
    add_product=lambda total, first, second: total + first * second,
    mean_product=lambda first, second: jnp.mean(first * second, (-2, -1)),
    stop_gradient=jax.lax.stop_gradient,
    take_along_axis=jnp.take_along_axis,
    orthonormalise=_orthonormalise,
)
