"""Families that vary any task or family: each draws one of its tasks, then changes it.

An optimizer that is meta-trained on one task learns that task's scales. These families widen the
distribution, and can be nested. Tasks are drawn inside the compiled step, so all the draws of a
family must have one structure: each is a wrapper that holds the original task, and the random
choice as an array.

`as_range` and `log_uniform` read and draw a setting that may be a number or a range.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, Shaped

from lopt._internal.checks import check_positive
from lopt._internal.models import expose_arrays, map_parameters, with_activation
from lopt.tasks.networks import ActivationName, activation_named, check_activation
from lopt.tasks.task import AbstractTask, AbstractTaskFamily

NumberOrRange = float | int | Sequence[float | int]
"""A fixed number, or the ends `(low, high)` between which it is drawn."""


@final
class SampledInitScale(AbstractTaskFamily):
    """Multiplies all the initial parameters by one factor, drawn log-uniformly for each task.

    ```python
    family = lopt.tasks.SampledInitScale(lopt.tasks.Rosenbrock(), scale=(0.5, 2.0))
    ```

    **Arguments:**

    - `tasks`: The task or family to vary.
    - `scale`: The factor's range `(low, high)`, or a fixed factor.
    """

    tasks: AbstractTaskFamily
    scale: tuple[float, float] = eqx.field(static=True)

    def __init__(self, tasks: AbstractTaskFamily, scale: NumberOrRange = (0.3, 3.0)):
        self.tasks = _checked_family(tasks)
        self.scale = as_range("scale", scale)

    def sample(self, key: PRNGKeyArray) -> AbstractTask:
        task_key, key = jr.split(key)
        return ScaledInitTask(self.tasks.sample(task_key), log_uniform(key, self.scale))


@final
class SampledActivation(AbstractTaskFamily):
    """Draws each task's activation function. Every choice is computed, and one is kept.

    ```python
    task = lopt.tasks.ImageMLP(lopt.datasets.load("digits"))
    family = lopt.tasks.SampledActivation(task, ("relu", "gelu"))
    ```

    **Arguments:**

    - `tasks`: A task or family whose model has a field `activation`, as `eqx.nn.MLP` and the
        built-in networks do. The draw takes its place whenever the task applies the model.
    - `activations`: The names of functions in `jax.nn`, all equally likely.
    """

    tasks: AbstractTaskFamily
    activations: tuple[ActivationName, ...] = eqx.field(static=True)

    def __init__(
        self,
        tasks: AbstractTaskFamily,
        activations: Sequence[ActivationName] = ("relu", "tanh", "silu"),
    ):
        if isinstance(activations, str) or not activations:
            raise ValueError(f"`activations` must list at least one name, got {activations!r}.")
        for activation in activations:
            check_activation("activations", activation)
        self.tasks = _checked_family(tasks)
        self.activations = tuple(activations)
        if not callable(getattr(_model_shapes(tasks), "activation", None)):
            raise ValueError(
                "SampledActivation needs a model with a field `activation`, but that of `tasks` "
                f"({type(tasks).__name__}) has none."
            )

    def sample(self, key: PRNGKeyArray) -> AbstractTask:
        task_key, key = jr.split(key)
        index = jr.randint(key, (), 0, len(self.activations), jnp.int32)
        return ActivationTask(self.tasks.sample(task_key), index, self.activations)


@final
class Rescaled(AbstractTaskFamily):
    """Hands the optimizer θ/c in place of the parameters θ, with c drawn log-uniformly.

    The model computes the same function and starts at the same loss, but its gradients are c times
    as large and it needs steps 1/c the size. Meta-training on such tasks keeps an optimizer from
    learning one fixed scale.

    ```python
    task = lopt.tasks.ImageMLP(lopt.datasets.load("digits"))
    family = lopt.tasks.Rescaled(task, scale=(0.1, 10.0), per_tensor=True)
    ```

    **Arguments:**

    - `tasks`: The task or family to vary.
    - `scale`: The range `(low, high)` of c, or a fixed c.
    - `per_tensor`: Whether each array of parameters draws a c of its own.
    """

    tasks: AbstractTaskFamily
    scale: tuple[float, float] = eqx.field(static=True)
    per_tensor: bool = eqx.field(static=True)

    def __init__(
        self,
        tasks: AbstractTaskFamily,
        scale: NumberOrRange = (1e-3, 1e3),
        *,
        per_tensor: bool = False,
    ):
        self.tasks = _checked_family(tasks)
        self.scale = as_range("scale", scale)
        self.per_tensor = per_tensor

    def sample(self, key: PRNGKeyArray) -> AbstractTask:
        task_key, key = jr.split(key)
        # There are no more arrays of parameters than leaves. Any factors left over go unused.
        shape = (len(jax.tree.leaves(_model_shapes(self.tasks))),) if self.per_tensor else ()
        return RescaledTask(self.tasks.sample(task_key), log_uniform(key, self.scale, shape))


class AbstractWrapper(AbstractTask):
    """A task that defers to another, after turning its own model into that task's."""

    task: eqx.AbstractVar[AbstractTask]

    @property
    def l2(self) -> Any:
        """The wrapped task's `l2`."""
        return self.task.l2

    def unwrap(self, model: PyTree) -> PyTree:
        """The model of `self.task` that `model` stands for. By default they are the same."""
        return model

    def loss(self, model: PyTree, batch: PyTree, key: PRNGKeyArray) -> Float[Array, ""]:
        return self.task.loss(self.unwrap(model), batch, key)

    def batch(self, key: PRNGKeyArray, split: str) -> PyTree:
        return self.task.batch(key, split)

    def normalise(self, loss: Float[Array, ""]) -> Float[Array, ""]:
        return self.task.normalise(loss)

    def init_state(self, model: PyTree) -> PyTree:
        return self.task.init_state(self.unwrap(model))

    def forward(
        self,
        model: PyTree,
        state: PyTree,
        batch: PyTree,
        key: PRNGKeyArray,
        *,
        step: Int[Array, ""],
        inference: bool,
    ) -> tuple[Float[Array, ""], PyTree, dict[str, Shaped[Array, ""]]]:
        model = self.unwrap(model)
        return self.task.forward(model, state, batch, key, step=step, inference=inference)

    def predict(self, model: PyTree, batch: PyTree, key: PRNGKeyArray, state: PyTree = None) -> Any:
        return self.task.predict_with_state(self.unwrap(model), state, batch, key)

    def has_predict(self) -> bool:
        return self.task.has_predict()


@final
class ScaledInitTask(AbstractWrapper):
    """One draw from `SampledInitScale`."""

    task: AbstractTask
    scale: Float[Array, ""]

    def init(self, key: PRNGKeyArray) -> PyTree:
        return _scale_parameters(expose_arrays(self.task.init(key)), self.scale)


@final
class ActivationTask(AbstractWrapper):
    """One draw from `SampledActivation`."""

    task: AbstractTask
    index: Int[Array, ""]
    activations: tuple[ActivationName, ...] = eqx.field(static=True)

    def init(self, key: PRNGKeyArray) -> PyTree:
        return self.task.init(key)

    def unwrap(self, model: PyTree) -> PyTree:
        def activation(x: Array) -> Array:
            choices = [activation_named(name)(x) for name in self.activations]
            return jax.lax.select_n(self.index, *choices)

        return with_activation(model, activation)


@final
class RescaledTask(AbstractWrapper):
    """One draw from `Rescaled`."""

    task: AbstractTask
    scale: Float[Array, "*tensors"]

    def init(self, key: PRNGKeyArray) -> PyTree:
        return _scale_parameters(expose_arrays(self.task.init(key)), 1 / self.scale)

    def unwrap(self, model: PyTree) -> PyTree:
        return _scale_parameters(model, self.scale)

    @property
    def l2(self) -> Float[Array, ""] | None:
        """The wrapped task's `l2` in these units. Several factors count as their geometric mean."""
        if self.task.l2 is None:
            return None
        used = self.scale[: _count_parameters(self.task)] if self.scale.ndim else self.scale
        return self.task.l2 * jnp.exp(2 * jnp.mean(jnp.log(used)))


def as_range(name: str, value: NumberOrRange) -> tuple[float, float]:
    """Reads a positive number, or a pair `(low, high)` of them, as a pair."""
    ends = tuple(value) if isinstance(value, Sequence) else (value, value)
    for end in ends:
        check_positive(name, end)
    if len(ends) != 2 or ends[0] > ends[1]:
        raise ValueError(f"`{name}` must be a number or a pair (low, high), got {value!r}.")
    return float(ends[0]), float(ends[1])


def log_uniform(
    key: PRNGKeyArray, ends: tuple[Any, Any], shape: tuple[int, ...] = ()
) -> Float[Array, "..."]:
    """Draws numbers whose logarithms are uniform between those of `ends`."""
    low, high = ends
    # In a sweep the ends may be traced arrays, which `math.log` cannot take.
    log = jnp.log if eqx.is_array(low) or eqx.is_array(high) else math.log
    drawn = jnp.exp(jr.uniform(key, shape, minval=log(low), maxval=log(high)))
    return jnp.where(low == high, low, drawn)


def _scale_parameters(model: PyTree, scale: Float[Array, "*tensors"]) -> PyTree:
    """Multiplies the parameters by one factor, or each by its own. Initial state is left alone."""
    factors = iter(scale) if scale.ndim else itertools.repeat(scale)
    return map_parameters(lambda leaf: leaf * next(factors).astype(leaf.dtype), model)


def _count_parameters(task: AbstractTask) -> int:
    """How many of a model's arrays `_scale_parameters` multiplies."""
    counted = []

    def count() -> None:
        map_parameters(counted.append, expose_arrays(task.init(jr.key(0))))

    jax.eval_shape(count)
    return len(counted)


def _model_shapes(tasks: AbstractTaskFamily) -> PyTree:
    """The model of the family's tasks, with shapes in place of arrays. Nothing is computed."""

    def draw(tasks: AbstractTaskFamily) -> PyTree:
        return expose_arrays(tasks.sample(jr.key(0)).init(jr.key(0)))

    return eqx.filter_eval_shape(draw, tasks)


def _checked_family(tasks: object) -> AbstractTaskFamily:
    if not isinstance(tasks, AbstractTaskFamily):
        raise ValueError(f"`tasks` must be one task or family, got {type(tasks).__name__}.")
    return tasks
