"""σ, the size of an ES estimator's noise: one number, a schedule, or either for each leaf.

An estimator works on the trained leaves as one vector. So `sigma_at` turns any of these forms into
a scalar, or into a vector with a σ for each weight, and the estimators' formulas hold elementwise.
"""

from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float, Int, PyTree

from lopt._internal.checks import check_positive, suggest
from lopt._internal.paths import match_path, match_paths
from lopt._internal.trees import leaf_paths

Sigma = float | Float[Array, ""] | Callable[..., Any] | Mapping[str, Any] | eqx.Module
"""A number; a function of the outer step; or those by the dotted names of the parts of `meta`."""


def check_sigma(sigma: Any, name: str = "sigma") -> None:
    """Refuses numbers that are not positive. Names and schedules are checked as they are used."""
    if isinstance(sigma, Mapping | tuple | list):
        items = sigma.items() if isinstance(sigma, Mapping) else enumerate(sigma)
        for key, value in items:
            check_sigma(value, f"{name}.{key}")
    elif eqx.is_array(sigma):
        if not isinstance(sigma, Tracer):
            values = np.asarray(sigma)
            for value in values.min(), values.max():
                check_positive(name, float(value))
    elif not (callable(sigma) or isinstance(sigma, eqx.Module)):
        check_positive(name, sigma)


def has_schedule(sigma: Sigma, meta: PyTree) -> bool:
    """Whether any part of `sigma` changes with the outer step."""
    return any(map(callable, _by_name(sigma, meta).values()))


def sigma_at(sigma: Sigma, meta: PyTree, weights: PyTree, outer_step: Int[Array, ""]) -> Any:
    """σ at an outer step: a scalar, or a pytree like `weights`, the trained part of `meta`.

    A leaf takes the value of the most specific pattern that names it.
    """
    values = {
        name: _evaluate(value, outer_step) if callable(value) else value
        for name, value in _by_name(sigma, meta).items()
    }
    is_one_scalar = list(values) == [""] and jnp.ndim(values[""]) == 0
    if is_one_scalar:
        return values[""]
    # This is called only to refuse a name that matches no part of `meta`.
    match_paths(leaf_paths(meta), values, lambda name: describe_unknown_part("sigma", name, meta))

    def for_leaf(path: tuple[Any, ...], weight: Array) -> Array:
        name = match_path(jax.tree_util.keystr(path), values)
        if name is None:
            raise ValueError(
                f"`sigma` has no value for {_dotted_name(path)!r}. Name it, or give '*' for all "
                "the rest."
            )
        dtype = jnp.promote_types(weight.real.dtype, jnp.float32)
        value = jnp.broadcast_to(jnp.asarray(values[name], dtype), weight.shape)
        # A complex weight's two parts each get noise of this size.
        return jax.lax.complex(value, value) if jnp.iscomplexobj(weight) else value

    return jax.tree.map_with_path(for_leaf, weights)


def _by_name(sigma: Any, meta: PyTree) -> dict[str, Any]:
    """Each number and schedule in `sigma`, by its dotted name. A lone one is named `""`."""
    if isinstance(sigma, eqx.Module) and type(sigma) is type(meta):
        # It is shaped like `meta`, so what can be called in it is a layer, and not a schedule.
        leaves = jax.tree.leaves_with_path(eqx.filter(sigma, eqx.is_array_like))
    else:
        leaves = jax.tree.leaves_with_path(sigma, is_leaf=callable)
    return {_dotted_name(path): value for path, value in leaves}


def _dotted_name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def describe_unknown_part(setting: str, name: str, meta: PyTree) -> str:
    """The error for a setting that names what `meta` lacks, with the nearest name that it has."""
    paths = [path for path, _ in jax.tree.leaves_with_path(meta)]
    parts = {_dotted_name(path[: end + 1]) for path in paths for end in range(len(path))}
    return f"`{setting}` names {name!r}, but `meta` has no such part. {suggest(name, parts)}"


def _evaluate(schedule: Callable[..., Any], outer_step: Int[Array, ""]) -> Array:
    """A schedule's value, which is checked at run time to be above zero.

    With a σ of 0 every estimate would be NaN, and that would be mistaken for divergence.
    """
    with jax.numpy_dtype_promotion("standard"):
        value = jnp.asarray(schedule(outer_step))
    message = "The schedule of `sigma` has reached a value that is not above zero. End it higher."
    return eqx.error_if(value, ~jnp.all(value > 0), message)
