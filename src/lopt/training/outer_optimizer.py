"""The outer optimizer that a `Trainer` uses unless it is given another.

It is Adam, changed in four ways to suit meta-gradients.

- They have rare spikes, so each is cut to twice the usual norm.
- Some estimators repeat their noise for several steps, and early gradients all agree. A step that
  is too long is hard to undo, since an optimizer that diverges gives no useful gradient. So a step
  is divided by the size of the gradients' running mean, where Adam takes that of one gradient. It
  is then no longer where they agree than where they do not.
- `meta` may hold both small weights and large logarithms, so a leaf's rate grows with its size.
- A run may be extended, so no schedule can count on its end. An average of the iterates removes
  noise in place of a decay to zero.

It works on all the weights as one vector, so that it adds little to compile.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PyTree

from lopt._internal.checks import check_positive
from lopt.estimators.bound_unroll import ravel_weights

_RATE, _WARM_UP, _DECAY_STEPS = 0.033, 20, 100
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


def default_outer_optimizer(step_scale: float = 1.0) -> optax.GradientTransformation:
    """Adam, made fit for meta-gradients: there is no rate to choose, and no length to declare.

    At step t, a leaf moves by about 0.033 √(r² + r + 0.01) / √(1 + t / 100), where r is its root
    mean square, after 20 steps of warm-up. The scale of the loss does not matter, and a spike in
    the gradient is cut. The weights stay close to an average of the recent iterates, as in Defazio
    et al. 2024, "The road less scheduled", so a run can be stopped or extended at any step.

    It suits weights of a network, logarithms and logits. Keep a small positive number, such as a
    learning rate, as its logarithm.

    ```python
    unroll = lopt.InnerTraining(task, lopt.ConstantSchedule(100))
    estimator = lopt.PES(unroll, num_tasks=16, window=20)
    cautious = lopt.Trainer(estimator, lopt.default_outer_optimizer(step_scale=0.3))
    ```

    **Arguments:**

    - `step_scale`: Multiplies every step. Lower it if meta-training diverges, or if `meta` is
        already trained.

    **Returns:**

    An optax transformation, whose `update` needs `params`.
    """
    check_positive("step_scale", step_scale)

    def init(params: PyTree) -> OuterState:
        vector = ravel_weights(params)[0]
        vectors = (jnp.zeros_like(vector) for _ in range(3))
        return OuterState(jnp.zeros((), jnp.int32), jnp.zeros((), vector.dtype), *vectors)

    def update(updates: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        if params is None:
            raise ValueError("The `update` of `default_outer_optimizer` needs `params`.")
        grad, unravel = ravel_weights(updates)
        t = state.num_updates.astype(grad.dtype) + 1
        grad, usual_norm = _in_usual_units(grad, state.usual_norm, t)
        mean = _running_mean(state.mean, grad, _MEAN_DECAY, t)
        square = _running_mean(state.square, mean**2, _SQUARE_DECAY, t)
        direction = mean / (jnp.sqrt(square) + 1e-8)

        rate = step_scale * _RATE * jnp.minimum(t / _WARM_UP, 1) / jnp.sqrt(1 + t / _DECAY_STEPS)
        step = -rate * ravel_weights(jax.tree.map(_leaf_scale, params))[0] * direction
        catching_up = (_RECENCY + 1) / (_RECENCY + t) * (state.lead + step)
        updates = unravel((1 - _AVERAGED_SHARE) * step + _AVERAGED_SHARE * catching_up)
        lead = state.lead + step - catching_up
        return updates, OuterState(state.num_updates + 1, usual_norm, mean, square, lead)

    return optax.GradientTransformation(init, update)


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


def _leaf_scale(leaf: Array) -> Array:
    """√(r² + r + 0.01), in the shape of the leaf, and for both parts of a complex one."""
    vector, unravel = ravel_weights(leaf)
    rms = jnp.sqrt(jnp.sum(vector**2) / max(len(vector), 1))
    return unravel(jnp.full_like(vector, jnp.sqrt(rms**2 + rms + 0.01)))
