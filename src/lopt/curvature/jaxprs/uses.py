"""Follows each parameter through rearrangements to the operations that use it.

Rearrangements of an array, kept as sizes and strides so that they can be compared and undone.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, SupportsInt

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from lopt.curvature.jaxprs.graph import REARRANGEMENTS, Graph, Node, Value, is_multiple, live_values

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


KINDS = {
    "dot_general": "dense",
    "conv_general_dilated": "convolution",
    "gather": "embedding",
    "mul": "scale",
    "add": "shift",
}


@dataclass(eq=False)
class Use:
    """One operand that is a parameter.

    A use inside scans is described as if all steps ran at once: `view`, and every array that is
    recorded for it, has a leading axis for each of `loops`, outermost first. `gains` are the
    numbers that the leaf was multiplied by on its way, each with its power: 1, or -1 for a divisor.
    """

    leaf: int
    node: Node
    operand: int
    view: View
    loops: tuple[int, ...]
    gains: tuple[tuple[Value, int], ...]

    @property
    def kind(self) -> str:
        return KINDS[self.node.name]

    @property
    def other(self) -> Value:
        """What the parameter is applied to."""
        return self.node.inputs[1 - self.operand]

    @property
    def is_complex(self) -> bool:
        return self.node.outputs[0].is_complex

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.loops + self.node.outputs[0].shape


class Usage:
    """All that is done with a graph's parameters on the way to `outputs`.

    `uses` lists the uses of each leaf. `obstacles` says, for a leaf that is also put to a use that
    has no block, what that is. `consumers` maps values to the nodes that read them, with `None`
    for being returned.
    """

    def __init__(self, graph: Graph, outputs: Sequence[Value]):
        self.uses: list[list[Use]] = [[] for _ in graph.inputs]
        self.obstacles: dict[int, str] = {}
        self.consumers: dict[Value, list[Node | None]] = defaultdict(list)
        self._live = live_values(graph, outputs)
        self._views: dict[Value, tuple[int, View, tuple[tuple[Value, int], ...]]] = {
            value: (leaf, View.of(value.shape), ())
            for leaf, value in enumerate(graph.inputs)
            if 0 not in value.shape
        }
        self._follow(graph.nodes, outputs, ())

    def _follow(self, nodes: list[Node], outputs: Sequence[Value], loops: tuple[int, ...]) -> None:
        for node in nodes:
            if node.name == "stop_gradient" or self._live.isdisjoint(node.outputs):
                continue
            for operand, value in enumerate(node.inputs):
                self.consumers[value].append(node)
                if value in self._views:
                    self._meet(node, operand, loops)
            if node.body is not None:
                self._follow(node.body.nodes, node.body.outputs, (*loops, node.params["length"]))
        for value in self._live.intersection(outputs):
            self.consumers[value].append(None)
            if value in self._views:
                source = "a scan" if loops else "`predict`"
                self.obstacles.setdefault(self._views[value][0], f"{source} returns it as it is")

    def _meet(self, node: Node, operand: int, loops: tuple[int, ...]) -> None:
        leaf, view, gains = self._views[node.inputs[operand]]
        if any(0 in loops + output.shape for output in node.outputs[:1]) and node.body is None:
            return  # Nothing flows through an empty array.
        if not loops and is_multiple(node.name, node.inputs, operand):
            gain = node.inputs[1 - operand], -1 if node.name == "div" else 1
            self._views[node.outputs[0]] = leaf, view, (*gains, gain)
        elif node.name in KINDS:
            self.uses[leaf].append(Use(leaf, node, operand, view, loops, gains))
        elif node.name in REARRANGEMENTS and has_phase(gains) and not node.outputs[0].is_complex:
            self.obstacles.setdefault(
                leaf, "only the real part of a complex multiple of it is used"
            )
        elif node.name in REARRANGEMENTS:
            try:
                self._views[node.outputs[0]] = leaf, _rearrange(view, node, loops), gains
            except IrregularViewError:
                self.obstacles.setdefault(leaf, "it is reshaped across axes that were transposed")
        elif node.body is not None:
            self._enter_scan(node, operand, loops)
        else:
            self.obstacles.setdefault(leaf, f"it is used by `{node.name}`")

    def _enter_scan(self, node: Node, operand: int, loops: tuple[int, ...]) -> None:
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


def has_phase(gains: Iterable[tuple[Value, int]]) -> bool:
    """Whether any of a leaf's gains is complex."""
    return any(value.is_complex for value, _ in gains)


def _rearrange(view: View, node: Node, loops: tuple[int, ...]) -> View:
    shape = loops + node.outputs[0].shape
    if node.name == "broadcast_in_dim":
        return view.broadcast(shape, after_loops(loops, node.params["broadcast_dimensions"]))
    if (order := permutation(node)) is not None:
        view = view.transpose(after_loops(loops, order))
    return view.reshape(shape)


def permutation(node: Node) -> Sequence[Any] | None:
    """The order in which a rearrangement takes its input's axes, if it changes it."""
    return {
        "transpose": node.params.get("permutation"),
        "reshape": node.params.get("dimensions"),
    }.get(node.name)


def after_loops(loops: tuple[int, ...], axes: Iterable[SupportsInt]) -> list[int]:
    """The axes of the loops, and then `axes` moved along to make room for them."""
    return [*range(len(loops)), *(len(loops) + int(axis) for axis in axes)]
