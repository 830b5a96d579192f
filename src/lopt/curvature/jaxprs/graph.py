"""A traced function as a graph of our own, with the calls that hide a parameter opened up."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend import core
from jaxtyping import Array, PyTree

# Primitives whose output is their input, in the same places or moved.
CASTS = {"convert_element_type", "copy", "name", "pvary", "reshard", "sharding_constraint"}
REARRANGEMENTS = CASTS | {"broadcast_in_dim", "reshape", "squeeze", "transpose"}

_CALLS = {"call", "checkpoint", "closed_call", "jit", "remat2"}
_CUSTOM_CALLS = {"custom_jvp_call", "custom_vjp_call"}
_PRODUCTS = {"conv_general_dilated", "dot_general"}


@dataclass(eq=False)
class Value:
    """One array. A jaxpr that is called twice shares its variables; it does not share these."""

    aval: Any
    constant: Any = None
    is_parameter: bool = False  # or a rearrangement or multiple of one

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
class Node:
    """One operation. Only a scan that receives a parameter has a `body`."""

    eqn: Any
    inputs: list[Value]
    outputs: list[Value]
    body: Any = None

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    def primitives(self) -> set[str]:
        """The names of what it computes with, at any depth. Calls themselves are left out."""
        return set(_primitives(self.eqn)) - _CALLS - _CUSTOM_CALLS

    def callee(self) -> "Graph | None":
        """What it calls, if it is a call with no custom derivative."""
        if self.name not in _CALLS:
            return None
        return _build(_callee(self.eqn), [False] * len(self.inputs))

    def scan_counts(self) -> tuple[int, int]:
        """The numbers of constants and of carries. What is scanned over has one axis more."""

        def unscanned(outer: list[Value], inner: list[Value]) -> int:
            return sum(len(a.shape) == len(b.shape) for a, b in zip(outer, inner, strict=True))

        carries = unscanned(self.outputs, self.body.outputs)
        return unscanned(self.inputs, self.body.inputs) - carries, carries


@dataclass(eq=False)
class Graph:
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]

    def only(self, outputs: Sequence[Value]) -> "Graph":
        """The part that computes these values."""
        needed, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                nodes.append(node)
        return Graph(self.inputs, nodes[::-1], list(outputs))

    def is_never_zero(self, value: Value) -> bool:
        """Whether `value` is known, while tracing, to repeat one number other than zero."""
        for node in reversed(self.nodes):
            if node.name in REARRANGEMENTS and value in node.outputs:
                value = node.inputs[0]
        is_known = value.constant is not None and not isinstance(value.constant, Tracer)
        return is_known and value.shape == () and bool(np.asarray(value.constant) != 0)

    def holds(self, name: str) -> bool:
        """Whether a primitive of this name occurs at any depth."""
        return any(name in _primitives(node.eqn) for node in self.nodes)


def trace(
    function: Callable[[list[Array]], PyTree], leaves: Sequence[Array]
) -> tuple[Graph, Callable[[Sequence[Any]], PyTree]]:
    """Returns the graph of `function(leaves)`, and a way to rebuild its result from the outputs."""
    jaxpr, shapes, static = eqx.filter_make_jaxpr(function)(list(leaves))
    structure = jax.tree.structure(shapes)

    def rebuild(outputs: Sequence[Any]) -> PyTree:
        return eqx.combine(jax.tree.unflatten(structure, outputs), static)

    return _build(jaxpr, [True] * len(leaves)), rebuild


def is_multiple(name: str, operands: Sequence[Value], index: int) -> bool:
    """Whether an operation multiplies or divides the array `operands[index]` by one number."""
    if (name, index) not in {("mul", 0), ("mul", 1), ("div", 0)}:
        return False
    return operands[index].shape != () and operands[1 - index].shape == ()


def live_values(graph: Graph, outputs: Sequence[Value]) -> set[Value]:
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


def _live_in_scan(node: Node, live: set[Value]) -> set[Value]:
    body, (constants, carries) = node.body, node.scan_counts()
    wanted = {i for i, output in enumerate(node.outputs) if output in live}
    while True:
        inside = live_values(body, [body.outputs[i] for i in wanted])
        fed_back = {i for i in range(carries) if body.inputs[constants + i] in inside}
        if fed_back <= wanted:
            return inside | {
                a for a, b in zip(node.inputs, body.inputs, strict=True) if b in inside
            }
        wanted |= fed_back


def _build(jaxpr: Any, is_parameter: Sequence[bool]) -> Graph:
    variables = _open(jaxpr).invars
    inputs = [Value(v.aval, None, flag) for v, flag in zip(variables, is_parameter, strict=True)]
    nodes: list[Node] = []
    return Graph(inputs, nodes, _inline(jaxpr, inputs, nodes))


def _inline(jaxpr: Any, inputs: list[Value], nodes: list[Node]) -> list[Value]:
    """Appends the jaxpr's operations to `nodes`, and returns its outputs."""
    constants, jaxpr = getattr(jaxpr, "consts", ()), _open(jaxpr)
    values = {v: Value(v.aval, c) for v, c in zip(jaxpr.constvars, constants, strict=True)}
    values.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> Value:
        return Value(atom.aval, atom.val) if isinstance(atom, core.Literal) else values[atom]

    for eqn in jaxpr.eqns:
        name, operands = eqn.primitive.name, [read(atom) for atom in eqn.invars]
        flags = [operand.is_parameter for operand in operands]
        if any(flags) and _is_transparent(eqn):
            outputs = _inline(_callee(eqn), operands, nodes)
        else:
            follows = any(
                flag and (name in REARRANGEMENTS or is_multiple(name, operands, i))
                for i, flag in enumerate(flags)
            )
            outputs = [Value(v.aval, None, follows) for v in eqn.outvars]
            body = _build(eqn.params["jaxpr"], flags) if any(flags) and name == "scan" else None
            nodes.append(Node(eqn, operands, outputs, body))
        values.update(zip(eqn.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _callee(eqn: Any) -> Any:
    return eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]


def _open(jaxpr: Any) -> Any:
    """Depending on the primitive and the release, a jaxpr may come wrapped with its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def _is_transparent(eqn: Any) -> bool:
    # Opening a custom derivative discards it, which is worth it only for a Kronecker block.
    if eqn.primitive.name in _CUSTOM_CALLS:
        return not _PRODUCTS.isdisjoint(_primitives(eqn))
    return eqn.primitive.name in _CALLS


def _primitives(eqn: Any) -> Iterator[str]:
    yield eqn.primitive.name
    for jaxpr in core.jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            yield from _primitives(inner)
