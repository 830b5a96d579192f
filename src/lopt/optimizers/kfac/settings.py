"""The rate, momentum and damping: the forms that they take, and their values at a step."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from lopt.checks import check_positive

Setting = float | int | ArrayLike | Callable[..., Any] | str | None


def is_adaptive(setting: Setting) -> bool:
    return isinstance(setting, str) and setting == "adaptive"


def check_setting(name: str, value: object, *, or_zero: bool) -> None:
    """Refuses what can be no setting, and numbers out of range. Arrays may be traced."""
    if isinstance(value, str) and name == "damping":
        raise ValueError(
            f"`damping` cannot be {value!r}. To adapt it, give its first value and "
            "`adapt_damping=True`."
        )
    if isinstance(value, Real):
        check_positive(name, value, or_zero=or_zero)
        if name == "momentum" and float(value) >= 1:
            raise ValueError(f"`momentum` must be below 1, got {value!r}.")
    elif not (value is None or callable(value) or eqx.is_array(value) or value == "adaptive"):
        adaptive = "" if name == "damping" else ' or "adaptive"'
        raise ValueError(f"`{name}` must be a number or a schedule{adaptive}, got {value!r}.")


def check_damping_limits(
    damping: Setting, adapts: bool, low: float | int, high: float | int
) -> None:
    check_positive("min_damping", low, or_zero=True)
    if not low <= high:
        raise ValueError(f"`max_damping` must be at least `min_damping`, {low!r}, got {high!r}.")
    if adapts and (damping is None or callable(damping)):
        raise ValueError(
            "`adapt_damping=True` takes over the damping, so `damping` must be a number to start "
            "from, not a schedule or `None`."
        )
    if adapts and isinstance(damping, Real) and not low <= float(damping) <= high:
        raise ValueError(
            f"`damping` must start between `min_damping` and `max_damping`, {low!r} and {high!r}, "
            f"got {damping!r}."
        )


def check_source(name: str, setting: Setting, per_call: object, *, or_zero: bool) -> None:
    """Insists on exactly one of the constructor's setting and `update`'s value."""
    if setting is None and per_call is None:
        raise ValueError(f"KFAC needs `{name}`. Pass `{name}=` to `KFAC` or to every `update`.")
    if setting is not None and per_call is not None:
        raise ValueError(
            f"`{name}` was given both to `KFAC` and to `update`. To set it at each call, leave it "
            "as `None` in `KFAC`."
        )
    if per_call is not None and not eqx.is_array_like(per_call):
        raise ValueError(f"`{name}` must be a number when given to `update`, got {per_call!r}.")
    check_setting(name, per_call, or_zero=or_zero)


def value_at(
    name: str, setting: Setting, step: Int[Array, ""], dtype: jnp.dtype
) -> Float[Array, ""]:
    value = jnp.asarray(setting(step) if callable(setting) else setting).astype(dtype)
    if value.shape != ():
        raise ValueError(f"`{name}` must be one number at each step, got shape {value.shape}.")
    return value
