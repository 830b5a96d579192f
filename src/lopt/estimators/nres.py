"""Noise-reuse evolution strategies."""

from dataclasses import KW_ONLY
from typing import final

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from lopt.estimators.base import Observed
from lopt.estimators.options import check_noise
from lopt.estimators.system import System
from lopt.estimators.windows import AbstractWindowEstimator, Episode, blank_episode
from lopt.unrolls.base import AbstractUnroll
from lopt.unrolls.keys import as_key


@final
class NRES(AbstractWindowEstimator):
    """Noise-reuse evolution strategies: one draw of noise for each episode, kept across windows.

    The estimate is the mean over the window of D_t / (2 sigma^2) times the e of step t's episode.
    It is unbiased while `meta` stands still, and its variance does not grow as the window shrinks.
    Long episodes need more problems or a lower outer rate, since their noise is renewed seldom. See
    Li et al. 2023, "Variance-reduced gradient estimation via noise-reuse in online evolution
    strategies".

    The arguments are those of `PES`.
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

    def init_problem(self, system: System) -> Episode:
        return blank_episode(system, 2)

    def estimate_problem(
        self, system: System, state: Episode, key: PRNGKeyArray
    ) -> tuple[Float[Array, " size"], Observed, Episode]:
        def noise(seed: Array) -> Array:
            return system.noise(self.sigma, as_key(seed))

        window, episode = self.advance(
            system,
            lambda seed: system.pair(noise(seed)),
            state,
            key,
            per_episode=True,
            divergence_loss=self.divergence_loss,
        )

        def add_episode(index: Array, grad: Array) -> Array:
            within = window.restarts == index
            difference = jnp.mean(jnp.where(within, window.differences, 0))
            return grad + difference * noise(window.seeds[jnp.argmax(within)])

        first, last = window.restarts[0], window.restarts[-1]
        grad = lax.fori_loop(first, last + 1, add_episode, jnp.zeros_like(system.weights))
        return grad / (2 * self.sigma**2), window.observed, episode
