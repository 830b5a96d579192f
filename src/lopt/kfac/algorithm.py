"""The K-FAC optimizer (Martens and Grosse 2015).

One update, in `KFAC._step`, goes as follows.

1. Trace `predict` on the batch, and find the model's layers and their blocks.
2. If an estimate is due, add the batch's statistics to their moving average.
3. If an inversion is due, invert the damped blocks.
4. Multiply the gradient by the inverses, which gives the direction d.
5. Combine d with the last update. Shorten or drop the result if it cannot be trusted.
6. If the damping adapts, adjust it every fifth step.

`curvature/` does the first four, and `step_size` and `safeguards` the last two. `periods` says
what is due, by a counter in the state and never in Python, so that K-FAC works under `scan`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Int, PyTree, Shaped

from lopt._internal.checks import check_choice, check_count, check_positive
from lopt._internal.trees import all_finite, select
from lopt.kfac import periods, safeguards, step_size
from lopt.kfac.curvature import estimation, padding
from lopt.kfac.curvature.blocks import SHARINGS
from lopt.kfac.curvature.estimation import Average
from lopt.kfac.curvature.inversion import invert_blocks
from lopt.kfac.curvature.layers import (
    BlockChoices,
    Layer,
    check_choices,
    plan_layers,
    tabulate_layers,
)
from lopt.kfac.curvature.parameters import TrainedParameters
from lopt.kfac.curvature.traced_model import TracedModel
from lopt.kfac.loss_scale import detect_loss_form, scale_of_loss_form
from lopt.kfac.settings import (
    LEAST_DAMPING,
    NOT_GIVEN,
    ModelInputs,
    Setting,
    check_damping_limits,
    check_given_once,
    check_setting,
    is_adaptive,
    trace_model,
    value_at,
)
from lopt.kfac.shards import BatchShards, vary, varying_axes
from lopt.kfac.state import KFACState, KFACStats
from lopt.kfac.traced_step import traced_update
from lopt.optimizers.optimizer import AbstractOptimizer
from lopt.parallel.occasional_work import replace_if_due
from lopt.parallel.rewriting import adapt_to_cpu

# Folded into the key, to set K-FAC's samples apart from any that `predict` draws with it.
_SAMPLING_SALT = 0x6B666163
_CONSTRAINT_WITH_ADAPTIVE_RATE = (
    "An adaptive `rate` would undo `norm_constraint`. Give the rate as a number or a schedule, or "
    "drop the constraint."
)


@final
class KFAC(AbstractOptimizer):
    """Kronecker-factored approximate curvature (Martens and Grosse 2015), for any model.

    `init` and `update` need a `batch` and a pure `predict(params, batch, key)` that returns a
    likelihood or a tuple of them. The layers are found by tracing it. With d the gradient times the
    inverse of the damped curvature, the update is δ ← momentum · δ - rate · d.

    ```python
    def predict(model, batch, key):
        x, y = batch
        return lopt.Normal(jax.vmap(model)(x), y)


    model = eqx.nn.MLP(3, 1, 16, 1, key=jax.random.key(0))
    batch = jnp.ones((8, 3)), jnp.zeros((8, 1))
    kfac = lopt.KFAC(rate=0.03, momentum=0.9, damping=0.03, burn_in=0)
    state = kfac.init(model, predict=predict, batch=batch)

    grads = eqx.filter_grad(lambda model: predict(model, batch, None).loss())(model)
    updates, state = kfac.update(grads, state, model, predict=predict, batch=batch)
    model = eqx.apply_updates(model, updates)
    ```

    **Blocks.** Each parameter's block depends on how the model uses it.

    | A parameter that is used as | Gets |
    |---|---|
    | a matrix or a convolution's kernel, with its bias | a Kronecker block |
    | an embedding, even one that is tied to the head | the same, with a diagonal input side |
    | several weights, by indexing, slicing or splitting | a block for each part |
    | a part of one concatenated weight | one block for all the parts |
    | a scale or a shift, such as a norm's or a class token | a diagonal block |
    | anything else | the generic block, which is a noisy diagonal |

    The last row covers a use inside `cond` or `while`, in a scan's carry, or in slices that overlap
    or depend on the data. BatchNorm couples a batch's examples, so the curvature of the layers
    under it is less exact. Activations may be complex, but parameters, outputs and targets must be
    real: store a complex number as two real ones. Cast a parameter with `astype(complex)` before
    you add it to a complex array or multiply it by a complex number. Otherwise JAX 0.12.2 splits
    the operation in two, and it gets a coarser block.

    **Padding.** Whatever has a `weight` of zero in the likelihood is absent from the loss. Its
    targets may be NaN, but its inputs must be finite. Those inputs are left out of a layer's
    covariance, unless they can affect a real output, as they can through unmasked attention. A mask
    inside the model does not mark padding. A padded batch costs one more pass forwards and
    backwards. The loss is a mean over all B examples, so if only n are real, `weight=mask * B / n`
    gives exactly the step of the unpadded batch.

    **Safeguards.** A batch that is not finite changes nothing. Four more rules deal with batches
    that are finite but misleading, and leave an ordinary step as it is. Even so, with almost no
    damping the steps can be far too long, and the adaptive settings do best on batches of several
    hundred.

    - A batch's Kronecker factor is cut to 20 times the size of that factor's average.
    - A step that is over 5 times as long as the last is cut to twice the last. With `burn_in=0`,
      only a `norm_constraint` protects the first step.
    - An adaptive step that lowers its batch's loss by less than a quarter of the prediction is
      divided by three, up to seven times, and then dropped. This costs a forward pass.
    - From step 10 on, an adaptive damping rises if a step promises to remove over 5% of the loss
      although the last step did not help on this batch.

    **Periods.** By default the curvature is estimated on each of the first ten steps, and from step
    80 on at one step in eight, in no fixed cycle. It is inverted at every fifth step, from step 40
    at every tenth, and from step 120 at every twentieth. As the period lengthens, `curvature_ema`
    is raised to the power √period. Give shorter periods if the data or the loss changes abruptly in
    mid-run.

    **Memory and precision.** K-FAC respects `jax.checkpoint`, but must keep every layer's inputs
    and the gradients of its outputs. On a CPU a checkpoint saves memory only if the layers are in a
    `scan`. K-FAC's own products are at full precision on any device.

    **Arguments:**

    - `rate`, `momentum`: A number; a schedule, which is any function of the step; `"adaptive"`, to
        minimise a quadratic model of the batch's loss; or `None`, to pass it to each `update`.
    - `damping`: The multiple of the identity that is added to the curvature. A number, a schedule,
        or `None`, to pass it to each `update`.
    - `adapt_damping`: Whether to move the damping, every fifth step, by how well the quadratic
        model predicted the loss. `damping` must then be a number to start from.
    - `min_damping`, `max_damping`: The limits of an adaptive damping.
    - `l2`: The η of a term (η/2)‖θ‖² that you have added to the loss. K-FAC adds it to the
        curvature, but not to the gradient.
    - `norm_constraint`: A bound on rate² ⟨d, gradient⟩, kept by shortening d. It cannot be used
        with an adaptive rate.
    - `mode`: How the curvature is estimated: `"fisher_gradients"`, from sampled targets;
        `"fisher_empirical"`, from the true ones; `"fisher_curvature_prop"` or
        `"ggn_curvature_prop"`, from random signs; or `"fisher_exact"` or `"ggn_exact"`, with a
        backward pass for each output.
    - `curvature_ema`: The decay of the curvature's moving average, from 0 to 1.
    - `curvature_period`, `inverse_period`: The steps between estimates, and between inversions. By
        default they lengthen as the run goes on, from 1 to 8 and from 5 to 20.
    - `burn_in`: How many calls only gather curvature, and return zeros, before step 0.
    - `axis_name`: The axis or axes of a `shard_map`, `pmap` or `vmap` over which the batch is
        split. It is `()` if each device trains a model of its own. A sharded batch under `jit`
        needs none.
    - `blocks`: Overrides the choice of blocks. `"kronecker"`, `"diagonal"`, `"generic"` or an
        `AbstractBlock`, for all leaves or in a mapping from leaf paths (which may hold `*`) and the
        kinds of layer that `lopt.kfac.Layer` lists.
    - `max_factor_size`: A Kronecker factor with more rows than this keeps only its diagonal.
    - `strict`: Whether to raise an error where a leaf would fall back to the generic block.
    - `sharing`: How a Kronecker block treats a weight that is shared over positions or patches:
        `"expand"` or `"reduce"`. See `lopt.kfac.Kronecker`.
    - `safeguards`: Whether to bound what one batch does to the curvature, to shorten a step that is
        far longer than the last, and to check an adaptive step against the loss.
    """

    rate: Setting = None
    momentum: Setting = None
    damping: Setting = None
    adapt_damping: bool = eqx.field(static=True, default=False, kw_only=True)
    min_damping: float | int = eqx.field(static=True, default=LEAST_DAMPING, kw_only=True)
    max_damping: float | int = eqx.field(static=True, default=math.inf, kw_only=True)
    l2: float | int = eqx.field(static=True, default=0.0, kw_only=True)
    norm_constraint: float | int | None = eqx.field(static=True, default=None, kw_only=True)
    mode: str = eqx.field(static=True, default="fisher_gradients", kw_only=True)
    curvature_ema: float | int = eqx.field(static=True, default=0.95, kw_only=True)
    curvature_period: int | None = eqx.field(static=True, default=None, kw_only=True)
    inverse_period: int | None = eqx.field(static=True, default=None, kw_only=True)
    burn_in: int = eqx.field(static=True, default=10, kw_only=True)
    axis_name: str | tuple[str, ...] | None = eqx.field(static=True, default=None, kw_only=True)
    blocks: BlockChoices = eqx.field(default=None, kw_only=True)
    max_factor_size: int = eqx.field(static=True, default=4096, kw_only=True)
    strict: bool = eqx.field(static=True, default=False, kw_only=True)
    sharing: str = eqx.field(static=True, default="expand", kw_only=True)
    safeguards: bool = eqx.field(static=True, default=True, kw_only=True)

    def __check_init__(self) -> None:
        check_positive("l2", self.l2, or_zero=True)
        for name, setting in self._settings().items():
            check_setting(name, setting, or_zero=self._may_be_zero(name))
        check_choice("mode", self.mode, estimation.MODES)
        if not 0 <= self.curvature_ema <= 1:
            raise ValueError(f"`curvature_ema` must be from 0 to 1, got {self.curvature_ema!r}.")
        if self.curvature_period is not None:
            check_count("curvature_period", self.curvature_period)
        if self.inverse_period is not None:
            check_count("inverse_period", self.inverse_period)
        check_count("max_factor_size", self.max_factor_size)
        check_count("burn_in", self.burn_in, 0)
        check_choices(self.blocks)
        check_choice("sharing", self.sharing, SHARINGS)
        if self.norm_constraint is not None:
            check_positive("norm_constraint", self.norm_constraint)
            if is_adaptive(self.rate):
                raise ValueError(_CONSTRAINT_WITH_ADAPTIVE_RATE)
        check_damping_limits(self.damping, self.adapt_damping, self.min_damping, self.max_damping)

    def init(
        self,
        params: PyTree,
        *,
        predict: Callable[..., Any] | None = None,
        batch: PyTree = NOT_GIVEN,
        key: Any = None,
        batch_size: int | None = None,
        all_params: PyTree = None,
    ) -> KFACState:
        """Finds the model's layers, and makes a state that has gathered no curvature yet.

        **Arguments:**

        - `params`: The model, as `predict` takes it. Its floating-point arrays are trained.
        - `predict`, `batch`: Both are needed. The batch's size need not be that of later batches.
        - `all_params`: Needed if `params` has gaps that `predict` does not fill.
        - `key`, `batch_size`: As for `update`.

        **Returns:**

        The state for the first `update`.
        """
        inputs = ModelInputs(predict, batch, key, batch_size, all_params)
        model = TrainedParameters(params, all_params)
        layers = self._find_layers(params, inputs, BatchShards.along(self.axis_name))
        average, inverses = estimation.empty_curvature(layers, model.dtype)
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
        self,
        grads: PyTree,
        state: KFACState,
        params: PyTree,
        *,
        predict: Callable[..., Any] | None = None,
        batch: PyTree = NOT_GIVEN,
        key: Any = None,
        batch_size: int | None = None,
        all_params: PyTree = None,
        rate: Any = None,
        momentum: Any = None,
        damping: Any = None,
        norm_constraint: Any = None,
        loss: Any = None,
        loss_fn: Callable[[PyTree], Array] | None = None,
    ) -> tuple[PyTree, KFACState]:
        """Gathers curvature from the batch, and computes one update.

        **Arguments:**

        - `grads`: The gradient of the loss at `params`. The loss may be the likelihoods' `loss()`,
            or the mean or the sum of all their terms.
        - `state`: What `init` or the last `update` returned.
        - `params`: The model, as `predict` takes it.
        - `predict`, `batch`: Both are needed. The batch is the one that `grads` was computed on.
        - `key`: Goes to `predict` as it is, so that dropout matches, and seeds the sampling.
        - `rate`, `momentum`, `damping`: The value, for this call, of a setting left as `None`.
        - `norm_constraint`: The bound for this call, in place of the constructor's.
        - `batch_size`: What the loss is divided by, if not the likelihood's leading axis.
        - `all_params`: The whole model, if `params` is only the part to train, as it is under
            `optax.masked` or `optax.multi_transform`.
        - `loss_fn`: The loss that adaptive damping watches, as a function of the parameters, if it
            is not the likelihoods' loss plus L2. `loss`, its value at `params`, then saves a call.

        **Returns:**

        The updates to add to `params`, and the next state. The updates are zero during the burn-in,
        and in a step that is dropped.
        """
        inputs = ModelInputs(predict, batch, key, batch_size, all_params)
        given = {"rate": rate, "momentum": momentum, "damping": damping}
        for name, setting in self._settings().items():
            check_given_once(name, setting, given[name], or_zero=self._may_be_zero(name))
        if norm_constraint is not None:
            check_given_once("norm_constraint", None, norm_constraint, or_zero=False)
        given["norm_constraint"] = norm_constraint
        extra: dict[str, Any] = {k: jnp.asarray(x) for k, x in given.items() if x is not None}
        if self.adapt_damping and loss_fn is not None:
            extra |= {"loss_fn": loss_fn, "loss": None if loss is None else jnp.asarray(loss)}
        return traced_update(KFAC._update, self, grads, state, params, inputs, extra)

    def metrics(self, state: KFACState) -> dict[str, Shaped[Array, ""]]:
        stats = state.stats
        metrics = {"rate": stats.rate, "momentum": stats.momentum, "damping": stats.damping}
        if self.adapt_damping:
            metrics["rho"] = stats.rho
        return metrics

    def layers(
        self,
        params: PyTree,
        *,
        predict: Callable[..., Any] | None = None,
        batch: PyTree = NOT_GIVEN,
        key: Any = None,
        batch_size: int | None = None,
        all_params: PyTree = None,
    ) -> tuple[Layer, ...]:
        """Finds the model's layers, and the block that each one gets.

        **Arguments:**

        - `params`: The model, as `predict` takes it.
        - `predict`, `batch`, `key`, `batch_size`, `all_params`: As for `init`.

        **Returns:**

        A tuple of `Layer`s, in the order of the model's leaves.
        """
        inputs = ModelInputs(predict, batch, key, batch_size, all_params)
        return self._find_layers(params, inputs, BatchShards())

    def summary(self, params: PyTree, **extra: Any) -> str:
        """Describes which block each leaf gets, and why.

        **Arguments:**

        - `params`: The model, as `predict` takes it.
        - `**extra`: `predict` and a `batch`, and anything else that `init` takes.

        **Returns:**

        A table to print, with a line for each leaf: its path, block, shape and the reason.
        """
        return tabulate_layers(self.layers(params, **extra))

    def _update(
        self, model: TracedModel, gradient: list[Array], state: KFACState, extra: dict[str, Any]
    ) -> tuple[list[Array], KFACState]:
        """`extra` holds the settings that were given to this call, and any `loss_fn` and `loss`."""
        gradient, loss_form, _ = self._rescale_gradient(model, gradient, state)
        return self._step(model, gradient, loss_form, state, extra)

    def _rescale_gradient(
        self,
        model: TracedModel,
        gradient: list[Array],
        state: KFACState,
        measure: Callable[[TracedModel], Array] | None = None,
    ) -> tuple[list[Array], Array, Array]:
        """Puts the user's gradient on the likelihood's scale, as `loss_scale.py` explains.

        It returns that gradient, the form of the user's loss, and `measure(model)`. The last two
        take a forward pass. Unless the damping adapts, that pass is made only on the steps that
        estimate the curvature. On the others the form is the last one, and the measurement is zero.
        """
        zero = jnp.zeros_like(state.stats.rho)
        # With a damping that does not adapt, `rho` stores the last form, which is a whole number.
        # Any other value is a reduction ratio that an adaptive damping left in the state.
        last_form = jnp.where(state.stats.rho % 1 == 0, state.stats.rho, 0)
        if self.adapt_damping:
            last_form = zero

        def measure_batch() -> tuple[Array, Array]:
            loss_form = detect_loss_form(model, gradient, last_form)
            measured = measure(model) if measure else zero
            return loss_form, measured

        if self.adapt_damping or self.curvature_period == 1:
            loss_form, measured = measure_batch()
        else:
            is_due = periods.is_estimate_due(self._step_number(state), self.curvature_period)
            loss_form, measured = replace_if_due(
                is_due, _with_fast_convolutions(model, measure_batch), (last_form, zero)
            )
        scale = scale_of_loss_form(model, loss_form)
        return [x / scale for x in gradient], loss_form, measured

    def _step_number(self, state: KFACState) -> Int[Array, ""]:
        return jnp.maximum(state.calls - self.burn_in, 0)

    def _step(
        self,
        model: TracedModel,
        gradient: list[Array],
        loss_form: Array,
        state: KFACState,
        extra: Mapping[str, Any],
    ) -> tuple[list[Array], KFACState]:
        """Takes the steps listed at the top of this file, from what `_rescale_gradient` gave.

        During the burn-in the step number t stays at 0, and the update is computed but dropped.
        """
        layers = self._plan_layers(model)
        estimation.check_state_fits(layers, state.average, model.dtype)
        scale = scale_of_loss_form(model, loss_form)
        l2 = self.l2 / scale
        t = self._step_number(state)
        started = state.calls >= self.burn_in

        def value_unless_adaptive(name: str, setting: Setting) -> Array | None:
            if is_adaptive(setting):
                return None
            return value_at(name, extra.get(name, setting), t, model.dtype)

        rate = value_unless_adaptive("rate", self.rate)
        momentum = value_unless_adaptive("momentum", self.momentum)
        damping = value_unless_adaptive("damping", self.damping)
        if self.adapt_damping or damping is None:
            damping = state.stats.damping

        total_damping = damping + l2
        average = self._update_average(model, layers, state, t, total_damping)
        inverses = replace_if_due(
            started & periods.is_inversion_due(t, self.inverse_period),
            lambda: invert_blocks(model, layers, average, total_damping, state.inverses),
            state.inverses,
        )
        direction = estimation.precondition(layers, inverses, gradient)
        bound = extra.get("norm_constraint", self.norm_constraint)
        if bound is not None:
            if rate is None:
                raise ValueError(_CONSTRAINT_WITH_ADAPTIVE_RATE)
            direction = step_size.constrain_norm(direction, gradient, rate, bound)
        last_step = [jnp.where(t == 0, 0, x) for x in state.velocity]
        proposed = step_size.choose_step(
            model, self.mode, gradient, direction, last_step, rate, momentum, total_damping
        )
        step = proposed
        trusted = jnp.array(True)
        if self.safeguards:
            step, trusted = safeguards.guard(model, step, gradient, state.velocity, t == 0, l2)

        updates = [x.astype(p.dtype) for x, p in zip(step.delta, model.leaves, strict=True)]
        widened = [x.astype(model.dtype) for x in updates]
        finite = all_finite((step_size.join_small(widened), step.rate, step.momentum))
        old = state.stats
        taken = started & finite & trusted
        velocity, rate, momentum = select(
            taken, (step.delta, step.rate, step.momentum), (last_step, old.rate, old.momentum)
        )
        # In the burn-in, `velocity` keeps the gradient, for the safeguards to judge step 0 by.
        keeps_gradient = ~started & all_finite(step_size.join_small(gradient))
        velocity = select(keeps_gradient, gradient, velocity)
        updates = [jnp.where(taken, x, 0) for x in updates]
        rho = loss_form
        if self.adapt_damping:
            is_due = started & ((t + 1) % step_size.DAMPING_PERIOD == 0) & padding.has_weight(model)
            damping, rho = self._adapt_damping(model, proposed, gradient, scale, old, is_due, extra)
        steps = t + started.astype(t.dtype)
        skipped = old.skipped + (started & ~taken).astype(t.dtype)
        stats = KFACStats(steps, rate, momentum, damping, rho, skipped)
        return updates, KFACState(state.calls + 1, average, inverses, velocity, stats)

    def _adapt_damping(
        self,
        model: TracedModel,
        step: step_size.ChosenStep,
        gradient: list[Array],
        scale: Array | float,
        old: KFACStats,
        is_due: Array,
        extra: Mapping[str, Any],
    ) -> tuple[Array, Array]:
        """The next damping and rho, which change only if an adjustment is due."""
        l2 = self.l2 / scale
        losses = step_size.loss_before_and_after(
            model, l2, extra.get("loss_fn"), extra.get("loss"), scale
        )

        def adapt() -> tuple[Array, Array]:
            before, after = losses(step.delta)
            predicted = step_size.predicted_change(model, self.mode, gradient, step, l2)
            rho = step_size.reduction_ratio(after - before, predicted)
            effective_rho = step_size.allow_for_rounding(model, rho, predicted)
            if self.safeguards:
                overfits = safeguards.overfits(step, predicted, before, old.step)
                effective_rho = jnp.where(overfits, 0, effective_rho)
            # Even with no upper limit, a long run of bad batches must not make it infinite.
            ceiling = min(self.max_damping, float(jnp.finfo(model.dtype).max) ** 0.5)
            damping = step_size.adapted_damping(
                old.damping, effective_rho, self.min_damping, ceiling
            )
            return damping, rho

        return replace_if_due(is_due, _with_fast_convolutions(model, adapt), (old.damping, old.rho))

    def _update_average(
        self,
        model: TracedModel,
        layers: Sequence[Layer],
        state: KFACState,
        t: Int[Array, ""],
        damping: Array,
    ) -> Average:
        """Adds this batch's statistics to the average, if an estimate is due at step `t`.

        Every call of the burn-in is due, and its batches all have the same weight.
        """

        def add_batch() -> Average:
            # The count keeps the samples fresh even if every call brings the same key.
            key = jr.fold_in(jr.fold_in(model.key, _SAMPLING_SALT), state.calls)
            decay = periods.decay_of_estimate(t, self.curvature_period, self.curvature_ema)
            decay = jnp.where(state.calls < self.burn_in, 1, decay.astype(model.dtype))
            previous = state.average.statistics
            batch = estimation.estimate_curvature(model, layers, self.mode, key, previous)
            negligible = jnp.sqrt(damping) if self.safeguards else None
            return state.average.add(batch, decay, padding.has_weight(model), negligible)

        if self.curvature_period == 1:
            return add_batch()
        is_due = periods.is_estimate_due(t, self.curvature_period)
        return replace_if_due(is_due, _with_fast_convolutions(model, add_batch), state.average)

    def _plan_layers(self, model: TracedModel) -> tuple[Layer, ...]:
        return plan_layers(model, self.blocks, self.max_factor_size, self.strict, self.sharing)

    def _find_layers(
        self, params: PyTree, inputs: ModelInputs, shards: BatchShards
    ) -> tuple[Layer, ...]:
        """Finds the layers while tracing, as `update` does, so that no array's value matters."""
        found = []

        def find(params: PyTree, inputs: ModelInputs) -> None:
            found.extend(self._plan_layers(trace_model(self, params, inputs, shards)))

        eqx.filter_make_jaxpr(find)(params, inputs)
        return tuple(found)

    def _settings(self) -> dict[str, Setting]:
        return {"rate": self.rate, "momentum": self.momentum, "damping": self.damping}

    def _may_be_zero(self, name: str) -> bool:
        """Whether a setting may be zero. The damping may if L2 keeps the blocks invertible."""
        return name != "damping" or self.l2 > 0


def _with_fast_convolutions(
    model: TracedModel, run_model: Callable[[], PyTree]
) -> Callable[[], PyTree]:
    """Wraps `run_model` so that its convolutions stay fast within a `cond` on a CPU."""
    name = "conv_general_dilated"
    return adapt_to_cpu(run_model, only=name) if model.has_primitive(name) else run_model
