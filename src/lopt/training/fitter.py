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
    `Fitter.model` puts them together. The first `num_weight_arrays` are the model's alone.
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
        seed = jr.bits(key, (2,), jnp.uint32)
        meta, seed = replicate((meta, seed), self.mesh)
        return self._init(meta, seed)

    @eqx.filter_jit
    def step(self, state: FitterState) -> tuple[FitterState, dict[str, Array]]:
        """Makes one update. The metric `weight` is 1, or 0 if the loss was not finite."""
        task, before, layout = self._unpack(state)
        _, _, steps_key = _keys(state.key)
        key = jr.fold_in(steps_key, state.step)
        after, report = descent.step(state.meta, task, before, key)
        is_finite = all_finite(report.loss)
        metrics = descent.reports(state.meta, after, report.metrics) | {
            "loss": report.loss,
            "weight": is_finite.astype(jnp.float32),
            "diverged": (~is_finite).astype(jnp.int32),
        }
        state = dataclasses.replace(state, descent=layout.pack(after), step=state.step + 1)
        return self._keep_on_mesh(state), metrics

    @eqx.filter_jit
    def model(self, state: FitterState) -> PyTree:
        """The model as trained so far: alone, or with its state in a pair if it has one."""
        _, trained, _ = self._unpack(state)
        if trained.model_state is None:
            return trained.model
        return trained.model, trained.model_state

    @eqx.filter_jit
    def _init(self, meta: AbstractOptimizer, seed: Array) -> FitterState:
        task, task_layout = self._draw_task(seed)
        descent.check_start(meta, self.task, self.num_steps)
        first, layout = self._start(meta, task, seed)
        step = jnp.zeros((), jnp.int32)

        def count_packed(*parts: PyTree) -> int:
            """How many of the first packed arrays belong to `parts`, the state's first fields."""
            num_leaves = len(jax.tree.leaves(parts))
            return len(list(takewhile(lambda index: index < num_leaves, layout.slots)))

        state = FitterState(
            meta=meta,
            task=task_layout.pack(task),
            descent=layout.pack(first),
            step=step,
            key=seed,
            num_model_arrays=count_packed(first.model, first.model_state),
            num_weight_arrays=count_packed(first.model),
        )
        return self._keep_on_mesh(state)

    def _unpack(self, state: FitterState) -> tuple[AbstractTask, descent.DescentState, CarryLayout]:
        """The task, the model in training, and the layout in which that is packed.

        A layout is valid only in the trace that made it, so the task and the model are drawn again
        here. Only their layouts are used, and the compiler drops the draws.
        """
        _, task_layout = self._draw_task(state.key)
        task = task_layout.unpack(state.task)
        _, layout = self._start(state.meta, task, state.key)
        in_training = layout.unpack(state.descent)._replace(step=state.step)
        return task, in_training, layout

    def _draw_task(self, seed: Array) -> tuple[AbstractTask, CarryLayout]:
        """The run's task, and its layout."""
        task_key, _, _ = _keys(seed)
        task = self.task.sample(task_key)
        return task, CarryLayout.of(task, array_ids(self.task))

    def _start(
        self, meta: AbstractOptimizer, task: AbstractTask, seed: Array
    ) -> tuple[descent.DescentState, CarryLayout]:
        """The model and the optimizer's state before the first step, and their layout."""
        _, model_key, _ = _keys(seed)
        first = descent.start(meta, task, self.num_steps, model_key)
        return first, descent.find_layout(meta, task, first)

    def _keep_on_mesh(self, state: FitterState) -> FitterState:
        """Gives every state the same sharding, so that the step is compiled only once."""
        arrays, rest = eqx.partition(state, eqx.is_array)
        return eqx.combine(lax.with_sharding_constraint(arrays, replicated(self.mesh)), rest)


def _keys(seed: Array) -> tuple[PRNGKeyArray, ...]:
    """The keys of the task, the model and the steps."""
    return tuple(jr.split(as_key(seed), 3))
