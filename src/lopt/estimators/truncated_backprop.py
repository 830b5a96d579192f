"""Backpropagation through a window."""

from dataclasses import KW_ONLY
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from lopt.estimators.base import Observed
from lopt.estimators.options import Remat, check_remat
from lopt.estimators.system import System
from lopt.estimators.windows import AbstractWindowEstimator, Episode, blank_episode
from lopt.unrolls.base import AbstractUnroll


@final
class TruncatedBackprop(AbstractWindowEstimator):
    """Reverse mode through one window: free of noise, but blind to any later effect.

    A problem whose loss or gradient is not finite is left out.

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

    def init_problem(self, system: System) -> Episode:
        return blank_episode(system, 1)

    def estimate_problem(
        self, system: System, state: Episode, key: PRNGKeyArray
    ) -> tuple[Float[Array, " size"], Observed, Episode]:
        def mean_loss(weights: Array) -> tuple[Array, tuple[Observed, Episode]]:
            members = system.alone(weights)
            window, episode = self.advance(system, members, state, key, remat=self.remat)
            return jnp.mean(window.losses), (window.observed, episode)

        grad, (observed, episode) = jax.grad(mean_loss, has_aux=True)(system.weights)
        return grad, observed, episode
