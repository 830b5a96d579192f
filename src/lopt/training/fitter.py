"""Plain training of one model, with the methods of `Trainer`, so that one host loop runs both."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Int, PRNGKeyArray, PyTree, UInt32

from lopt.checks import check_count
from lopt.estimators.estimate import all_finite
from lopt.mesh import make_mesh, replicate, replicated
from lopt.optimizers.base import AbstractOptimizer
from lopt.tasks.base import AbstractTask, AbstractTaskFamily
from lopt.unrolls import descent
from lopt.unrolls.layout import Layout


@final
class FitterState(eqx.Module):
    """The optimizer, as `meta`, and the packed model and optimizer state after `step` steps."""

    meta: AbstractOptimizer
    arrays: list[Array]
    step: Int[Array, ""]
    key: UInt32[Array, "2"]


@final
class Fitter(eqx.Module):
    """Trains one model of a task, on one device.

    **Arguments:**

    - `task`: A task, or a family from which one is drawn.
    - `num_steps`: The length of the run, for an optimizer that plans for it.
    """

    task: AbstractTaskFamily
    num_steps: int = eqx.field(static=True)
    mesh: Mesh = eqx.field(static=True)

    def __init__(self, task: AbstractTaskFamily, num_steps: int):
        check_count("num_steps", num_steps)
        self.mesh = make_mesh(jax.local_devices()[:1])
        self.task, self.num_steps = replicate(task, self.mesh), num_steps

    def init(self, meta: AbstractOptimizer, key: PRNGKeyArray) -> FitterState:
        """Draws the model, and makes the optimizer's state."""
        return self._init(*replicate((meta, jr.bits(key, (2,), jnp.uint32)), self.mesh))

    @eqx.filter_jit
    def step(self, state: FitterState) -> tuple[FitterState, dict[str, Array]]:
        """Makes one update. The metric `weight` is 1, or 0 if the loss was not finite."""
        task, _, layout, key = self._start(state.meta, state.key)
        before = layout.unpack(state.arrays)
        after, loss, _, aux = descent.step(state.meta, task, before, jr.fold_in(key, state.step))
        healthy = all_finite(loss)
        metrics = descent.reports(state.meta, after, aux) | {
            "loss": loss,
            "weight": healthy.astype(jnp.float32),
            "diverged": (~healthy).astype(jnp.int32),
        }
        return self._pin(
            FitterState(state.meta, layout.pack(after), state.step + 1, state.key)
        ), metrics

    def shard(self, state: FitterState) -> FitterState:
        """Puts a state, such as one just loaded from disk, on this fitter's device."""
        return replicate(state, self.mesh)

    @eqx.filter_jit
    def model(self, state: FitterState) -> PyTree:
        """The model as trained so far: alone, or with its state in a pair if it has one."""
        now = self._start(state.meta, state.key)[2].unpack(state.arrays)
        return now.model if now.model_state is None else (now.model, now.model_state)

    @eqx.filter_jit
    def _init(self, meta: AbstractOptimizer, seed: Array) -> FitterState:
        _, first, layout, _ = self._start(meta, seed)
        return self._pin(FitterState(meta, layout.pack(first), jnp.zeros((), jnp.int32), seed))

    def _start(
        self, meta: AbstractOptimizer, seed: Array
    ) -> tuple[AbstractTask, descent.DescentState, Layout, PRNGKeyArray]:
        task_key, start_key, key = jr.split(jr.wrap_key_data(seed, impl="threefry2x32"), 3)
        task = self.task.sample(task_key)
        first = descent.start(meta, task, self.num_steps, start_key)
        return task, first, descent.find_layout(meta, task, first), key

    def _pin(self, state: FitterState) -> FitterState:
        arrays, rest = eqx.partition(state, eqx.is_array)
        return eqx.combine(lax.with_sharding_constraint(arrays, replicated(self.mesh)), rest)
