"""Remembers how an array has been reshaped, transposed and broadcast, as sizes and strides.

Two uses of a parameter can then be compared, however each was written, and a result can be put back
into the parameter's own shape.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

_Run = tuple[int, int]  # a size and a stride


class IrregularViewError(Exception):
    """A reshape whose result no sizes and strides describe."""


@dataclass(frozen=True)
class StridedView:
    """What reshapes, transposes and broadcasts have made of a source array.

    Each axis is a sequence of runs over the flattened source, slowest first. A stride of zero
    repeats an element. Runs are merged where they can be, so equal arrangements compare equal.
    """

    axes: tuple[tuple[_Run, ...], ...]

    @staticmethod
    def of(shape: Sequence[int]) -> "StridedView":
        """The view of a whole source of this shape, not rearranged."""
        return StridedView((_merge_runs([(math.prod(shape), 1)]),)).reshape(shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(size for size, _ in axis) for axis in self.axes)

    def reshape(self, shape: Sequence[int]) -> "StridedView":
        runs = list(_merge_runs(run for axis in self.axes for run in axis))
        axes = []
        for length in shape:
            axis = []
            while length > 1:
                size, stride = runs.pop(0)
                taken = min(size, length)
                if max(size, length) % taken:
                    raise IrregularViewError
                if taken < size:
                    runs.insert(0, (size // taken, stride))
                axis.append((taken, stride * (size // taken)))
                length //= taken
            axes.append(tuple(axis))
        return StridedView(tuple(axes))

    def transpose(self, order: Iterable[int]) -> "StridedView":
        """Picks axes in this order. Any that are left out must repeat."""
        return StridedView(tuple(self.axes[axis] for axis in order))

    def broadcast(self, shape: Sequence[int], positions: Iterable[int]) -> "StridedView":
        """Puts each axis at its position in `shape`, and repeats along all that is new."""
        placed = dict(zip(positions, self.axes, strict=True))
        axes = [placed.get(i) or _merge_runs([(size, 0)]) for i, size in enumerate(shape)]
        return StridedView(tuple(axes))

    def tile(self, counts: Sequence[int]) -> "StridedView":
        """Lays each axis end to end with itself, as many times as its count says."""
        pairs = zip(counts, self.axes, strict=True)
        return StridedView(tuple(_merge_runs([(count, 0), *axis]) for count, axis in pairs))

    def repeats(self, axis: int) -> bool:
        """Whether every index along `axis` reads the same elements."""
        return all(stride == 0 for _, stride in self.axes[axis])

    def is_distinct(self, *axes: int) -> bool:
        """Whether no two indices along `axes` read the same elements."""
        return all(stride != 0 for axis in axes for _, stride in self.axes[axis])

    def read(self, source: Any) -> Any:
        """Applies a view that repeats nothing, to an array of JAX's or of NumPy's."""
        sizes, order = self._runs()
        return source.reshape(sizes[order]).transpose(np.argsort(order)).reshape(self.shape)

    def write(self, array: Array) -> Array:
        """Returns an array of this view's shape to the flattened source, summing over repeats."""
        sizes, order = self._runs()
        distinct = math.prod(size for axis in self.axes for size, stride in axis if stride)
        return jnp.sum(array.reshape(sizes).transpose(order).reshape(distinct, -1), axis=1)

    def _runs(self) -> tuple[np.ndarray, np.ndarray]:
        """The sizes of the runs, and the order that they have in the source."""
        runs = [run for axis in self.axes for run in axis]
        sizes, strides = np.array(runs, int).reshape(-1, 2).T
        return sizes, np.argsort(-strides, kind="stable")


def _merge_runs(runs: Iterable[_Run]) -> tuple[_Run, ...]:
    """Joins neighbouring runs that continue one another, and drops runs of size one."""
    merged: list[_Run] = []
    for size, stride in runs:
        if merged and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        elif size != 1:
            merged.append((size, stride))
    return tuple(merged)
