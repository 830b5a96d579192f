"""What `KFAC` and `KFACController` do around a step: trace the model, and compile the whole.

Each passes its own step to `traced_update`, as a function of the traced model.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
from jaxtyping import Array, PyTree

from lopt.kfac.curvature.traced_model import TracedModel
from lopt.kfac.loss_scale import read_gradient
from lopt.kfac.settings import ModelInputs, trace_model
from lopt.kfac.sharded_state import sharded_like, unpadded
from lopt.kfac.shards import BatchShards, shard_automatically

Step = Callable[[Any, TracedModel, list[Array], PyTree, dict[str, Any]], tuple[list[Array], PyTree]]
"""`updates, state = step(optimizer, model, gradient, state, extra)`, on flat lists of arrays."""


def traced_update(
    step: Step,
    optimizer: Any,
    grads: PyTree,
    state: PyTree,
    params: PyTree,
    inputs: ModelInputs,
    extra: dict[str, Any],
) -> tuple[PyTree, PyTree]:
    """Returns the updates, in the structure of `grads`, and the next state.

    It is compiled, since outside `jit` each call would trace the model and its branches anew.
    """
    BatchShards.check_named(optimizer.axis_name)
    return _compiled_update(step, optimizer, grads, state, params, inputs, extra)


def _update(
    step: Step,
    optimizer: Any,
    grads: PyTree,
    state: PyTree,
    params: PyTree,
    inputs: ModelInputs,
    extra: dict[str, Any],
) -> tuple[PyTree, PyTree]:
    model = trace_model(optimizer, params, inputs, BatchShards.along(optimizer.axis_name))
    gradient = read_gradient(model, grads)
    updates, next_state = step(optimizer, model, gradient, unpadded(state), extra)
    return model.parameters.unflatten_updates(updates, grads), sharded_like(next_state, state)


_compiled_update = eqx.filter_jit(functools.partial(shard_automatically, _update))
