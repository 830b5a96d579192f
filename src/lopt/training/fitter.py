"""Plain training of one model, which is what a recipe's `[fit]` does."""

import dataclasses
from itertools import takewhile
from typing import ClassVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Int, PRNGKeyArray, PyTree, UInt32

from lopt._internal.checks import check_count
from lopt._internal.trees import all_finite, as_key
from lopt.optimizers.optimizer import AbstractOptimizer
from lopt.parallel.problems import make_mesh, replicate, replicated
from lopt.tasks.task import AbstractTask, AbstractTaskFamily
from lopt.training.abstract_trainer import AbstractTrainer
from lopt.unrolls import descent
from lopt.unrolls.carry import CarryLayout, array_ids


@final
class FitterState(eqx.Module):
    """The optimizer, as `meta`, and all that it has trained after `step` steps.

    `task` holds the arrays that a family drew, and `descent` those of the model and of its and the
    optimizer's states. The first `num_model_arrays` are the model's and its state's, and
    `Fitter.model` puts them together.
    """

    meta: AbstractOptimizer
    task: list[Array]
    descent: list[Array]
    step: Int[Array, ""]
    key: UInt32[Array, "2"]
    num_model_arrays: int = eqx.field(static=True)
    num_weight_arrays: int = eqx.field(static=True)

    @property
    def weights(self) -> PyTree:
        """What the steps train, which is the model without its state."""
        return self.descent[: self.num_weight_arrays]


@final
class Fitter(AbstractTrainer):
    """Trains one model of a task, on one device.

    **Arguments:**

    - `task`: A task, or a family from which one is drawn.
    - `num_steps`: The length of the run, for an optimizer that plans for it.
    """

    task: AbstractTaskFamily
    num_steps: int = eqx.field(static=True)
    mesh: Mesh = eqx.field(static=True)
    section: ClassVar[str] = "fit"

    def __init__(self, task: AbstractTaskFamily, num_steps: int):
        check_count("num_steps", num_steps)
        self.mesh = make_mesh(jax.local_devices()[:1])
        self.task, self.num_steps = replicate(task, self.mesh), num_steps

    @property
    def planned_steps(self) -> int:
        return self.num_steps

    def with_planned_steps(self, num_steps: int) -> "Fitter":
        return Fitter(self.task, num_steps)

    def init(self, meta: AbstractOptimizer, key: PRNGKeyArray) -> FitterState:
        """Draws the model, and makes the optimizer's state."""
        return self._init(*replicate((meta, jr.bits(key, (2,), jnp.uint32)), self.mesh))

    @eqx.filter_jit
    def step(self, state: FitterState) -> tuple[FitterState, dict[str, Array]]:
        """Makes one update. The metric `weight` is 1, or 0 if the loss was not finite."""
        task, before, layout = self._unpack(state)
        key = jr.fold_in(_keys(state.key)[2], state.step)
        after, (loss, _, aux, _) = descent.step(state.meta, task, before, key)
        is_finite = all_finite(loss)
        metrics = descent.reports(state.meta, after, aux) | {
            "loss": loss,
            "weight": is_finite.astype(jnp.float32),
            "diverged": (~is_finite).astype(jnp.int32),
        }
        state = dataclasses.replace(state, descent=layout.pack(after), step=state.step + 1)
        return self._keep_on_mesh(state), metrics

    @eqx.filter_jit
    def model(self, state: FitterState) -> PyTree:
        """The model as trained so far: alone, or with its state in a pair if it has one."""
        trained = self._unpack(state)[1]
        return (
            trained.model if trained.model_state is None else (trained.model, trained.model_state)
        )

    @eqx.filter_jit
    def _init(self, meta: AbstractOptimizer, seed: Array) -> FitterState:
        task, task_layout = self._draw_task(seed)
        descent.check_start(meta, self.task, self.num_steps)
        first, layout = self._start(meta, task, seed)
        step = jnp.zeros((), jnp.int32)

        def count(*parts: PyTree) -> int:
            num_leaves = len(jax.tree.leaves(parts))
            return len(list(takewhile(lambda index: index < num_leaves, layout.slots)))

        counts = count(first.model, first.model_state), count(first.model)
        state = FitterState(meta, task_layout.pack(task), layout.pack(first), step, seed, *counts)
        return self._keep_on_mesh(state)

    def _unpack(self, state: FitterState) -> tuple[AbstractTask, descent.DescentState, CarryLayout]:
        """The task, the model in training, and the layout in which that is packed.

        A layout is valid only in the trace that made it, so the task and the model are drawn again
        here. Only their layouts are used, and the compiler drops the draws.
        """
        task = self._draw_task(state.key)[1].unpack(state.task)
        layout = self._start(state.meta, task, state.key)[1]
        return task, layout.unpack(state.descent)._replace(step=state.step), layout

    def _draw_task(self, seed: Array) -> tuple[AbstractTask, CarryLayout]:
        task = self.task.sample(_keys(seed)[0])
        return task, CarryLayout.of(task, array_ids(self.task))

    def _start(
        self, meta: AbstractOptimizer, task: AbstractTask, seed: Array
    ) -> tuple[descent.DescentState, CarryLayout]:
        first = descent.start(meta, task, self.num_steps, _keys(seed)[1])
        return first, descent.find_layout(meta, task, first)

    def _keep_on_mesh(self, state: FitterState) -> FitterState:
        """Gives every state the same sharding, so that the step is compiled only once."""
        arrays, rest = eqx.partition(state, eqx.is_array)
        return eqx.combine(lax.with_sharding_constraint(arrays, replicated(self.mesh)), rest)


def _keys(seed: Array) -> tuple[PRNGKeyArray, ...]:
    """The keys of the task, the model and the steps."""
    return tuple(jr.split(as_key(seed), 3))
