"""Estimators that see only one window: cheap and steady, but blind to any later effect."""

from dataclasses import KW_ONLY
from typing import final

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Float, PRNGKeyArray

from lopt.estimators.bound_unroll import BoundUnroll
from lopt.estimators.estimator import ProblemOutcome, Remat, backpropagate, check_noise, check_remat
from lopt.estimators.sigma import Sigma
from lopt.estimators.windows import AbstractWindowEstimator, Episode
from lopt.unrolls.unroll import AbstractUnroll


@final
class TruncatedES(AbstractWindowEstimator):
    """Evolution strategies within one window: low variance, but blind to any later effect.

    Both particles start each window from the plus particle's last state, under a new ε. With Dₜ
    the loss under θ + ε less the loss under θ - ε, the estimate is 1/W · Σₜ ε Dₜ / (2σ²).

    ```python
    unroll = lopt.InnerTraining(task, lopt.ConstantSchedule(100))
    estimator = lopt.TruncatedES(unroll, num_tasks=16, window=20)
    ```

    **Arguments:**

    - `unroll`, `num_tasks`, `window`, `sigma`, `stagger`, `divergence_loss`, `trace`: As for `PES`.
    """

    unroll: AbstractUnroll
    _: KW_ONLY
    num_tasks: int = eqx.field(static=True)
    window: int = eqx.field(static=True)
    sigma: Sigma = 0.03
    stagger: bool = eqx.field(static=True, default=True)
    divergence_loss: float | None = eqx.field(static=True, default=None)
    trace: bool = eqx.field(static=True, default=False)

    def __check_init__(self) -> None:
        check_noise(self.sigma, self.divergence_loss)

    def init_problem(self, bound: BoundUnroll) -> Episode:
        return self.blank_episode(bound, num_particles=1)

    def estimate_problem(
        self, bound: BoundUnroll, state: Episode, key: PRNGKeyArray
    ) -> tuple[Float[Array, " size"], ProblemOutcome, Episode]:
        noise_key, key = jr.split(key)
        sigma = bound.sigma(self.sigma)
        noise = bound.noise(sigma, noise_key)
        particle_weights = bound.pair(noise)
        # The state keeps only the plus particle, from which both particles start the window.
        episode = _with_particles(state, [0, 0])
        steps, episode = self.advance(bound, particle_weights, episode, key)
        grad = noise * jnp.mean(steps.differences) / (2 * sigma**2)
        return grad, steps.outcome, _with_particles(episode, [0])


def _with_particles(episode: Episode, indices: list[int]) -> Episode:
    """The episode with the particles at `indices`: `[0, 0]` makes a pair of the first."""
    states = [jnp.stack([array[i] for i in indices]) for array in episode.particles.states]
    return episode._replace(particles=episode.particles._replace(states=states))


@final
class TruncatedBackprop(AbstractWindowEstimator):
    """Reverse mode through one window: free of noise, but blind to any later effect.

    A problem whose loss or gradient is not finite is left out.

    ```python
    unroll = lopt.InnerTraining(task, lopt.ConstantSchedule(100))
    estimator = lopt.TruncatedBackprop(unroll, num_tasks=4, window=10)
    ```

    **Arguments:**

    - `unroll`, `num_tasks`, `window`, `stagger`, `trace`: As for `PES`, but without pairs.
    - `remat`: Compute each step again on the way back, so that memory grows by only one state a
        step. Or a function that wraps the step, such as `jax.checkpoint` with a policy.
    """

    unroll: AbstractUnroll
    _: KW_ONLY
    num_tasks: int = eqx.field(static=True)
    window: int = eqx.field(static=True)
    remat: Remat = eqx.field(static=True, default=True)
    stagger: bool = eqx.field(static=True, default=True)
    trace: bool = eqx.field(static=True, default=False)

    def __check_init__(self) -> None:
        check_remat(self.remat)

    def init_problem(self, bound: BoundUnroll) -> Episode:
        return self.blank_episode(bound, num_particles=1)

    def estimate_problem(
        self, bound: BoundUnroll, state: Episode, key: PRNGKeyArray
    ) -> tuple[Float[Array, " size"], ProblemOutcome, Episode]:
        def mean_loss(weights: Array) -> tuple[Array, tuple[ProblemOutcome, Episode]]:
            particle_weights = bound.single(weights)
            steps, episode = self.advance(bound, particle_weights, state, key, remat=self.remat)
            return jnp.mean(steps.losses), (steps.outcome, episode)

        grad, (outcome, episode) = backpropagate(mean_loss, bound.weights)
        return grad, outcome, episode
