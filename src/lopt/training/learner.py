"""The half of an outer step that turns estimates into an update of `meta`.

It is apart from `Trainer` so that the estimates can be made elsewhere, such as in other processes.
"""

from collections.abc import Sequence
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Int, PyTree

from lopt._internal.checks import check_positive
from lopt._internal.pickling import AbstractPicklable
from lopt._internal.trees import all_finite, select
from lopt.estimators.bound_unroll import global_norm, partition_meta, trainable_mask
from lopt.estimators.estimate import Estimate
from lopt.training.outer_optimizer import can_go_back, default_outer_optimizer

# All learners share this object. An equal one has other functions, and would be traced again.
_DEFAULT_OUTER_OPTIMIZER = default_outer_optimizer()


@final
class LearnerState(eqx.Module):
    """What a `Learner` carries from one update to the next.

    **Attributes:**

    - `meta`: What is being learned.
    - `outer_state`: The outer optimizer's state.
    - `step`: The number of outer steps taken, including any that were skipped.
    """

    meta: PyTree
    outer_state: PyTree
    step: Int[Array, ""]


@final
class Learner(AbstractPicklable):
    """Updates `meta` from estimates, wherever they were made.

    ```python
    learner = lopt.Learner()
    state = learner.init(meta)
    estimate, problems = estimator.estimate(state.meta, problems, state.step, key)
    state = learner.update(state, [estimate])
    ```

    **Arguments:**

    - `outer_optimizer`: Any optax optimizer. By default, `default_outer_optimizer()`.
    - `trainable`: An Equinox filter spec for the leaves of `meta` to train. By default, all its
        floating-point arrays.
    - `l2`: Adds `l2` times the norm (not its square) of the trained leaves to the objective.
    """

    outer_optimizer: optax.GradientTransformation
    trainable: PyTree
    l2: float = eqx.field(static=True)

    def __init__(
        self,
        outer_optimizer: optax.GradientTransformation | None = None,
        *,
        trainable: PyTree = None,
        l2: float = 0.0,
    ):
        if outer_optimizer is None:
            outer_optimizer = _DEFAULT_OUTER_OPTIMIZER
        if not isinstance(outer_optimizer, optax.GradientTransformation):
            raise ValueError(
                "`outer_optimizer` must be an optax optimizer, such as `optax.adam(1e-3)`, "
                f"got a {type(outer_optimizer).__name__}."
            )
        check_positive("l2", l2, or_zero=True)
        # As `Partial`s its functions are static, and any arrays that they were given are leaves.
        init, update = (x if isinstance(x, Partial) else Partial(x) for x in outer_optimizer)
        self.outer_optimizer = outer_optimizer._replace(init=init, update=update)
        self.trainable, self.l2 = trainable, l2

    def init(self, meta: PyTree) -> LearnerState:
        """Makes the state that precedes the first update.

        **Arguments:**

        - `meta`: What is to be learned, at its first values.

        **Returns:**

        A `LearnerState` at step 0.
        """
        weights, frozen = partition_meta(meta, trainable_mask(meta, self.trainable))
        weights = _strongly_typed(weights)
        outer_state = _strongly_typed(self.outer_optimizer.init(weights))
        return LearnerState(eqx.combine(weights, frozen), outer_state, jnp.zeros((), jnp.int32))

    def update(self, state: LearnerState, estimates: Sequence[Estimate]) -> LearnerState:
        """Takes one step along the estimates' weighted mean.

        Estimates that are not finite are left out. If that leaves none, or the step would make
        `meta` non-finite, the step is skipped. After a few steps with none, the default outer
        optimizer goes back to the last good weights.

        **Arguments:**

        - `state`: What `init` or the last `update` returned.
        - `estimates`: What the estimators gave at `state.meta`.

        **Returns:**

        The next `LearnerState`.
        """
        state, _ = self.update_with_gradient(state, estimates)
        return state

    @eqx.filter_jit
    def update_with_gradient(
        self, state: LearnerState, estimates: Sequence[Estimate]
    ) -> tuple[LearnerState, PyTree]:
        """Takes the same step as `update`, and also hands back the meta-gradient that it followed.

        **Arguments:**

        - `state`, `estimates`: As for `update`.

        **Returns:**

        The next `LearnerState`, and the gradient as `Trainer.step_with_gradient` describes it.
        """
        estimate = Estimate.combine(estimates)
        weights, frozen = partition_meta(state.meta, trainable_mask(state.meta, self.trainable))
        grad = _trained_part(estimate.grad, weights)
        if self.l2:
            # The gradient of l2 · |w| is l2 / |w| · w.
            norm = global_norm(weights)
            decay = jnp.where(norm > 0, self.l2 / norm, 0)
            grad = jax.tree.map(lambda g, w: g + decay.astype(w.dtype) * w, grad, weights)

        # A finite gradient whose square overflows would leave Adam's moments infinite for good.
        is_usable = (estimate.weight > 0) & all_finite(global_norm(grad))
        grad = select(is_usable, grad, optax.tree.zeros_like(grad))
        updates, outer_state = optax.with_extra_args_support(self.outer_optimizer).update(
            grad,
            state.outer_state,
            weights,
            value=jnp.where(is_usable, estimate.loss, jnp.nan),
            diverged=_share_diverged(estimate),
            calls_per_episode=estimate.calls_per_episode,
        )
        updated = optax.apply_updates(weights, updates)

        # Without a usable estimate, the default optimizer still steps, since it may go back to good
        # weights. Any other optimizer would take the zeros for a gradient, so its step is skipped.
        is_taken = (is_usable | can_go_back(outer_state)) & all_finite(updated)
        weights, outer_state = select(
            is_taken, (updated, outer_state), (weights, state.outer_state)
        )
        followed = select(is_taken, grad, optax.tree.zeros_like(grad))
        return LearnerState(eqx.combine(weights, frozen), outer_state, state.step + 1), followed


def _share_diverged(estimate: Estimate) -> Array:
    """The share of the estimate's problems that diverged."""
    diverged = jnp.asarray(estimate.metrics.get("diverged", 0)).astype(jnp.float32)
    return diverged / jnp.maximum(estimate.weight + diverged, 1)


def _strongly_typed(tree: PyTree) -> PyTree:
    """Drops weak types, which would change in the first update and force a second trace."""
    return jax.tree.map(lambda x: lax.convert_element_type(x, jnp.result_type(x)), tree)


def _trained_part(grad: PyTree, weights: PyTree) -> PyTree:
    """The part of `grad` that is trained: an estimator may have been given more to train."""
    by_path = dict(jax.tree.leaves_with_path(grad))

    def find(path: tuple[object, ...], weight: Array) -> Array:
        if path not in by_path or by_path[path].shape != weight.shape:
            raise ValueError(
                f"The estimates have no gradient for `meta{jax.tree_util.keystr(path)}`. "
                "Give the estimators the learner's `meta` and `trainable`."
            )
        return by_path[path].astype(weight.dtype)

    return jax.tree.map_with_path(find, weights)
