"""Evolution strategies over whole episodes."""

from dataclasses import KW_ONLY
from typing import final

import equinox as eqx
import jax.random as jr
from jaxtyping import Array, Float, PRNGKeyArray

from lopt.estimators.base import Observed
from lopt.estimators.episodes import AbstractEpisodeEstimator, MetaLoss
from lopt.estimators.options import check_noise
from lopt.estimators.system import System
from lopt.unrolls.base import AbstractUnroll


@final
class FullES(AbstractEpisodeEstimator):
    """Evolution strategies over whole episodes: unbiased, for any function of the loss curve.

    With D the meta-loss under `meta + e` less that under `meta - e`, the estimate is
    D e / (2 sigma^2).

    **Arguments:**

    - `unroll`, `num_tasks`, `sigma`, `divergence_loss`, `trace`: As for `PES`, with the episode as
        the window.
    - `meta_loss`: `"mean"`; `"final"`; `"min"`, the least loss after the first step and before any
        divergence; or a function of the curve. A curve has the schedule's `max_length`, and repeats
        a shorter episode's final loss. A function with a `length` parameter is given that too.
    - `relative`: Divide the meta-loss by the absolute value of the first step's loss.
    """

    unroll: AbstractUnroll
    _: KW_ONLY
    num_tasks: int = eqx.field(static=True)
    sigma: float = eqx.field(static=True, default=0.01)
    meta_loss: MetaLoss = eqx.field(static=True, default="mean")
    relative: bool = eqx.field(static=True, default=False)
    divergence_loss: float | None = eqx.field(static=True, default=None)
    trace: bool = eqx.field(static=True, default=False)

    def __check_init__(self) -> None:
        check_noise(self.sigma, self.divergence_loss)

    def estimate_problem(
        self, system: System, state: None, key: PRNGKeyArray
    ) -> tuple[Float[Array, " size"], Observed, None]:
        noise_key, key = jr.split(key)
        noise = system.noise(self.sigma, noise_key)
        observed, _ = self.run_episode(
            system, system.pair(noise), key, divergence_loss=self.divergence_loss
        )
        plus, minus = observed.loss
        return noise * (plus - minus) / (2 * self.sigma**2), observed, None
