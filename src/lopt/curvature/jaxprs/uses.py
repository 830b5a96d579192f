"""Follows each parameter through a graph to the operations that use it.

A parameter is often reshaped, transposed, broadcast, cast or multiplied by a number before anything
is computed with it. `ParameterUsage` follows it through those steps, and into scans, rather than
matching patterns of operations, so it does not matter how a layer was written. Each path ends in a
`ParameterUse`, or in an *obstacle*: an operation for which there is no block.

A `StridedView` remembers what the rearrangements on the way have done, as sizes and strides, so
that two uses can be compared, and a result can be put back into the parameter's own shape.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, SupportsInt

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from lopt.curvature.jaxprs.graph import (
    REARRANGEMENTS,
    GraphNode,
    GraphValue,
    TracedGraph,
    is_multiple,
    live_values,
)

_KINDS = {
    "dot_general": "dense",
    "conv_general_dilated": "convolution",
    "gather": "embedding",
    "mul": "scale",
    "add": "shift",
}

_Run = tuple[int, int]  # a size and a stride
_Loops = tuple[int, ...]  # the lengths of the enclosing scans, outermost first
_Gains = tuple[tuple[GraphValue, int], ...]  # numbers, each with its power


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
        """The whole of a source of this shape, as it lies."""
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


def _merge_runs(runs: Iterable[_Run]) -> tuple[_Run, ...]:
    """Joins neighbouring runs that continue one another, and drops runs of size one."""
    merged: list[_Run] = []
    for size, stride in runs:
        if merged and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        elif size != 1:
            merged.append((size, stride))
    return tuple(merged)


@dataclass(eq=False)
class ParameterUse:
    """One place where a parameter is an operand of a product, a gather or a sum.

    `leaf` is the parameter's index, and `operand` its place among the inputs of `node`. `view` says
    how the leaf has been rearranged on its way there. `gains` are the numbers that it has been
    multiplied by, each with its power: 1, or -1 for a divisor.

    A use inside scans is described as if all their steps ran at once: `view`, and every array that
    is recorded for the use, has a leading axis for each of `loops`, outermost first.
    """

    leaf: int
    node: GraphNode
    operand: int
    view: StridedView
    loops: _Loops
    gains: _Gains

    @property
    def kind(self) -> str:
        return _KINDS[self.node.name]

    @property
    def other(self) -> GraphValue:
        """What the parameter is applied to."""
        return self.node.inputs[1 - self.operand]

    @property
    def is_complex(self) -> bool:
        return self.node.outputs[0].is_complex

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.loops + self.node.outputs[0].shape


class ParameterUsage:
    """All that is done with a graph's parameters on the way to `outputs`.

    - `uses`: For each leaf, the list of its uses.
    - `obstacles`: For a leaf that also meets an operation that has no block, a clause that says so.
    - `consumers`: For each value, the nodes that read it, with `None` if it is returned.
    """

    def __init__(self, graph: TracedGraph, outputs: Sequence[GraphValue]):
        self.uses: list[list[ParameterUse]] = [[] for _ in graph.inputs]
        self.obstacles: dict[int, str] = {}
        self.consumers: dict[GraphValue, list[GraphNode | None]] = defaultdict(list)
        self._live = live_values(graph, outputs)
        self._views: dict[GraphValue, tuple[int, StridedView, _Gains]] = {
            value: (leaf, StridedView.of(value.shape), ())
            for leaf, value in enumerate(graph.inputs)
            if 0 not in value.shape
        }
        self._follow(graph, outputs, ())

    def _follow(self, graph: TracedGraph, outputs: Sequence[GraphValue], loops: _Loops) -> None:
        """Visits the nodes that a gradient flows through, in order, and the bodies of scans."""
        for node in graph.nodes:
            if node.name == "stop_gradient" or self._live.isdisjoint(node.outputs):
                continue
            for operand, value in enumerate(node.inputs):
                self.consumers[value].append(node)
                if value in self._views:
                    self._follow_operand(node, operand, loops)
            if node.body is not None:
                self._follow(node.body, node.body.outputs, (*loops, node.params["length"]))
        for value in self._live.intersection(outputs):
            self.consumers[value].append(None)
            if value in self._views:
                source = "a scan" if loops else "`predict`"
                self.obstacles.setdefault(self._views[value][0], f"{source} returns it as it is")

    def _follow_operand(self, node: GraphNode, operand: int, loops: _Loops) -> None:
        """Passes a parameter on to the node's output, or else notes a use or an obstacle."""
        leaf, view, gains = self._views[node.inputs[operand]]
        if any(0 in loops + output.shape for output in node.outputs[:1]) and node.body is None:
            return  # Nothing flows through an empty array.
        drops_phase = has_complex_gain(gains) and not node.outputs[0].is_complex
        if not loops and is_multiple(node.name, node.inputs, operand):
            gain = node.inputs[1 - operand], -1 if node.name == "div" else 1
            self._views[node.outputs[0]] = leaf, view, (*gains, gain)
        elif node.name in _KINDS:
            self.uses[leaf].append(ParameterUse(leaf, node, operand, view, loops, gains))
        elif node.name in REARRANGEMENTS and drops_phase:
            reason = "only the real part of a complex multiple of it is used"
            self.obstacles.setdefault(leaf, reason)
        elif node.name in REARRANGEMENTS:
            try:
                self._views[node.outputs[0]] = leaf, _rearrange(view, node, loops), gains
            except IrregularViewError:
                self.obstacles.setdefault(leaf, "it is reshaped across axes that were transposed")
        elif node.body is not None:
            self._enter_scan(node, operand, loops)
        else:
            self.obstacles.setdefault(leaf, f"it is used by `{node.name}`")

    def _enter_scan(self, node: GraphNode, operand: int, loops: _Loops) -> None:
        """Passes a parameter into a scan's body, as a constant or as what is scanned over.

        A carried parameter changes from step to step, so it cannot be followed.
        """
        leaf, view, gains = self._views[node.inputs[operand]]
        constants, carries = node.scan_counts()
        inner = node.body.inputs[operand]
        if operand < constants:
            shape = (*loops, node.params["length"], *inner.shape)
            kept = [axis for axis in range(len(shape)) if axis != len(loops)]
            self._views[inner] = leaf, view.broadcast(shape, kept), gains
        elif operand >= constants + carries:
            self._views[inner] = leaf, view, gains
        elif inner in self._live:
            self.obstacles.setdefault(leaf, "it is carried by a scan")


def has_complex_gain(gains: Iterable[tuple[GraphValue, int]]) -> bool:
    """Whether any of a leaf's gains is complex."""
    return any(value.is_complex for value, _ in gains)


def _rearrange(view: StridedView, node: GraphNode, loops: _Loops) -> StridedView:
    """Takes a view that is shaped like a rearrangement's input to the shape of its output."""
    shape = loops + node.outputs[0].shape
    if node.name == "broadcast_in_dim":
        return view.broadcast(shape, _after_loops(loops, node.params["broadcast_dimensions"]))
    if (order := _permutation(node)) is not None:
        view = view.transpose(_after_loops(loops, order))
    return view.reshape(shape)


def undo_rearrangement(view: StridedView, node: GraphNode, loops: _Loops) -> StridedView:
    """Takes a view that is shaped like a rearrangement's output to the shape of its input."""
    shape = node.inputs[0].shape
    order = _permutation(node) or range(len(shape))
    view = view.reshape(loops + tuple(shape[axis] for axis in order))
    return view.transpose(_after_loops(loops, np.argsort(order).tolist()))


def _permutation(node: GraphNode) -> Sequence[Any] | None:
    """The order in which a rearrangement takes its input's axes, if it changes it."""
    if node.name == "transpose":
        return node.params.get("permutation")
    return node.params.get("dimensions") if node.name == "reshape" else None


def _after_loops(loops: _Loops, axes: Iterable[SupportsInt]) -> list[int]:
    """The axes of the loops, and then `axes` moved along to make room for them."""
    return [*range(len(loops)), *(len(loops) + int(axis) for axis in axes)]
