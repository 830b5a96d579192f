"""Walks over jaxprs: to list what they hold, to run a part of one, and to replace operations.

A jaxpr is the program that JAX traces from a function: a list of *equations*, each of which applies
one primitive. A loop, a branch or a call holds further jaxprs among its parameters.

This form changes between releases of JAX. So only this file and `kfac/finder/graph.py` import
`jax.extend`, and only they know where a jaxpr keeps what.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
from jax.extend import core
from jax.extend.core import ClosedJaxpr  # pyright: ignore[reportPrivateImportUsage]

Equation = core.JaxprEqn
FindReplacement = Callable[[Equation], Callable[..., Any] | None]
"""Gives a jitted function that computes what an equation does, or `None` to keep the equation."""


def walk(equations: Sequence[Equation]) -> Iterator[Equation]:
    """Yields each equation, and after it those within it."""
    for equation in equations:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from walk(inner.eqns)


def input_variables(equation: Equation) -> list[Any]:
    """An equation's inputs, without those that are literal numbers."""
    return [atom for atom in equation.invars if not isinstance(atom, core.Literal)]


def input_shapes(equation: Equation) -> list[Any]:
    """The shape and dtype of each of an equation's inputs."""
    return [atom.aval for atom in equation.invars]


def constants(program: ClosedJaxpr) -> Iterator[Any]:
    """Yields every array and literal number that a program has captured, at any depth."""
    yield from _own_constants(program)
    for equation in walk(program.eqns):
        yield from _literals(equation.invars)
        for parameter in _unnested(equation.params.values()):
            if isinstance(parameter, ClosedJaxpr):
                yield from _own_constants(parameter)


def contents(program: ClosedJaxpr) -> Iterator[Any]:
    """Yields a program's constants, and the name and the numeric settings of each operation.

    Two traces that give the same sequence compute the same thing, as far as numbers can tell.
    """
    yield from constants(program)
    for equation in walk(program.eqns):
        yield equation.primitive.name
        yield from (x for x in _unnested(equation.params.values()) if isinstance(x, int | float))


def evaluate(
    program: ClosedJaxpr,
    equations: Sequence[Equation],
    given: Mapping[Any, Any],
    outputs: Sequence[Any],
) -> list[Any]:
    """Runs some of a program's equations, and returns the values of the variables `outputs`.

    `given` must have a value for each variable that they read and that they do not compute.
    """
    values = dict(zip(program.jaxpr.constvars, program.consts, strict=True))
    values.update(given)

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for equation in equations:
        primitive = equation.primitive
        operands = [read(atom) for atom in equation.invars]
        with equation.ctx.manager:
            result = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
        results = result if primitive.multiple_results else [result]
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, outputs))


def call_with_replacements(function: Callable[[], Any], find: FindReplacement) -> Any:
    """Calls `function`, with each operation at any depth replaced by what `find` gives for it."""
    program, shapes, rest = eqx.filter_make_jaxpr(function)()
    rewritten = _Rewriter(find).rewrite(program)
    arrays = core.jaxpr_as_fun(rewritten)()
    return eqx.combine(jax.tree.structure(shapes).unflatten(arrays), rest)


class _Rewriter:
    """Makes the replacements in a jaxpr.

    JAX caches its work on a jaxpr by identity. So a node that needs no change is returned itself,
    and one that occurs twice is rewritten only once.
    """

    def __init__(self, find: FindReplacement):
        self._find = find
        self._rewritten_by_id: dict[int, Any] = {}

    def rewrite(self, node: Any) -> Any:
        """Rewrites a jaxpr, or an equation's parameter that may hold some."""
        if id(node) in self._rewritten_by_id:
            return self._rewritten_by_id[id(node)]
        if isinstance(node, core.Jaxpr):
            equations = list(map(self._rewrite_equation, node.eqns))
            result = node if _identical(equations, node.eqns) else node.replace(eqns=equations)
        elif isinstance(node, ClosedJaxpr):
            inner = self.rewrite(node.jaxpr)
            result = node if inner is node.jaxpr else node.replace(jaxpr=inner)
        elif isinstance(node, tuple):
            items = list(map(self.rewrite, node))
            rebuild = getattr(node, "_make", tuple)  # A named tuple keeps its type.
            result = node if _identical(items, node) else rebuild(items)
        else:
            return node
        self._rewritten_by_id[id(node)] = result
        return result

    def _rewrite_equation(self, equation: Equation) -> Equation:
        replacement = self._find(equation)
        if replacement is not None:
            # The context has the mesh of any `shard_map` that the equation lies in.
            with equation.ctx.manager:
                [call] = jax.make_jaxpr(replacement)(*input_shapes(equation)).eqns
            return equation.replace(primitive=call.primitive, params=call.params)
        params = {name: self.rewrite(value) for name, value in equation.params.items()}
        if _identical(params.values(), equation.params.values()):
            return equation
        return equation.replace(params=params)


def _identical(first: Iterable[Any], second: Iterable[Any]) -> bool:
    return all(a is b for a, b in zip(first, second, strict=True))


def _own_constants(program: ClosedJaxpr) -> list[Any]:
    return [*program.consts, *_literals(program.jaxpr.outvars)]


def _literals(atoms: Iterable[Any]) -> list[Any]:
    return [atom.val for atom in atoms if isinstance(atom, core.Literal)]


def _unnested(values: Iterable[Any]) -> Iterator[Any]:
    """Yields `values`, with the items of any tuple or list in its place."""
    for value in values:
        if isinstance(value, tuple | list):
            yield from _unnested(value)
        else:
            yield value
