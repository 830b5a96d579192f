"""Turns a traced function into a graph in which a parameter can be followed to its uses.

A jaxpr hides operations inside calls, and shares one set of variables between two calls of the same
function. `trace` therefore builds a `TracedGraph`, in which every call that receives a parameter is
inlined, and every array is a `GraphValue` of its own. A scan that receives a parameter keeps its
body as a nested graph. All other operations stay opaque.

A call of `jax.checkpoint` is inlined too, but its nodes remember it, so that `replay` can put it
back.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend import core
from jaxtyping import Array, PyTree

from lopt._internal.jaxprs import walk

# Primitives whose output is their input, in the same places or moved.
_CASTS = {"convert_element_type", "copy", "name", "pvary", "reshard", "sharding_constraint"}
REARRANGEMENTS = _CASTS | {"broadcast_in_dim", "reshape", "squeeze", "tile", "transpose"}
SELECTIONS = {"dynamic_slice", "slice", "split", "unstack"}
JOINS = {"concatenate", "stack"}

_CHECKPOINTS = {"checkpoint", "remat2"}
_CALLS = _CHECKPOINTS | {"call", "closed_call", "jit"}
_CUSTOM_CALLS = {"custom_jvp_call", "custom_vjp_call"}
_PRODUCTS = {"conv_general_dilated", "dot_general"}


@dataclass(eq=False)
class GraphValue:
    """One array in a graph, compared by identity.

    A jaxpr that is called twice shares its variables between the calls, but each call has its own
    values. `constant` holds the array if it is a literal or was closed over.
    """

    aval: Any
    constant: Any = None
    is_parameter: bool = False  # or a rearrangement, multiple or part of one

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.aval.shape)

    @property
    def is_float(self) -> bool:
        dtype = getattr(self.aval, "dtype", None)
        return dtype is not None and bool(jnp.issubdtype(dtype, jnp.inexact))

    @property
    def is_complex(self) -> bool:
        return self.is_float and bool(jnp.issubdtype(self.aval.dtype, jnp.complexfloating))


@dataclass(eq=False)
class Checkpoint:
    """One call of `jax.checkpoint`, compared by identity, with the settings that it was given."""

    policy: Any
    prevent_cse: bool


@dataclass(eq=False)
class GraphNode:
    """One operation. Only a scan that receives a parameter has a `body`.

    `checkpoints` are the calls of `jax.checkpoint` that enclosed it, outermost first. Those outside
    an enclosing scan are listed on the scan's node instead.
    """

    eqn: Any
    inputs: list[GraphValue]
    outputs: list[GraphValue]
    body: Any = None
    checkpoints: tuple[Checkpoint, ...] = ()

    @property
    def name(self) -> str:
        return _operation_name(self.eqn)

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    def bind(self, operands: Sequence[Any], **changes: Any) -> Sequence[Any]:
        """Evaluates the operation as it was traced, but for any `changes` to its parameters."""
        primitive = self.eqn.primitive
        with self.eqn.ctx.manager:
            result = primitive.bind(*operands, **primitive.get_bind_params(self.params | changes))
        return result if primitive.multiple_results else [result]

    def primitives(self) -> set[str]:
        """The names of what it computes with, at any depth. Calls themselves are left out."""
        return set(_primitives(self.eqn)) - _CALLS - _CUSTOM_CALLS

    def callee(self) -> "TracedGraph | None":
        """What it calls, if it is a call with no custom derivative."""
        if self.name not in _CALLS:
            return None
        return _build_graph(_called_jaxpr(self.eqn), [False] * len(self.inputs))

    def scan_counts(self) -> tuple[int, int]:
        """The numbers of a scan's constants and of its carries.

        Not every JAX release records them, so they are read from the ranks: an array that is
        scanned over has one more axis outside the body than inside it.
        """

        def unscanned(outer: list[GraphValue], inner: list[GraphValue]) -> int:
            return sum(len(a.shape) == len(b.shape) for a, b in zip(outer, inner, strict=True))

        carries = unscanned(self.outputs, self.body.outputs)
        return unscanned(self.inputs, self.body.inputs) - carries, carries


@dataclass(eq=False)
class TracedGraph:
    """A function's operations, in the order in which they run, between its inputs and outputs."""

    inputs: list[GraphValue]
    nodes: list[GraphNode]
    outputs: list[GraphValue]

    def subgraph(self, outputs: Sequence[GraphValue]) -> "TracedGraph":
        """The part that computes these values."""
        needed = set(outputs)
        nodes = []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                nodes.append(node)
        return TracedGraph(self.inputs, nodes[::-1], list(outputs))

    def is_never_zero(self, value: GraphValue) -> bool:
        """Whether `value` is known, while tracing, to repeat one number other than zero."""
        for node in reversed(self.nodes):
            if node.name in REARRANGEMENTS and value in node.outputs:
                value = node.inputs[0]
        is_known = value.constant is not None and not isinstance(value.constant, Tracer)
        return is_known and value.shape == () and bool(np.asarray(value.constant) != 0)

    def has_primitive(self, name: str) -> bool:
        """Whether a primitive of this name occurs at any depth."""
        return any(name in _primitives(node.eqn) for node in self.nodes)


def trace(
    function: Callable[[list[Array]], PyTree], leaves: Sequence[Array]
) -> tuple[TracedGraph, Callable[[Sequence[Any]], PyTree]]:
    """Returns the graph of `function(leaves)`, and a way to rebuild its result from the outputs."""
    jaxpr, shapes, static = eqx.filter_make_jaxpr(function)(list(leaves))
    structure = jax.tree.structure(shapes)

    def rebuild(outputs: Sequence[Any]) -> PyTree:
        return eqx.combine(jax.tree.unflatten(structure, outputs), static)

    return _build_graph(jaxpr, [True] * len(leaves)), rebuild


def is_multiple(name: str, operands: Sequence[GraphValue], index: int) -> bool:
    """Whether an operation multiplies or divides the array `operands[index]` by one number."""
    if (name, index) not in {("mul", 0), ("mul", 1), ("div", 0)}:
        return False
    return operands[index].shape != () and operands[1 - index].shape == ()


def _build_graph(jaxpr: Any, is_parameter: Sequence[bool]) -> TracedGraph:
    """Makes the graph of a jaxpr, given which of its inputs are parameters."""
    pairs = zip(_unwrap(jaxpr).invars, is_parameter, strict=True)
    inputs = [GraphValue(variable.aval, None, flag) for variable, flag in pairs]
    nodes: list[GraphNode] = []
    return TracedGraph(inputs, nodes, _inline(jaxpr, inputs, nodes, ()))


def _inline(
    jaxpr: Any,
    inputs: list[GraphValue],
    nodes: list[GraphNode],
    checkpoints: tuple[Checkpoint, ...],
) -> list[GraphValue]:
    """Appends the jaxpr's operations to `nodes`, and returns its outputs."""
    constants = getattr(jaxpr, "consts", ())
    jaxpr = _unwrap(jaxpr)
    values = {v: GraphValue(v.aval, c) for v, c in zip(jaxpr.constvars, constants, strict=True)}
    values.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> GraphValue:
        return GraphValue(atom.aval, atom.val) if isinstance(atom, core.Literal) else values[atom]

    for eqn in jaxpr.eqns:
        name = _operation_name(eqn)
        operands = [read(atom) for atom in eqn.invars]
        flags = [operand.is_parameter for operand in operands]
        if any(flags) and _should_inline(eqn):
            within = checkpoints
            if name in _CHECKPOINTS:
                prevent_cse = bool(np.any(eqn.params["prevent_cse"]))
                within += (Checkpoint(eqn.params["policy"], prevent_cse),)
            outputs = _inline(_called_jaxpr(eqn), operands, nodes, within)
        else:
            is_parameter = (name in JOINS and all(flags)) or any(
                flag and (name in REARRANGEMENTS | SELECTIONS or is_multiple(name, operands, i))
                for i, flag in enumerate(flags)
            )
            outputs = [GraphValue(v.aval, None, is_parameter) for v in eqn.outvars]
            opens_body = any(flags) and name == "scan"
            body = _build_graph(eqn.params["jaxpr"], flags) if opens_body else None
            nodes.append(GraphNode(eqn, operands, outputs, body, checkpoints))
        values.update(zip(eqn.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _operation_name(eqn: Any) -> str:
    """The primitive's name. From JAX 0.12, `vmap` writes even an unbatched slice as a gather."""
    if eqn.primitive.name == "gather" and eqn.invars[1].aval.ndim == 1:
        numbers = eqn.params["dimension_numbers"]
        axes = tuple(range(eqn.invars[0].aval.ndim))
        clips = eqn.params["mode"] == jax.lax.GatherScatterMode.CLIP
        if clips and numbers.offset_dims == numbers.start_index_map == axes:
            return "dynamic_slice"
    return eqn.primitive.name


def _called_jaxpr(eqn: Any) -> Any:
    return eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]


def _unwrap(jaxpr: Any) -> Any:
    """Depending on the primitive and the release, a jaxpr may come wrapped with its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def _should_inline(eqn: Any) -> bool:
    # Inlining a call discards its custom derivative. That is worth it only if the call holds a
    # product, whose weight can then have a Kronecker block.
    if eqn.primitive.name in _CUSTOM_CALLS:
        return not _PRODUCTS.isdisjoint(_primitives(eqn))
    return eqn.primitive.name in _CALLS


def _primitives(eqn: Any) -> set[str]:
    """The names of an equation's primitive and of all those within it."""
    return {inner.primitive.name for inner in walk([eqn])}
