"""Rearrangements of an array, kept as sizes and strides so that they can be compared and undone."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

Run = tuple[int, int]  # a size and a stride


class IrregularViewError(Exception):
    """A reshape whose result no sizes and strides describe."""


@dataclass(frozen=True)
class View:
    """What reshapes, transposes and broadcasts have made of a source array.

    Each axis is a sequence of runs over the flattened source, slowest first. A stride of zero
    repeats an element. Runs are merged where they can be, so equal arrangements compare equal.
    """

    axes: tuple[tuple[Run, ...], ...]

    @staticmethod
    def of(shape: Sequence[int]) -> "View":
        """The whole of a source of this shape, as it lies."""
        return View((_merge([(math.prod(shape), 1)]),)).reshape(shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(size for size, _ in axis) for axis in self.axes)

    def reshape(self, shape: Sequence[int]) -> "View":
        runs = list(_merge(run for axis in self.axes for run in axis))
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
        return View(tuple(axes))

    def transpose(self, order: Iterable[int]) -> "View":
        """Picks axes in this order. Any that are left out must repeat."""
        return View(tuple(self.axes[axis] for axis in order))

    def broadcast(self, shape: Sequence[int], positions: Iterable[int]) -> "View":
        """Puts each axis at its position in `shape`, and repeats along all that is new."""
        placed = dict(zip(positions, self.axes, strict=True))
        return View(tuple(placed.get(i) or _merge([(n, 0)]) for i, n in enumerate(shape)))

    def repeats(self, axis: int) -> bool:
        """Whether every index along `axis` reads the same elements."""
        return all(stride == 0 for _, stride in self.axes[axis])

    def is_distinct(self, *axes: int) -> bool:
        """Whether no two indices along `axes` read the same elements."""
        return all(stride != 0 for axis in axes for _, stride in self.axes[axis])

    def read(self, source: Array) -> Array:
        """Applies a view that repeats nothing."""
        sizes, order = self._runs()
        return source.reshape(sizes[order]).transpose(np.argsort(order)).reshape(self.shape)

    def write(self, array: Array) -> Array:
        """Returns an array of this view's shape to the flattened source, summing over repeats."""
        sizes, order = self._runs()
        distinct = math.prod(size for axis in self.axes for size, stride in axis if stride)
        return jnp.sum(array.reshape(sizes).transpose(order).reshape(distinct, -1), axis=1)

    def _runs(self) -> tuple[np.ndarray, np.ndarray]:
        """The sizes of the runs, and the order that they have in the source."""
        sizes, strides = np.array([run for axis in self.axes for run in axis], int).reshape(-1, 2).T
        return sizes, np.argsort(-strides, kind="stable")


def _merge(runs: Iterable[Run]) -> tuple[Run, ...]:
    merged: list[Run] = []
    for size, stride in runs:
        if merged and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        elif size != 1:
            merged.append((size, stride))
    return tuple(merged)
