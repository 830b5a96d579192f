"""Adam with hyperparameters that a recurrent network sets for each tensor."""

from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from lopt import features
from lopt.features.losses import LossHistory
from lopt.optimizers.base import AbstractOptimizer, require
from lopt.optimizers.learned.adam import (
    AdamMoments,
    LearnableAdam,
    adam_update,
    init_moments,
)
from lopt.optimizers.learned.rows import append_to_rows, init_memories, join_rows, split_rows

_LOSSES = features.LossFeatures()
_NUM_STATISTICS = 9
_NUM_TIME_FEATURES = 11


class AdamControllerState(eqx.Module):
    """The number of updates made, the losses so far, and each tensor's memory and moments."""

    step: Int[Array, ""]
    losses: LossHistory
    memories: Float[Array, "tensors 2 width"]
    moments: list[AdamMoments]


@final
class AdamController(AbstractOptimizer):
    """One LSTM, run on every tensor, sets that tensor's Adam hyperparameters at each step.

    It reads statistics of the gradient, the parameter and both moments, the loss features and the
    time features. Its four outputs are added to the logarithms of the rate and epsilon and to the
    logits of the decays in `base`, which is meta-learned too. The outputs start near zero, so it
    starts close to plain Adam. `update` needs `loss`.

    **Arguments:**

    - `width`: The number of units.
    - `rate`: The initial rate of `base`.
    - `key`: Draws the initial weights.
    """

    base: LearnableAdam
    lstm: features.LSTM
    width: int = eqx.field(static=True)

    def __init__(
        self, width: int = 32, rate: float | Float[Array, ""] = 1e-3, *, key: PRNGKeyArray
    ):
        in_size = _NUM_STATISTICS + _LOSSES.size + _NUM_TIME_FEATURES
        self.base = LearnableAdam(rate)
        self.lstm = features.LSTM(in_size, 4, width, readout_scale=0.01, key=key)
        self.width = width

    @property
    def rate(self) -> Float[Array, ""]:
        """The learning rate that the LSTM's output multiplies."""
        return self.base.rate

    def init(self, params: PyTree, **extra: Any) -> AdamControllerState:
        step, memories = jnp.zeros((), jnp.int32), init_memories(self.lstm, params)
        moments = features.map_stacks(init_moments, features.stack(params, params))
        return AdamControllerState(step, _LOSSES.init(), memories, moments)

    def update(
        self, grads: PyTree, state: AdamControllerState, params: PyTree, **extra: Any
    ) -> tuple[PyTree, AdamControllerState]:
        curve, losses = _LOSSES.update(state.losses, require(self, extra, "loss"))
        stacks = features.stack(grads, params)
        rows = features.map_stacks(_describe, stacks, state.moments, features.stack(params, params))
        time = features.time_features(state.step)
        inputs = append_to_rows(join_rows(rows, _NUM_STATISTICS), curve, time)
        offsets, memories = jax.vmap(self.lstm.update)(state.memories, inputs)
        results = features.map_stacks(
            self._update_tensor, stacks, state.moments, split_rows(offsets, stacks)
        )
        updates = features.unstack([update for update, _ in results], grads, params)
        moments = [moments for _, moments in results]
        return updates, AdamControllerState(state.step + 1, losses, memories, moments)

    def _update_tensor(
        self, grad: Array, moments: AdamMoments, offsets: Array
    ) -> tuple[Array, AdamMoments]:
        values, structure = jax.tree.flatten(self.base)
        adam = jax.tree.unflatten(structure, jnp.unstack(jnp.stack(values) + offsets))
        return adam_update(adam, grad, moments, grad)


def _describe(grad: Array, moments: AdamMoments, param: Array) -> Array:
    return features.tensor_statistics(grad, [param, moments.first, moments.root()])
