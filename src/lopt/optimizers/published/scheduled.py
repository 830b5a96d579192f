"""Celo (Moudgil et al. 2025, arXiv 2501.12670) and VeLO (Metz et al. 2022, arXiv 2211.09760).

In both, an LSTM watches the loss and the run's progress, and sets the size of the MLP's step. VeLO
runs it for each tensor, shows it that tensor's statistics too, and has it mix the tensor's own MLP
from a bank of them. Celo has one MLP, and treats all tensors alike.
"""

from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from lopt import features
from lopt._internal.checks import check_count, check_positive
from lopt.features.descriptors import scalar_loss
from lopt.optimizers.learned.controllers import append_to_rows, join_rows, split_rows
from lopt.optimizers.optimizer import AbstractOptimizer, require, require_num_steps
from lopt.optimizers.published.haiku_layout import HaikuLayout
from lopt.optimizers.published.update_rule import Averages, UpdateRule, make_mlp

_RULE = UpdateRule(decay=0.999, epsilon=1e-6, norm_epsilon=1e-5, by_matrix=False)
_MILESTONES = (0.03, 0.1, 0.2, 0.4, 0.6, 0.8, 0.9, 1.0, 1.1)
_NUM_RUN_FEATURES, _NUM_STATISTICS = 18, 12


class RunHistory(NamedTuple):
    """How far the run has come, and how its loss has gone.

    `means` are moving averages of the loss on ten time scales, not debiased. A debiased one is
    called a level, and `least` holds the lowest that each level has been.
    """

    step: Int[Array, ""]
    num_steps: Int[Array, ""]
    means: Float[Array, "10"]
    least: Float[Array, "10"]

    @staticmethod
    def start(num_steps: Int[Array, ""]) -> "RunHistory":
        means = jnp.zeros(10, jnp.float32)
        least = jnp.full(10, 1e12, jnp.float32)
        return RunHistory(jnp.zeros((), jnp.int32), num_steps, means, least)

    def observe(self, loss: Float[Array, ""]) -> tuple[Float[Array, "18"], "RunHistory"]:
        """The features of the progress and of the loss, and the history after this step."""
        step, length = self.step.astype(jnp.float32), self.num_steps.astype(jnp.float32)
        decays = jnp.exp(-1 / jnp.logspace(1, jnp.log10(length), 10, dtype=jnp.float32))
        bias_correction = 1 - decays ** (step + 1)
        has_history = jnp.any(self.means != 0)
        largest_level = jnp.max(self.means / bias_correction)
        # A spike in the loss counts as at most twice the largest level.
        means = self.means * decays + jnp.minimum(2 * jnp.abs(largest_level), loss) * (1 - decays)
        means = jnp.where(has_history, means, loss * bias_correction)
        # A loss that is not finite leaves each level where it was.
        unchanged = self.means * bias_correction / (1 - decays ** jnp.maximum(step, 1))
        means = jnp.where(jnp.isfinite(loss), means, unchanged)
        levels = means / bias_correction
        least = jnp.where(jnp.isfinite(loss), jnp.minimum(self.least, levels), self.least)
        # Where each level stands, from its own least value (-1) to the next slower level (0).
        positions = (levels - least)[:-1] / jnp.maximum(levels[1:] - least[:-1], 1e-8) - 1
        is_known = (step >= 2) & has_history
        progress = jnp.tanh(10 * (step / length - jnp.asarray(_MILESTONES, jnp.float32)))
        inputs = jnp.concatenate([progress, jnp.where(is_known, jnp.clip(positions, -1, 1), 0)])
        return inputs, RunHistory(self.step + 1, self.num_steps, means, least)


class Scheduler(eqx.Module):
    """Runs one LSTM on each row of its inputs.

    The LSTM's input is the dense layer `own` of that row, plus the maximum over all rows of the
    dense layer `pooled`, which is the only way in which one row learns of another.
    """

    pooled: eqx.nn.Linear
    own: eqx.nn.Linear
    lstm: features.LSTM

    def __init__(self, in_size: int, out_size: int, width: int, key: PRNGKeyArray):
        check_count("lstm_width", width)
        keys = jr.split(key, 3)
        self.pooled = eqx.nn.Linear(in_size, width, dtype=jnp.float32, key=keys[0])
        self.own = eqx.nn.Linear(in_size, width, dtype=jnp.float32, key=keys[1])
        self.lstm = features.LSTM(width, out_size, width, key=keys[2])

    def init(self, num_rows: int) -> Float[Array, "rows 2 width"]:
        return jnp.tile(self.lstm.init()[None], (num_rows, 1, 1))

    def update(self, memories: Array, rows: Array) -> tuple[Array, Array]:
        shared = jnp.max(jax.vmap(self.pooled)(rows), 0, keepdims=True, initial=0)
        return jax.vmap(self.lstm.update)(memories, jax.vmap(self.own)(rows) + shared)


class ScheduledState(eqx.Module):
    """The run so far, the LSTM's memories, and each tensor's averages."""

    history: RunHistory
    memories: Float[Array, "rows 2 width"]
    averages: list[PyTree]


@final
class Celo(AbstractOptimizer):
    """One MLP updates every parameter, and an LSTM sets the rate from the loss and the progress.

    `init` needs `num_steps`, and `update` needs `loss`.

    **Arguments:**

    - `width`, `lstm_width`: The sizes of the MLP's two hidden layers, and of the LSTM.
    - `key`: Draws the initial weights.
    """

    mlp: eqx.nn.MLP
    scheduler: Scheduler
    width: int = eqx.field(static=True)
    lstm_width: int = eqx.field(static=True)

    def __init__(self, width: int = 4, lstm_width: int = 64, *, key: PRNGKeyArray):
        mlp_key, scheduler_key = jr.split(key)
        self.mlp = make_mlp(2, width, mlp_key)
        self.width, self.lstm_width = width, lstm_width
        self.scheduler = Scheduler(_NUM_RUN_FEATURES, 1, lstm_width, scheduler_key)

    def init(self, params: PyTree, *, num_steps: Any = None) -> ScheduledState:
        averages = features.init_tensors(_RULE.init, HaikuLayout(params).tensors(params))
        history = RunHistory.start(require_num_steps(self, num_steps))
        return ScheduledState(history, self.scheduler.init(1), averages)

    def update(
        self, grads: PyTree, state: ScheduledState, params: PyTree, *, loss: Any = None
    ) -> tuple[PyTree, ScheduledState]:
        inputs, history = state.history.observe(scalar_loss(require(self, "loss", loss)))
        outputs, memories = self.scheduler.update(state.memories, inputs[None])

        def rule(grad: Array, past: Averages, param: Array) -> tuple[Array, Averages]:
            return _update_tensor(self.mlp, 0.1 * jnp.exp(outputs[0, 0]), grad, past, param)

        layout = HaikuLayout(params)
        updates, averages = features.update_tensors(
            rule, layout.tensors(grads), state.averages, layout.tensors(params)
        )
        return layout.updates(updates, grads), ScheduledState(history, memories, averages)


@final
class VeLO(AbstractOptimizer):
    """An LSTM for each tensor mixes its MLP from a bank, and sets the size of its step.

    `init` needs `num_steps`, and `update` needs `loss`.

    **Arguments:**

    - `width`, `lstm_width`: The sizes of an MLP's two hidden layers, and of the LSTM.
    - `bank_size`: The number of MLPs.
    - `bank_scale`: Multiplies the weights of the mixed MLP.
    - `key`: Draws the initial weights.
    """

    bank: eqx.nn.MLP
    scheduler: Scheduler
    width: int = eqx.field(static=True)
    lstm_width: int = eqx.field(static=True)
    bank_size: int = eqx.field(static=True)
    bank_scale: float | int = eqx.field(static=True)

    def __init__(
        self,
        width: int = 4,
        lstm_width: int = 512,
        bank_size: int = 256,
        bank_scale: float | int = 100.0,
        *,
        key: PRNGKeyArray,
    ):
        check_count("bank_size", bank_size)
        check_positive("bank_scale", bank_scale)
        bank_key, scheduler_key = jr.split(key)
        mlp_keys = jr.split(bank_key, bank_size)
        self.bank = eqx.filter_vmap(lambda key: make_mlp(2, width, key))(mlp_keys)
        in_size = _NUM_RUN_FEATURES + _NUM_STATISTICS
        self.scheduler = Scheduler(in_size, 1 + bank_size, lstm_width, scheduler_key)
        self.width, self.lstm_width = width, lstm_width
        self.bank_size, self.bank_scale = bank_size, float(bank_scale)

    def init(self, params: PyTree, *, num_steps: Any = None) -> ScheduledState:
        tensors = HaikuLayout(params).tensors(params)
        averages = features.map_stacks(_RULE.init, features.stack(tensors, tensors))
        history = RunHistory.start(require_num_steps(self, num_steps))
        return ScheduledState(history, self.scheduler.init(len(tensors)), averages)

    def update(
        self, grads: PyTree, state: ScheduledState, params: PyTree, *, loss: Any = None
    ) -> tuple[PyTree, ScheduledState]:
        inputs, history = state.history.observe(scalar_loss(require(self, "loss", loss)))
        layout = HaikuLayout(params)
        tensors = layout.tensors(params)
        grad_stacks = features.stack(layout.tensors(grads), tensors)
        stacks = features.stack(tensors, tensors)
        statistics = join_rows(
            features.map_stacks(_tensor_statistics, state.averages, stacks), _NUM_STATISTICS
        )
        # The roll puts the run's features before the tensor's statistics.
        rows = jnp.roll(append_to_rows(statistics, inputs), _NUM_RUN_FEATURES, 1)
        outputs, memories = self.scheduler.update(state.memories, rows)
        weights, rest = eqx.partition(self.bank, eqx.is_array)

        def rule(
            outputs: Array, grad: Array, past: Averages, param: Array
        ) -> tuple[Array, Averages]:
            # The LSTM's first output is the rate, and the others weigh the MLPs of the bank.
            mixing_weights = self.bank_scale / self.bank_size * outputs[1:]
            mixed = jax.tree.map(lambda x: jnp.tensordot(mixing_weights, x, 1), weights)
            return _update_tensor(eqx.combine(mixed, rest), outputs[0], grad, past, param)

        results = features.map_stacks(
            rule, split_rows(outputs, stacks), grad_stacks, state.averages, stacks
        )
        updates = features.unstack([update for update, _ in results], tensors, tensors)
        state = ScheduledState(history, memories, [averages for _, averages in results])
        return layout.updates(updates, grads), state


def _update_tensor(
    mlp: eqx.nn.MLP, rate: Array, grad: Array, past: Averages, param: Array
) -> tuple[Array, Averages]:
    """One tensor's update, which is proportional to the tensor's RMS, and its next averages."""
    scale = -1e-3 * rate * jnp.sqrt(jnp.mean(jnp.square(param)) + 1e-9)

    def head(outputs: Array) -> Array:
        return scale * outputs[0] * jnp.exp(1e-3 * outputs[1])

    return _RULE.apply(mlp, head, grad, past, param)


def _tensor_statistics(averages: Averages, param: Array) -> Float[Array, "12"]:
    """What VeLO's LSTM is told of a tensor, from its averages before this step's gradient."""
    inverse_rms = lax.rsqrt(jnp.maximum(jnp.mean(jnp.square(param)), 1e-9))
    momenta, second = (inverse_rms * x.reshape(len(x), -1) for x in averages[:2])
    centre = momenta.mean(1, keepdims=True)

    def log_mean(x: Array) -> Array:
        return jnp.clip(jnp.log(1e-8 + jnp.abs(10 * x.mean(1))), -5, 5) / 2

    rank = jax.nn.one_hot(sum(size > 1 for size in param.shape), 5, dtype=jnp.float32)
    # The second moment is centred on the momenta's means. VeLO's weights were trained so.
    spreads = [log_mean(jnp.square(x - centre)) for x in (momenta, second)]
    return jnp.concatenate([log_mean(second), rank, *spreads])
