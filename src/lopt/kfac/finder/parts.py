"""The arrays that act as a layer's parameters, which need not be the model's leaves.

Stacked layers and fused projections keep several weights in one leaf, and take a `Selection` of it
for each. A fused LSTM cell keeps one weight in several leaves, and uses their `Concatenation`. Each
is a `Part`, as is a `WholeLeaf`. A part only describes where its elements lie, so it is hashable,
and two that were made in the same way are equal.

`read` takes one array for each leaf, and gives the part. It works on NumPy's arrays too, so that
reading the elements' own positions tells which of them a part covers. `write` is its transpose: it
gives flattened leaves, by index, with zeros wherever the part does not reach.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from lopt.kfac.finder.views import StridedView

_Arrays = Sequence[Any] | Mapping[int, Any]
FlatLeaves = dict[int, Array]


@dataclass(frozen=True)
class WholeLeaf:
    """The model's floating-point array with this index."""

    index: int
    shape: tuple[int, ...]

    @property
    def leaves(self) -> tuple["WholeLeaf", ...]:
        return (self,)

    def read(self, arrays: _Arrays) -> Any:
        return arrays[self.index]

    def write(self, array: Array) -> FlatLeaves:
        return {self.index: array.ravel()}


@dataclass(frozen=True)
class Selection:
    """Some `indices` along each axis of a `view` of another part."""

    source: "Part"
    view: StridedView
    indices: tuple[range | tuple[int, ...], ...]

    @staticmethod
    def of(source: "Part", view: StridedView, indices: Iterable[Sequence[int]]) -> "Selection":
        """Stores evenly rising indices as a range, which is a slice and not a gather."""

        def compact(along: Sequence[int]) -> range | tuple[int, ...]:
            step = max(1, along[1] - along[0]) if len(along) > 1 else 1
            even = range(along[0], along[-1] + 1, step)
            return even if list(even) == list(along) else tuple(along)

        return Selection(source, view, tuple(map(compact, indices)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.indices))

    @property
    def leaves(self) -> tuple[WholeLeaf, ...]:
        return self.source.leaves

    def read(self, arrays: _Arrays) -> Any:
        array = self.view.read(self.source.read(arrays))
        for axis, along in enumerate(self.indices):
            is_range = isinstance(along, range)
            index = slice(along.start, along.stop, along.step) if is_range else np.array(along)
            array = array[(slice(None),) * axis + (index,)]
        return array

    def write(self, array: Array) -> FlatLeaves:
        array = array.reshape(self.shape)
        widths = []  # the padding before, after and between the elements, for each axis
        for axis, (along, size) in enumerate(zip(self.indices, self.view.shape, strict=True)):
            if isinstance(along, range):
                widths.append((along.start, size - 1 - along[-1], along.step - 1))
            else:
                widths.append((0, 0, 0))
                shape = (*array.shape[:axis], size, *array.shape[axis + 1 :])
                index = (slice(None),) * axis + (np.array(along),)
                array = jnp.zeros_like(array, shape=shape).at[index].add(array)
        padded = lax.pad(array, jnp.zeros((), array.dtype), widths)
        return self.source.write(self.view.write(padded))


@dataclass(frozen=True)
class Concatenation:
    """Views of other parts, side by side along `axis`."""

    sources: tuple[tuple["Part", StridedView], ...]
    axis: int

    @property
    def shape(self) -> tuple[int, ...]:
        first = self.sources[0][1].shape
        return (*first[: self.axis], sum(self._sizes()), *first[self.axis + 1 :])

    @property
    def leaves(self) -> tuple[WholeLeaf, ...]:
        return tuple(dict.fromkeys(leaf for part, _ in self.sources for leaf in part.leaves))

    def read(self, arrays: _Arrays) -> Any:
        pieces = [view.read(part.read(arrays)) for part, view in self.sources]
        library = np if all(isinstance(piece, np.ndarray) for piece in pieces) else jnp
        return library.concatenate(pieces, self.axis)

    def write(self, array: Array) -> FlatLeaves:
        pieces = lax.split(array.reshape(self.shape), self._sizes(), self.axis)
        pairs = zip(self.sources, pieces, strict=True)
        return add_leaves(part.write(view.write(piece)) for (part, view), piece in pairs)

    def _sizes(self) -> list[int]:
        return [view.shape[self.axis] for _, view in self.sources]


@dataclass(frozen=True)
class Remainder:
    """The elements of a leaf that are in none of the `used` parts, as a vector."""

    leaf: WholeLeaf
    used: tuple["Part", ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self._positions().shape

    @property
    def leaves(self) -> tuple[WholeLeaf, ...]:
        return (self.leaf,)

    def read(self, arrays: _Arrays) -> Any:
        return self.leaf.read(arrays).ravel()[self._positions()]

    def write(self, array: Array) -> FlatLeaves:
        zeros = jnp.zeros_like(array, shape=math.prod(self.leaf.shape))
        return self.leaf.write(zeros.at[self._positions()].set(array.ravel()))

    def _positions(self) -> np.ndarray:
        return np.flatnonzero(count_coverage(self.used)[self.leaf] == 0)


Part = WholeLeaf | Selection | Concatenation | Remainder


def add_leaves(terms: Iterable[FlatLeaves]) -> FlatLeaves:
    """Sums what several parts have written."""
    total: FlatLeaves = {}
    for term in terms:
        for index, array in term.items():
            total[index] = total[index] + array if index in total else array
    return total


def count_coverage(parts: Sequence[Part]) -> dict[WholeLeaf, np.ndarray]:
    """For each leaf that the parts touch, how many times they hold each of its elements."""
    leaves = list(dict.fromkeys(leaf for part in parts for leaf in part.leaves))
    ends = np.cumsum([math.prod(leaf.shape) for leaf in leaves])
    positions = np.split(np.arange(ends[-1]), ends[:-1])
    arrays = {leaf.index: x.reshape(leaf.shape) for leaf, x in zip(leaves, positions, strict=True)}
    held = np.concatenate([part.read(arrays).ravel() for part in parts])
    counts = np.bincount(held, minlength=ends[-1])
    return dict(zip(leaves, np.split(counts, ends[:-1]), strict=True))
