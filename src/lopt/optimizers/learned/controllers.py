"""Hand-designed optimizers whose hyperparameters an LSTM sets at each step.

A controller keeps the form of SGD or Adam, and its LSTM's outputs start near zero, so it trains
about as well as they do before any meta-training. `RateController` sets one rate for the whole
model. `AdamController` sets four hyperparameters for each tensor.

To run one LSTM on all the tensors at once, each tensor is described by one row of a matrix. The
functions at the end move between those rows and the stacks of `lopt.features`.
`HierarchicalOptimizer` uses them too.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from lopt import features
from lopt.features.descriptors import LossHistory, scalar_loss
from lopt.optimizers.learned.sgd_and_adam import (
    AdamMoments,
    LearnableAdam,
    adam_update,
    init_moments,
    sgd_updates,
)
from lopt.optimizers.optimizer import (
    AbstractOptimizer,
    InitialValue,
    ScalarSetting,
    array_settings,
    read_setting,
    require,
    static_setting,
)

_LOSS_FEATURES = features.LossFeatures()
_NUM_STATISTICS = 9
_NUM_TIME_FEATURES = 11


class RateControllerState(eqx.Module):
    """The LSTM's memory, and the rate of the last update."""

    memory: Float[Array, "2 width"]
    rate: Float[Array, ""]


@final
class RateController(AbstractOptimizer):
    """An LSTM reads the loss at each step, and multiplies SGD's `rate` by exp(its output).

    It reads the loss through asinh, which keeps a large one from saturating the gates, and reads a
    non-finite loss as zero. `update` needs `loss`. The rate is reported as the metric `rate`.

    ```python
    optimizer = lopt.RateController(key=jr.key(0))
    params = grads = jnp.ones(3)
    updates, state = optimizer.update(grads, optimizer.init(params), params, loss=1.5)
    rate = optimizer.metrics(state)["rate"]
    ```

    **Arguments:**

    - `width`: The number of units.
    - `rate`: What the LSTM's factor multiplies. That factor starts near 1.
    - `key`: Draws the initial weights.
    """

    lstm: features.LSTM
    width: int = eqx.field(static=True)
    rate: float | None = eqx.field(static=True)
    array_settings: dict[str, Float[Array, ""]]

    def __init__(self, width: int = 128, rate: ScalarSetting = 0.01, *, key: PRNGKeyArray):
        self.lstm = features.LSTM(1, 1, width, readout_scale=0.1, key=key)
        self.width = width
        self.rate = static_setting("rate", rate)
        self.array_settings = array_settings(rate=rate)

    def init(self, params: PyTree) -> RateControllerState:
        rate = jnp.array(read_setting(self, "rate"), jnp.float32)
        return RateControllerState(self.lstm.init(), rate)

    def update(
        self, grads: PyTree, state: RateControllerState, params: PyTree, *, loss: Any = None
    ) -> tuple[PyTree, RateControllerState]:
        loss = scalar_loss(require(self, "loss", loss))
        squashed_loss = jnp.arcsinh(jnp.where(jnp.isfinite(loss), loss, 0))
        output, memory = self.lstm.update(state.memory, squashed_loss[None])
        rate = read_setting(self, "rate") * jnp.exp(output[0])
        return sgd_updates(grads, params, rate), RateControllerState(memory, rate)

    def metrics(self, state: RateControllerState) -> dict[str, Array]:
        return {"rate": state.rate}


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

    def __init__(self, width: int = 32, rate: InitialValue = 1e-3, *, key: PRNGKeyArray):
        in_size = _NUM_STATISTICS + _LOSS_FEATURES.size + _NUM_TIME_FEATURES
        self.base = LearnableAdam(rate)
        self.lstm = features.LSTM(in_size, 4, width, readout_scale=0.01, key=key)
        self.width = width

    @property
    def rate(self) -> Float[Array, ""]:
        """The learning rate that the LSTM's output multiplies."""
        return self.base.rate

    def init(self, params: PyTree) -> AdamControllerState:
        step = jnp.zeros((), jnp.int32)
        memories = init_memories(self.lstm, params)
        moments = features.map_stacks(init_moments, features.stack(params, params))
        return AdamControllerState(step, _LOSS_FEATURES.init(), memories, moments)

    def update(
        self, grads: PyTree, state: AdamControllerState, params: PyTree, *, loss: Any = None
    ) -> tuple[PyTree, AdamControllerState]:
        loss_inputs, history = _LOSS_FEATURES.update(state.losses, require(self, "loss", loss))
        stacks, param_stacks = features.stack(grads, params), features.stack(params, params)
        rows = features.map_stacks(_describe_tensor, stacks, state.moments, param_stacks)
        time_inputs = features.time_features(state.step)
        inputs = append_to_rows(join_rows(rows, _NUM_STATISTICS), loss_inputs, time_inputs)
        offsets, memories = jax.vmap(self.lstm.update)(state.memories, inputs)
        offset_stacks = split_rows(offsets, stacks)
        results = features.map_stacks(self._update_tensor, stacks, state.moments, offset_stacks)
        updates = features.unstack([update for update, _ in results], grads, params)
        moments = [moments for _, moments in results]
        return updates, AdamControllerState(state.step + 1, history, memories, moments)

    def state_by_path(self, state: AdamControllerState, params: PyTree) -> dict[str, PyTree]:
        return features.by_path(state.moments, params, stacked=True)

    def _update_tensor(
        self, grad: Array, moments: AdamMoments, offsets: Array
    ) -> tuple[Array, AdamMoments]:
        """One tensor's Adam step, with an offset added to each of the four weights of `base`."""
        values, structure = jax.tree.flatten(self.base)
        adam = jax.tree.unflatten(structure, jnp.unstack(jnp.stack(values) + offsets))
        return adam_update(adam, grad, moments, grad)


def _describe_tensor(grad: Array, moments: AdamMoments, param: Array) -> Array:
    return features.tensor_statistics(grad, [param, moments.first, moments.root()])


def init_memories(lstm: features.LSTM, params: PyTree) -> Float[Array, "tensors 2 width"]:
    """The LSTM's initial memory, once for each tensor."""
    count = sum(len(stack) for stack in features.stack(params, params))
    return jnp.repeat(lstm.init()[None], count, axis=0)


def join_rows(stacks: Sequence[Array], size: int) -> Float[Array, "tensors size"]:
    """Puts the rows of every stack in one matrix. There may be none: optax can mask every leaf."""
    return jnp.concatenate(stacks) if stacks else jnp.zeros((0, size), jnp.float32)


def split_rows(rows: Float[Array, "tensors size"], stacks: Sequence[Array]) -> list[Array]:
    """Undoes `join_rows`: cuts `rows` into pieces as long as each of `stacks`."""
    ends = accumulate(len(stack) for stack in stacks)
    return [rows[end - len(stack) : end] for stack, end in zip(stacks, ends, strict=True)]


def append_to_rows(
    rows: Float[Array, "tensors size"], *shared: Array
) -> Float[Array, "tensors longer"]:
    """Appends the same vectors to every row."""
    tail = jnp.concatenate(shared)
    return jnp.concatenate([rows, jnp.broadcast_to(tail, (len(rows), len(tail)))], axis=1)
