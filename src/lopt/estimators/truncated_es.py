"""Evolution strategies within a window."""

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


@final
class TruncatedES(AbstractWindowEstimator):
    """Evolution strategies within one window: low variance, but blind to any later effect.

    Both members start each window from the plus member's last state, and the estimate is the mean
    over the window of D_t e / (2 sigma^2).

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
        return blank_episode(system, 1)

    def estimate_problem(
        self, system: System, state: Episode, key: PRNGKeyArray
    ) -> tuple[Float[Array, " size"], Observed, Episode]:
        noise_key, key = jr.split(key)
        noise = system.noise(self.sigma, noise_key)
        window, episode = self.advance(
            system,
            system.pair(noise),
            _with_members(state, [0, 0]),
            key,
            divergence_loss=self.divergence_loss,
        )
        grad = noise * jnp.mean(window.differences) / (2 * self.sigma**2)
        return grad, window.observed, _with_members(episode, [0])


def _with_members(episode: Episode, indices: list[int]) -> Episode:
    states = [jnp.stack([array[i] for i in indices]) for array in episode.particles.states]
    return episode._replace(particles=episode.particles._replace(states=states))
