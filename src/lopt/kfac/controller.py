"""K-FAC with nothing to tune: a controller sets its rate, damping and step bound at every step.

Each setting is a multiple of something that has its units, so that one controller suits any model:

- The rate has no units. It warms up, and falls linearly to zero if the run's length is known. If
  training goes on from there, it rises again.
- The damping is a multiple of the curvature's mean eigenvalue.
- The norm bound limits a step's squared length in the curvature's metric. It is a multiple of the
  excess loss, which is the part of the loss that a model could remove. Both are in nats for each
  example.
- The trust radius limits the step's Euclidean length, as a share of the parameters' length. It is
  needed because the curvature does not show that a unit is about to saturate.

The logarithm of each multiple is a fixed start plus a linear function of the `SIGNALS`, none of
which has units either. That function's weights are all that is meta-learned.
"""

import math
from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree, Shaped

from lopt._internal.checks import check_positive
from lopt._internal.trees import all_finite, select
from lopt.kfac import periods
from lopt.kfac.algorithm import KFAC
from lopt.kfac.curvature.blocks import factor_diagonal
from lopt.kfac.curvature.layers import BlockChoices
from lopt.kfac.curvature.traced_model import TracedModel
from lopt.kfac.settings import NOT_GIVEN, ModelInputs
from lopt.kfac.shards import vary, varying_axes
from lopt.kfac.state import KFACState
from lopt.kfac.step_size import dot
from lopt.kfac.traced_step import traced_update
from lopt.likelihoods import MissingTargetsError, Normal
from lopt.optimizers.optimizer import AbstractOptimizer, require_num_steps

SIGNALS = (
    "constant",
    "progress",  # the share of the run that is done
    "start",  # fades over the first steps
    "length",  # of the run
    "agreement",  # whether a new batch's loss still falls along the last step
    "clipping",  # how often the norm bound has shortened the step
    "fit",  # how far the excess loss has fallen
    "sharpening",  # how far the curvature has risen
    "predicted_decrease",  # of a step at a rate of one, as a share of the excess loss
)
# The multiples when the controller's weights are zero, in the order of the weights' rows.
_START = {"rate": 0.07, "damping": 1.0, "norm_bound": 0.0015, "trust_radius": 0.03}
_MOMENTUM = 0.9
_BURN_IN = 3  # the calls that only gather curvature
_WARM_UP = 5  # the steps over which the rate rises from zero
_DECAY = 0.9  # of the moving averages in `_Readings`
# The longest run in meta-training. Beyond it, steps shrink as the root of the run's length.
_LONGEST_RUN = 600
# The root mean square that the trust radius assumes for parameters that are all zero.
_SMALL_PARAMETER = 0.01
_TINY = 1e-20


@final
class _Readings(eqx.Module):
    """Moving averages of the measurements from which the controller's signals are computed.

    With ∇ the gradient and d the preconditioned gradient, they are:

    - `misfit`: The excess loss.
    - `descent`: -∇ᵀδ for the last step δ, which is how far this batch's loss falls along that step.
    - `gain`: The same for the new part of this step, which leaves out the momentum.
    - `promise`: The predicted decrease at a rate of one. It is ⟨d, ∇⟩, after the norm bound has
        shortened d.
    - `clipping`: The share of the steps that the norm bound has shortened.

    The first four are in the units of the loss. Saved states hold these names.
    """

    misfit: Float[Array, "*lanes"]
    descent: Float[Array, "*lanes"]
    gain: Float[Array, "*lanes"]
    promise: Float[Array, "*lanes"]
    clipping: Float[Array, "*lanes"]


@final
class KFACControllerState(eqx.Module):
    """K-FAC's own state, the run's length (0 if it has no end), and what the controller has seen.

    `first` holds the excess loss and the mean eigenvalue at the end of the burn-in.
    """

    kfac: KFACState
    num_steps: Int[Array, "*lanes"]
    readings: _Readings
    first: Float[Array, "*lanes 2"]


@final
class KFACController(AbstractOptimizer):
    """K-FAC whose rate, damping and step bound are set by a small meta-learned controller.

    `lopt.pretrained("kfac")` is this class with trained weights. It is called as `KFAC` is, and its
    likelihoods need their targets. Give `init` the run's `num_steps`, so that it can cool down.

    ```python
    kfac = lopt.pretrained("kfac")
    state = kfac.init(model, predict=predict, batch=batch, num_steps=1000)
    updates, state = kfac.update(grads, state, model, predict=predict, batch=batch, key=key)
    ```

    Its first three calls only gather curvature, and return zeros. A step moves the parameters by
    only a small share of their length, so a model that starts at zero, far from its solution, needs
    a few hundred steps. K-FAC's statistics are in `state.kfac.stats`.

    Two rules are written by hand. In runs of over 600 steps, the steps shrink as the square root of
    the run's length. And an outlier during the burn-in is discounted.

    **Arguments:**

    - `step_scale`: Multiplies the rate, and the length that the bounds allow.
    - `l2`, `axis_name`, `max_factor_size`, `strict`, `sharing`, `curvature_period`,
        `inverse_period`: As for `KFAC`.
    - `blocks`: As for `KFAC`, among the built-in blocks.
    """

    weights: Float[Array, "settings signals"]
    step_scale: float | int = eqx.field(static=True)
    l2: float | int = eqx.field(static=True)
    axis_name: str | tuple[str, ...] | None = eqx.field(static=True)
    blocks: BlockChoices
    max_factor_size: int = eqx.field(static=True)
    strict: bool = eqx.field(static=True)
    sharing: str = eqx.field(static=True)
    curvature_period: int | None = eqx.field(static=True)
    inverse_period: int | None = eqx.field(static=True)

    def __init__(
        self,
        *,
        step_scale: float | int = 1.0,
        l2: float | int = 0.0,
        axis_name: str | tuple[str, ...] | None = None,
        blocks: BlockChoices = None,
        max_factor_size: int = 4096,
        strict: bool = False,
        sharing: str = "expand",
        curvature_period: int | None = None,
        inverse_period: int | None = None,
    ):
        check_positive("step_scale", step_scale)
        self.weights = jnp.zeros((len(_START), len(SIGNALS)), jnp.float32)
        self.step_scale = step_scale
        self.l2 = l2
        self.axis_name = axis_name
        self.blocks = blocks
        self.max_factor_size = max_factor_size
        self.strict = strict
        self.sharing = sharing
        self.curvature_period = curvature_period
        self.inverse_period = inverse_period
        self._kfac()  # Building it checks the arguments.

    def init(
        self,
        params: PyTree,
        *,
        num_steps: Any = None,
        predict: Callable[..., Any] | None = None,
        batch: PyTree = NOT_GIVEN,
        key: Any = None,
        batch_size: int | None = None,
        all_params: PyTree = None,
    ) -> KFACControllerState:
        inputs = ModelInputs(predict, batch, key, batch_size, all_params)
        kfac = self._kfac().init(params, **inputs._asdict())
        zero = kfac.average.weight
        has_end = num_steps is not None
        num_steps = require_num_steps(self, num_steps) if has_end else jnp.zeros((), jnp.int32)
        readings = _Readings(*(jnp.zeros((), zero.dtype) for _ in range(5)))
        state = KFACControllerState(kfac, num_steps, readings, jnp.zeros(2, zero.dtype))
        return vary(state, varying_axes(jax.typeof(zero)))

    def update(
        self,
        grads: PyTree,
        state: KFACControllerState,
        params: PyTree,
        *,
        predict: Callable[..., Any] | None = None,
        batch: PyTree = NOT_GIVEN,
        key: Any = None,
        batch_size: int | None = None,
        all_params: PyTree = None,
    ) -> tuple[PyTree, KFACControllerState]:
        inputs = ModelInputs(predict, batch, key, batch_size, all_params)
        return traced_update(KFACController._update, self, grads, state, params, inputs, {})

    def metrics(self, state: KFACControllerState) -> dict[str, Shaped[Array, ""]]:
        stats = state.kfac.stats
        return {"rate": stats.rate, "damping": stats.damping, "clipping": state.readings.clipping}

    def summary(self, params: PyTree, **extra: Any) -> str:
        """Describes which block each leaf gets, and why, as `KFAC.summary` does."""
        return self._kfac().summary(params, **extra)

    def _kfac(self) -> KFAC:
        """The optimizer that takes the steps. Its rate and damping are given to it at each one."""
        return KFAC(
            momentum=_MOMENTUM,
            burn_in=_BURN_IN,
            l2=self.l2,
            axis_name=self.axis_name,
            blocks=self.blocks,
            max_factor_size=self.max_factor_size,
            strict=self.strict,
            sharing=self.sharing,
            curvature_period=self.curvature_period,
            inverse_period=self.inverse_period,
        )

    def _update(
        self,
        model: TracedModel,
        gradient: list[Array],
        state: KFACControllerState,
        extra: dict[str, Any],
    ) -> tuple[list[Array], KFACControllerState]:
        """Chooses the settings, takes K-FAC's step with them, and updates the moving averages."""
        gradient, loss_form, excess_loss = self._kfac()._rescale_gradient(
            model, gradient, state.kfac, _excess_loss
        )
        eigenvalue = _mean_eigenvalue(state.kfac)
        is_starting = state.kfac.calls <= _BURN_IN  # the burn-in, and the first step after it
        # `first` is still zero after the burn-in if its batches held nothing but padding.
        is_unset = is_starting | (state.first <= 0)
        first = jnp.where(is_unset, jnp.stack([state.readings.misfit, eigenvalue]), state.first)
        rate, damping, norm_bound, trust_radius = self._settings(state, first, eigenvalue)
        settings = {"rate": rate, "damping": damping, "norm_constraint": norm_bound}
        updates, kfac = self._kfac()._step(model, gradient, loss_form, state.kfac, settings)

        # Measure the step. `_Readings` defines each of these.
        descent = jnp.where(is_starting, 0, -dot(gradient, state.kfac.velocity))
        gain = jnp.abs(dot(gradient, kfac.velocity) + kfac.stats.momentum * descent)
        gain = jnp.where(kfac.stats.step > 0, gain, 0)
        clipped = (rate * gain > 0.98 * norm_bound).astype(model.dtype)
        # At the run's end the rate is zero, and the gain is only rounding error.
        predicted_decrease = jnp.where(rate > 0, gain / (rate + _TINY), 0)
        measured = _Readings(excess_loss, descent, gain, predicted_decrease, clipped)

        # Shorten the step to the trust radius. In the burn-in, `velocity` is not a step.
        has_stepped = kfac.stats.step > 0
        scale = jnp.where(has_stepped, _trust_region_scale(kfac.velocity, model, trust_radius), 1)
        kfac = eqx.tree_at(lambda kfac: kfac.velocity, kfac, [scale * x for x in kfac.velocity])
        updates = [(scale * x.astype(scale.dtype)).astype(x.dtype) for x in updates]

        decay = periods.decay_of_estimate(kfac.stats.step, self.curvature_period, _DECAY)
        averages = _update_averages(
            state.readings, measured, is_starting, decay.astype(model.dtype)
        )
        return updates, KFACControllerState(kfac, state.num_steps, averages, first)

    def _settings(
        self, state: KFACControllerState, first: Array, eigenvalue: Array
    ) -> tuple[Array, Array, Array, Array]:
        """The rate, the damping, the norm bound and the trust radius for the next step.

        `eigenvalue` is the curvature's mean eigenvalue, and `first` is as in the state.
        """
        averages = state.readings
        dtype = eigenvalue.dtype
        t = state.kfac.stats.step.astype(dtype)
        run_length = state.num_steps.astype(dtype)
        total_steps = jnp.maximum(run_length - _BURN_IN, 1)
        remaining = (total_steps - t) / total_steps
        # Past its end, a run warms up again as slowly as it cooled down, to where it was halfway.
        progress = jnp.where(
            run_length > 0, 1 - jnp.maximum(remaining, jnp.minimum(-remaining, 0.5)), 0
        )
        # A run with no end is taken to be halfway done, and to be at least `_LONGEST_RUN` long.
        horizon = jnp.where(
            run_length > 0, jnp.maximum(run_length, t), jnp.maximum(2 * t, _LONGEST_RUN)
        )

        def squashed_log_ratio(numerator: Array, denominator: Array | float, width: int) -> Array:
            return jnp.tanh(jnp.log((numerator + _TINY) / (denominator + _TINY)) / width)

        # These are in the order of `SIGNALS`.
        signals = [
            jnp.ones((), dtype),
            2 * progress - 1,
            jnp.exp(-t / 20),
            squashed_log_ratio(jnp.minimum(horizon, _LONGEST_RUN), 200.0, 2),
            jnp.tanh(averages.descent / (averages.gain + _TINY)),
            2 * averages.clipping - 1,
            squashed_log_ratio(averages.misfit, first[0], 3),
            squashed_log_ratio(eigenvalue, first[1], 3),
            squashed_log_ratio(averages.promise, averages.misfit, 3),
        ]
        log_change = jnp.sum(self.weights.astype(dtype) * jnp.stack(signals)[None], 1)
        multiples = jnp.array(list(_START.values()), dtype) * jnp.exp(log_change)
        rate, damping, norm_bound, trust_radius = multiples
        schedule = self.step_scale * jnp.minimum((t + 1) / _WARM_UP, 1) * (1 - progress)
        schedule *= jnp.minimum(_LONGEST_RUN / horizon, 1) ** 0.5

        rate = schedule * rate
        # In the burn-in the damping only decides which factors are too small to count as outliers.
        # It is kept near zero then, because the eigenvalue may itself come from an outlier.
        damping = jnp.where(state.kfac.calls < _BURN_IN, 0, damping * eigenvalue) + _TINY
        # A loss that has risen must not loosen the bound that should bring it down.
        norm_bound = schedule**2 * norm_bound * jnp.minimum(averages.misfit, first[0]) + _TINY
        return rate, damping, norm_bound, schedule * trust_radius


def _trust_region_scale(step: list[Array], model: TracedModel, radius: Array) -> Float[Array, ""]:
    """The factor, at most 1, that shortens the step to `radius` times the parameters' length.

    Parameters that are zero count as if they were small, so that they can still move.
    """
    leaves = [leaf.astype(model.dtype) for leaf in model.leaves]
    num_parameters = sum(leaf.size for leaf in leaves)
    max_square = radius**2 * (dot(leaves, leaves) + _SMALL_PARAMETER**2 * num_parameters)
    scale = jax.lax.rsqrt(jnp.maximum(dot(step, step) / (max_square + _TINY), 1))
    return jnp.where(radius > 0, scale, 0)


def _update_averages(
    old: _Readings, measured: _Readings, is_starting: Array, loss_decay: Array
) -> _Readings:
    """Moves each average towards its new measurement, unless any measurement is not finite.

    A measurement is clipped to four times its usual size, to limit the effect of an outlier. While
    that size is still zero, the measurement replaces the average.

    The excess loss is measured only on the steps that estimate the curvature, and comes as zero on
    the others. So its average skips those, and has a decay of its own, `loss_decay`.
    """

    def move(old: Array, new: Array, usual: Array, decay: Array | float = _DECAY) -> Array:
        limited = jnp.where(usual > 0, jnp.clip(new, -4 * usual, 4 * usual), new)
        return jnp.where(usual > 0, decay * old + (1 - decay) * limited, new)

    usual_sizes = _Readings(
        misfit=old.misfit,
        descent=4 * old.gain,
        gain=old.gain,
        promise=old.promise,
        clipping=jnp.ones_like(old.gain),
    )
    moved = jax.tree.map(move, old, measured, usual_sizes)
    # The first batch may itself have been the outlier, so the new loss also caps the average.
    ceiling = jnp.where(is_starting, 4, 1000).astype(measured.misfit.dtype) * measured.misfit
    excess_loss = jnp.minimum(move(old.misfit, measured.misfit, old.misfit, loss_decay), ceiling)
    excess_loss = jnp.where(measured.misfit > 0, excess_loss, old.misfit)
    return select(all_finite(measured), eqx.tree_at(lambda x: x.misfit, moved, excess_loss), old)


def _mean_eigenvalue(state: KFACState) -> Float[Array, ""]:
    """The trace of the averaged curvature, over the number of parameters."""

    def trace(inputs: PyTree, passes: PyTree) -> Array:
        if inputs is None:
            return passes.sum()
        return jnp.sum(factor_diagonal(inputs).sum(1) * factor_diagonal(passes).sum(1))

    total = jnp.stack([trace(*pair) for pair in state.average.statistics]).sum()
    return total / sum(math.prod(x.shape) for x in state.velocity)


def _excess_loss(model: TracedModel) -> Float[Array, ""]:
    """The size of the batch's loss, less the constant that a normal likelihood adds to it."""
    likelihoods = model.likelihoods(model.leaves)
    try:
        total = model.loss(likelihoods)
    except MissingTargetsError as error:
        raise ValueError(
            "KFACController sizes its steps by the loss, so the likelihoods need their targets. "
            "With a gradient that belongs to no likelihood, use `lopt.KFAC`."
        ) from error
    for likelihood in likelihoods:
        if isinstance(likelihood, Normal):
            _, *learned_variance = likelihood.outputs()
            perfect_outputs = (likelihood.targets, *learned_variance)
            total -= model.loss((likelihood,), [perfect_outputs])
    return jnp.abs(model.shards.mean(total))
