"""Runs one step of the rule on JAX's arrays: measure, decide, move, and at times refresh."""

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
from lopt._pretrained.direction import Coefficients, Sizes
from lopt._pretrained.jax_stacks import Stack, hidden_range, map_parts, take_leaves
from lopt._pretrained.moments import PROGRESS_SIZE, Progress
from lopt._pretrained.packed_state import Record
from lopt._pretrained.rate_schedule import SchedulePoint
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
    now: SchedulePoint,
    step: Array,
    refresh_every: int | None,
) -> tuple[Leaves, Tensors, rule.Totals]:
    """The updates, the tensors with their next momentum and records, and the next totals."""
    parts = [part for stack in stacks for part in stack.parts]
    counts = [stack.num_matrices for stack in stacks]
    shapes = control.describe_shapes(JAX, [stack.layout for stack in stacks], counts)
    sizes = Sizes(*jnp.concatenate([_measure(x, tensors) for x in stacks], 1))
    starts = [packed_state.join(part, tensors.records, PROGRESS_SIZE) for part in parts]
    past = packed_state.read_progress(jnp.concatenate(starts))

    def detect_trained() -> Array:
        evidence = trained.Evidence(
            *jnp.concatenate([_gather_evidence(x, tensors) for x in stacks], 1)
        )
        return trained.mark_trained(JAX, evidence, shapes, settings.fine_tune, past).trained

    has_new_matrices = (past.first_rms == 0).any()
    past = past._replace(trained=replace_if(has_new_matrices, detect_trained, past.trained))
    coefficients, progress, totals = rule.decide(
        JAX, weights, shapes, sizes, past, settings, totals, now
    )

    table = jnp.stack([*coefficients, *progress], 1)
    places = hidden_range(max(len(stack.indices) for stack in stacks))
    updates, momentum, records = {}, {}, {}
    after = None
    for stack, end in zip(stacks, itertools.accumulate(counts), strict=True):
        own = table[end - stack.num_matrices : end]
        is_due, period = direction.plan_refresh(stack.layout, step, refresh_every)
        compute = functools.partial(_move, stack, is_due, period)
        results = map_parts(compute, functools.partial(_read, tensors), stack, own, after)
        if len(stack.parts) > 1:
            # The next stack waits for this one, so that their results are not allocated together.
            _, _, new_records = results
            after = new_records[0, 0, 0]
        for index, (update, mean, packed) in take_leaves(stack, results, places).items():
            alone = stack.plan._replace(indices=[index])
            updates |= alone.split(update)
            momentum |= alone.split(mean)
            records |= packed_state.split(alone, packed)
    # The old arrays are never chosen. This only makes the compiler shard the new ones like them.
    momentum, records = select(step >= 0, (momentum, records), (tensors.momentum, tensors.records))
    return updates, tensors._replace(momentum=momentum, records=records), totals


def _measure(stack: Stack, tensors: Tensors) -> Array:
    def read(part: StackPlan) -> tuple[Array, Array]:
        return _join(part, tensors.grads), _join(part, tensors.params)

    sizes = map_parts(lambda x, _: direction.measure(JAX, stack.layout, *x), read, stack)
    return jnp.stack(sizes).reshape(len(sizes), -1)


def _gather_evidence(stack: Stack, tensors: Tensors) -> Array:
    samples = [trained.sample(_join(part, tensors.params)) for part in stack.parts]
    return jnp.stack(trained.gather_evidence(JAX, jax.lax.stop_gradient(jnp.concatenate(samples))))


def _read(tensors: Tensors, part: StackPlan) -> tuple[Array, ...]:
    """A part's gradients, values, momentum and packed records."""
    return (
        _join(part, tensors.grads),
        _join(part, tensors.params),
        _join(part, tensors.momentum),
        packed_state.join(part, tensors.records),
    )


def _move(
    stack: Stack,
    is_due: Array,
    period: Any,
    arrays: tuple[Array, ...],
    table: Array,
) -> tuple[Array, Array, Array]:
    """A part's updates, and its next momentum and records.

    `table` has a row for each matrix, of its `Coefficients` and then its `Progress`.
    """
    grads, params, mean, packed = arrays
    layout = stack.layout
    coefficients = Coefficients(*table.T[:-PROGRESS_SIZE])
    progress = Progress(*table.T[-PROGRESS_SIZE:])
    _, remainder, moments = packed_state.unpack(layout, stack.half is not None, packed)
    updates, mean, moments, signals = direction.move(
        JAX, layout, coefficients, (grads, params, mean, moments)
    )
    progress = direction.average_signals(progress, coefficients, signals)
    if remainder is not None:
        # The compiler may skip a conversion to a lower precision and back, but not this.
        bits = {"exponent_bits": 8, "mantissa_bits": jnp.finfo(stack.half).nmant}
        rounded = functools.partial(jax.lax.reduce_precision, **bits)
        updates, remainder = round_updates(jnp, rounded, params, updates, remainder)
    packed = packed_state.overwrite(packed, Record(progress, remainder, moments), with_bases=False)

    def refresh() -> tuple[Array, Array]:
        old = packed_state.unpack(layout, stack.half is not None, packed)
        new_mean, sides = direction.refresh_bases(
            JAX, coefficients, progress, period, (grads, mean, old.moments)
        )
        return new_mean, packed_state.overwrite(
            packed, old._replace(moments=sides), with_bases=True
        )

    if layout.is_rotated:
        mean, packed = replace_if_due(is_due, refresh, (mean, packed))
    return updates.astype(stack.half or jnp.float32), mean, packed


def _join(part: StackPlan, leaves: Mapping[int, Array]) -> Array:
    return part.join({i: leaves[i].astype(jnp.float32) for i in part.indices})


def _einsum(letters: str, first: Array, second: Array) -> Array:
    """`jnp.einsum` without the axes of length one, which keep XLA from its fastest products."""
    operands, result = letters.split("->")
    lengths = dict(zip(operands.replace(",", ""), first.shape + second.shape, strict=True))
    squeezed = "".join(x for x in letters if lengths.get(x) != 1)
    # An accelerator rounds a product's inputs by default, which would blur small eigenvalues.
    product = jnp.einsum(squeezed, first.squeeze(), second.squeeze(), precision="highest")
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
