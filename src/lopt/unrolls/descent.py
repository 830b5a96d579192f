"""An optimizer training a task: the one step that meta-training and evaluation both take.

Since both go through `start`, `step` and `score`, an optimizer is given the same inputs when it is
measured as when it was learned. A loop over `step` carries what `find_layout` says it must.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from lopt._internal import models
from lopt._internal.trees import as_real, copy_containers, side_key
from lopt.optimizers.optimizer import AbstractOptimizer
from lopt.tasks.task import AbstractTask, AbstractTaskFamily
from lopt.unrolls.carry import CarryLayout, array_ids
from lopt.unrolls.purity import check_pure
from lopt.unrolls.unroll import Scalars


class _Ties(eqx.Module):
    """Holds a model's ties in a static field, so that they are not leaves of a `DescentState`."""

    places: models.Ties = eqx.field(static=True)


class DescentState(NamedTuple):
    """A model in training, after `step` updates.

    `model_state` is what the task's `forward` carries along, such as batch statistics. `ties` says
    which of the model's variables are one and the same, which flattening a pytree would forget.
    """

    model: PyTree
    model_state: PyTree
    optimizer_state: PyTree
    step: Int[Array, ""]
    ties: _Ties

    def partition(self) -> tuple[PyTree, PyTree]:
        """The model's parameters, and the rest of it."""
        return models.partition(self.model, self.ties.places)

    def copy_model(self) -> PyTree:
        """The model, with its variables shared as they were, and safe to change in place."""
        return models.combine(*self.partition(), self.ties.places)


class StepReport(NamedTuple):
    """The loss, the gradient and the task's metrics before an update, and that update."""

    loss: Float[Array, ""]
    grads: PyTree
    metrics: Scalars
    updates: PyTree


def start(
    optimizer: AbstractOptimizer,
    task: AbstractTask,
    num_steps: int | Int[Array, ""] | None,
    key: PRNGKeyArray,
) -> DescentState:
    """Draws a model, and makes its state and the optimizer's."""
    model_key, batch_key, optimizer_key = jr.split(key, 3)
    model = models.expose_arrays(task.init(model_key))
    ties = _Ties(models.find_ties(model))
    model_state = task.init_state(model)
    model = eqx.nn.delete_init_state(model)
    params, rest = models.partition(model, ties.places)
    if not jax.tree.leaves(params):
        raise ValueError(
            f"{type(task).__name__}.init gave no floating-point array to train. In a Flax NNX "
            "module, only those in an `nnx.Param` count."
        )
    inputs = {"num_steps": num_steps, "key": optimizer_key, "batch": task.batch(batch_key, "train")}
    optimizer_state = optimizer.init(
        params, **inputs, **_curvature_inputs(task, rest, ties, model_state)
    )
    return DescentState(model, model_state, optimizer_state, jnp.zeros((), jnp.int32), ties)


def step(
    optimizer: AbstractOptimizer, task: AbstractTask, state: DescentState, key: PRNGKeyArray
) -> tuple[DescentState, StepReport]:
    """Makes one update. Returns the next state, and what went into it."""
    loss_key, optimizer_key = jr.split(side_key(key, "step"))
    batch = task.batch(key, "train")
    ties = state.ties
    params, rest = state.partition()

    def forward(params: PyTree) -> tuple[Array, tuple[PyTree, PyTree, Scalars]]:
        model = models.combine(params, rest, ties.places)
        given_state = copy_containers(state.model_state)
        loss, model_state, aux = task.forward(
            model, given_state, batch, loss_key, step=state.step, inference=False
        )
        if jnp.shape(loss) != ():
            raise ValueError(
                f"The loss of {type(task).__name__} must be a scalar, got shape {jnp.shape(loss)}."
            )
        loss, aux = _as_real(loss, aux)
        return loss, (models.read_changes(state.model, model), model_state, aux)

    (loss, (changes, model_state, aux)), grads = jax.value_and_grad(forward, has_aux=True)(params)
    # For a complex parameter, optax expects the direction of ascent, and JAX gives its conjugate.
    grads = jax.tree.map(jnp.conj, grads)
    inputs = {
        "loss": loss,
        "loss_fn": lambda x: forward(x)[0],
        "key": optimizer_key,
        "batch": batch,
    }
    inputs |= _curvature_inputs(task, rest, ties, state.model_state)
    updates, optimizer_state = optimizer.update(grads, state.optimizer_state, params, **inputs)

    # The next model keeps what the forward pass changed in place, such as NNX's batch statistics.
    changed_model = models.write_changes(state.model, changes)
    params, rest = models.partition(changed_model, ties.places)
    model = models.combine(eqx.apply_updates(params, updates), rest, ties.places)
    after = DescentState(model, model_state, optimizer_state, state.step + 1, ties)
    return after, StepReport(loss, grads, aux, updates)


def score(
    task: AbstractTask, state: DescentState, split: str, key: PRNGKeyArray
) -> tuple[Float[Array, ""], Scalars]:
    """The loss and metrics of the model in inference mode, on a fresh batch of `split`."""
    batch_key, loss_key = jr.split(key)
    batch = task.batch(batch_key, split)
    model, model_state = state.copy_model(), copy_containers(state.model_state)
    loss, _, aux = task.forward(
        model, model_state, batch, loss_key, step=state.step, inference=True
    )
    return _as_real(loss, aux)


def reports(optimizer: AbstractOptimizer, state: DescentState, aux: Scalars) -> Scalars:
    """The task's and the optimizer's own scalars, named `task/NAME` and `optimizer/NAME`."""
    sources = {"task": aux, "optimizer": optimizer.metrics(state.optimizer_state)}
    return {f"{source}/{name}": x for source in sources for name, x in sources[source].items()}


def check_start(optimizer: AbstractOptimizer, tasks: AbstractTaskFamily, num_steps: int) -> None:
    """Traces the start of a run, which raises if the optimizer lacks something, or is not pure."""

    def draw_and_start() -> PyTree:
        task = tasks.sample(jr.key(0))
        return task, start(optimizer, task, num_steps, jr.key(0))

    check_pure(f"{type(tasks).__name__}, or the optimizer that trains it,", draw_and_start)


def find_layout(
    optimizer: AbstractOptimizer, task: AbstractTask, state: DescentState
) -> CarryLayout:
    """Which leaves of `state` a loop over `step` has to carry. An impure step is refused."""
    shared = array_ids((optimizer, task, models.constant_arrays(state.model)))
    layouts = []

    def next_state(state: DescentState) -> DescentState:
        state, _ = step(optimizer, task, state, jr.key(0))
        return state

    def trace_layout() -> None:
        layouts.append(CarryLayout.of(state, shared, next_state))

    name = f"{type(task).__name__}, or the optimizer that trains it,"
    check_pure(name, trace_layout)
    return layouts[0]


def _as_real(loss: Array, aux: Scalars) -> tuple[Array, Scalars]:
    metrics = {name: as_real(f"The metric {name!r}", value) for name, value in aux.items()}
    return as_real("The task's loss", loss), metrics


def _curvature_inputs(
    task: AbstractTask, rest: PyTree, ties: _Ties, state: PyTree
) -> dict[str, Any]:
    """The keywords `predict` and `l2`, for an optimizer such as K-FAC, if the task has them."""
    if not task.has_predict():
        return {}
    # A pytree and not a closure, so that an optimizer may keep it in its state.
    extra: dict[str, Any] = {"predict": eqx.Partial(_call_predict, task, rest, ties, state)}
    return extra if task.l2 is None else extra | {"l2": task.l2}


def _call_predict(
    task: AbstractTask,
    rest: PyTree,
    ties: _Ties,
    state: PyTree,
    params: PyTree,
    batch: PyTree,
    key: PRNGKeyArray,
) -> Any:
    return task.predict_with_state(models.combine(params, rest, ties.places), state, batch, key)
