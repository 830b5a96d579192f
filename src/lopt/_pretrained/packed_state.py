"""Packs what is kept for a matrix, beside its momentum, into an array of the parameter's shape.

A matrix's *record* is its `Progress`; then, in half precision, the remainder of its steps; and then
its second moments, with the bases last. The record is padded to a whole number of copies of the
matrix, so that the state can be sharded, offloaded and restored wherever the parameter can. Before
the first step it is all zeros, so a basis is kept as its difference from the identity.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from lopt._pretrained.moments import PROGRESS_SIZE, Layout, Moments, Progress, Side
from lopt.features.matrix_stacks import StackPlan

Packed = Float[Array, "count _size"]


class Record(NamedTuple):
    """The records of a stack, unpacked."""

    progress: Progress
    remainder: Float[Array, "count rows columns"] | None
    moments: Moments


def join(plan: StackPlan, tensors: Mapping[int, Array], size: int | None = None) -> Packed:
    """The first `size` numbers of each record, in the order of `plan.join`."""
    count = plan.tensor_layout.stack_shape[0]
    order = [*plan.tensor_layout.axis_order, -1]
    parts = [tensors[i].transpose(order).reshape(count, 1, -1)[..., :size] for i in plan.indices]
    return jnp.concatenate(parts, 1).reshape(count * len(parts), -1)


def split(plan: StackPlan, packed: Packed) -> dict[int, Array]:
    """Undoes `join`."""
    order = [*plan.tensor_layout.axis_order, len(plan.tensor_layout.shape)]
    record_shape = (*plan.tensor_layout.shape, -1)
    shape = [record_shape[axis] for axis in order]
    inverse = np.argsort(order).tolist()
    parts = jnp.unstack(packed.reshape(-1, len(plan.indices), packed.shape[1]), axis=1)
    return {
        i: x.reshape(shape).transpose(inverse) for i, x in zip(plan.indices, parts, strict=True)
    }


def read_progress(packed: Packed) -> Progress:
    """The `Progress` at the start of each record. `packed` need hold no more than that."""
    return Progress(*(packed[:, index] for index in range(PROGRESS_SIZE)))


def unpack(layout: Layout, has_remainder: bool, packed: Packed) -> Record:
    """Splits the records of a stack into their parts."""
    count, start = len(packed), PROGRESS_SIZE

    def take(*shape: int) -> Array:
        nonlocal start
        start += math.prod(shape)
        return packed[:, start - math.prod(shape) : start].reshape(count, *shape)

    def take_basis(size: int, block: int) -> Array | None:
        return None if block == 1 else take(size // block, block, block) + identity(block)

    remainder = take(layout.rows, layout.columns) if has_remainder else None
    if not layout.is_rotated:
        return Record(read_progress(packed), remainder, take(layout.rows, layout.columns))
    rows, columns = take(layout.rows), take(layout.columns)
    left, right = map(take_basis, layout.sizes, layout.blocks)
    return Record(read_progress(packed), remainder, (Side(left, rows), Side(right, columns)))


def overwrite(packed: Packed, record: Record, with_bases: bool) -> Packed:
    """The records with new contents. Most steps leave the bases as they are."""
    parts = [jnp.stack(record.progress, 1), record.remainder]
    if isinstance(record.moments, tuple):
        parts += [side.values for side in record.moments]
        bases = (side.basis for side in record.moments if with_bases and side.basis is not None)
        parts += [basis - identity(basis.shape[-1]) for basis in bases]
    else:
        parts.append(record.moments)
    start = jnp.concatenate([x.reshape(len(x), -1) for x in parts if x is not None], 1)
    return jax.lax.dynamic_update_slice(packed, start, (0, 0))


def identity(size: int) -> Float[Array, "size size"]:
    """The identity matrix. It is computed, since a constant would be compiled in whole."""
    indices = jnp.asarray(np.arange(size, dtype=np.float32))
    return jnp.clip(1 - abs(indices[:, None] - indices[None, :]), 0, None)
