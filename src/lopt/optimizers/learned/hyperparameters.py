"""How a hyperparameter is stored when it is meta-learned.

Positive values are stored as logarithms and decays as logits, so no meta-update can leave the range
in which the rule makes sense.

A fixed setting, such as `step_scale`, is a static field. `optax.inject_hyperparams` passes it as an
array, which a static field cannot hold. The field is then `None`, and the optimizer's
`array_settings` has the value.
"""

from typing import Any

import jax.numpy as jnp
from jax.core import Tracer
from jaxtyping import Array, Float

from lopt.checks import check_positive

Scalar = float | int | Float[Array, ""]


def as_log(name: str, value: float | Array) -> Float[Array, ""]:
    """The logarithm of a positive argument."""
    _check(name, value)
    return jnp.log(jnp.asarray(value, jnp.float32))


def as_logit(name: str, value: float | Array) -> Float[Array, ""]:
    """The logit of an argument between 0 and 1."""
    logarithm = as_log(name, value)
    if not isinstance(value, Tracer) and value >= 1:
        raise ValueError(f"`{name}` must be below 1, got {_as_number(value)!r}.")
    return logarithm - jnp.log(jnp.asarray(1 - value, jnp.float32))


def static_setting(name: str, value: Scalar, *, or_zero: bool = False) -> float | None:
    """A positive setting's value for its static field: `None` if it was given as an array."""
    _check(name, value, or_zero=or_zero)
    return None if isinstance(value, Array) else float(value)


def array_settings(**settings: Scalar) -> dict[str, Float[Array, ""]]:
    """Those of the settings that were given as arrays."""
    return {name: x.astype(jnp.float32) for name, x in settings.items() if isinstance(x, Array)}


def setting(optimizer: Any, name: str) -> Scalar:
    """The value of an optimizer's setting, however it was given."""
    return optimizer.array_settings.get(name, getattr(optimizer, name))


def _check(name: str, value: object, *, or_zero: bool = False) -> None:
    # An array may come from a schedule, and a warm-up starts at zero.
    if not isinstance(value, Tracer):
        check_positive(name, _as_number(value), or_zero=or_zero or isinstance(value, Array))


def _as_number(value: object) -> object:
    return value.item() if isinstance(value, Array) and value.ndim == 0 else value
