"""The outer optimizer that a `Trainer` uses unless it is given another.

It is Adam, changed in four ways to suit meta-gradients.

- They have rare spikes, so each is cut to twice the usual norm.
- Some estimators repeat their noise for several steps, and early gradients all agree. So a step is
  divided by the size of the gradients' running mean, where Adam takes that of one gradient. A step
  is then no larger when successive gradients agree than when they disagree.
- A run may be extended, so no schedule can count on its end. An average of the iterates removes
  noise in place of a decay to zero.
- `step_control.py` sets the length of each leaf's step, and goes back if the loss collapses.

It works on all the weights as one vector, so that it adds little to compile.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from lopt._internal.checks import check_positive
from lopt._internal.trees import select
from lopt.estimators.bound_unroll import ravel_weights
from lopt.training.step_control import Leaves, StepControl

_RATE, _WARM_UP, _DECAY_STEPS = 0.045, 20, 100
_MEAN_DECAY, _SQUARE_DECAY = 0.5, 0.99
# A gradient's norm is cut to this many times the running mean of the norms.
_SPIKE = 2.0
# The share of `meta` that is the average of Adam's iterates, and how that favours the recent ones.
_AVERAGED_SHARE, _RECENCY = 0.7, 5


class OuterState(NamedTuple):
    """The moments are of gradients in units of `usual_norm`.

    `lead` is how far Adam's own iterate lies ahead of the average of its iterates.
    """

    num_updates: Int[Array, ""]
    usual_norm: Float[Array, ""]
    mean: Float[Array, " size"]
    square: Float[Array, " size"]
    lead: Float[Array, " size"]
    control: StepControl


def default_outer_optimizer(
    step_scale: float | Float[Array, ""] = 1.0,
) -> optax.GradientTransformation:
    """Adam, made fit for meta-gradients: there is no rate to choose, and no length to declare.

    It suits the weights of a network, logarithms, and plain numbers of any size. A leaf's steps
    go by the size of its values. They grow while the loss falls steadily along them, and
    shrink while the weights swing about a minimum. If the loss collapses or the problems start to
    diverge, it returns to the last good weights, and goes on with steps half as long.

    The scale of the loss does not matter, and a spike in the gradient is cut. The weights stay
    close to an average of the recent iterates, as in Defazio et al. 2024, "The road less
    scheduled", so a run can be stopped or extended at any step.

    ```python
    unroll = lopt.InnerTraining(task, lopt.ConstantSchedule(100))
    estimator = lopt.PES(unroll, num_tasks=16, window=20)
    cautious = lopt.Trainer(estimator, lopt.default_outer_optimizer(step_scale=0.3))
    ```

    **Arguments:**

    - `step_scale`: Multiplies every step.

    **Returns:**

    An optax transformation, whose `update` needs `params`. To see a collapse it needs the loss too,
    as `value`, which a `Trainer` and a `Learner` give it.
    """
    if not isinstance(step_scale, Tracer):
        number = step_scale.item() if isinstance(step_scale, jax.Array) else step_scale
        check_positive("step_scale", number)

    def init(params: PyTree) -> OuterState:
        vector = ravel_weights(params)[0]
        vectors = (jnp.zeros_like(vector) for _ in range(3))
        counters = jnp.zeros((), jnp.int32), jnp.zeros((), vector.dtype)
        return OuterState(*counters, *vectors, control=StepControl.start(params))

    def update(
        updates: PyTree,
        state: PyTree,
        params: PyTree = None,
        *,
        value: ArrayLike = 0.0,
        diverged: ArrayLike = 0.0,
        calls_per_episode: int = 1,
        **_: Any,
    ) -> tuple[PyTree, PyTree]:
        """`value` is NaN if nothing was estimated, and `diverged` is a share of the problems."""
        if params is None:
            raise ValueError("The `update` of `default_outer_optimizer` needs `params`.")
        grad, unravel = ravel_weights(updates)
        seen = jnp.stack([jnp.asarray(x, grad.dtype) for x in (value, diverged)])
        has_collapsed, watch = state.control.watch.observe(seen, calls_per_episode)
        state = state._replace(control=state.control._replace(watch=watch))
        stepped = _step(grad, state, Leaves(params), step_scale, calls_per_episode)
        result = select(jnp.isfinite(seen[0]), stepped, (jnp.zeros_like(grad), state))
        step, state = select(has_collapsed, _go_back(state), result)
        return unravel(step), state

    return optax.GradientTransformationExtraArgs(init, update)


def can_go_back(outer_state: PyTree) -> bool:
    """Whether this is the state of the default optimizer, or of a chain that has it."""
    nodes = jax.tree.leaves(outer_state, is_leaf=lambda node: isinstance(node, OuterState))
    return any(isinstance(node, OuterState) for node in nodes)


def _step(
    grad: Array, state: OuterState, leaves: Leaves, step_scale: Any, calls_per_episode: int
) -> tuple[Array, OuterState]:
    """An ordinary step of the weights, and the state after it."""
    t = state.num_updates.astype(grad.dtype) + 1
    grad, usual_norm = _in_usual_units(grad, state.usual_norm, t)
    mean = _running_mean(state.mean, grad, _MEAN_DECAY, t)
    square = _running_mean(state.square, mean**2, _SQUARE_DECAY, t)
    root = jnp.sqrt(square) + 1e-8

    control = state.control.adapt(leaves, grad / root, usual_norm, t)
    rate = step_scale * _RATE * jnp.minimum(t / _WARM_UP, 1) / jnp.sqrt(1 + t / _DECAY_STEPS)
    adams_step = (
        -rate * leaves.spread(control.scales * jnp.exp(control.log_factors())) * mean / root
    )

    # The average would otherwise go on catching up at the old speed, however short the steps
    # became.
    slowing = jnp.exp(jnp.minimum(control.log_factors() - state.control.log_factors(), 0))
    lead = leaves.spread(slowing) * state.lead + adams_step
    catching_up = (_RECENCY + 1) / (_RECENCY + t) * lead
    step = (1 - _AVERAGED_SHARE) * adams_step + _AVERAGED_SHARE * catching_up
    control = control.after_step(step, calls_per_episode)
    moments = usual_norm, mean, square, lead - catching_up
    return step, OuterState(state.num_updates + 1, *moments, control)


def _go_back(state: OuterState) -> tuple[Array, OuterState]:
    """The step to the last good weights, and a state that is at rest there."""
    zeros, control = jnp.zeros_like(state.mean), state.control.after_going_back()
    return -state.control.travelled, state._replace(mean=zeros, lead=zeros, control=control)


def _running_mean(mean: Array, latest: Array, decay: float, t: Array) -> Array:
    """Takes in the value number `t`, with Adam's correction for the zeros that it starts from."""
    return mean + (1 - decay) / (1 - decay**t) * (latest - mean)


def _in_usual_units(grad: Array, usual_norm: Array, t: Array) -> tuple[Array, Array]:
    """The gradient, with any spike cut, over the new running mean of the norms; and that mean."""
    norm = jnp.linalg.norm(grad)
    cut = jnp.where(usual_norm > 0, jnp.minimum(norm, _SPIKE * usual_norm), norm)
    usual_norm += jnp.maximum(0.1, 1 / t) * (cut - usual_norm)
    scaled = jnp.where(jnp.minimum(norm, usual_norm) > 0, grad / norm * (cut / usual_norm), 0)
    return scaled, usual_norm
