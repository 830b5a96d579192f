"""Evolution strategies that are unbiased although they run only a window at a time: PES and NRES.

Both perturb the weights θ by noise ε ~ N(0, σ² I), and run an antithetic pair of particles, one
under θ + ε and one under θ - ε. The particles keep their own states from window to window, so the
difference Dₜ between their losses at step t holds the effect of all the noise since the episode
began. Crediting Dₜ to all of that noise is what removes the bias of truncation.

If σ follows a schedule, each ε must be divided by the σ² that it was drawn with. The estimators do
that in two parts, so that their state stays in the units of ε: they rescale ε to ε σ₀² / σ², where
σ₀ is the first σ, and divide by σ₀² at the end. With a constant σ, the rescaling changes nothing.

`windows.py` runs the particles, and `estimator.py` averages over the problems.
"""

from dataclasses import KW_ONLY
from typing import Any, Literal, final

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from lopt._internal.trees import as_key
from lopt.estimators.bound_unroll import BoundUnroll
from lopt.estimators.estimator import ProblemOutcome, check_noise
from lopt.estimators.sigma import Sigma
from lopt.estimators.windows import AbstractWindowEstimator, Episode
from lopt.unrolls.unroll import AbstractUnroll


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
    trainer = lopt.Trainer(lopt.PES(unroll, num_tasks=16, window=20))
    ```

    **Arguments:**

    - `unroll`: What to estimate the gradient of, such as an `InnerTraining`.
    - `num_tasks`: The number of problems. Each is an antithetic pair.
    - `window`: How many steps a call advances each problem.
    - `sigma`: σ, the standard deviation of the noise. It may be a schedule, which is a function of
        the outer step such as optax's. It may differ by leaf: `{"mlp.layers.2": 0.1, "*": 0.01}`
        gives numbers or schedules to the parts of `meta` by their dotted names, and `"*"` to the
        rest. A pytree of numbers that is shaped like `meta` serves too.
    - `meta_loss`: What to lower: the `"mean"` loss per step, or each episode's `"final"` loss. The
        loss that is reported is then that of each problem's last finished episode.
    - `stagger`: Cut the problems' first episodes short, at evenly spaced steps, so that they do not
        all sit at one stage of their episodes.
    - `divergence_loss`: What a particle scores from a non-finite loss to the end of the window.
        With `None` its pair is left out of the estimate. Either way the pair then restarts.
    - `trace`: Keep every step's loss in `Estimate.trace`.
    """

    unroll: AbstractUnroll
    _: KW_ONLY
    num_tasks: int = eqx.field(static=True)
    window: int = eqx.field(static=True)
    sigma: Sigma = 0.03
    meta_loss: Literal["mean", "final"] = eqx.field(static=True, default="mean")
    stagger: bool = eqx.field(static=True, default=True)
    divergence_loss: float | None = eqx.field(static=True, default=None)
    trace: bool = eqx.field(static=True, default=False)

    def __check_init__(self) -> None:
        check_noise(self.sigma, self.divergence_loss)

    def init_problem(self, bound: BoundUnroll) -> PyTree:
        # The episode under way, and the sum of the rescaled noise of its earlier windows.
        return self.blank_episode(bound, num_particles=2), jnp.zeros_like(bound.weights)

    def estimate_problem(
        self, bound: BoundUnroll, state: PyTree, key: PRNGKeyArray
    ) -> tuple[Float[Array, " size"], ProblemOutcome, PyTree]:
        episode, earlier_noise = state
        noise_key, window_key = jr.split(key)
        sigma = bound.sigma(self.sigma)
        first_sigma = bound.sigma(self.sigma, outer_step=0)

        # Run one window under θ + ε and θ - ε. `steps.differences` then holds each step's Dₜ.
        noise = bound.noise(sigma, noise_key)
        steps, episode = self.advance(bound, bound.pair(noise), episode, window_key)

        # ξₜ is this window's noise, plus the earlier noise at the steps of the episode that was
        # already under way. An episode that began in this window has seen none of that.
        rescaled_noise = noise * (first_sigma / sigma) ** 2
        is_continued = steps.restarts == 0
        grad = rescaled_noise * jnp.mean(steps.differences)
        grad += earlier_noise * jnp.mean(jnp.where(is_continued, steps.differences, 0))

        # The next window inherits the ξₜ of this one's last step.
        noise_so_far = rescaled_noise + jnp.where(is_continued[-1], earlier_noise, 0)
        return grad / (2 * first_sigma**2), steps.outcome, (episode, noise_so_far)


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
    trainer = lopt.Trainer(lopt.NRES(unroll, num_tasks=16, window=10))
    ```

    **Arguments:**

    - `unroll`, `num_tasks`, `window`, `sigma`, `meta_loss`, `stagger`, `divergence_loss`, `trace`:
      As for `PES`.
    """

    unroll: AbstractUnroll
    _: KW_ONLY
    num_tasks: int = eqx.field(static=True)
    window: int = eqx.field(static=True)
    sigma: Sigma = 0.03
    meta_loss: Literal["mean", "final"] = eqx.field(static=True, default="mean")
    stagger: bool = eqx.field(static=True, default=True)
    divergence_loss: float | None = eqx.field(static=True, default=None)
    trace: bool = eqx.field(static=True, default=False)

    def __check_init__(self) -> None:
        check_noise(self.sigma, self.divergence_loss)

    def init_problem(self, bound: BoundUnroll) -> PyTree:
        # The episode under way; and, if σ follows a schedule, the outer step at which it began.
        episode = self.blank_episode(bound, num_particles=2)
        if bound.has_schedule(self.sigma):
            return episode, jnp.zeros((), jnp.int32)
        return episode

    def estimate_problem(
        self, bound: BoundUnroll, state: PyTree, key: PRNGKeyArray
    ) -> tuple[Float[Array, " size"], ProblemOutcome, PyTree]:
        if isinstance(state, Episode):
            old_episode, began_at = state, None
        else:
            old_episode, began_at = state
        current_sigma = bound.sigma(self.sigma)
        first_sigma = bound.sigma(self.sigma, outer_step=0)
        old_sigma = None if began_at is None else bound.sigma(self.sigma, outer_step=began_at)

        def sigma_of(seed: Array) -> Any:
            """An episode keeps the σ that it began with, or its noise would not be one draw."""
            if old_sigma is None:
                return current_sigma
            return jnp.where(jnp.all(seed == old_episode.seed), old_sigma, current_sigma)

        def noise_of(seed: Array) -> Array:
            """An episode's ε, which is drawn again from its seed so that it need not be kept."""
            return bound.noise(sigma_of(seed), as_key(seed))

        steps, episode = self.advance(
            bound, lambda seed: bound.pair(noise_of(seed)), old_episode, key, per_episode=True
        )

        def add_episode(index: Array, grad: Array) -> Array:
            """Adds the terms εₜ Dₜ / W of the episode that follows restart number `index`."""
            in_episode = steps.restarts == index
            difference = jnp.mean(jnp.where(in_episode, steps.differences, 0))
            seed = steps.seeds[jnp.argmax(in_episode)]
            rescaled_noise = noise_of(seed) * (first_sigma / sigma_of(seed)) ** 2
            return grad + difference * rescaled_noise

        first_index, last_index = steps.restarts[0], steps.restarts[-1]
        grad = lax.fori_loop(
            first_index, last_index + 1, add_episode, jnp.zeros_like(bound.weights)
        )

        if began_at is None:
            next_state = episode
        else:
            has_restarted = last_index > 0
            next_state = episode, jnp.where(has_restarted, bound.outer_step, began_at)
        return grad / (2 * first_sigma**2), steps.outcome, next_state
