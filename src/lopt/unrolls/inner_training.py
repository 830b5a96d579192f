"""The unroll in which `meta` is an optimizer."""

from typing import Literal, final

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from lopt._internal.checks import check_choice, suggest
from lopt.optimizers.optax_bridge import FromOptax
from lopt.optimizers.optimizer import AbstractOptimizer
from lopt.tasks.task import AbstractTask, AbstractTaskFamily
from lopt.unrolls import descent
from lopt.unrolls.descent import DescentState
from lopt.unrolls.unroll import AbstractTruncationSchedule, AbstractUnroll, Scalars


@final
class InnerTraining(AbstractUnroll):
    """An unroll whose `meta` is an optimizer, with which each episode trains a sampled task.

    A step is scored by its training loss, then by the task's `normalise`. The metrics of the task's
    `forward` and of the optimizer's `metrics` are reported as `task/NAME` and `optimizer/NAME`.

    ```python
    task = lopt.tasks.ImageMLP(lopt.datasets.load("digits"))
    unroll = lopt.InnerTraining(task, lopt.LogUniformSchedule(10, 1000), split="valid")
    ```

    **Arguments:**

    - `tasks`: A task, or a family of them.
    - `schedule`: The lengths of the episodes.
    - `split`: Score by the loss after the update instead, on a fresh batch of this split.
    - `metric`: Score by this metric of the task's `forward`, in place of the loss. Backprop refuses
        one that has no gradient, such as accuracy.
    - `maximise`: Whether more of `metric` is better, which makes the score one minus the metric.
        A `metric` needs it.
    """

    tasks: AbstractTaskFamily
    schedule: AbstractTruncationSchedule
    split: str | None = eqx.field(static=True)
    metric: str | None = eqx.field(static=True)
    maximise: bool = eqx.field(static=True)

    def __init__(
        self,
        tasks: AbstractTaskFamily,
        schedule: AbstractTruncationSchedule,
        split: Literal["train", "valid", "test"] | None = None,
        metric: str | None = None,
        *,
        maximise: bool | None = None,
    ):
        if not isinstance(tasks, AbstractTaskFamily):
            raise ValueError(
                f"`tasks` must be one task or task family, got a {type(tasks).__name__}. "
                "To train on several, give each an estimator of its own."
            )
        if maximise and metric is None:
            raise ValueError("`maximise` needs a `metric`: a loss is always minimised.")
        if metric is not None and not isinstance(maximise, bool):
            raise ValueError(
                f"`metric` is {metric!r}, but nothing says which way is better. Pass "
                "`maximise=True` if more of it is, or else `maximise=False`."
            )
        self.tasks = tasks
        self.schedule = schedule
        self.split = split
        self.metric = metric
        self.maximise = bool(maximise)

    def __check_init__(self) -> None:
        if self.split is not None:
            check_choice("split", self.split, ["train", "valid", "test"])
        if self.metric is not None:
            eqx.filter_eval_shape(self._try_a_step)

    def sample(self, key: PRNGKeyArray) -> AbstractTask:
        return self.tasks.sample(key)

    def init(
        self, meta: PyTree, problem: AbstractTask, length: Int[Array, ""] | None, key: PRNGKeyArray
    ) -> DescentState:
        if not isinstance(meta, AbstractOptimizer):
            raise ValueError(
                f"InnerTraining needs `meta` to be an AbstractOptimizer, got {type(meta).__name__}."
            )
        return descent.start(meta, problem, length, key)

    def step(
        self, meta: PyTree, problem: AbstractTask, state: DescentState, key: PRNGKeyArray
    ) -> tuple[DescentState, Float[Array, ""], Scalars]:
        key, score_key = (key, key) if self.split is None else jr.split(key)
        state, report = descent.step(meta, problem, state, key)
        loss, aux = report.loss, report.metrics
        is_finite = jnp.isfinite(loss)
        if self.split is not None:
            loss, aux = descent.score(problem, state, self.split, score_key)
        score = loss if self.metric is None else self._read_metric(aux)
        # Neither a bounded metric nor a clipping `normalise` may hide a divergence.
        score = jnp.where(is_finite & jnp.isfinite(loss), problem.normalise(score), jnp.nan)
        return state, score, descent.reports(meta, state, aux)

    def _read_metric(self, aux: Scalars) -> Float[Array, ""]:
        if self.metric not in aux:
            raise ValueError(
                f"`metric` is {self.metric!r}, which the task's `forward` does not return. "
                + suggest(str(self.metric), aux)
            )
        value = jnp.asarray(aux[self.metric]).astype(jnp.float32)
        return 1 - value if self.maximise else value

    def _try_a_step(self) -> None:
        """Takes one step, so that tracing it at construction refuses a `metric` the task lacks."""
        key = jr.key(0)
        optimizer = FromOptax(optax.identity())
        task = self.sample(key)
        state = self.init(optimizer, task, None, key)
        self.step(optimizer, task, state, key)
