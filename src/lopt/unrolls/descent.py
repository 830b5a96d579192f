"""An optimizer training a task: the one step that meta-training and evaluation both take."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from lopt.optimizers.base import AbstractOptimizer
from lopt.tasks.base import AbstractTask
from lopt.unrolls.base import Scalars
from lopt.unrolls.keys import side_key
from lopt.unrolls.layout import Layout, array_ids


class DescentState(NamedTuple):
    """A model in training, after `step` updates."""

    model: PyTree
    model_state: PyTree
    optimizer_state: PyTree
    step: Int[Array, ""]


def start(
    optimizer: AbstractOptimizer,
    task: AbstractTask,
    num_steps: int | Int[Array, ""] | None,
    key: PRNGKeyArray,
) -> DescentState:
    """Draws a model, and makes its state and the optimizer's."""
    model_key, batch_key, optimizer_key = jr.split(key, 3)
    model = task.init(model_key)
    model_state = task.init_state(model)
    model = eqx.nn.delete_init_state(model)
    params, rest = eqx.partition(model, eqx.is_inexact_array)
    if not jax.tree.leaves(params):
        raise ValueError(f"{type(task).__name__}.init gave no floating-point array to train.")
    batch = task.batch(batch_key, "train")
    optimizer_state = optimizer.init(
        params, num_steps=num_steps, key=optimizer_key, batch=batch, **_predict(task, rest)
    )
    return DescentState(model, model_state, optimizer_state, jnp.zeros((), jnp.int32))


def step(
    optimizer: AbstractOptimizer, task: AbstractTask, state: DescentState, key: PRNGKeyArray
) -> tuple[DescentState, Float[Array, ""], PyTree, Scalars]:
    """Makes one update. Returns the next state, and the loss, gradient and metrics before it."""
    loss_key, optimizer_key = jr.split(side_key(key, "step"))
    batch = task.batch(key, "train")
    params, rest = eqx.partition(state.model, eqx.is_inexact_array)

    def forward(params: PyTree) -> tuple[Array, tuple[PyTree, Scalars]]:
        model = eqx.combine(params, rest)
        loss, model_state, aux = task.forward(
            model, state.model_state, batch, loss_key, step=state.step, inference=False
        )
        if jnp.shape(loss) != ():
            raise ValueError(
                f"The loss of {type(task).__name__} must be a scalar, got shape {jnp.shape(loss)}."
            )
        return loss, (model_state, aux)

    (loss, (model_state, aux)), grads = jax.value_and_grad(forward, has_aux=True)(params)
    updates, optimizer_state = optimizer.update(
        grads,
        state.optimizer_state,
        params,
        loss=loss,
        loss_fn=lambda params: forward(params)[0],
        key=optimizer_key,
        batch=batch,
        **_predict(task, rest),
    )
    model = eqx.apply_updates(state.model, updates)
    return DescentState(model, model_state, optimizer_state, state.step + 1), loss, grads, aux


def score(
    task: AbstractTask, state: DescentState, split: str, key: PRNGKeyArray
) -> tuple[Float[Array, ""], Scalars]:
    """The loss and metrics of the model in inference mode, on a fresh batch of `split`."""
    batch_key, loss_key = jr.split(key)
    batch = task.batch(batch_key, split)
    loss, _, aux = task.forward(
        state.model, state.model_state, batch, loss_key, step=state.step, inference=True
    )
    return loss, aux


def reports(optimizer: AbstractOptimizer, state: DescentState, aux: Scalars) -> Scalars:
    """The task's and the optimizer's own scalars, named `task/NAME` and `optimizer/NAME`."""
    sources = {"task": aux, "optimizer": optimizer.metrics(state.optimizer_state)}
    return {f"{by}/{name}": x for by, scalars in sources.items() for name, x in scalars.items()}


def find_layout(optimizer: AbstractOptimizer, task: AbstractTask, state: DescentState) -> Layout:
    """Which leaves of `state` a loop over `step` has to carry."""
    found, shared = [], array_ids((optimizer, task))

    def probe() -> None:
        after = step(optimizer, task, jax.tree.map(lambda x: x, state), jr.key(0))[0]
        found.append(Layout.of(state, after, shared))

    jax.eval_shape(probe)
    return found[0]


def _predict(task: AbstractTask, rest: PyTree) -> dict[str, Any]:
    # A pytree and not a closure, so that an optimizer may keep it in its state.
    return {"predict": eqx.Partial(_call_predict, task, rest)} if task.has_predict() else {}


def _call_predict(
    task: AbstractTask, rest: PyTree, params: PyTree, batch: PyTree, key: PRNGKeyArray
) -> Any:
    return task.predict(eqx.combine(params, rest), batch, key)
