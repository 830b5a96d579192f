"""Converts between the user's pytrees and the flat list of arrays that K-FAC works with."""

import contextlib
import sys
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from lopt._internal.checks import suggest
from lopt._internal.paths import match_paths
from lopt._internal.trees import copy_containers

_MASK_HINT = (
    "`optax.masked` and `optax.multi_transform` hide from K-FAC the leaves that it does not train, "
    "but `predict` needs their values. Pass the whole tree as `all_params=params`, both to "
    "`lopt.to_optax` and to every `update`."
)


class TrainedParameters:
    """Takes the user's `params` apart into the arrays that K-FAC trains, and puts them back.

    `leaves` are the floating-point arrays of `params`, and `paths` say where each one is. `dtype`
    is the precision that K-FAC works in: that of the widest leaf, and at least float32.

    `params` may have *gaps*, where Equinox has put `None` or optax a `MaskedNode`. If `all_params`
    is given, it fills the gaps for `predict`, and what fills them is not trained.
    """

    def __init__(self, params: PyTree, all_params: PyTree = None):
        self._params, self._all_params = params, all_params
        trained, self._static = eqx.partition(params, eqx.is_inexact_array)
        named, self._structure = jax.tree.flatten_with_path(trained)
        self.paths = [_path_name(path) for path, _ in named]
        self.leaves = [jnp.asarray(leaf) for _, leaf in named]
        if not self.leaves:
            raise ValueError(
                "`params` holds no floating-point array, so K-FAC has nothing to train. Python "
                "numbers and `jax.ShapeDtypeStruct`s count only through `lopt.to_optax`."
            )
        for path, leaf in zip(self.paths, self.leaves, strict=True):
            if jnp.iscomplexobj(leaf):
                raise ValueError(
                    f"K-FAC trains real arrays, but `{path}` is {leaf.dtype}. Store its real and "
                    "imaginary parts as two leaves."
                )
        num_bytes = max(leaf.dtype.itemsize for leaf in self.leaves)
        self.dtype = jnp.dtype(f"float{8 * max(4, num_bytes)}")

    def with_leaves(self, leaves: Sequence[Array]) -> PyTree:
        """What `predict` is called on: a copy of `params` whose trained arrays are `leaves`."""
        params = eqx.combine(jax.tree.unflatten(self._structure, leaves), self._static)
        if self._all_params is None:
            return jax.tree.map(_hide_if_masked, params, is_leaf=_is_gap)
        # A Flax NNX module changes as it runs, so the caller's own must not be handed on.
        whole = copy_containers(self._all_params)
        return jax.tree.map(lambda x, y: y if _is_gap(x) else x, params, whole, is_leaf=_is_gap)

    @contextlib.contextmanager
    def explaining_gaps(self) -> Iterator[None]:
        """Adds advice about the gaps to an error that `predict` raises.

        A gap is not an error in itself, because `predict` may fill it or never read it.
        """
        try:
            yield
        except Exception as error:
            leaves = jax.tree.leaves(self._params, _is_gap) if self._all_params is None else []
            if any(map(_is_masked, leaves)):
                name = type(error).__name__
                raise ValueError(f"`predict` raised {name}. {_MASK_HINT}") from error
            if isinstance(error, TypeError | AttributeError) and any(map(_is_none, leaves)):
                error.add_note(
                    "K-FAC calls `predict` on the `params` that it is given, and these hold None. "
                    "If that is the cause, pass the whole model, as `params` or as `all_params`."
                )
            raise

    def flatten_gradient(self, grads: PyTree, dtype: jnp.dtype) -> list[Array]:
        """Checks the user's gradient, and returns one array of `dtype` for each of `leaves`."""
        if self._is_aligned(grads):
            grads = jax.tree.map_with_path(_trained_grad, self._params, grads, is_leaf=_is_none)
        arrays = jax.tree.leaves(eqx.filter(grads, eqx.is_inexact_array))
        if [x.shape for x in arrays] != [x.shape for x in self.leaves]:
            raise ValueError(
                "`grads` must have an array of the same shape for each floating-point array of "
                "`params`. To freeze some, or to keep running statistics out, leave them out of "
                "both, and pass the whole model as `all_params` or put them back in `predict`."
            )
        for path, array in zip(self.paths, arrays, strict=True):
            if jnp.iscomplexobj(array):
                raise ValueError(
                    f"`{path}` is real, but its gradient is {array.dtype}. Take the gradient of a "
                    "real loss."
                )
        return [jnp.asarray(x, dtype) for x in arrays]

    def unflatten_updates(self, updates: Sequence[Array], grads: PyTree) -> PyTree:
        """Shapes the updates as `grads` is, like optax: an integer with a gradient gets zero."""
        tree = jax.tree.unflatten(self._structure, updates)
        if not self._is_aligned(grads):
            return tree

        def fill(update: Any, param: Any, grad: Any) -> Any:
            if update is None and eqx.is_array(grad) and eqx.is_array_like(param):
                return jnp.zeros_like(param)
            return update

        return jax.tree.map(fill, tree, self._params, grads, is_leaf=_is_none)

    def _is_aligned(self, grads: PyTree) -> bool:
        """Whether `grads` is the same kind of tree as `params`. Those of Flax NNX are not."""
        return jax.tree.structure(grads, _is_none) == jax.tree.structure(self._params, _is_none)


@dataclass(frozen=True)
class ParameterLayout:
    """Which of a model's floating-point arrays a curvature covers, and how to read a vector.

    A vector's arrays are matched to the model's by name, and not by position. An attribute and a
    dictionary's key of the same name match, since Flax NNX gives a module's gradient as the latter.
    """

    paths: tuple[str, ...]
    _shapes: tuple[tuple[str, tuple[int, ...]], ...]  # each array that is covered, by its name
    _others: frozenset[str]  # the names of the model's other floating-point arrays
    _structure: Any

    @staticmethod
    def of(model: PyTree, only: str | Sequence[str] | None) -> "ParameterLayout":
        arrays = jax.tree.leaves_with_path(eqx.filter(model, eqx.is_inexact_array))
        paths = [_path_name(path) for path, _ in arrays]
        nnx = sys.modules.get("flax.nnx")
        if (
            nnx
            and isinstance(model, nnx.Module)
            and len(jax.tree.leaves(nnx.state(model, nnx.Param))) != len(arrays)
        ):
            raise ValueError(
                "This Flax module has shared variables, or some that are not parameters. Take "
                "`graph, params, rest = nnx.split(model, nnx.Param, ...)`, pass `params`, and call "
                "`nnx.merge(graph, params, rest, copy=True)` in `predict`."
            )

        def describe_miss(pattern: str) -> str:
            return f"`only` names {pattern!r}, which is not in the model. {suggest(pattern, paths)}"

        if only is None:
            patterns = ["*"]
        elif isinstance(only, str):
            patterns = [only]
        else:
            patterns = list(only)
        if not arrays or not patterns:
            raise ValueError("The model, or `only`, leaves no floating-point array to work with.")
        matches = match_paths(paths, patterns, describe_miss)
        chosen = [pair for pair, match in zip(arrays, matches, strict=True) if match is not None]
        shapes = {_plain_name(path): leaf.shape for path, leaf in chosen}
        return ParameterLayout(
            tuple(_path_name(path) for path, _ in chosen),
            tuple(shapes.items()),
            frozenset(_plain_name(path) for path, _ in arrays).difference(shapes),
            jax.tree.structure(_keep_named(model, shapes)),
        )

    def select(self, tree: PyTree) -> PyTree:
        """`tree` with `None` in place of all but the arrays that are covered."""
        return _keep_named(tree, dict(self._shapes))

    def flatten(self, v: PyTree) -> list[Array]:
        """The vector's arrays that are covered, in the model's order, or an error."""
        given = {
            _plain_name(path): x for path, x in jax.tree.leaves_with_path(v) if eqx.is_array(x)
        }
        for path, (name, shape) in zip(self.paths, self._shapes, strict=True):
            if name not in given or given[name].shape != shape:
                found = f"has shape {given[name].shape}" if name in given else "has no array"
                raise ValueError(
                    f"`v` must be shaped like the model, but it {found} at `{path or '.'}`, where "
                    f"the model has shape {shape}."
                )
            if jnp.iscomplexobj(given[name]):
                raise ValueError(f"`v` must be real, but it is complex at `{path or '.'}`.")
        known = self._others.union(dict(self._shapes))
        extra = [name for name in given if name not in known and eqx.is_inexact_array(given[name])]
        if extra:
            raise ValueError(f"`v` must be shaped like the model, which has no `{extra[0]}`.")
        return [jnp.asarray(given[name]) for name, _ in self._shapes]

    def unflatten(self, arrays: Sequence[Array], like: PyTree = None) -> PyTree:
        """Undoes `flatten`, into the containers of `like`, or else of the model."""
        if like is None:
            return jax.tree.unflatten(self._structure, arrays)
        named = dict(zip(dict(self._shapes), arrays, strict=True))
        return jax.tree.map_with_path(lambda path, _: named.get(_plain_name(path)), like)

    def zeros(self) -> list[Array]:
        return [jnp.zeros(shape) for _, shape in self._shapes]


def _keep_named(tree: PyTree, names: Container[str]) -> PyTree:
    return jax.tree.map_with_path(lambda path, x: x if _plain_name(path) in names else None, tree)


def _plain_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


class _HiddenLeaves(optax.MaskedNode):
    """Stands in for the leaves that optax has masked, and raises an error if it is looped over.

    optax's own placeholder is an empty tuple, so a loop over hidden layers would silently skip them
    all, and K-FAC would estimate the curvature of another model.
    """

    def __bool__(self) -> bool:
        return False

    def __iter__(self) -> NoReturn:
        raise TypeError("These layers are hidden, so there is nothing to loop over.")

    def __len__(self) -> NoReturn:
        raise TypeError("These layers are hidden, so they cannot be counted.")


def _hide_if_masked(leaf: Any) -> Any:
    return _HiddenLeaves() if _is_masked(leaf) else leaf


def _trained_grad(path: Any, param: Any, grad: Any) -> Any:
    """The gradient of a trained array, or `None` for any other leaf."""
    if eqx.is_inexact_array(param):
        return jnp.asarray(grad) if isinstance(grad, float) else grad
    if isinstance(param, float) and grad is not None and (eqx.is_array(grad) or grad != param):
        raise ValueError(
            f"`{_path_name(path)}` has a gradient, but it is a Python float, which K-FAC takes "
            "for a setting. Make it an array before `init`, or go through `lopt.to_optax`."
        )
    return None


def _path_name(path: Any) -> str:
    return jax.tree_util.keystr(path).removeprefix(".")


def _is_none(leaf: Any) -> bool:
    return leaf is None


def _is_masked(leaf: Any) -> bool:
    return isinstance(leaf, optax.MaskedNode)


def _is_gap(leaf: Any) -> bool:
    return leaf is None or _is_masked(leaf)
