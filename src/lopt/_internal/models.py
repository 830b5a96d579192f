"""Which of a model's arrays are trained, and how a model that changes itself is applied.

Most models are plain pytrees: their floating-point arrays are the parameters, and applying one
changes nothing. A Flax NNX module differs in three ways, all of which are handled here.

- Only its `nnx.Param`s are parameters. BatchNorm's statistics are floating-point too.
- Applying it updates those statistics, and advances its random streams, in place.
- Two attributes may hold one variable, which flattening would turn into two.

Flax is never imported: if a model is one of its modules, the user has imported it already.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
from jax.core import Tracer
from jaxtyping import Array, PyTree

Ties = tuple[tuple[int, int], ...]
"""For each repeat of an NNX variable among a model's nodes: its index, and that of the original."""


def expose_arrays(model: PyTree) -> PyTree:
    """Makes leaves of the arrays that NNX modules hold outside variables, such as a table of sines.

    Flax takes them for static when they are made under `jit`, and a loop could not carry them. This
    changes a newly drawn model in place, and returns it.
    """
    for module in _nnx_modules(model):
        for name, value in list(vars(module).items()):
            if any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(value, _is_nnx)):
                setattr(module, name, sys.modules["flax.nnx"].data(value))
    return model


def constant_arrays(model: PyTree) -> list[Array]:
    """The arrays that NNX modules hold outside variables."""
    modules = filter(_is_module, jax.tree.leaves(model, _is_nnx))
    return list(filter(eqx.is_array, jax.tree.leaves(list(modules), _is_variable)))


def find_ties(model: PyTree) -> Ties:
    """Finds the NNX variables that occur more than once in a model.

    They are told by identity, which flattening loses, so call this on the model as its constructor
    left it. `partition` and `combine` take the result.
    """
    first_places: dict[int, int] = {}
    ties = []
    for place, node in enumerate(jax.tree.leaves(model, _is_variable)):
        if _is_variable(node):
            first = first_places.setdefault(id(node), place)
            if first != place:
                ties.append((place, first))
    return tuple(ties)


def partition(model: PyTree, ties: Ties) -> tuple[PyTree, PyTree]:
    """Splits a model into its parameters and all the rest.

    A shared parameter is kept only in its first place, so that it is updated once, by the sum of
    the gradients from all its uses.
    """
    marks, structure = jax.tree.flatten(_mark_parameters(model), _is_variable)
    for place, _ in ties:
        marks[place] = jax.tree.map(lambda _: False, marks[place])
    return eqx.partition(model, structure.unflatten(marks))


def combine(params: PyTree, rest: PyTree, ties: Ties) -> PyTree:
    """Undoes `partition`. The variables are new ones, which the current trace may change."""
    model = eqx.combine(params, rest)
    if not ties:
        return model
    nodes, structure = jax.tree.flatten(model, _is_variable)
    for place, first in ties:
        nodes[place] = nodes[first]
    return structure.unflatten(nodes)


def read_changes(before: PyTree, applied: PyTree) -> list[Array] | None:
    """Reads a model's arrays after a call that may have changed them in place.

    `applied` is a copy of `before` that has been called. Whatever the call added to it, as `sow`
    does, is left out. The result is `None` for a model without NNX parts, which cannot change.
    """
    if not any(_is_nnx(node) for node in jax.tree.leaves(before, _is_nnx)):
        return None
    after = dict(jax.tree.leaves_with_path(applied))
    leaves = jax.tree.leaves_with_path(before)
    return [after.get(path, leaf) for path, leaf in leaves if eqx.is_array(leaf)]


def write_changes(model: PyTree, changes: list[Array] | None) -> PyTree:
    """`model`, with the arrays that `read_changes` found."""
    if changes is None:
        return model
    arrays = iter(changes)
    return jax.tree.map(lambda leaf: next(arrays) if eqx.is_array(leaf) else leaf, model)


def map_parameters(function: Callable[[Array], Any], model: PyTree) -> PyTree:
    """Maps a model's parameters, once each. The result shares its other variables with `model`."""
    mapped: dict[int, Any] = {}

    def is_node(node: Any) -> bool:
        return _is_variable(node) or isinstance(node, eqx.nn.StateIndex)

    def map_node(node: Any, marks: Any) -> Any:
        if isinstance(node, eqx.nn.StateIndex) or not any(jax.tree.leaves(marks)):
            return node
        if not _is_variable(node) or id(node) not in mapped:
            mapped[id(node)] = jax.tree.map(function, node)
        return mapped[id(node)]

    return jax.tree.map(map_node, model, _mark_parameters(model), is_leaf=is_node)


def with_activation(model: PyTree, activation: Callable) -> PyTree:
    """`model` with another `activation`. The result shares its variables with `model`."""
    if not _is_module(model):
        return eqx.tree_at(lambda model: model.activation, model, activation, is_leaf=_is_variable)
    model = jax.tree.map(lambda node: node, model, is_leaf=_is_variable)
    model.activation = activation
    return model


def for_inference(model: PyTree) -> PyTree:
    """A copy of a model with dropout off, and with NNX's BatchNorm on its running statistics."""

    def is_dropout(node: Any) -> bool:
        return isinstance(node, eqx.nn.Dropout)

    def convert(node: Any) -> Any:
        if _is_module(node):
            node = sys.modules["flax.nnx"].clone(node)
            node.eval()
        return eqx.nn.inference_mode(node) if is_dropout(node) else node

    return jax.tree.map(convert, model, is_leaf=lambda node: _is_module(node) or is_dropout(node))


def _nnx_modules(node: PyTree) -> Iterator[Any]:
    """Every NNX module in a pytree, nested ones included."""
    if _is_module(node):
        yield node
    for child in jax.tree.leaves(node, lambda child: child is not node and _is_nnx(child)):
        if _is_module(child):
            yield from _nnx_modules(child)


def _mark_parameters(model: PyTree) -> PyTree:
    """`model` with a flag in place of each leaf, which is true if that leaf is trained."""

    def mark_in_module(node: Any) -> Any:
        trained = isinstance(node, sys.modules["flax.nnx"].Param)
        return jax.tree.map(lambda leaf: trained and eqx.is_inexact_array(leaf), node)

    def mark(node: Any) -> Any:
        if _is_nnx(node):
            return jax.tree.map(mark_in_module, node, is_leaf=_is_variable)
        return eqx.is_inexact_array(node)

    return jax.tree.map(mark, model, is_leaf=_is_nnx)


def _is_module(node: Any) -> bool:
    # If Flax has not been imported, this tests against `()`, of which nothing is an instance.
    return isinstance(node, getattr(sys.modules.get("flax.nnx"), "Module", ()))


def _is_variable(node: Any) -> bool:
    return isinstance(node, getattr(sys.modules.get("flax.nnx"), "Variable", ()))


def _is_nnx(node: Any) -> bool:
    return _is_module(node) or _is_variable(node)
