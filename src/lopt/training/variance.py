"""Measures how noisy an estimator is, before a long run depends on it."""

import math
from typing import final

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
from jaxtyping import PRNGKeyArray, PyTree

from lopt._internal.cache import compilation_cache
from lopt._internal.checks import check_count
from lopt.estimators.bound_unroll import ravel_weights
from lopt.estimators.estimator import AbstractEstimator
from lopt.training.trainer import Trainer


@final
class GradientVariance(eqx.Module):
    """What `gradient_variance` returns. Variances are summed over all meta-parameters.

    **Attributes:**

    - `mean`: The mean estimate, shaped like `Estimate.grad`.
    - `variance`: The variance of one call's estimate. It falls as 1 / `num_tasks`.
    - `standard_error`: The norm of the error to expect in `mean`.
    - `signal_to_noise`: The squared norm of the true mean over `variance`. Its inverse is about the
        number of calls that it takes for the signal to outweigh the noise.
    - `diverged`: How many problems diverged in a call, on average.
    """

    mean: PyTree
    variance: float
    standard_error: float
    signal_to_noise: float
    diverged: float


@compilation_cache()
def gradient_variance(
    estimator: AbstractEstimator,
    meta: PyTree,
    *,
    key: PRNGKeyArray,
    num_seeds: int = 8,
    num_calls: int = 16,
    burn_in: int | None = None,
    trainable: PyTree = None,
) -> GradientVariance:
    """Calls an estimator many times at a fixed `meta`, to choose `sigma`, `window` and `num_tasks`.

    ```python
    estimator = lopt.PES(unroll, num_tasks=16, window=20)
    print(lopt.gradient_variance(estimator, meta, key=jax.random.key(0)).signal_to_noise)
    ```

    **Arguments:**

    - `estimator`: The estimator to measure.
    - `meta`: The point at which to measure it.
    - `key`: The randomness of all the runs.
    - `num_seeds`: How many independent runs to make. Calls within a run are correlated, so the
        standard error comes from the spread between runs.
    - `num_calls`: The calls measured in each run.
    - `burn_in`: The calls discarded before those. By default, enough for the longest episode.
    - `trainable`: As for `Trainer`.

    **Returns:**

    A `GradientVariance`. Calls in which every problem diverged are left out of it.
    """
    check_count("num_seeds", num_seeds, minimum=2)
    check_count("num_calls", num_calls)
    burn_in = estimator.calls_per_episode if burn_in is None else burn_in
    check_count("burn_in", burn_in, minimum=0)
    trainer = Trainer(estimator, optax.set_to_zero(), trainable=trainable)

    runs, diverged = [], []
    gradient = None
    for run_key in jr.split(key, num_seeds):
        state = trainer.init(meta, run_key)
        grads = []
        for call in range(burn_in + num_calls):
            state, metrics, gradient = trainer.step_with_gradient(state)
            if call >= burn_in:
                diverged.append(float(metrics.get("diverged", 0)))
                if metrics["weight"] > 0 and np.isfinite(metrics["grad_norm"]):
                    vector, _ = ravel_weights(gradient)
                    grads.append(np.asarray(vector, np.float64))
        if not grads:
            raise ValueError(f"All {num_calls} calls of a run diverged at this `meta`.")
        runs.append(np.stack(grads))

    all_grads = np.concatenate(runs)
    mean = all_grads.mean(axis=0)
    run_means = [run.mean(axis=0) for run in runs]
    squared_error = np.var(run_means, axis=0, ddof=1).sum() / num_seeds
    # The spread about the measured mean leaves out that mean's own error.
    variance = float(all_grads.var(axis=0).sum() + squared_error)
    signal = max(0.0, float(mean @ mean - squared_error))
    like, unravel = ravel_weights(gradient)
    return GradientVariance(
        mean=unravel(jnp.asarray(mean, like.dtype)),
        variance=variance,
        standard_error=math.sqrt(squared_error),
        signal_to_noise=signal / variance if variance else math.inf,
        diverged=float(np.mean(diverged)),
    )
