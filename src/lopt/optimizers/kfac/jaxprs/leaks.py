"""Evaluates a graph with derivatives that are zero only where nothing can get through.

A cotangent is zero behind a mask, but also behind a dead ReLU, a saturated tanh, or a softmax over
a single key, where two terms cancel. To tell padding from those, every activation function leaks,
and no quotient cancels. The values are unchanged, so that a masked softmax still gives exact zeros.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.core import Tracer
from jaxtyping import Array

from lopt.optimizers.kfac.jaxprs.graph import Node
from lopt.optimizers.kfac.jaxprs.replay import bind, replay

_SLOPE = 1 / 32

# What activation functions are made of. `exp` must not leak: an additive mask works through it.
_ELEMENTWISE = {
    *("abs", "add", "div", "integer_pow", "mul", "neg", "square", "sub"),
    *("clamp", "erf", "erfc", "logistic", "max", "min", "tanh"),
    *("and", "ge", "gt", "le", "lt", "not", "or", "select_n"),
    *("broadcast_in_dim", "convert_element_type", "pvary"),
}


class LeakyEvaluator:
    """Stands in for `bind` during one replay.

    An activation function is any elementwise function of a single array, its source, and of fixed
    numbers. Applying a mask takes two arrays, so it does not leak.
    """

    def __init__(self) -> None:
        # By the `id` of an array: the array, which keeps the `id` its own, and then its source.
        self._sources: dict[int, tuple[Any, Any]] = {}

    def __call__(self, node: Node, operands: list[Any]) -> Sequence[Any]:
        if (callee := node.callee()) is not None:
            return replay(callee, operands, {}, self)[0]
        varying = [x for x in operands if self._source(x) is not None]
        sources = list({id(source): source for source in map(self._source, varying)}.values())
        if len(sources) > 1 and node.name == "div" and node.outputs[0].is_float:
            return bind(node, [operands[0], _leak(operands[1], operands[1])])
        outputs = bind(node, operands)
        if len(sources) > 1 or len(outputs) != 1 or not node.primitives() <= _ELEMENTWISE:
            return outputs
        output, source = outputs[0], next(iter(sources), None)
        if source is not None:
            is_float = node.outputs[0].is_float
            if output.shape != source.shape or (is_float and output.dtype != source.dtype):
                return outputs
            if is_float and any(x.dtype == source.dtype for x in varying):
                output = _leak(output, source)
        self._sources[id(output)] = output, source
        return [output]

    def _source(self, array: Any) -> Any:
        """The array of which this one is an elementwise function, or `None` if it is fixed."""
        if id(array) in self._sources:
            return self._sources[id(array)][1]
        return array if isinstance(array, Tracer) or jnp.ndim(array) else None


def _leak(value: Any, source: Any) -> Array:
    """`value`, with a small slope in `source` added to its derivative."""
    finite = jnp.where(jnp.isfinite(source), source, 0)
    return value + _SLOPE * (finite - lax.stop_gradient(finite))
