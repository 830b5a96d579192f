"""How a hyperparameter is stored when it is meta-learned.

Positive values are stored as logarithms and decays as logits, so no meta-update can leave the range
in which the rule makes sense.
"""

import jax.numpy as jnp
from jax.core import Tracer
from jaxtyping import Array, Float

from lopt.checks import check_positive


def as_log(name: str, value: float | Array) -> Float[Array, ""]:
    """The logarithm of a positive argument."""
    if not isinstance(value, Tracer):
        check_positive(name, _as_number(value))
    return jnp.log(jnp.asarray(value, jnp.float32))


def as_logit(name: str, value: float | Array) -> Float[Array, ""]:
    """The logit of an argument between 0 and 1."""
    logarithm = as_log(name, value)
    if not isinstance(value, Tracer) and value >= 1:
        raise ValueError(f"`{name}` must be below 1, got {_as_number(value)!r}.")
    return logarithm - jnp.log(jnp.asarray(1 - value, jnp.float32))


def _as_number(value: object) -> object:
    return value.item() if isinstance(value, Array) and value.ndim == 0 else value
