"""Which operations read each value of a graph, and which values are known while tracing.

Only the part of the graph that a gradient flows through counts, so that a use which does not affect
the outputs has no say in a parameter's block.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from lopt.kfac.finder.graph import GraphNode, GraphValue, TracedGraph


class DataFlow:
    """The flow of a gradient from `outputs` back through a graph and the scans in it.

    - `live`: The values that a cotangent on the outputs reaches.
    - `readers`: For each value, the live nodes that read it, each with the number of the operand.
        The node is `None` where the graph, or a scan's body, returns the value.
    """

    def __init__(self, graph: TracedGraph, outputs: Sequence[GraphValue]):
        self.live = _live_values(graph, outputs)
        self.readers: dict[GraphValue, list[tuple[GraphNode | None, int]]] = defaultdict(list)
        self._producers: dict[GraphValue, GraphNode] = {}
        self._scans: dict[GraphValue, GraphNode] = {}  # the innermost scan that a value lies in
        self._index(graph, outputs, None)

    def known_at_each_step(self, value: GraphValue) -> np.ndarray | None:
        """Computes an integer `value`, such as an index, at each step of the innermost scan.

        Outside a scan the result has one element. It is `None` if the value depends on any data.
        """
        scan = self._scans.get(value)
        try:
            with jax.ensure_compile_time_eval():
                if scan is None:
                    return np.array([self._evaluate(value, {})])
                return np.array(self._evaluate_in_scan(value, scan))
        except _UnknownError:
            return None

    def _index(
        self, graph: TracedGraph, outputs: Sequence[GraphValue], scan: GraphNode | None
    ) -> None:
        if scan is not None:
            made = (value for node in graph.nodes for value in node.outputs)
            self._scans |= dict.fromkeys([*graph.inputs, *made], scan)
        for node in graph.nodes:
            self._producers |= dict.fromkeys(node.outputs, node)
            if node.name == "stop_gradient" or self.live.isdisjoint(node.outputs):
                continue
            for operand, value in enumerate(node.inputs):
                self.readers[value].append((node, operand))
            if node.body is not None:
                self._index(node.body, node.body.outputs, node)
        for value in self.live.intersection(outputs):
            self.readers[value].append((None, 0))

    def _evaluate(self, value: GraphValue, known: dict[GraphValue, Any]) -> Any:
        """Computes integers from constants and from the `known` values, to which it adds."""
        if value in known:
            return known[value]
        if value.constant is not None and not isinstance(value.constant, Tracer):
            return value.constant
        node = self._producers.get(value)
        if node is None or value.is_float or node.eqn.effects or node.name == "axis_index":
            raise _UnknownError
        operands = [self._evaluate(operand, known) for operand in node.inputs]
        results = operands if node.name == "pvary" else node.bind(operands)
        known.update(zip(node.outputs, results, strict=True))
        return known[value]

    def _evaluate_in_scan(self, value: GraphValue, scan: GraphNode) -> list[Any]:
        """Runs only those steps of the body that lead to `value`, such as a counter's."""
        body = scan.body
        constants, carries = scan.scan_counts()
        # For each carry that enters a step, the value that takes its place in the next step.
        next_carry = dict(zip(body.inputs[constants:], body.outputs[:carries], strict=False))
        # Find the body's inputs that `value` needs, and those that the needed carries need in turn.
        wanted = {value}
        while True:
            read = {x for node in body.subgraph(list(wanted)).nodes for x in node.inputs}
            needed = (read | wanted).intersection(body.inputs)
            more = {next_carry[x] for x in needed if x in next_carry}
            if more <= wanted:
                break
            wanted |= more
        pairs = zip(body.inputs, scan.inputs, strict=True)
        given = {inner: self._evaluate(outer, {}) for inner, outer in pairs if inner in needed}
        scanned = needed.intersection(body.inputs[constants + carries :])
        steps = range(scan.params["length"])
        order = reversed(steps) if scan.params["reverse"] else steps
        results = {}
        for step in order:
            known = given | {x: jnp.asarray(np.asarray(given[x])[step]) for x in scanned}
            results[step] = self._evaluate(value, known)
            given |= {x: self._evaluate(next_carry[x], known) for x in needed if x in next_carry}
        return [results[step] for step in steps]


class _UnknownError(Exception):
    """A value depends on something that is not known while tracing."""


def _live_values(graph: TracedGraph, outputs: Sequence[GraphValue]) -> set[GraphValue]:
    """The values that a cotangent on `outputs` reaches."""
    live = {value for value in outputs if value.is_float}
    for node in reversed(graph.nodes):
        if node.name == "stop_gradient" or live.isdisjoint(node.outputs):
            continue
        if node.body is None:
            live.update(value for value in node.inputs if value.is_float)
        else:
            live |= _live_in_scan(node, live)
    return live


def _live_in_scan(node: GraphNode, live: set[GraphValue]) -> set[GraphValue]:
    """The live values inside a scan and among its inputs, given the `live` ones after it.

    A carry that is live at the start of a step is live at the end of the step before, so the search
    is repeated until it finds no more carries.
    """
    body = node.body
    constants, carries = node.scan_counts()
    wanted = {i for i, output in enumerate(node.outputs) if output in live}
    while True:
        inside = _live_values(body, [body.outputs[i] for i in wanted])
        fed_back = {i for i in range(carries) if body.inputs[constants + i] in inside}
        if fed_back <= wanted:
            pairs = zip(node.inputs, body.inputs, strict=True)
            return inside | {outer for outer, inner in pairs if inner in inside}
        wanted |= fed_back
