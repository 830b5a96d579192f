"""K-FAC with nothing to tune: a controller sets its rate, damping and step bound at every step.

Each setting is a multiple of something that has its units, so that one controller suits any model:

- The rate has no units. It warms up, and falls linearly to zero if the run's length is known. If
  training goes on from there, it rises again.
- The damping is a multiple of the curvature's mean eigenvalue.
- The bound on a step's squared length in the curvature's metric is a multiple of the *misfit*: the
  part of the loss that a model could remove. Both are in nats for each example.
- The *reach* bounds the step's plain length, as a share of the parameters'. The curvature is blind
  to a unit that is about to saturate, and this is not.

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
    "clipping",  # how often the bound has shortened the step
    "fit",  # how far the misfit has fallen
    "sharpening",  # how far the curvature has risen
    "promise",  # what a full step promises, as a share of the misfit
)
_START = {"rate": 0.07, "damping": 1.0, "bound": 0.0015, "reach": 0.03}
_MOMENTUM, _BURN_IN, _WARM_UP, _DECAY = 0.9, 3, 5, 0.9
# The longest run in meta-training. Beyond it, steps shrink as the root of the run's length.
_LONGEST = 600
_SMALL, _TINY = 0.01, 1e-20


@final
class _Readings(eqx.Module):
    """Moving averages of what the controller watches, in the units of the loss.

    `descent` is -∇ᵀδ for the last step δ, `gain` is -∇ᵀ of the new part of this step, and `promise`
    is ⟨d, ∇⟩ as far as the bound allowed it.
    """

    misfit: Float[Array, "*lanes"]
    descent: Float[Array, "*lanes"]
    gain: Float[Array, "*lanes"]
    promise: Float[Array, "*lanes"]
    clipping: Float[Array, "*lanes"]


@final
class KFACControllerState(eqx.Module):
    """K-FAC's own state, the run's length (0 if it has no end), and what the controller has seen.

    `first` holds the misfit and the mean eigenvalue at the end of the burn-in.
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
        self.step_scale, self.l2, self.axis_name, self.blocks = step_scale, l2, axis_name, blocks
        self.max_factor_size, self.strict, self.sharing = max_factor_size, strict, sharing
        self.curvature_period, self.inverse_period = curvature_period, inverse_period
        self._kfac()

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
        names = ("l2", "axis_name", "blocks", "max_factor_size", "strict", "sharing")
        names += ("curvature_period", "inverse_period")
        settings = {name: getattr(self, name) for name in names}
        return KFAC(momentum=_MOMENTUM, burn_in=_BURN_IN, **settings)

    def _update(
        self,
        model: TracedModel,
        gradient: list[Array],
        state: KFACControllerState,
        extra: dict[str, Any],
    ) -> tuple[list[Array], KFACControllerState]:
        """Chooses the settings, takes K-FAC's step with them, and notes how that went."""
        gradient, form, misfit = self._kfac()._rescale_gradient(
            model, gradient, state.kfac, _misfit
        )
        old, eigenvalue = state.readings, _mean_eigenvalue(state.kfac)
        warming = state.kfac.calls <= _BURN_IN
        is_unset = warming | (state.first <= 0)  # The burn-in may have had nothing but padding.
        first = jnp.where(is_unset, jnp.stack([old.misfit, eigenvalue]), state.first)
        rate, damping, bound, reach = self._settings(state, first, eigenvalue)
        settings = {"rate": rate, "damping": damping, "norm_constraint": bound}
        updates, kfac = self._kfac()._step(model, gradient, form, state.kfac, settings)

        descent = jnp.where(warming, 0, -dot(gradient, state.kfac.velocity))
        gain = jnp.abs(dot(gradient, kfac.velocity) + kfac.stats.momentum * descent)
        gain = jnp.where(kfac.stats.step > 0, gain, 0)
        clipped = (rate * gain > 0.98 * bound).astype(model.dtype)
        # At the run's end the rate is zero and the gain is only rounding, which promises nothing.
        promise = jnp.where(rate > 0, gain / (rate + _TINY), 0)
        seen = _Readings(misfit, descent, gain, promise, clipped)
        scale = jnp.where(kfac.stats.step > 0, _within_reach(kfac.velocity, model, reach), 1)
        kfac = eqx.tree_at(lambda kfac: kfac.velocity, kfac, [scale * x for x in kfac.velocity])
        updates = [(scale * x.astype(scale.dtype)).astype(x.dtype) for x in updates]
        decay = periods.decay_of_estimate(kfac.stats.step, self.curvature_period, _DECAY)
        readings = _blend(old, seen, warming, decay.astype(model.dtype))
        return updates, KFACControllerState(kfac, state.num_steps, readings, first)

    def _settings(
        self, state: KFACControllerState, first: Array, eigenvalue: Array
    ) -> tuple[Array, Array, Array, Array]:
        """The rate, the damping, the bound and the reach for the next step."""
        seen, dtype = state.readings, eigenvalue.dtype
        t, length = state.kfac.stats.step.astype(dtype), state.num_steps.astype(dtype)
        span = jnp.maximum(length - _BURN_IN, 1)
        left = (span - t) / span
        # Past its end, a run warms up again as slowly as it cooled down, to where it was halfway.
        progress = jnp.where(length > 0, 1 - jnp.maximum(left, jnp.minimum(-left, 0.5)), 0)
        # A run with no end behaves as if it were halfway.
        horizon = jnp.where(length > 0, jnp.maximum(length, t), jnp.maximum(2 * t, _LONGEST))

        def log_ratio(numerator: Array, denominator: Array | float, span: int) -> Array:
            return jnp.tanh(jnp.log((numerator + _TINY) / (denominator + _TINY)) / span)

        signals = [
            jnp.ones((), dtype),
            2 * progress - 1,
            jnp.exp(-t / 20),
            log_ratio(jnp.minimum(horizon, _LONGEST), 200.0, 2),
            jnp.tanh(seen.descent / (seen.gain + _TINY)),
            2 * seen.clipping - 1,
            log_ratio(seen.misfit, first[0], 3),
            log_ratio(eigenvalue, first[1], 3),
            log_ratio(seen.promise, seen.misfit, 3),
        ]
        change = jnp.sum(self.weights.astype(dtype) * jnp.stack(signals)[None], 1)
        rate, damping, bound, reach = jnp.array(list(_START.values()), dtype) * jnp.exp(change)
        length_scale = self.step_scale * jnp.minimum((t + 1) / _WARM_UP, 1) * (1 - progress)
        length_scale *= jnp.minimum(_LONGEST / horizon, 1) ** 0.5
        return (
            length_scale * rate,
            # In the burn-in it only says which factors are negligible, and one may be an outlier.
            jnp.where(state.kfac.calls < _BURN_IN, 0, damping * eigenvalue) + _TINY,
            # A loss that has risen must not loosen the bound that should bring it down.
            length_scale**2 * bound * jnp.minimum(seen.misfit, first[0]) + _TINY,
            length_scale * reach,
        )


def _within_reach(step: list[Array], model: TracedModel, reach: Array) -> Float[Array, ""]:
    """What to multiply the step by. Parameters that start at zero count as if they were small."""
    leaves = [leaf.astype(model.dtype) for leaf in model.leaves]
    allowed = reach**2 * (dot(leaves, leaves) + _SMALL**2 * sum(leaf.size for leaf in leaves))
    scale = jax.lax.rsqrt(jnp.maximum(dot(step, step) / (allowed + _TINY), 1))
    return jnp.where(reach > 0, scale, 0)


def _blend(old: _Readings, seen: _Readings, warming: Array, misfit_decay: Array) -> _Readings:
    """Moves each average, unless the batch was not finite. An outlier counts only so far.

    The misfit is zero on the steps that do not measure it, so its average has a decay of its own.
    """

    def move(old: Array, new: Array, usual: Array, decay: Array | float = _DECAY) -> Array:
        limited = jnp.where(usual > 0, jnp.clip(new, -4 * usual, 4 * usual), new)
        return jnp.where(usual > 0, decay * old + (1 - decay) * limited, new)

    usual = _Readings(old.misfit, 4 * old.gain, old.gain, old.promise, jnp.ones_like(old.gain))
    moved = jax.tree.map(move, old, seen, usual)
    # The first batch may itself have been the outlier.
    ceiling = jnp.where(warming, 4, 1000).astype(seen.misfit.dtype) * seen.misfit
    misfit = jnp.minimum(move(old.misfit, seen.misfit, old.misfit, misfit_decay), ceiling)
    misfit = jnp.where(seen.misfit > 0, misfit, old.misfit)
    return select(all_finite(seen), eqx.tree_at(lambda x: x.misfit, moved, misfit), old)


def _mean_eigenvalue(state: KFACState) -> Float[Array, ""]:
    """The trace of the averaged curvature, over the number of parameters."""

    def trace(inputs: PyTree, passes: PyTree) -> Array:
        if inputs is None:
            return passes.sum()
        return jnp.sum(factor_diagonal(inputs).sum(1) * factor_diagonal(passes).sum(1))

    total = jnp.stack([trace(*pair) for pair in state.average.statistics]).sum()
    return total / sum(math.prod(x.shape) for x in state.velocity)


def _misfit(model: TracedModel) -> Float[Array, ""]:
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
            total -= model.loss((likelihood,), [(likelihood.targets, *likelihood.outputs()[1:])])
    return jnp.abs(model.shards.mean(total))
