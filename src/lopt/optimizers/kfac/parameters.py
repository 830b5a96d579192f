"""Takes the user's `params` apart into the arrays that K-FAC trains, and puts them back."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

_HIDDEN = (
    "`optax.masked` and `optax.multi_transform` hide from K-FAC the leaves that it does not train, "
    "but `predict` needs their values. Pass the whole tree as `all_params=params`, both to "
    "`lopt.to_optax` and to every `update`."
)


class Parameters:
    """`leaves` are the floating-point arrays of `params`, and `paths` say where each one is.

    `params` may have gaps, where Equinox has put `None` or optax a `MaskedNode`. `all_params`, if
    it is given, fills them for `predict`, and nothing in them is trained.
    """

    def __init__(self, params: PyTree, all_params: PyTree = None):
        self._params, self._all_params = params, all_params
        trained, self._static = eqx.partition(params, eqx.is_inexact_array)
        named, self._structure = jax.tree.flatten_with_path(trained)
        self.paths = [_name(path) for path, _ in named]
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

    def with_leaves(self, leaves: Sequence[Array]) -> PyTree:
        """What `predict` is called on: a new copy of `params`, with other values."""
        params = eqx.combine(jax.tree.unflatten(self._structure, leaves), self._static)
        if self._all_params is None:
            return jax.tree.map(
                lambda x: _Hidden() if _is_masked(x) else x, params, is_leaf=_is_gap
            )
        # A Flax NNX module changes as it runs, so the caller's own must not be handed on.
        whole = jax.tree.map(lambda x: x, self._all_params)
        return jax.tree.map(lambda x, y: y if _is_gap(x) else x, params, whole, is_leaf=_is_gap)

    @contextlib.contextmanager
    def explaining_gaps(self) -> Iterator[None]:
        """Names the gaps if `predict` fails. They are no error until then: it may fill them."""
        try:
            yield
        except Exception as error:
            leaves = jax.tree.leaves(self._params, _is_gap) if self._all_params is None else []
            if any(map(_is_masked, leaves)):
                raise ValueError(f"`predict` raised {type(error).__name__}. {_HIDDEN}") from error
            if "NoneType" in str(error) and any(leaf is None for leaf in leaves):
                error.add_note(
                    "K-FAC calls `predict` on the `params` that it is given, and these hold None. "
                    "Pass the whole model, as `params` or as `all_params`."
                )
            raise

    def flatten_gradient(self, grads: PyTree, dtype: jnp.dtype) -> list[Array]:
        """One array for each of `leaves`."""
        if self._is_aligned(grads):
            grads = jax.tree.map_with_path(_if_trained, self._params, grads, is_leaf=_is_none)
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


class _Hidden(optax.MaskedNode):
    """optax's placeholder is an empty tuple, so a loop over hidden layers would skip them all."""

    def __bool__(self) -> bool:
        return False

    def __iter__(self) -> NoReturn:
        raise TypeError("These layers are hidden, so there is nothing to loop over.")

    def __len__(self) -> NoReturn:
        raise TypeError("These layers are hidden, so they cannot be counted.")


def _if_trained(path: Any, param: Any, grad: Any) -> Any:
    if eqx.is_inexact_array(param):
        return jnp.asarray(grad) if isinstance(grad, float) else grad
    if isinstance(param, float) and grad is not None and (eqx.is_array(grad) or grad != param):
        raise ValueError(
            f"`{_name(path)}` has a gradient, but it is a Python float, which K-FAC takes for a "
            "setting. Make it an array before `init`, or go through `lopt.to_optax`."
        )
    return None


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path).removeprefix(".")


def _is_none(x: Any) -> bool:
    return x is None


def _is_masked(x: Any) -> bool:
    return isinstance(x, optax.MaskedNode)


def _is_gap(x: Any) -> bool:
    return x is None or _is_masked(x)
