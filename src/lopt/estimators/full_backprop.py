"""Backpropagation through whole episodes."""

from dataclasses import KW_ONLY
from typing import final

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

from lopt.estimators.base import Observed
from lopt.estimators.episodes import AbstractEpisodeEstimator, MetaLoss
from lopt.estimators.options import Remat, check_remat
from lopt.estimators.system import System
from lopt.unrolls.base import AbstractUnroll


@final
class FullBackprop(AbstractEpisodeEstimator):
    """Reverse mode through whole episodes: the exact gradient of each one's meta-loss.

    Through a long or chaotic episode that gradient can be too noisy to use, where the ES family's
    smoothed one is not. A problem whose meta-loss or gradient is not finite is left out.

    **Arguments:**

    - `unroll`, `num_tasks`, `meta_loss`, `relative`, `trace`: As for `FullES`, but without pairs.
    - `remat`: As for `TruncatedBackprop`.
    """

    unroll: AbstractUnroll
    _: KW_ONLY
    num_tasks: int = eqx.field(static=True)
    meta_loss: MetaLoss = eqx.field(static=True, default="mean")
    relative: bool = eqx.field(static=True, default=False)
    remat: Remat = eqx.field(static=True, default=True)
    trace: bool = eqx.field(static=True, default=False)

    def __check_init__(self) -> None:
        check_remat(self.remat)

    def estimate_problem(
        self, system: System, state: None, key: PRNGKeyArray
    ) -> tuple[Float[Array, " size"], Observed, None]:
        # The minimum outlives a divergence, but its gradient would be zero times infinity there.
        # So a first pass finds the step to stop before.
        whole, stop_at = None, None
        if self.meta_loss == "min":
            whole, stop_at = self.run_episode(system, system.alone(system.weights), key)

        def meta_loss(weights: Array) -> tuple[Array, Observed]:
            members = system.alone(weights)
            observed, _ = self.run_episode(system, members, key, stop_at=stop_at, remat=self.remat)
            return observed.loss[0], observed

        grad, observed = jax.grad(meta_loss, has_aux=True)(system.weights)
        return grad, observed if whole is None else whole, None
