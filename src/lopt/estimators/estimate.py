"""What an estimator produces: a meta-gradient, with the weight by which to average it."""

from collections.abc import Sequence
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped

from lopt._internal.trees import all_finite


@final
class Trace(eqx.Module):
    """Every step that went into an estimate.

    **Attributes:**

    - `losses`: Each particle's loss. The ES family has two, plus then minus, and backprop has one.
    - `steps`: Each step's number within its episode, from 0. Past the end of a full episode it is
        -1, and the loss is NaN.
    - `ends`: Whether the step was its episode's last.
    - `problem`: What the unroll's `sample` drew for the step's episode, such as a task. Its arrays
        have a leading axis for the problems and, if the estimator has a window, one for the steps.
        Those that every draw shares, such as a data set, are `None`.
    """

    losses: Float[Array, "*problems steps particles"]
    steps: Int[Array, "*problems steps"]
    ends: Bool[Array, "*problems steps"]
    problem: PyTree = None


@final
class Estimate(eqx.Module):
    """An estimate of the meta-gradient. It holds no inner state, so it is cheap to send.

    The attributes are also the constructor's arguments, for an estimator that is written by hand.

    **Attributes:**

    - `grad`: Shaped like `meta`, with `None` for the leaves that are not trained. For a complex
        leaf it points uphill, as optax expects: it is the conjugate of what `jax.grad` gives.
    - `loss`: The mean loss per step, or the meta-loss of full episodes. NaN if nothing counted.
    - `weight`: The number of problems that counted.
    - `metrics`: Scalars by name. Integers are counts, and floats are means.
    - `trace`: The `Trace`, from an estimator built with `trace=True`.
    - `calls_per_episode`: How many calls the estimator's longest episode lasts. The loss may rise
        and fall over that many calls although `meta` stands still.
    """

    grad: PyTree
    loss: Float[Array, "*batch"] = eqx.field(converter=jnp.asarray)
    weight: Float[Array, "*batch"] = eqx.field(converter=lambda x: jnp.asarray(x, jnp.float32))
    metrics: dict[str, Shaped[Array, "..."]] = eqx.field(default_factory=dict)
    trace: Trace | None = None
    calls_per_episode: int = eqx.field(static=True, default=1)

    @staticmethod
    def combine(estimates: Sequence["Estimate"]) -> "Estimate":
        """Averages estimates by weight, and adds up their counts. Traces are dropped.

        An estimate that is not finite is left out. So is a metric that is NaN, which is how a
        `Mixture` reports one that none of the members that ran has.

        **Arguments:**

        - `estimates`: One or more estimates for the same `meta` and the same `trainable`.

        **Returns:**

        One `Estimate`, whose weight is the sum of those that counted. If none did, its gradient is
        zero and its loss is NaN.
        """
        if not estimates:
            raise ValueError("`estimates` is empty: there is nothing to combine.")
        if len({jax.tree.structure(estimate.grad) for estimate in estimates}) > 1:
            raise ValueError("The estimates are of different metas, or different `trainable`.")
        weights = [jnp.where(all_finite((e.grad, e.loss)), e.weight, 0) for e in estimates]

        def mean_grad(*grads: Array) -> Array:
            return _weighted_mean(grads, weights, empty=0.0)

        def merge(name: str) -> Array:
            """Averages a float metric, or adds up a count, over the estimates that have it."""
            reporting = [i for i, estimate in enumerate(estimates) if name in estimate.metrics]
            values = [jnp.asarray(estimates[i].metrics[name]) for i in reporting]
            if jnp.issubdtype(values[0].dtype, jnp.inexact):
                metric_weights = [
                    jnp.where(jnp.isnan(value).all(), 0, weights[index])
                    for index, value in zip(reporting, values, strict=True)
                ]
                return _weighted_mean(values, metric_weights, empty=jnp.nan)
            return jnp.sum(jnp.stack(values), axis=0)

        names = sorted({name for estimate in estimates for name in estimate.metrics})
        return Estimate(
            grad=jax.tree.map(mean_grad, *[estimate.grad for estimate in estimates]),
            loss=_weighted_mean([e.loss for e in estimates], weights, empty=jnp.nan),
            weight=sum(weights),
            metrics={name: merge(name) for name in names},
            calls_per_episode=max(estimate.calls_per_episode for estimate in estimates),
        )


def _weighted_mean(values: Sequence[Array], weights: Sequence[Array], empty: float) -> Array:
    """The weighted mean of `values`, or `empty` if the weights are all 0.

    A value of weight 0 is ignored, even if it is NaN.
    """
    total = sum(weights)
    dtype = values[0].dtype
    terms = [
        jnp.where(weight > 0, (weight / total).astype(dtype) * value.astype(dtype), 0)
        for value, weight in zip(values, weights, strict=True)
    ]
    return jnp.where(total > 0, sum(terms), empty)
