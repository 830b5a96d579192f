"""Learned optimizers that compute their updates with a recurrent network.

Such a network learns what to remember, where an MLP optimizer has only its moving averages.
`CoordinateRNN` gives every parameter a hidden state, which is simple but takes `width` times the
model's memory. `HierarchicalOptimizer` gives one only to each tensor, and lets it steer a cheap MLP
that is run on each parameter.
"""

from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from lopt import features
from lopt._internal.checks import check_count
from lopt.features.descriptors import LossHistory
from lopt.optimizers.learned.controllers import append_to_rows, init_memories, join_rows, split_rows
from lopt.optimizers.learned.mlp import make_head, make_mlp, scale_fields
from lopt.optimizers.optimizer import (
    AbstractOptimizer,
    ScalarSetting,
    array_settings,
    read_setting,
    require,
    require_num_steps,
    static_setting,
)

_MOMENTA = features.Momenta((0.5, 0.9, 0.99))
_SECOND_MOMENT = features.Momenta((0.99,))
_LOSS_FEATURES = features.LossFeatures()
_NUM_FEATURES = 10
_NUM_STATISTICS = 11
_NUM_PROGRESS_FEATURES = 8
_SUMMARY_SIZE = 8
_CONTEXT_SIZE = 8

_Averages = tuple[Array, Array]
"""One tensor's momenta and second moment."""


@final
class CoordinateRNN(AbstractOptimizer):
    """One GRU, run on every parameter, reads (log(1 + |g|), sign g) and gives the update.

    The update is `step_scale` times a linear read-out that starts at zero, so before meta-training
    nothing moves. Each parameter keeps `width` numbers of state. See Andrychowicz et al. 2016,
    "Learning to learn by gradient descent by gradient descent".

    **Arguments:**

    - `width`: The number of units.
    - `step_scale`: The scale of the read-out.
    - `key`: Draws the initial weights.
    """

    cell: eqx.nn.GRUCell
    readout: Float[Array, " width"]
    width: int = eqx.field(static=True)
    step_scale: float | None = eqx.field(static=True)
    array_settings: dict[str, Float[Array, ""]]

    def __init__(self, width: int = 16, step_scale: ScalarSetting = 0.1, *, key: PRNGKeyArray):
        check_count("width", width)
        self.cell = eqx.nn.GRUCell(2, width, dtype=jnp.float32, key=key)
        self.readout = jnp.zeros(width, jnp.float32)
        self.width = width
        self.step_scale = static_setting("step_scale", step_scale)
        self.array_settings = array_settings(step_scale=step_scale)

    def init(self, params: PyTree) -> list[Array]:
        return features.init_tensors(lambda p: jnp.zeros((self.width, p.size), p.dtype), params)

    def update(
        self, grads: PyTree, state: list[Array], params: PyTree
    ) -> tuple[PyTree, list[Array]]:
        def rule(grad: Array, hidden: Array, param: Array) -> tuple[Array, Array]:
            # Parameters go on the last axis, along which the processor vectorises.
            inputs = jnp.stack([jnp.log1p(jnp.abs(grad)), jnp.sign(grad)]).reshape(2, -1)
            hidden = jax.vmap(self.cell, in_axes=1, out_axes=1)(inputs, hidden)
            output = (self.readout @ hidden).reshape(grad.shape)
            return read_setting(self, "step_scale") * output, hidden

        return features.update_tensors(rule, grads, state, params)

    def state_by_path(self, state: list[Array], params: PyTree) -> dict[str, PyTree]:
        return features.by_path(state, params)


class HierarchicalState(eqx.Module):
    """How far the run has come, the losses so far, and each tensor's memory and averages."""

    step: Int[Array, ""]
    num_steps: Int[Array, ""]
    losses: LossHistory
    memories: Float[Array, "tensors 2 width"]
    averages: list[_Averages]


@final
class HierarchicalOptimizer(AbstractOptimizer):
    """One LSTM, run on every tensor, steers the MLP that computes that tensor's updates.

    The LSTM reads the tensor's statistics, the loss features, the fraction of the run that has
    passed, and a summary averaged over all tensors. It gives a log scale s, and a context that
    joins the MLP's ten normalised features. The update is
    -step_scale * o0 * exp(exp_scale * o1 + s). See Metz et al. 2020, "Tasks, stability,
    architecture, and compute: training more effective learned optimizers, and using them to train
    themselves".

    `init` needs `num_steps`, and `update` needs `loss`.

    ```python
    optimizer = lopt.HierarchicalOptimizer(key=jr.key(0))
    params = grads = {"weight": jnp.ones((3, 4))}
    state = optimizer.init(params, num_steps=1000)
    updates, state = optimizer.update(grads, state, params, loss=1.5)
    ```

    **Arguments:**

    - `width`, `depth`: The size and number of the MLP's hidden layers.
    - `step_scale`, `exp_scale`: The scales of the MLP's two outputs.
    - `lstm_width`: The number of the LSTM's units.
    - `key`: Draws the initial weights.
    """

    mlp: eqx.nn.MLP
    lstm: features.LSTM
    summary: eqx.nn.Linear
    width: int = eqx.field(static=True)
    depth: int = eqx.field(static=True)
    step_scale: float | None = eqx.field(static=True)
    exp_scale: float | None = eqx.field(static=True)
    array_settings: dict[str, Float[Array, ""]]
    lstm_width: int = eqx.field(static=True)

    def __init__(
        self,
        width: int = 16,
        depth: int = 2,
        step_scale: ScalarSetting = 0.01,
        exp_scale: ScalarSetting = 0.01,
        *,
        lstm_width: int = 32,
        key: PRNGKeyArray,
    ):
        check_count("lstm_width", lstm_width)
        mlp_key, lstm_key, summary_key = jr.split(key, 3)
        in_size = _NUM_STATISTICS + _LOSS_FEATURES.size + _NUM_PROGRESS_FEATURES + _SUMMARY_SIZE
        self.mlp = make_mlp(_NUM_FEATURES + _CONTEXT_SIZE, width, depth, mlp_key)
        self.lstm = features.LSTM(in_size, 1 + _CONTEXT_SIZE, lstm_width, key=lstm_key)
        self.summary = eqx.nn.Linear(
            _NUM_STATISTICS + lstm_width, _SUMMARY_SIZE, dtype=jnp.float32, key=summary_key
        )
        self.width, self.depth, self.lstm_width = width, depth, lstm_width
        self.step_scale, self.exp_scale, self.array_settings = scale_fields(step_scale, exp_scale)

    def init(self, params: PyTree, *, num_steps: Any = None) -> HierarchicalState:
        step = jnp.zeros((), jnp.int32)
        num_steps = require_num_steps(self, num_steps)
        memories = init_memories(self.lstm, params)
        averages = features.map_stacks(_init_averages, features.stack(params, params))
        return HierarchicalState(step, num_steps, _LOSS_FEATURES.init(), memories, averages)

    def update(
        self, grads: PyTree, state: HierarchicalState, params: PyTree, *, loss: Any = None
    ) -> tuple[PyTree, HierarchicalState]:
        loss_inputs, history = _LOSS_FEATURES.update(state.losses, require(self, "loss", loss))
        grad_stacks, param_stacks = features.stack(grads, params), features.stack(params, params)
        averages = features.map_stacks(_update_averages, grad_stacks, state.averages)
        tensors = grad_stacks, averages, param_stacks

        rows = join_rows(features.map_stacks(_describe_tensor, *tensors), _NUM_STATISTICS)
        progress = features.progress_features(state.step, state.num_steps)
        summary = self._summarise_tensors(rows, state.memories)
        inputs = append_to_rows(rows, loss_inputs, progress, summary)
        controls, memories = jax.vmap(self.lstm.update)(state.memories, inputs)

        control_stacks = split_rows(controls, grad_stacks)
        stacks = features.map_stacks(self._update_tensor, *tensors, control_stacks)
        state = HierarchicalState(state.step + 1, state.num_steps, history, memories, averages)
        return features.unstack(stacks, grads, params), state

    def state_by_path(self, state: HierarchicalState, params: PyTree) -> dict[str, PyTree]:
        return features.by_path(state.averages, params, stacked=True)

    def _summarise_tensors(self, rows: Array, memories: Array) -> Array:
        """A mean over all tensors of their statistics and hidden states, after one dense layer.

        This is the only way in which one tensor learns of another. A mean depends on neither their
        order nor their number.
        """
        summaries = jax.vmap(self.summary)(jnp.concatenate([rows, memories[:, 0]], axis=1))
        return jnp.sum(jnp.tanh(summaries), axis=0) / max(1, len(rows))

    def _update_tensor(
        self, grad: Array, averages: _Averages, param: Array, control: Array
    ) -> Array:
        """One tensor's update. `control` is the LSTM's output: a log scale, then the context."""
        head = make_head(self)
        scale = jnp.exp(control[0])
        return features.per_parameter(
            self.mlp,
            _hierarchical_features,
            [grad, param, *averages],
            context=control[1:],
            head=lambda outputs: scale * head(outputs),
        )


def _init_averages(param: Array) -> _Averages:
    return _MOMENTA.init(param), _SECOND_MOMENT.init(param)


def _update_averages(grad: Array, averages: _Averages) -> _Averages:
    momenta, second_moment = averages
    return _MOMENTA.update(momenta, grad), _SECOND_MOMENT.update(second_moment, jnp.square(grad))


def _describe_tensor(grad: Array, averages: _Averages, param: Array) -> Array:
    momenta, _ = averages
    return features.tensor_statistics(grad, [param, *jnp.unstack(momenta)])


def _hierarchical_features(
    grad: Array, param: Array, momenta: Array, second_moment: Array
) -> list[Array]:
    inverse_rms = lax.rsqrt(second_moment + 1e-12)
    return [grad, param, momenta, grad[None] * inverse_rms, momenta * inverse_rms, inverse_rms]
