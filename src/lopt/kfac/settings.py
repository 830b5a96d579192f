"""K-FAC's rate, momentum and damping: the forms that they may take, and their values at a step.

Each is a `Setting`: a number, a schedule, or `None` if it is passed to every `update`. The rate and
the momentum may also be `"adaptive"`. A schedule is any function of the step, and
`LearnableSchedule` is one whose shape can be meta-trained. The checks here look only at Python
values, since an array may be traced.

`trace_model` reads the other arguments of a call: those that describe the model and its batch.
"""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple, final

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from lopt._internal.checks import check_count, check_positive
from lopt.kfac.curvature.traced_model import TracedModel
from lopt.kfac.shards import BatchShards
from lopt.optimizers.optimizer import AbstractOptimizer, require

Setting = float | int | ArrayLike | Callable[..., Any] | str | None

LEAST_DAMPING = 1e-8


@final
class LearnableSchedule(eqx.Module):
    """A positive function of the step that can be meta-trained, for K-FAC's rate or damping.

    Its logarithm is linear between evenly spaced knots, and the logarithms at the knots are its
    meta-parameters. It starts out constant. Call it on a step, or an array of steps, for its value.

    ```python
    rate = lopt.kfac.LearnableSchedule(0.03, num_steps=100)
    damping = lopt.kfac.LearnableSchedule(0.01, num_steps=100)
    kfac = lopt.KFAC(rate, 0.9, damping)
    ```

    **Arguments:**

    - `value`: The initial value at every knot.
    - `num_steps`: The length of the run. The first knot is at step 0 and the last at the run's last
        step, after which the value stays the same.
    - `num_knots`: The number of knots, from 2 to `num_steps`.
    """

    log_values: Float[Array, " knots"]
    num_steps: int = eqx.field(static=True)

    def __init__(self, value: float | int, num_steps: int, num_knots: int = 4):
        check_positive("value", value)
        check_count("num_knots", num_knots, 2)
        check_count("num_steps", num_steps, num_knots)
        self.log_values = jnp.full(num_knots, math.log(value), float)
        self.num_steps = num_steps

    @property
    def value(self) -> Float[Array, ""]:
        """The value at step 0."""
        return jnp.exp(self.log_values[0])

    @property
    def num_knots(self) -> int:
        """The number of knots."""
        return len(self.log_values)

    def __call__(self, step: ArrayLike) -> Float[Array, "..."]:
        dtype = self.log_values.dtype
        knots = jnp.linspace(0, self.num_steps - 1, self.num_knots, dtype=dtype)
        return jnp.exp(jnp.interp(jnp.asarray(step).astype(dtype), knots, self.log_values))


def is_adaptive(setting: Setting) -> bool:
    return isinstance(setting, str) and setting == "adaptive"


def check_setting(name: str, value: object, *, or_zero: bool) -> None:
    """Raises a `ValueError` if `value` is not a `Setting`, or is a number out of range.

    An array's value is not checked, since it may be traced.
    """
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
    """Checks that the limits are in order, and that an adaptive damping starts between them."""
    check_positive("min_damping", low, or_zero=True)
    if not low <= high:
        raise ValueError(f"`max_damping` must be at least `min_damping`, {low!r}, got {high!r}.")
    if not adapts and (low, high) != (LEAST_DAMPING, math.inf):
        raise ValueError("`min_damping` and `max_damping` have no effect without `adapt_damping`.")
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


def check_given_once(name: str, setting: Setting, per_call: object, *, or_zero: bool) -> None:
    """Checks that a setting was given either to the constructor or to `update`, but not to both."""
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
    """Evaluates a number or a schedule at `step`, as a scalar of `dtype`."""
    value = jnp.asarray(setting(step) if callable(setting) else setting).astype(dtype)
    if value.shape != ():
        raise ValueError(f"`{name}` must be one number at each step, got shape {value.shape}.")
    return value


class ModelInputs(NamedTuple):
    """The keywords of a call that describe the model and its batch."""

    predict: Callable[..., Any] | None
    batch: PyTree
    key: Any
    batch_size: int | None
    all_params: PyTree


NOT_GIVEN: Any = ...
"""The default of `batch`, which may well be `None` for a model that has no data."""


def trace_model(
    optimizer: AbstractOptimizer, params: PyTree, inputs: ModelInputs, shards: BatchShards
) -> TracedModel:
    """Traces the call's `predict` on its batch, or raises an error that says what is missing."""
    predict, batch, key, batch_size, all_params = inputs
    predict = require(optimizer, "predict", predict)
    if batch is NOT_GIVEN:
        require(optimizer, "batch", None)
    if batch_size is not None:
        check_count("batch_size", batch_size)
    key = jr.key(0) if key is None else key
    return TracedModel(params, predict, batch, key, batch_size, shards, all_params)
