"""The K-FAC optimizer.

What K-FAC carries from step to step.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Float, Int, PyTree, Shaped

from lopt._internal.checks import check_choice, check_count, check_positive
from lopt._internal.trees import all_finite, replace_if, select
from lopt.curvature import padding
from lopt.curvature.estimation import (
    MODES,
    Average,
    check_state_fits,
    empty_curvature,
    estimate_curvature,
    invert_blocks,
    precondition,
)
from lopt.curvature.layers import Choice, Layer, check_overrides, plan_layers, tabulate_layers
from lopt.curvature.shards import Shards, shard_automatically, vary, varying_axes
from lopt.curvature.traced_model import TracedModel
from lopt.optimizers.kfac.settings import (
    Setting,
    check_damping_limits,
    check_setting,
    check_source,
    is_adaptive,
    value_at,
)
from lopt.optimizers.kfac.step_size import (
    DAMPING_PERIOD,
    Scalar,
    Step,
    Vector,
    adapted_damping,
    choose_step,
    constrain_norm,
    predicted_change,
    reduction_ratio,
    watch_step,
)
from lopt.optimizers.optimizer import AbstractOptimizer, require


@final
class KFACStats(eqx.Module):
    """How the last call went.

    - `step`: The number of steps taken. Burn-in does not count.
    - `rate`, `momentum`: What the last step used.
    - `damping`: The same, or what the next step will use if it adapts.
    - `rho`: The last ratio of the actual to the predicted change in loss, if the damping adapts.
    - `skipped`: The number of steps that were dropped because they were not finite.
    """

    step: Int[Array, "*lanes"]
    rate: Float[Array, "*lanes"]
    momentum: Float[Array, "*lanes"]
    damping: Float[Array, "*lanes"]
    rho: Float[Array, "*lanes"]
    skipped: Int[Array, "*lanes"]


@final
class KFACState(eqx.Module):
    """Arrays only. `average.statistics` and `inverses` follow the order of `KFAC.layers`."""

    calls: Int[Array, "*lanes"]
    average: Average
    inverses: list[PyTree]
    velocity: list[Array]
    stats: KFACStats


@final
class KFAC(AbstractOptimizer):
    """Kronecker-factored approximate curvature (Martens and Grosse 2015), for any model.

    `init` and `update` need a `batch` and a pure `predict(params, batch, key)` that returns a
    likelihood or a tuple of them. The layers are found by tracing it. With d the gradient times
    the inverse of the damped curvature, the update is δ ← momentum · δ - rate · d.

    **Arguments:**

    - `rate`, `momentum`: A number; a schedule, which is any function of the step; `"adaptive"`, to
        minimise a quadratic model of the batch's loss; or `None`, to pass it to each `update`.
    - `damping`: Added to the curvature. A number, a schedule or `None`.
    - `adapt_damping`: Whether to move the damping, every fifth step, by how well the quadratic
        model predicted the loss.
    - `min_damping`, `max_damping`: The limits of that.
    - `l2`: The η of a term (η/2)‖θ‖² that you have added to the loss.
    - `norm_constraint`: A bound on rate² ⟨d, gradient⟩, kept by shortening d.
    - `mode`: How the curvature is estimated.
    - `curvature_ema`: The decay of its moving average.
    - `curvature_period`, `inverse_period`: The steps between estimates, and between inversions.
    - `burn_in`: How many calls only gather curvature, and return zeros, before step 0.
    - `axis_name`: The axis of a `shard_map`, `pmap` or `vmap` over which the batch is split.
    - `blocks`: `"kronecker"`, `"diagonal"`, `"generic"` or an `AbstractBlock`, for all leaves or in
        a mapping from leaf paths (which may hold `*`) and kinds of layer.
    - `max_factor_size`: A Kronecker factor with more rows than this keeps only its diagonal.
    - `strict`: Whether to raise an error where a leaf would fall back to the generic block.
    """

    rate: Setting = None
    momentum: Setting = None
    damping: Setting = None
    adapt_damping: bool = eqx.field(static=True, default=False, kw_only=True)
    min_damping: float | int = eqx.field(static=True, default=1e-8, kw_only=True)
    max_damping: float | int = eqx.field(static=True, default=math.inf, kw_only=True)
    l2: float | int = eqx.field(static=True, default=0.0, kw_only=True)
    norm_constraint: float | int | None = eqx.field(static=True, default=None, kw_only=True)
    mode: str = eqx.field(static=True, default="fisher_gradients", kw_only=True)
    curvature_ema: float | int = eqx.field(static=True, default=0.95, kw_only=True)
    curvature_period: int = eqx.field(static=True, default=1, kw_only=True)
    inverse_period: int = eqx.field(static=True, default=5, kw_only=True)
    burn_in: int = eqx.field(static=True, default=10, kw_only=True)
    axis_name: str | tuple[str, ...] | None = eqx.field(static=True, default=None, kw_only=True)
    blocks: Choice | Mapping[str, Choice] | None = eqx.field(default=None, kw_only=True)
    max_factor_size: int = eqx.field(static=True, default=4096, kw_only=True)
    strict: bool = eqx.field(static=True, default=False, kw_only=True)

    def __check_init__(self) -> None:
        check_positive("l2", self.l2, or_zero=True)
        for name, setting in self._settings().items():
            check_setting(name, setting, or_zero=self._may_be_zero(name))
        check_choice("mode", self.mode, MODES)
        if not 0 <= self.curvature_ema <= 1:
            raise ValueError(f"`curvature_ema` must be from 0 to 1, got {self.curvature_ema!r}.")
        for name in ("curvature_period", "inverse_period", "max_factor_size"):
            check_count(name, getattr(self, name))
        check_count("burn_in", self.burn_in, 0)
        check_overrides(self._overrides())
        if self.norm_constraint is not None:
            check_positive("norm_constraint", self.norm_constraint)
            if is_adaptive(self.rate):
                raise ValueError(
                    "An adaptive `rate` would undo `norm_constraint`. Give the rate as a number "
                    "or a schedule, or drop the constraint."
                )
        check_damping_limits(self.damping, self.adapt_damping, self.min_damping, self.max_damping)

    def init(self, params: PyTree, **extra: Any) -> KFACState:
        """Needs `predict` and a `batch`, whose size need not be that of later batches.

        If `params` has gaps that `predict` does not fill, it also needs `all_params`.
        """
        model = self._trace(params, extra)
        average, inverses = empty_curvature(self._plan(model), model.dtype)
        velocity = [jnp.zeros(leaf.shape, model.dtype) for leaf in model.leaves]
        # No two leaves share a buffer, so that the state can be donated.
        calls, steps, skipped = (jnp.zeros((), jnp.int32) for _ in range(3))
        rate, momentum, damping, rho = (jnp.zeros((), model.dtype) for _ in range(4))
        if self.adapt_damping:
            damping += value_at("damping", self.damping, steps, model.dtype)
        stats = KFACStats(steps, rate, momentum, damping, rho, skipped)
        state = KFACState(calls, average, inverses, velocity, stats)
        return vary(state, varying_axes(*map(jax.typeof, model.leaves)))

    def update(
        self, grads: PyTree, state: KFACState, params: PyTree, **extra: Any
    ) -> tuple[PyTree, KFACState]:
        """Needs `predict` and the `batch` of `grads`. It also takes:

        - `key`: Goes to `predict` as it is, so that dropout matches, and seeds the sampling.
        - `rate`, `momentum`, `damping`: The value, for this call, of a setting left as `None`.
        - `batch_size`: What the loss is divided by, if not the likelihood's leading axis.
        - `all_params`: The whole model, if `params` is only the part to train, as it is under
            `optax.masked` or `optax.multi_transform`.
        - `loss_fn`: The loss that adaptive damping watches, if not the likelihoods' plus L2.
            `loss`, its value at `params`, then saves a call.
        """
        inputs = {name: extra.get(name) for name in ("predict", "key", "batch_size", "all_params")}
        if self.adapt_damping and extra.get("loss_fn") is not None:
            loss = None if extra.get("loss") is None else jnp.asarray(extra["loss"])
            inputs |= {"loss_fn": extra["loss_fn"], "loss": loss}
        if "batch" in extra:
            inputs["batch"] = extra["batch"]
        for name, setting in self._settings().items():
            check_source(name, setting, extra.get(name), or_zero=self._may_be_zero(name))
            if setting is None:
                inputs[name] = jnp.asarray(extra[name])
        # Outside `jit`, each call would otherwise trace the model and compile its branches anew.
        return _compiled_update(self, grads, state, params, inputs)

    def metrics(self, state: KFACState) -> dict[str, Shaped[Array, ""]]:
        names = ["rate", "momentum", "damping", *(["rho"] if self.adapt_damping else [])]
        return {name: getattr(state.stats, name) for name in names}

    def layers(self, params: PyTree, **extra: Any) -> tuple[Layer, ...]:
        """The model's layers, each with its block. Takes what `init` does."""
        return self._plan(self._trace(params, extra, Shards()))

    def summary(self, params: PyTree, **extra: Any) -> str:
        """A table of each leaf's block and the reason for it. Takes what `init` does."""
        return tabulate_layers(self.layers(params, **extra))

    def _update(
        self, grads: PyTree, state: KFACState, params: PyTree, extra: dict[str, Any]
    ) -> tuple[PyTree, KFACState]:
        model = self._trace(params, extra)
        model.shards.check_bound()
        layers = self._plan(model)
        check_state_fits(layers, state.average, model.dtype)
        gradient = model.shards.mean(model.parameters.flatten_gradient(grads, model.dtype))
        t, started = jnp.maximum(state.calls - self.burn_in, 0), state.calls >= self.burn_in
        rate, momentum, given = (
            None
            if is_adaptive(setting)
            else value_at(name, extra.get(name, setting), t, model.dtype)
            for name, setting in self._settings().items()
        )
        damping = state.stats.damping if self.adapt_damping or given is None else given

        average = self._gather(model, layers, state, t)
        inverses = replace_if(
            started & (t % self.inverse_period == 0),
            lambda: invert_blocks(layers, average, damping + self.l2, state.inverses),
            state.inverses,
        )
        direction = precondition(layers, inverses, gradient)
        if self.norm_constraint is not None and rate is not None:
            direction = constrain_norm(direction, gradient, rate, self.norm_constraint)
        taken = choose_step(
            model, self.mode, gradient, direction, state.velocity, rate, momentum, damping + self.l2
        )

        updates = [x.astype(p.dtype) for x, p in zip(taken.delta, model.leaves, strict=True)]
        finite = all_finite(([x.astype(model.dtype) for x in updates], taken.rate, taken.momentum))
        old = state.stats
        velocity, rate, momentum = select(
            started & finite,
            (taken.delta, taken.rate, taken.momentum),
            (state.velocity, old.rate, old.momentum),
        )
        updates = [jnp.where(started & finite, x, 0) for x in updates]
        rho = old.rho
        if self.adapt_damping:
            change = watch_step(model, self.l2, extra.get("loss_fn"), extra.get("loss"))
            damping, rho = replace_if(
                started & ((t + 1) % DAMPING_PERIOD == 0) & padding.has_weight(model),
                lambda: self._adapt_damping(model, gradient, taken, damping, change(taken.delta)),
                (damping, rho),
            )
        steps, skipped = (
            t + started.astype(t.dtype),
            old.skipped + (started & ~finite).astype(t.dtype),
        )
        stats = KFACStats(steps, rate, momentum, damping, rho, skipped)
        state = KFACState(state.calls + 1, average, inverses, velocity, stats)
        return model.parameters.unflatten_updates(updates, grads), state

    def _gather(
        self, model: TracedModel, layers: Sequence[Layer], state: KFACState, t: Int[Array, ""]
    ) -> Average:
        def add_batch() -> Average:
            # The count keeps the samples fresh even if every call brings the same key.
            key = jr.fold_in(jr.fold_in(model.key, _SAMPLING), state.calls)
            decay = jnp.where(state.calls < self.burn_in, 1, self.curvature_ema).astype(model.dtype)
            batch = estimate_curvature(model, layers, self.mode, key, state.average.statistics)
            return state.average.add(batch, decay, padding.has_weight(model))

        if self.curvature_period == 1:
            return add_batch()
        return replace_if(t % self.curvature_period == 0, add_batch, state.average)

    def _adapt_damping(
        self,
        model: TracedModel,
        gradient: Vector,
        taken: Step,
        damping: Scalar,
        change: Scalar,
    ) -> tuple[Scalar, Scalar]:
        predicted = predicted_change(model, self.mode, gradient, taken, self.l2)
        rho = reduction_ratio(change, predicted)
        # Even with no upper limit, a long run of bad batches must not make it infinite.
        ceiling = min(self.max_damping, float(jnp.finfo(model.dtype).max) ** 0.5)
        return jnp.clip(adapted_damping(damping, rho), self.min_damping, ceiling), rho

    def _trace(
        self, params: PyTree, extra: Mapping[str, Any], shards: Shards | None = None
    ) -> TracedModel:
        predict = require(self, extra, "predict")
        batch = extra["batch"] if "batch" in extra else require(self, extra, "batch")
        key = jr.key(0) if extra.get("key") is None else extra["key"]
        if extra.get("batch_size") is not None:
            check_count("batch_size", extra["batch_size"])
        axes = (self.axis_name,) if isinstance(self.axis_name, str) else self.axis_name or ()
        size, all_params = extra.get("batch_size"), extra.get("all_params")
        return TracedModel(params, predict, batch, key, size, shards or Shards(axes), all_params)

    def _plan(self, model: TracedModel) -> tuple[Layer, ...]:
        return plan_layers(model, self._overrides(), self.max_factor_size, self.strict)

    def _overrides(self) -> Mapping[str, Choice]:
        if self.blocks is None:
            return {}
        return self.blocks if isinstance(self.blocks, Mapping) else {"*": self.blocks}

    def _settings(self) -> dict[str, Setting]:
        return {"rate": self.rate, "momentum": self.momentum, "damping": self.damping}

    def _may_be_zero(self, name: str) -> bool:
        return name != "damping" or self.l2 > 0


_SAMPLING = 0x6B666163  # Sets our keys apart from any that `predict` derives from the same one.
_compiled_update = eqx.filter_jit(functools.partial(shard_automatically, KFAC._update))
