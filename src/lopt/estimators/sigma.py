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

Sigma = float | Float[Array, ""] | Callable[..., Any] | Mapping[str, Any] | eqx.Module
"""A number; a function of the outer step; or those by the dotted names of the parts of `meta`."""

# The name that stands for every leaf that no other name covers.
_THE_REST = "*"


def check_sigma(sigma: Any, name: str = "sigma") -> None:
    """Refuses numbers that are not positive. Names and schedules are checked as they are used."""
    if isinstance(sigma, Mapping | tuple | list):
        for key, value in sigma.items() if isinstance(sigma, Mapping) else enumerate(sigma):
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

    A leaf takes the value of the longest name that it lies at or under.
    """
    values = {
        name: _evaluate(value, outer_step) if callable(value) else value
        for name, value in _by_name(sigma, meta).items()
    }
    if list(values) == [""] and jnp.ndim(values[""]) == 0:
        return values[""]
    parts = {part for path, _ in jax.tree.leaves_with_path(meta) for part in _prefixes(path)}
    if unknown := [name for name in values if name not in {*parts, _THE_REST}]:
        hint = suggest(unknown[0], parts - {""})
        raise ValueError(f"`sigma` names {unknown[0]!r}, but `meta` has no such part. {hint}")

    def for_leaf(path: tuple[Any, ...], weight: Array) -> Array:
        names = [name for name in (*_prefixes(path), _THE_REST) if name in values]
        if not names:
            raise ValueError(
                f"`sigma` has no value for {_prefixes(path)[0]!r}. Name it, or give "
                f"{_THE_REST!r} for all the rest."
            )
        dtype = jnp.promote_types(weight.real.dtype, jnp.float32)
        value = jnp.broadcast_to(jnp.asarray(values[names[0]], dtype), weight.shape)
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
    return {_prefixes(path)[0]: value for path, value in leaves}


def _prefixes(path: tuple[Any, ...]) -> list[str]:
    """The dotted name of a leaf, and then those of all that it lies under, down to `""`."""
    ends = range(len(path), -1, -1)
    return [jax.tree_util.keystr(path[:end], simple=True, separator=".") for end in ends]


def _evaluate(schedule: Callable[..., Any], outer_step: Int[Array, ""]) -> Array:
    """A schedule's value. At 0 every estimate would be NaN, and would pass for divergence."""
    with jax.numpy_dtype_promotion("standard"):
        value = jnp.asarray(schedule(outer_step))
    message = "The schedule of `sigma` has reached a value that is not above zero. End it higher."
    return eqx.error_if(value, ~jnp.all(value > 0), message)
