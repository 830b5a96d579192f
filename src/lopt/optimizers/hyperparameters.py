"""Makes the arguments of an optax optimizer into weights that meta-training can tune.

Each value is kept as a logarithm, or as a logit if it has two bounds, so no step of meta-training
can take it out of its range. At every update the optax optimizer is built anew from that step's
values, as `optax.inject_hyperparams` does, while its state is carried along.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.core import Tracer
from jaxtyping import Array, Float, Int, PyTree

from lopt._internal import models
from lopt._internal.checks import check_count, suggest
from lopt._internal.paths import match_paths
from lopt._internal.trees import as_arrays, leaf_paths
from lopt.optimizers.optax_bridge import FromOptax
from lopt.optimizers.optimizer import AbstractOptimizer, require_num_steps

Range = tuple[float, float]

# The arguments of optax's optimizers that lie between 0 and 1.
_DECAYS = {"b1", "b2", "b3", "adam_b1", "adam_b2", "beta", "beta1", "beta2", "beta3", "betas"}
_DECAYS |= {"decay", "decay_rate", "eta_minus", "momentum", "rho"}
# Weights are clipped to these, since float32 would round a value past them to the end of its range.
_LARGEST_LOG, _LARGEST_LOGIT = 60.0, 14.0


class HyperparametersState(NamedTuple):
    """The updates made so far, the length of the run, and the optax optimizer's own state."""

    step: Int[Array, ""]
    num_steps: Int[Array, ""]
    inner: PyTree


@final
class Hyperparameters(AbstractOptimizer):
    """Any optax optimizer, whose named arguments are the weights that meta-training tunes.

    ```python
    meta = lopt.Hyperparameters(
        optax.adamw, learning_rate=0.01, weight_decay=0.1, knots={"learning_rate": 5}
    )
    adamw = optax.adamw(**meta.values(num_steps=1000))
    ```

    Each value is kept as a logarithm, or as a logit if it has two bounds. So it cannot leave its
    range, and a `sigma` of 0.5 tries values about 1.6 times as large and as small.

    To tune a chain, give a function of your own, such as `lambda clip, rate: optax.chain(...)`, and
    load its result with `like=`. Parts of a model that have values of their own each get their own
    optimizer, as under `optax.partition`, so a norm is taken over one part.

    **Arguments:**

    - `optimizer`: A function that makes an optax optimizer from keywords, such as `optax.adamw`.
        It must accept JAX arrays for those that are learned.
    - `**first_values`: The arguments to learn, and where each starts. Any that is not a real
        number, such as a flag, a count or a mask, is passed on as it is. A dictionary from patterns
        of paths to numbers, such as `{"layers[0]": 0.1, "*": 0.01}`, gives each part of the model
        its own value, and an optimizer of its own.
    - `knots`: For each argument that is a schedule, its number of knots. They lie evenly from the
        first step to the last, and are joined by straight lines.
    - `per_tensor`: For each argument that has a value for every tensor, the model.
    - `ranges`: For any argument, the bounds `(low, high)` that it stays between. By default a decay
        such as `b1` or `momentum` stays between 0 and 1, and all others above 0.
    - `fixed`: Further arguments, which are not learned.
    """

    weights: dict[str, PyTree]
    fixed: dict[str, Any]
    optimizer: Callable[..., Any] = eqx.field(static=True)
    knots: tuple[tuple[str, int], ...] = eqx.field(static=True)
    ranges: tuple[tuple[str, Range], ...] = eqx.field(static=True)

    def __init__(
        self,
        optimizer: Callable[..., Any],
        *,
        knots: Mapping[str, int] | None = None,
        per_tensor: Mapping[str, Any] | None = None,
        ranges: Mapping[str, Sequence[float | int]] | None = None,
        fixed: Mapping[str, Any] | None = None,
        **first_values: Any,
    ):
        knots, per_tensor, ranges = knots or {}, per_tensor or {}, ranges or {}
        parameters = _checked_parameters(optimizer, {**first_values, **(fixed or {})})
        learned = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in first_values.items()
            if _can_be_learned(value, parameters.get(name))
        }
        if not learned:
            raise ValueError("Name at least one number to learn, as in `learning_rate=0.01`.")
        options = {"knots": knots, "per_tensor": per_tensor, "ranges": ranges}
        for option, names in options.items():
            for name in names.keys() - learned.keys():
                raise ValueError(
                    f"`{option}` names {name!r}, which is not learned. {suggest(name, learned)}"
                )
        for name in learned.keys() & (fixed or {}).keys():
            raise ValueError(f"`{name}` is in `fixed`, and is also given to be learned.")
        for name, count in knots.items():
            check_count(f"knots[{name!r}]", count, minimum=2)
        for name, model in per_tensor.items():
            params = models.partition(model, models.find_ties(model))[0]
            paths = leaf_paths(params)
            if not paths or isinstance(learned[name], Mapping):
                raise ValueError(f"`per_tensor` needs a model, and one first value, for {name!r}.")
            learned[name] = dict.fromkeys(paths, learned[name])

        bounds = {name: _range_of(name, ranges.get(name)) for name in sorted(learned)}
        self.weights = {
            name: _as_weights(name, value, bounds[name], knots.get(name, 1))
            for name, value in learned.items()
        }
        not_learned = {name: value for name, value in first_values.items() if name not in learned}
        self.fixed = not_learned | dict(fixed or {})
        self.optimizer = optimizer
        self.knots = tuple(sorted(knots.items()))
        self.ranges = tuple(bounds.items())

    def init(self, params: PyTree, *, num_steps: Any = None) -> HyperparametersState:
        step = jnp.zeros((), jnp.int32)
        # Without a schedule the length of the run is never read, so any will do.
        num_steps = require_num_steps(self, num_steps) if self.knots else step + 1
        optimizer = self._optimizer_at(step, num_steps, params)
        return HyperparametersState(step, num_steps, optimizer.init(params))

    def update(
        self,
        grads: PyTree,
        state: HyperparametersState,
        params: PyTree,
        *,
        loss: Any = None,
        loss_fn: Any = None,
    ) -> tuple[PyTree, HyperparametersState]:
        optimizer = self._optimizer_at(state.step, state.num_steps, params)
        updates, inner = optimizer.update(grads, state.inner, params, loss=loss, loss_fn=loss_fn)
        return updates, HyperparametersState(state.step + 1, state.num_steps, inner)

    def values(self, num_steps: int | None = None) -> dict[str, Any]:
        """The arguments as they have been learned, and the fixed ones.

        **Arguments:**

        - `num_steps`: The length of the run that schedules are to span.

        **Returns:**

        Keywords for the optax optimizer. A constant is a float. A schedule is a function of the
        step, whose `knots` are its values. Most of optax's optimizers take one only as their rate,
        and `optax.inject_hyperparams` lets them take one anywhere. An argument that differs
        between tensors is a dictionary by path; to apply those, use `to_optax`.
        """

        def as_argument(knots: Array) -> float | KnotSchedule:
            numbers = np.asarray(knots).tolist()
            return KnotSchedule(tuple(numbers), num_steps) if len(numbers) > 1 else numbers[0]

        return jax.tree.map(as_argument, self._knot_values()) | self.fixed

    def _knot_values(self) -> dict[str, PyTree]:
        """Each learned argument's values at its knots. A constant has one knot."""
        return {name: _as_values(self.weights[name], bounds) for name, bounds in self.ranges}

    def _optimizer_at(self, step: Array, num_steps: Array, params: PyTree) -> FromOptax:
        """Builds the optax optimizer from the values that its arguments have at `step`."""
        values = jax.tree.map(lambda x: _interpolate(x, step, num_steps), self._knot_values())
        by_path = {name: value for name, value in values.items() if isinstance(value, dict)}
        if not by_path:
            return FromOptax(self.optimizer(**values, **self.fixed))

        # Tensors that match the same patterns share an optimizer.
        params = eqx.filter(as_arrays(params), eqx.is_inexact_array)
        matches = [
            _match_patterns(name, value, leaf_paths(params)) for name, value in by_path.items()
        ]
        patterns_of_tensors = list(zip(*matches, strict=True))
        groups = list(dict.fromkeys(patterns_of_tensors))
        optimizers = {}
        for label, patterns in enumerate(groups):
            pairs = zip(by_path, patterns, strict=True)
            group_values = {name: by_path[name][pattern] for name, pattern in pairs}
            optimizers[label] = self.optimizer(**(values | group_values), **self.fixed)
        flat_labels = [groups.index(patterns) for patterns in patterns_of_tensors]
        labels = jax.tree.unflatten(jax.tree.structure(params), flat_labels)
        return FromOptax(optax.partition(optimizers, lambda _: labels))


@dataclass(frozen=True)
class KnotSchedule:
    """An optax schedule that joins evenly spaced `knots` over a run of `num_steps`."""

    knots: tuple[float, ...]
    num_steps: int | None

    def __call__(self, count: Any) -> Float[Array, ""]:
        if self.num_steps is None:
            raise ValueError("A schedule needs the length of the run: `values(num_steps=...)`.")
        return _interpolate(jnp.asarray(self.knots, jnp.float32), count, self.num_steps)


def constructor_arguments(module: Hyperparameters) -> dict[str, Any]:
    """Keywords from which `Hyperparameters` builds the same module, except for its weights."""

    def placeholder(name: str, low: float, high: float) -> PyTree:
        # Any value strictly inside the range will do. The midpoint is infinite if `high` is.
        value = min(2 * abs(low) + 1, (low + high) / 2)
        return jax.tree.map(lambda _: value, module.weights[name])

    options = {"knots": dict(module.knots), "ranges": dict(module.ranges), "fixed": module.fixed}
    first_values = {name: placeholder(name, *bounds) for name, bounds in module.ranges}
    return {"optimizer": module.optimizer, **options, **first_values}


def _checked_parameters(
    optimizer: Any, given: Mapping[str, Any]
) -> Mapping[str, inspect.Parameter]:
    """The parameters of the function `optimizer`, after checking that it accepts `given`."""
    if not callable(optimizer):
        raise ValueError(
            "`optimizer` must be a function that makes an optimizer, such as `optax.adamw`, and "
            f"not the result of calling one. Got a {type(optimizer).__name__}."
        )
    parameters = inspect.signature(optimizer).parameters
    named = [x for x in parameters.values() if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)]
    optimizer_name = getattr(optimizer, "__name__", "The optimizer")
    takes_any_keyword = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
    if not takes_any_keyword:
        for name in given.keys() - parameters.keys():
            raise ValueError(
                f"`{name}` is no argument of {optimizer_name}. "
                f"Choose from: {', '.join(parameters)}."
            )
    for parameter in named:
        if parameter.default is parameter.empty and parameter.name not in given:
            raise ValueError(
                f"{optimizer_name} needs `{parameter.name}`. Give it, or put it in `fixed`."
            )
    return parameters


def _can_be_learned(value: Any, parameter: inspect.Parameter | None) -> bool:
    """Whether every leaf of `value` is a real scalar.

    An `int` counts as real, unless the parameter's default or annotation shows it to be a count.
    """
    is_count = parameter is not None and (
        type(parameter.default) is int or parameter.annotation in (int, int | None)
    )

    def is_real(leaf: Any) -> bool:
        if eqx.is_array(leaf):
            return eqx.is_inexact_array(leaf) and leaf.ndim == 0
        is_number = isinstance(leaf, Real) and not isinstance(leaf, bool)
        return is_number and not (is_count and isinstance(leaf, int))

    leaves = jax.tree.leaves(value)
    return bool(leaves) and all(map(is_real, leaves))


def _range_of(name: str, given: Sequence[float | int] | None) -> Range:
    if given is None:
        return (0.0, 1.0) if name in _DECAYS else (0.0, math.inf)
    if len(given) != 2 or not -math.inf < given[0] < given[1]:
        raise ValueError(f"`ranges` must give {name!r} a finite low and a high, got {given!r}.")
    return float(given[0]), float(given[1])


def _as_weights(name: str, value: PyTree, bounds: Range, num_knots: int) -> PyTree:
    """Replaces each number in `value` by a vector of unbounded weights, one for each knot.

    A weight is the logit of the number's place between the `bounds`, or the logarithm of its
    distance from the lower bound if there is no upper one.
    """
    low, high = bounds

    def convert(number: Any) -> Float[Array, " knots"]:
        if not isinstance(number, Tracer) and not low < number < high:
            raise ValueError(
                f"`{name}` must start strictly between {low:g} and {high:g}, got {number}. Give it "
                "other `ranges`, or put it in `fixed`."
            )
        weight = jnp.log(number - low) - (jnp.log(high - number) if high < math.inf else 0)
        return jnp.full(num_knots, weight, jnp.float32)

    return jax.tree.map(convert, value)


def _as_values(weights: PyTree, bounds: Range) -> PyTree:
    """Undoes `_as_weights`, but keeps the knots."""
    low, high = bounds

    def convert(weight: Array) -> Array:
        if high == math.inf:
            return low + jnp.exp(jnp.clip(weight, -_LARGEST_LOG, _LARGEST_LOG))
        return low + (high - low) * jax.nn.sigmoid(jnp.clip(weight, -_LARGEST_LOG, _LARGEST_LOGIT))

    return jax.tree.map(convert, weights)


def _interpolate(knots: Float[Array, " knots"], step: Any, num_steps: Any) -> Float[Array, ""]:
    """A schedule's value at a step. Past the end it stays at the last knot."""
    if len(knots) == 1:
        return knots[0]
    step, num_steps = (jnp.asarray(x, jnp.float32) for x in (step, num_steps))
    positions = jnp.linspace(0, 1, len(knots), dtype=jnp.float32)
    return jnp.interp(step / jnp.maximum(num_steps - 1, 1), positions, knots)


def _match_patterns(name: str, patterns: Mapping[str, Any], paths: list[str]) -> list[str | None]:
    """For each path, the pattern that gives it its value of the argument `name`."""
    listing = f"The tensors are: {', '.join(paths)}."
    found = match_paths(paths, patterns, lambda x: f"`{name}` names {x!r}: no tensor. {listing}")
    if None in found:
        missing = paths[found.index(None)]
        raise ValueError(f'`{name}` has no value for {missing}. Give the rest one, under "*".')
    return found
