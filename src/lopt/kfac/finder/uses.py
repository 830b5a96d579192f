"""Follows each parameter through a graph to the operations that use it.

A parameter is often reshaped, transposed, broadcast, cast or multiplied by a number before anything
is computed with it. `ParameterUsage` follows it through those steps, and into scans, rather than
matching patterns of operations, so it does not matter how a layer was written. Each path ends in a
`ParameterUse`, or in an *obstacle*: an operation for which there is no block.

Where a parameter is sliced, or concatenated with others, the result is a new `Part`, which is
followed from there as if it were a parameter of its own.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, SupportsInt

import numpy as np

from lopt.kfac.finder.flow import DataFlow
from lopt.kfac.finder.graph import (
    JOINS,
    REARRANGEMENTS,
    SELECTIONS,
    GraphNode,
    GraphValue,
    is_multiple,
)
from lopt.kfac.finder.parts import Concatenation, Part, Selection, WholeLeaf
from lopt.kfac.finder.views import IrregularViewError, StridedView

_KINDS = {
    "dot_general": "dense",
    "conv_general_dilated": "convolution",
    "gather": "embedding",
    "mul": "scale",
    "add": "shift",
    # A parameter that is put beside activations, such as a class token, is added to zeros there.
    "concatenate": "shift",
}

_Loops = tuple[int, ...]  # the lengths of the enclosing scans, outermost first
_Multipliers = tuple[tuple[GraphValue, int], ...]  # numbers, each with its power


@dataclass(eq=False)
class ParameterUse:
    """One place where a parameter is an operand of a product, a gather or a sum.

    `part` is the parameter, and `operand` its place among the inputs of `node`. `view` says how it
    has been rearranged on its way there. `multipliers` are the numbers that it has been multiplied
    by, each with its power: 1, or -1 for a divisor.

    A use inside scans is described as if all their steps ran at once: `view`, and every array that
    is recorded for the use, has a leading axis for each of `loops`, outermost first.
    """

    part: Part
    node: GraphNode
    operand: int
    view: StridedView
    loops: _Loops
    multipliers: _Multipliers

    @property
    def kind(self) -> str:
        return _KINDS[self.node.name]

    @property
    def other(self) -> GraphValue:
        """What the parameter is applied to. It means nothing for a shift."""
        return self.node.inputs[self.operand - 1]

    @property
    def is_complex(self) -> bool:
        return self.node.outputs[0].is_complex

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.loops + self.node.outputs[0].shape


class _Trail(NamedTuple):
    """Which parameter a value comes from, and what has been done to it on the way.

    The fields are as in `ParameterUse`, which is made from a trail where the trail ends.
    """

    part: Part
    view: StridedView
    loops: _Loops
    multipliers: _Multipliers = ()


class _ObstacleError(Exception):
    """A parameter cannot be followed further. The message is a clause that says why."""


class ParameterUsage:
    """All that is done with some values, the `leaves`, on the way to a graph's outputs.

    - `uses`: For each leaf, and each part of one that is used, the list of its uses.
    - `obstacles`: By the index of a leaf that meets an operation with no block, a clause on why.

    Each leaf comes with the lengths of the scans that it lies in.
    """

    def __init__(self, flow: DataFlow, leaves: Mapping[GraphValue, _Loops]):
        self.flow = flow
        self.leaves = [
            WholeLeaf(index, loops + value.shape)
            for index, (value, loops) in enumerate(leaves.items())
        ]
        self.uses: dict[Part, list[ParameterUse]] = {leaf: [] for leaf in self.leaves}
        self.obstacles: dict[int, str] = {}
        # For each concatenation or stack, the parameters that have reached it so far, by operand.
        self._pending_joins: dict[GraphNode, dict[int, _Trail]] = defaultdict(dict)
        for leaf, (value, loops) in zip(self.leaves, leaves.items(), strict=True):
            if 0 not in leaf.shape:
                self._follow(value, _Trail(leaf, StridedView.of(leaf.shape), loops))
        # A join that is still pending cannot be one parameter: one of its operands is not a
        # parameter, or they are not alike.
        for node, trails in self._pending_joins.items():
            for operand, trail in trails.items():
                if node.name in _KINDS:
                    self._note_use(node, operand, trail)
                else:
                    self._note_obstacle(trail, f"it is used by `{node.name}`")

    def _follow(self, value: GraphValue, trail: _Trail) -> None:
        """Visits everything that reads `value` and that a gradient flows through."""
        for node, operand in self.flow.readers[value]:
            try:
                if node is None:
                    source = "a scan" if trail.loops else "`predict`"
                    raise _ObstacleError(f"{source} returns it as it is")
                for result, next_trail in self._pass_through(node, operand, trail):
                    self._follow(result, next_trail)
            except IrregularViewError:
                self._note_obstacle(trail, "it is reshaped across axes that were transposed")
            except _ObstacleError as error:
                self._note_obstacle(trail, str(error))

    def _pass_through(
        self, node: GraphNode, operand: int, trail: _Trail
    ) -> list[tuple[GraphValue, _Trail]]:
        """The values that the parameter becomes at this node. There are none if it is used here."""
        if node.body is not None:
            return self._enter_scan(node, operand, trail)
        if all(0 in trail.loops + output.shape for output in node.outputs):
            return []  # Nothing flows through an empty array.
        result = node.outputs[0]
        if not trail.loops and is_multiple(node.name, node.inputs, operand):
            power = -1 if node.name == "div" else 1
            multiplier = (node.inputs[1 - operand], power)
            return [(result, trail._replace(multipliers=(*trail.multipliers, multiplier)))]
        if node.name in REARRANGEMENTS:
            if has_complex_multiplier(trail.multipliers) and not result.is_complex:
                raise _ObstacleError("only the real part of a complex multiple of it is used")
            return [(result, trail._replace(view=_rearrange(trail.view, node, trail.loops)))]
        if node.name in SELECTIONS:
            return self._select(node, trail)
        if node.name in JOINS:
            self._pending_joins[node][operand] = trail
            joined = _join(node, self._pending_joins[node])
            if joined is None:
                return []
            del self._pending_joins[node]
            return [(result, joined)]
        if node.name not in _KINDS:
            raise _ObstacleError(f"it is used by `{node.name}`")
        self._note_use(node, operand, trail)
        return []

    def _enter_scan(
        self, node: GraphNode, operand: int, trail: _Trail
    ) -> list[tuple[GraphValue, _Trail]]:
        """Passes a parameter into a scan's body, as a constant or as what is scanned over.

        A carried parameter changes from step to step, so it cannot be followed.
        """
        constants, carries = node.scan_counts()
        inner = node.body.inputs[operand]
        loops = (*trail.loops, node.params["length"])
        if operand < constants:
            shape = loops + inner.shape
            kept = [axis for axis in range(len(shape)) if axis != len(trail.loops)]
            return [(inner, trail._replace(view=trail.view.broadcast(shape, kept), loops=loops))]
        if operand >= constants + carries:
            return [(inner, trail._replace(loops=loops))]
        if inner in self.flow.live:
            raise _ObstacleError("it is carried by a scan")
        return []

    def _select(self, node: GraphNode, trail: _Trail) -> list[tuple[GraphValue, _Trail]]:
        """Makes a part of each slice that the node takes."""
        n = len(trail.loops)
        shape = node.inputs[0].shape
        if node.name == "dynamic_slice":
            return [(node.outputs[0], self._select_dynamically(node, trail))]
        if node.name == "slice":
            params = node.params
            steps = params["strides"] or [1] * len(shape)
            boxes = [list(map(range, params["start_indices"], params["limit_indices"], steps))]
        else:
            axis = int(node.params["axis"])
            ends = itertools.accumulate(node.params.get("sizes", [1] * shape[axis]), initial=0)
            boxes = [
                [range(*pair) if i == axis else range(size) for i, size in enumerate(shape)]
                for pair in itertools.pairwise(ends)
            ]
        results = []
        for output, box in zip(node.outputs, boxes, strict=True):
            if 0 not in output.shape:
                cut = _take_indices(trail, [*map(range, trail.loops), *box])
                view = cut.view.reshape(cut.view.shape[:n] + output.shape)
                results.append((output, cut._replace(view=view)))
        return results

    def _select_dynamically(self, node: GraphNode, trail: _Trail) -> _Trail:
        """Follows `w[i]`, where `i` is fixed or counts the steps of the innermost loop.

        In a loop, all that the steps take forms one part, as if the loop had scanned over it.
        """
        n = len(trail.loops)
        indices: list[Sequence[int]] = [range(length) for length in trail.loops]
        moving = []  # the axes along which the slice moves from step to step
        known = [x for x in map(self.flow.known_at_each_step, node.inputs[1:]) if x is not None]
        if len(known) < len(node.inputs[1:]):
            raise _ObstacleError("it is sliced at a place that is not known while tracing")
        # The starts come as one operand for each axis, or as one vector.
        columns = np.column_stack(known).T
        for starts, length, size in zip(
            columns, node.inputs[0].shape, node.outputs[0].shape, strict=True
        ):
            starts = np.clip(starts, 0, length - size).tolist()
            if len(set(starts)) > 1:
                moving.append(len(indices))
            else:
                starts = starts[:1]
            indices.append([start + i for start in starts for i in range(size)])
        if moving and (len(moving) > 1 or not trail.view.repeats(n - 1)):
            raise _ObstacleError("a loop slices it along more than one axis")
        cut = _take_indices(trail, indices)
        if not moving:
            return cut
        # Split the moving axis into the loop's steps and what each step takes. The steps then
        # replace the innermost loop's axis, which only repeated the parameter.
        [axis] = moving
        shape = cut.view.shape
        view = cut.view.reshape(
            (*shape[:axis], trail.loops[-1], shape[axis] // trail.loops[-1], *shape[axis + 1 :])
        )
        rest = [i for i in range(n, len(shape) + 1) if i != axis]
        return cut._replace(view=view.transpose([*range(n - 1), axis, *rest]))

    def _note_use(self, node: GraphNode, operand: int, trail: _Trail) -> None:
        use = ParameterUse(trail.part, node, operand, trail.view, trail.loops, trail.multipliers)
        self.uses.setdefault(trail.part, []).append(use)

    def _note_obstacle(self, trail: _Trail, reason: str) -> None:
        for leaf in trail.part.leaves:
            self.obstacles.setdefault(leaf.index, reason)


def _take_indices(trail: _Trail, indices: Sequence[Sequence[int]]) -> _Trail:
    """Takes these indices along each axis. Axes that only repeat the parameter stay repeats."""
    view = trail.view
    shape = [len(along) for along in indices]
    kept = [axis for axis in range(len(shape)) if not view.repeats(axis)]
    if not view.is_distinct(*kept):
        raise _ObstacleError("it is sliced along an axis that repeats it")
    source = view.transpose(kept)
    if all(list(indices[axis]) == list(range(view.shape[axis])) for axis in kept):
        return trail._replace(view=source.broadcast(shape, kept))
    part = Selection.of(trail.part, source, [indices[axis] for axis in kept])
    return trail._replace(part=part, view=StridedView.of(part.shape).broadcast(shape, kept))


def _join(node: GraphNode, trails: Mapping[int, _Trail]) -> _Trail | None:
    """What a concatenation or a stack gives, if all its operands are parameters that are alike."""
    if len(trails) < len(node.inputs) or len({trail.multipliers for trail in trails.values()}) > 1:
        return None
    loops = trails[0].loops
    views = [trails[i].view for i in range(len(trails))]
    axis = len(loops) + int(node.params["axis" if node.name == "stack" else "dimension"])
    if node.name == "stack":
        views = [StridedView((*view.axes[:axis], (), *view.axes[axis:])) for view in views]
    shape = loops + node.outputs[0].shape
    kept = [i for i in range(len(shape)) if i == axis or not all(v.repeats(i) for v in views)]
    if not all(view.is_distinct(*kept) for view in views):
        return None
    sources = tuple((trails[i].part, view.transpose(kept)) for i, view in enumerate(views))
    part = Concatenation(sources, kept.index(axis))
    return trails[0]._replace(part=part, view=StridedView.of(part.shape).broadcast(shape, kept))


def has_complex_multiplier(multipliers: Iterable[tuple[GraphValue, int]]) -> bool:
    """Whether any of a leaf's multipliers is complex."""
    return any(value.is_complex for value, _ in multipliers)


def _rearrange(view: StridedView, node: GraphNode, loops: _Loops) -> StridedView:
    """Takes a view that is shaped like a rearrangement's input to the shape of its output."""
    shape = loops + node.outputs[0].shape
    if node.name == "broadcast_in_dim":
        return view.broadcast(shape, _after_loops(loops, node.params["broadcast_dimensions"]))
    if node.name == "tile":
        return view.tile([1] * len(loops) + list(node.params["reps"]))
    order = _permutation(node)
    if order is not None:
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
