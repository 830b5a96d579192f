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
from lopt.training.step_control import LeafSegments, StepControl

# The learning rate rises linearly over the warm-up, and falls as 1 / √(1 + t / `_DECAY_STEPS`).
_LEARNING_RATE = 0.045
_WARM_UP_STEPS = 20
_DECAY_STEPS = 100
# Adam's β₁ and β₂.
_MEAN_DECAY = 0.5
_SQUARE_DECAY = 0.99
# A gradient's norm is clipped to this many times the running mean of the norms.
_CLIP_FACTOR = 2.0
# `meta` is a blend of Adam's iterate and the average of its iterates. This is the average's share.
_AVERAGED_SHARE = 0.7
# That average weights iterate t by about t to this power, so it favours the recent ones.
_AVERAGING_POWER = 5


class OuterState(NamedTuple):
    """The default outer optimizer's state. Each vector has an entry for every weight.

    - `num_updates`: The number of ordinary steps taken.
    - `usual_norm`: The running mean of the gradients' clipped norms. Gradients are divided by it.
    - `mean`: The running mean of those gradients, which is Adam's first moment.
    - `square`: The running mean of the square of `mean`, which stands for Adam's second moment.
    - `lead`: Adam's own iterate, less the average of its iterates.
    - `control`: The state of `step_control.py`.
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
        vector, _ = ravel_weights(params)
        return OuterState(
            num_updates=jnp.zeros((), jnp.int32),
            usual_norm=jnp.zeros((), vector.dtype),
            mean=jnp.zeros_like(vector),
            square=jnp.zeros_like(vector),
            lead=jnp.zeros_like(vector),
            control=StepControl.start(params),
        )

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
        """Takes an ordinary step, or none, or a step back to the last good weights.

        `value` is the loss, or NaN if nothing was estimated. `diverged` is the fraction of the
        problems that diverged.
        """
        if params is None:
            raise ValueError("The `update` of `default_outer_optimizer` needs `params`.")
        grad, unravel = ravel_weights(updates)
        observed = jnp.stack([jnp.asarray(x, grad.dtype) for x in (value, diverged)])
        has_collapsed, watch = state.control.watch.observe(observed, calls_per_episode)
        state = state._replace(control=state.control._replace(watch=watch))

        # Each alternative is a pair of a step and the state after it.
        stepped = _step(grad, state, LeafSegments(params), step_scale, calls_per_episode)
        has_estimate = jnp.isfinite(observed[0])
        skipped = jnp.zeros_like(grad), state
        stepped_or_skipped = select(has_estimate, stepped, skipped)
        step, state = select(has_collapsed, _go_back(state), stepped_or_skipped)
        return unravel(step), state

    return optax.GradientTransformationExtraArgs(init, update)


def can_go_back(outer_state: PyTree) -> bool:
    """Whether this is the state of the default optimizer, or of a chain that has it."""
    nodes = jax.tree.leaves(outer_state, is_leaf=lambda node: isinstance(node, OuterState))
    return any(isinstance(node, OuterState) for node in nodes)


def _step(
    grad: Array, state: OuterState, leaves: LeafSegments, step_scale: Any, calls_per_episode: int
) -> tuple[Array, OuterState]:
    """An ordinary step of the weights, and the state after it."""
    t = state.num_updates.astype(grad.dtype) + 1
    grad, usual_norm = _clip_and_normalise(grad, state.usual_norm, t)
    mean = _running_mean(state.mean, grad, _MEAN_DECAY, t)
    square = _running_mean(state.square, mean**2, _SQUARE_DECAY, t)
    root = jnp.sqrt(square) + 1e-8

    control = state.control.adapt(leaves, grad / root, usual_norm, t)
    base_rate = step_scale * _LEARNING_RATE
    rate = base_rate * jnp.minimum(t / _WARM_UP_STEPS, 1) / jnp.sqrt(1 + t / _DECAY_STEPS)
    signed_rates = -rate * leaves.spread(control.scales * jnp.exp(control.log_factors()))
    adam_step = signed_rates * mean / root

    # When a leaf's steps shrink, its lead shrinks by the same factor. The average would otherwise
    # go on catching up at the old speed, however short the steps became.
    shrinkage = jnp.exp(jnp.minimum(control.log_factors() - state.control.log_factors(), 0))
    lead = leaves.spread(shrinkage) * state.lead + adam_step
    average_step = (_AVERAGING_POWER + 1) / (_AVERAGING_POWER + t) * lead
    step = (1 - _AVERAGED_SHARE) * adam_step + _AVERAGED_SHARE * average_step

    control = control.after_step(step, calls_per_episode)
    lead -= average_step
    return step, OuterState(state.num_updates + 1, usual_norm, mean, square, lead, control)


def _go_back(state: OuterState) -> tuple[Array, OuterState]:
    """The step back to the last good weights, and a state that has no momentum left."""
    zeros = jnp.zeros_like(state.mean)
    control = state.control.after_going_back()
    return -state.control.travelled, state._replace(mean=zeros, lead=zeros, control=control)


def _running_mean(mean: Array, latest: Array, decay: float, t: Array) -> Array:
    """Updates an exponential moving average with its `t`th value, with Adam's bias correction."""
    return mean + (1 - decay) / (1 - decay**t) * (latest - mean)


def _clip_and_normalise(grad: Array, usual_norm: Array, t: Array) -> tuple[Array, Array]:
    """Clips a gradient's norm, and divides the gradient by the running mean of the clipped norms.

    It returns that gradient, and the running mean, which now includes this norm.
    """
    norm = jnp.linalg.norm(grad)
    clipped_norm = jnp.where(usual_norm > 0, jnp.minimum(norm, _CLIP_FACTOR * usual_norm), norm)
    usual_norm += jnp.maximum(0.1, 1 / t) * (clipped_norm - usual_norm)
    can_divide = jnp.minimum(norm, usual_norm) > 0
    normalised = jnp.where(can_divide, grad / norm * (clipped_norm / usual_norm), 0)
    return normalised, usual_norm
