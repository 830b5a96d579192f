"""Persistent evolution strategies."""

from dataclasses import KW_ONLY
from typing import final

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Float, PRNGKeyArray

from lopt.estimators.base import Observed
from lopt.estimators.options import check_noise
from lopt.estimators.system import System
from lopt.estimators.windows import AbstractWindowEstimator, Episode, blank_episode
from lopt.unrolls.base import AbstractUnroll

_State = tuple[Episode, Float[Array, " size"]]


@final
class PES(AbstractWindowEstimator):
    """Persistent evolution strategies: unbiased, with new noise in every window.

    With D_t the loss under `meta + e` less the loss under `meta - e`, the estimate is the mean over
    the window of D_t / (2 sigma^2) times the sum of every e that step t's episode has seen. See
    Vicol, Metz and Sohl-Dickstein 2021, "Unbiased gradient estimation in unrolled computation
    graphs with persistent evolution strategies".

    **Arguments:**

    - `unroll`: The system to estimate the gradient of.
    - `num_tasks`: The number of problems. Each is an antithetic pair.
    - `window`: How many steps a call advances each problem.
    - `sigma`: The standard deviation of the noise.
    - `stagger`: Cut each problem's first episode at a random step, so that the problems do not all
        sit at one stage of their episodes.
    - `divergence_loss`: What a member scores from a non-finite loss to the end of the window. With
        `None` its pair is left out of the estimate. Either way the pair then restarts.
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

    def init_problem(self, system: System) -> _State:
        return blank_episode(system, 2), jnp.zeros_like(system.weights)

    def estimate_problem(
        self, system: System, state: _State, key: PRNGKeyArray
    ) -> tuple[Float[Array, " size"], Observed, _State]:
        episode, earlier_noise = state
        noise_key, key = jr.split(key)
        noise = system.noise(self.sigma, noise_key)
        window, episode = self.advance(
            system, system.pair(noise), episode, key, divergence_loss=self.divergence_loss
        )
        # Only the episode that was under way when the window began has seen the earlier noise.
        continued = window.restarts == 0
        grad = noise * jnp.mean(window.differences)
        grad += earlier_noise * jnp.mean(jnp.where(continued, window.differences, 0))
        seen = noise + jnp.where(continued[-1], earlier_noise, 0)
        return grad / (2 * self.sigma**2), window.observed, (episode, seen)
