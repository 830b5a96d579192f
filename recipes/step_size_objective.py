"""What `pretrain-v3.toml` lowers: the slow-down of whole runs, by their final validation loss."""

from collections.abc import Mapping, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from step_size_tasks import TASKS

import lopt
from lopt._pretrained import constants
from lopt._pretrained.control import INPUTS
from lopt.features.matrix_stacks import layouts_by_index
from lopt.unrolls import descent

_DIVERGED = 6.0


def train(optimizer, task, num_steps, key):
    """The state at the end of a run, whose length may be traced."""
    start_key, step_key = jr.split(key)
    state = descent.start(optimizer, task, num_steps, start_key)
    layout = descent.find_layout(optimizer, task, state)

    def step(index, arrays):
        key = jr.fold_in(step_key, index)
        return layout.pack(descent.step(optimizer, task, layout.unpack(arrays), key)[0])

    return layout.unpack(jax.lax.fori_loop(0, num_steps, step, layout.pack(state)))


@eqx.filter_jit
def validation_loss(optimizer, task, num_steps, num_batches, key):
    """The loss at the end of a run. Every run of a task is scored on the same batches."""
    state, keys = train(optimizer, task, num_steps, key), jr.split(jr.key(1), num_batches)
    return jax.lax.map(lambda key: descent.score(task, state, "valid", key)[0], keys).mean()


def batches_to_score(num_steps):
    """A long run tends to have small batches, so it takes more of them to score it."""
    return min(max(num_steps // 4, 24), 1024)


class WholeRun(lopt.AbstractUnroll):
    """An episode of one step, which is a whole run.

    Its score is the logarithm of how much longer the run would have to be to reach `loss`, if the
    log loss falls by `gain` with the log of the length. A slow-down counts up to half as much again
    as a speed-up, which aims meta-training at the worst tasks.
    """

    task: lopt.AbstractTask
    num_steps: int
    loss: float
    gain: float
    schedule: lopt.ConstantSchedule = eqx.field(default_factory=lambda: lopt.ConstantSchedule(1))

    def init(self, meta, problem, length, key):
        return None

    def step(self, meta, problem, state, key):
        weights, rest = eqx.partition(meta, eqx.is_array)

        # The two runs of a pair are faster one after the other than side by side.
        @jax.custom_batching.sequential_vmap
        def run(weights, key):
            sizes = self.num_steps, batches_to_score(self.num_steps)
            return validation_loss(eqx.combine(weights, rest), self.task, *sizes, key)

        slow_down = jnp.log(run(weights, key) / self.loss) / self.gain
        slow_down = jnp.where(jnp.isfinite(slow_down), slow_down, _DIVERGED)
        return state, slow_down + jax.nn.softplus(4 * slow_down - 1) / 8


class MaskedES(lopt.AbstractEpisodeEstimator):
    """`FullES` for the weights where `mask` is 1. A pair's difference counts for at most a half."""

    unroll: lopt.AbstractUnroll
    mask: jax.Array
    sigma: float
    num_tasks: int = eqx.field(static=True, default=1)

    def estimate_problem(self, bound, state, key):
        noise_key, key = jr.split(key)
        noise = self.mask * bound.noise(bound.sigma(self.sigma), noise_key)
        outcome = self.run_episode(bound, bound.pair(noise), key)
        difference = jnp.clip(outcome.loss[0] - outcome.loss[1], -0.5, 0.5)
        return noise * difference / (2 * self.sigma**2), outcome, None


def estimator(
    yardsticks: Mapping[str, Sequence[float]],
    sigma: float,
    kept: Mapping[str, Sequence[str]] | None = None,
):
    """One pair of runs of each task at every step.

    `kept` has the inputs whose weights are learned, for each hyperparameter. By default all are.
    """
    mask = np.float32(
        [[kept is None or x in kept[name] for x in INPUTS] for name in constants.HYPERPARAMETERS]
    )
    members = {}
    for name, (loss, gain) in yardsticks.items():
        unroll = WholeRun(TASKS[name].make(), TASKS[name].num_steps, loss, gain)
        is_read = ~np.isin(INPUTS, _inputs_at_zero(name, unroll.task))
        members[name] = MaskedES(unroll, jnp.asarray((mask * is_read).ravel()), sigma)
    return lopt.Mixture(members, per_step=len(members))


def _inputs_at_zero(name, task):
    """A task says nothing of these inputs' weights, and would only add noise to them."""
    readings = layouts_by_index(eqx.filter_eval_shape(_first_weights, task), {}).values()
    has_table = any(reading.is_table for _, reading in readings)
    of_trained = [] if name.startswith("trained") else ["trained", "doubtful", "trained_inflation"]
    return of_trained + ([] if has_table else ["table", "sparsity"])


def _first_weights(task):
    return eqx.filter(task.init(jr.key(0)), eqx.is_inexact_array)
