"""Follows each parameter through rearrangements to the operations that use it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, SupportsInt

from lopt.optimizers.kfac.jaxprs.graph import (
    REARRANGEMENTS,
    Graph,
    Node,
    Value,
    is_multiple,
    live_values,
)
from lopt.optimizers.kfac.views import IrregularViewError, View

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
