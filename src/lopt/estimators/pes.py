"""Evolution strategies that are unbiased although they run only a window at a time: PES and NRES.

Both perturb the weights θ by noise ε ~ N(0, σ² I), and run an antithetic pair of particles, one
under θ + ε and one under θ - ε. The particles keep their own states from window to window, so the
difference Dₜ between their losses at step t holds the effect of all the noise since the episode
began. Crediting Dₜ to all of that noise is what removes the bias of truncation.

`windows.py` runs the particles, and `estimator.py` averages over the problems.
"""

from dataclasses import KW_ONLY
from typing import final

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from lopt._internal.trees import as_key
from lopt.estimators.bound_unroll import BoundUnroll
from lopt.estimators.estimator import ProblemOutcome, check_noise
from lopt.estimators.windows import AbstractWindowEstimator, Episode
from lopt.unrolls.unroll import AbstractUnroll

# The episode under way, and the sum of the noise that it has seen in earlier windows.
_PESState = tuple[Episode, Float[Array, " size"]]


@final
class PES(AbstractWindowEstimator):
    """Persistent evolution strategies: unbiased, with new noise in every window.

    Each window draws a new ε. With ξₜ the sum of every ε that step t's episode has seen, and Dₜ the
    loss under θ + ε less the loss under θ - ε, a window of W steps estimates the gradient as

        g = 1/W · Σₜ ξₜ Dₜ / (2σ²).

    This is the antithetic estimator of Vicol, Metz and Sohl-Dickstein 2021, "Unbiased gradient
    estimation in unrolled computation graphs with persistent evolution strategies", for a pair and
    as a mean per step.

    ```python
    unroll = lopt.InnerTraining(task, lopt.ConstantSchedule(100))
    trainer = lopt.Trainer(lopt.PES(unroll, num_tasks=16, window=20), optax.adam(3e-3))
    ```

    **Arguments:**

    - `unroll`: What to estimate the gradient of, such as an `InnerTraining`.
    - `num_tasks`: The number of problems. Each is an antithetic pair.
    - `window`: How many steps a call advances each problem.
    - `sigma`: σ, the standard deviation of the noise.
    - `stagger`: Cut each problem's first episode at a random step, so that the problems do not all
        sit at one stage of their episodes.
    - `divergence_loss`: What a particle scores from a non-finite loss to the end of the window.
        With `None` its pair is left out of the estimate. Either way the pair then restarts.
    - `trace`: Keep every step's loss in `Estimate.trace`.
    """

    unroll: AbstractUnroll
    _: KW_ONLY
    num_tasks: int = eqx.field(static=True)
    window: int = eqx.field(static=True)
    sigma: float = eqx.field(static=True, default=0.01)
    stagger: bool = eqx.field(static=True, default=True)
    divergence_loss: float | None = eqx.field(static=True, default=None)
    trace: bool = eqx.field(static=True, default=False)

    def __check_init__(self) -> None:
        check_noise(self.sigma, self.divergence_loss)

    def init_problem(self, bound: BoundUnroll) -> _PESState:
        return self.blank_episode(bound, 2), jnp.zeros_like(bound.weights)

    def estimate_problem(
        self, bound: BoundUnroll, state: _PESState, key: PRNGKeyArray
    ) -> tuple[Float[Array, " size"], ProblemOutcome, _PESState]:
        episode, earlier_noise = state
        noise_key, key = jr.split(key)
        noise = bound.noise(self.sigma, noise_key)
        steps, episode = self.advance(bound, bound.pair(noise), episode, key)
        # ξₜ is this window's noise, plus the earlier noise at the steps of the episode that was
        # already under way. An episode that began in this window has seen none of that.
        continued = steps.restarts == 0
        grad = noise * jnp.mean(steps.differences)
        grad += earlier_noise * jnp.mean(jnp.where(continued, steps.differences, 0))
        noise_so_far = noise + jnp.where(continued[-1], earlier_noise, 0)
        return grad / (2 * self.sigma**2), steps.outcome, (episode, noise_so_far)


@final
class NRES(AbstractWindowEstimator):
    """Noise-reuse evolution strategies: one draw of noise for each episode, kept across windows.

    With εₜ the noise of step t's episode, and Dₜ the loss under θ + εₜ less the loss under θ - εₜ,
    a window of W steps estimates the gradient as

        g = 1/W · Σₜ εₜ Dₜ / (2σ²).

    It is unbiased while `meta` stands still, and its variance does not grow as the window shrinks.
    Long episodes need more problems or a lower outer rate, since their noise is renewed seldom. See
    Li et al. 2023, "Variance-reduced gradient estimation via noise-reuse in online evolution
    strategies".

    ```python
    unroll = lopt.InnerTraining(task, lopt.ConstantSchedule(100))
    trainer = lopt.Trainer(lopt.NRES(unroll, num_tasks=16, window=10), optax.adam(3e-3))
    ```

    **Arguments:**

    - `unroll`, `num_tasks`, `window`, `sigma`, `stagger`, `divergence_loss`, `trace`: As for `PES`.
    """

    unroll: AbstractUnroll
    _: KW_ONLY
    num_tasks: int = eqx.field(static=True)
    window: int = eqx.field(static=True)
    sigma: float = eqx.field(static=True, default=0.01)
    stagger: bool = eqx.field(static=True, default=True)
    divergence_loss: float | None = eqx.field(static=True, default=None)
    trace: bool = eqx.field(static=True, default=False)

    def __check_init__(self) -> None:
        check_noise(self.sigma, self.divergence_loss)

    def init_problem(self, bound: BoundUnroll) -> Episode:
        return self.blank_episode(bound, 2)

    def estimate_problem(
        self, bound: BoundUnroll, state: Episode, key: PRNGKeyArray
    ) -> tuple[Float[Array, " size"], ProblemOutcome, Episode]:
        def noise(seed: Array) -> Array:
            return bound.noise(self.sigma, as_key(seed))

        steps, episode = self.advance(
            bound, lambda seed: bound.pair(noise(seed)), state, key, per_episode=True
        )

        # The noise is drawn again from each episode's seed, so that it need not be kept.
        def add_episode(index: Array, grad: Array) -> Array:
            within = steps.restarts == index
            difference = jnp.mean(jnp.where(within, steps.differences, 0))
            return grad + difference * noise(steps.seeds[jnp.argmax(within)])

        first, last = steps.restarts[0], steps.restarts[-1]
        grad = lax.fori_loop(first, last + 1, add_episode, jnp.zeros_like(bound.weights))
        return grad / (2 * self.sigma**2), steps.outcome, episode
