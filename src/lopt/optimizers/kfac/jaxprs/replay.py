"""Evaluates a graph with taps: a zero added to a use's output, and its other operand recorded.

The cotangent of the zero is that of the output, so one `vjp` serves every layer.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from lopt.optimizers.kfac.devices import vary, varying_axes
from lopt.optimizers.kfac.jaxprs.graph import Graph, Node, Value
from lopt.optimizers.kfac.jaxprs.uses import Use

Evaluate = Callable[[Node, list[Any]], Sequence[Any]]


def zero_for(use: Use) -> Array:
    """The zero to add. Unless it varies as the output does, `shard_map` sums its cotangent."""
    aval = use.node.outputs[0].aval
    return vary(jnp.zeros(use.output_shape, aval.dtype), varying_axes(aval))


def bind(node: Node, operands: list[Any]) -> Sequence[Any]:
    """Evaluates one operation as it was traced."""
    primitive = node.eqn.primitive
    with node.eqn.ctx.manager:
        result = primitive.bind(*operands, **primitive.get_bind_params(node.params))
    return result if primitive.multiple_results else [result]


def replay(
    graph: Graph, inputs: Sequence[Any], zeros: Mapping[Use, Array], evaluate: Evaluate = bind
) -> tuple[list[Any], dict[Use, Any]]:
    """Returns the graph's outputs, and the other operand of each use that has a zero."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    records, taps = {}, {}
    for use in zeros:
        taps.setdefault(use.node, []).append(use)

    def read(value: Value) -> Any:
        return values.get(value, value.constant)

    for node in graph.nodes:
        operands = [read(value) for value in node.inputs]
        if node.body is not None:
            outputs, recorded = _replay_scan(node, operands, zeros, evaluate)
            records |= recorded
        else:
            outputs = evaluate(node, operands)
        for use in taps.get(node, ()):
            outputs = [outputs[0] + zeros[use]]
            records[use] = jnp.asarray(read(use.other))
        values.update(zip(node.outputs, outputs, strict=True))
    return [read(value) for value in graph.outputs], records


def _replay_scan(
    node: Node, operands: list[Any], zeros: Mapping[Use, Array], evaluate: Evaluate
) -> tuple[list[Any], dict[Use, Any]]:
    constants, carries = node.scan_counts()
    nodes = _nodes_within(node.body)
    inside = [use for use in zeros if use.node in nodes]

    def step(carry: list[Any], sliced: tuple[list[Any], list[Array]]) -> tuple[list[Any], Any]:
        inputs = [*operands[:constants], *carry, *sliced[0]]
        taps = dict(zip(inside, sliced[1], strict=True))
        outputs, records = replay(node.body, inputs, taps, evaluate)
        return outputs[:carries], (outputs[carries:], [records[use] for use in inside])

    carry, (stacked, records) = lax.scan(
        step,
        operands[constants : constants + carries],
        (operands[constants + carries :], [zeros[use] for use in inside]),
        **{name: node.params[name] for name in ("length", "reverse", "unroll")},
    )
    return [*carry, *stacked], dict(zip(inside, records, strict=True))


def _nodes_within(graph: Graph) -> set[Node]:
    nested = (_nodes_within(node.body) for node in graph.nodes if node.body is not None)
    return set(graph.nodes).union(*nested)
