"""Evaluates a graph again, with *taps* that expose what goes into and comes out of each layer.

A tap adds a zero to a use's result, and records the use's other operand. The cotangent of the zero
is that of the result, so one `vjp` with respect to all the zeros serves every layer, and no new
primitive is needed.

`replay` evaluates each operation as it was traced, or with a `LeakyEvaluator`, which changes the
derivatives so that padding can be found. What the model ran under `jax.checkpoint` runs under it
again, so that a backward pass keeps no more than the model's own does, besides the records.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import Tracer
from jaxtyping import Array

from lopt.kfac.finder.graph import GraphNode, GraphValue, TracedGraph
from lopt.kfac.finder.uses import ParameterUse
from lopt.kfac.shards import vary, varying_axes

NodeEvaluator = Callable[[GraphNode, list[Any]], Sequence[Any]]
_TapZeros = Mapping[ParameterUse, Array]
_Records = dict[ParameterUse, Any]

_LEAK_SLOPE = 1 / 32

# What activation functions are made of. `exp` must not leak: an additive mask works through it.
_ELEMENTWISE = {
    *("abs", "add", "div", "integer_pow", "mul", "neg", "square", "sub"),
    *("clamp", "erf", "erfc", "logistic", "max", "min", "tanh"),
    *("and", "ge", "gt", "le", "lt", "not", "or", "select_n"),
    *("broadcast_in_dim", "convert_element_type", "pvary"),
}
_SOFTMAX = {"exp", "reduce_sum", "div"}


def replay(
    graph: TracedGraph,
    inputs: Sequence[Any],
    zeros: _TapZeros,
    evaluate: NodeEvaluator = GraphNode.bind,
) -> tuple[list[Any], _Records]:
    """Evaluates the graph on `inputs`, with a tap on each use that is a key of `zeros`.

    It returns the graph's outputs, and the other operand of each tapped use.
    """
    taps: dict[GraphNode, list[ParameterUse]] = {}
    for use in zeros:
        taps.setdefault(use.node, []).append(use)
    last_reader: dict[GraphValue, GraphNode | None] = {
        value: node for node in graph.nodes for value in node.inputs
    }
    last_reader |= dict.fromkeys(graph.outputs)

    def run_node(node: GraphNode, values: dict[GraphValue, Any]) -> _Records:
        operands = [values.get(value, value.constant) for value in node.inputs]
        if node.body is not None:
            outputs, records = _replay_scan(node, operands, zeros, evaluate)
        else:
            outputs, records = evaluate(node, operands), {}
        for use in taps.get(node, ()):
            outputs = [outputs[0] + zeros[use]]
            other = values.get(use.other, use.other.constant)
            records[use] = None if use.kind == "shift" else jnp.asarray(other)
        values.update(zip(node.outputs, outputs, strict=True))
        return records

    def run_checkpoint(
        nodes: list[GraphNode], values: dict[GraphValue, Any], depth: int
    ) -> _Records:
        """Runs the nodes of one checkpoint, which reads what it needs by closing over it."""
        inside = set(nodes)
        tapped: list[ParameterUse] = []
        made = (value for node in nodes for value in node.outputs)
        # The checkpoint must return the values that are read after it, or that the graph returns.
        leaving = [value for value in made if last_reader.get(value, nodes[0]) not in inside]

        def body() -> tuple[list[Any], list[Any]]:
            local = dict(values)
            records = run(nodes, local, depth + 1)
            tapped[:] = records
            return [local[value] for value in leaving], list(records.values())

        call = nodes[0].checkpoints[depth]
        results, records = jax.checkpoint(body, policy=call.policy, prevent_cse=call.prevent_cse)()
        values.update(zip(leaving, results, strict=True))
        return dict(zip(tapped, records, strict=True))

    def run(nodes: list[GraphNode], values: dict[GraphValue, Any], depth: int) -> _Records:
        """Runs nodes that lie in `depth` checkpoints already."""
        records = {}
        for calls, group in itertools.groupby(nodes, lambda x: x.checkpoints[depth : depth + 1]):
            if calls:
                records |= run_checkpoint(list(group), values, depth)
            else:
                for node in group:
                    records |= run_node(node, values)
        return records

    values = dict(zip(graph.inputs, inputs, strict=True))
    records = run(graph.nodes, values, 0)
    return [values.get(value, value.constant) for value in graph.outputs], records


def in_full_precision(node: GraphNode, operands: list[Any]) -> Sequence[Any]:
    """Evaluates an operation without an accelerator's rounding of a product's inputs."""
    callee = node.callee()
    if callee is not None:
        return replay(callee, operands, {}, in_full_precision)[0]
    if node.name in ("dot_general", "conv_general_dilated"):
        return node.bind(operands, precision=(lax.Precision.HIGHEST,) * 2)
    return node.bind(operands)


def tap_zero(use: ParameterUse) -> Array:
    """The zero to add to a use's result.

    It must vary over the devices as the result does, or `shard_map` would sum its cotangent.
    """
    aval = use.node.outputs[0].aval
    return vary(jnp.zeros(use.output_shape, aval.dtype), varying_axes(aval))


def _replay_scan(
    node: GraphNode, operands: list[Any], zeros: _TapZeros, evaluate: NodeEvaluator
) -> tuple[list[Any], _Records]:
    """Runs a scan again, with its taps' zeros as extra inputs and their records as outputs."""
    constants, carries = node.scan_counts()
    nodes = _nodes_within(node.body)
    inside = [use for use in zeros if use.node in nodes]

    def step(carry: list[Any], sliced: tuple[list[Any], list[Array]]) -> tuple[list[Any], Any]:
        step_inputs, step_zeros = sliced
        inputs = [*operands[:constants], *carry, *step_inputs]
        taps = dict(zip(inside, step_zeros, strict=True))
        outputs, records = replay(node.body, inputs, taps, evaluate)
        return outputs[:carries], (outputs[carries:], [records[use] for use in inside])

    carry, (stacked, records) = lax.scan(
        step,
        operands[constants : constants + carries],
        (operands[constants + carries :], [zeros[use] for use in inside]),
        **{name: node.params[name] for name in ("length", "reverse", "unroll")},
    )
    return [*carry, *stacked], dict(zip(inside, records, strict=True))


def _nodes_within(graph: TracedGraph) -> set[GraphNode]:
    nested = (_nodes_within(node.body) for node in graph.nodes if node.body is not None)
    return set(graph.nodes).union(*nested)


class LeakyEvaluator:
    """Evaluates operations so that a derivative is zero only where nothing can get through.

    A cotangent is zero behind a mask, but also behind a dead ReLU, a saturated tanh, or a softmax
    over a single key, where two terms cancel. To tell padding from those, every activation function
    is given a small extra slope, and no quotient cancels. The values are unchanged, so a masked
    softmax still gives exact zeros.

    An activation function is any elementwise function of a single array, its *source*, and of fixed
    numbers. Applying a mask takes two arrays, so it does not leak.

    An instance remembers the arrays that it has made, so it serves for one `replay` only.
    """

    def __init__(self) -> None:
        # Maps an array's `id` to the array and its source. Holding the array keeps Python from
        # reusing its `id`.
        self._sources: dict[int, tuple[Any, Any]] = {}

    def __call__(self, node: GraphNode, operands: list[Any]) -> Sequence[Any]:
        callee = node.callee()
        if callee is not None:
            return replay(callee, operands, {}, self)[0]
        varying = [array for array in operands if self._source(array) is not None]
        sources = list({id(source): source for source in map(self._source, varying)}.values())
        if len(sources) > 1 and node.name == "div" and node.outputs[0].is_float:
            return node.bind([operands[0], _leak(operands[1], operands[1])])
        outputs = node.bind(operands)
        if node.name == "custom_jvp_call" and node.primitives() >= _SOFTMAX:
            # Its own derivative hides the quotient, so each output leaks in proportion to itself.
            logits = [x for x in varying if x.shape == outputs[0].shape and x.dtype != bool]
            if logits:
                return [outputs[0] * _leak(1, logits[0]), *outputs[1:]]
        if len(sources) > 1 or len(outputs) != 1 or not node.primitives() <= _ELEMENTWISE:
            return outputs
        output = outputs[0]
        source = sources[0] if sources else None
        if source is not None:
            is_float = node.outputs[0].is_float
            if output.shape != source.shape or (is_float and output.dtype != source.dtype):
                return outputs
            if is_float and any(array.dtype == source.dtype for array in varying):
                output = _leak(output, source)
        self._sources[id(output)] = output, source
        return [output]

    def _source(self, array: Any) -> Any:
        """The array of which this one is an elementwise function, or `None` if it is fixed."""
        if id(array) in self._sources:
            _, source = self._sources[id(array)]
            return source
        return array if isinstance(array, Tracer) or jnp.ndim(array) else None


def _leak(value: Any, source: Any) -> Array:
    """`value`, with a small slope in `source` added to its derivative."""
    finite = jnp.where(jnp.isfinite(source), source, 0)
    return value + _LEAK_SLOPE * (finite - lax.stop_gradient(finite))
