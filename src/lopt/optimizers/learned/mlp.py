"""Learned optimizers in which one small MLP computes the update of every parameter.

The MLP reads features of one parameter, such as its gradient and momenta. Each feature is
normalised over its tensor, so that one set of weights suits tensors of any size and scale. The two
outputs are a direction o0 and a log magnitude o1, which lets the update span orders of magnitude.

`MLPOptimizer` and `AdafactorMLPOptimizer` differ only in their features, which are in the order of
google/learned_optimization's. The functions at the end make the network and read its outputs, for
these two and for `HierarchicalOptimizer`.
"""

from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from lopt import features
from lopt._internal.cache import compilation_cache
from lopt._internal.checks import check_count, check_depth
from lopt.optimizers.optimizer import (
    AbstractOptimizer,
    ScalarSetting,
    array_settings,
    read_setting,
    static_setting,
)
from lopt.parallel.rewriting import adapt_to_cpu

_MOMENTA = features.Momenta((0.1, 0.5, 0.9, 0.99, 0.999, 0.9999))
_ADAFACTOR_DECAYS = (0.9, 0.99, 0.999)
# Drawing all the weights in one program compiles in a third of the time of a program for each.
_draw_mlp = eqx.filter_jit(adapt_to_cpu(eqx.nn.MLP))


class MLPState(eqx.Module):
    """The number of updates made, and each tensor's moving averages."""

    step: Int[Array, ""]
    tensors: list[PyTree]


@final
class MLPOptimizer(AbstractOptimizer):
    """One small MLP computes the update of every parameter.

    Its 19 inputs are the gradient, the parameter and six momenta, each normalised over its tensor,
    and the time features. Its outputs give the update -step_scale * o0 * exp(exp_scale * o1). See
    Metz et al. 2019, "Understanding and correcting pathologies in the training of learned
    optimizers".

    ```python
    optimizer = lopt.MLPOptimizer(width=16, key=jr.key(0))
    params = grads = {"weight": jnp.ones((3, 4))}
    updates, state = optimizer.update(grads, optimizer.init(params), params)
    ```

    **Arguments:**

    - `width`, `depth`: The size and number of hidden layers.
    - `step_scale`, `exp_scale`: The constants in the update above. Small ones keep the first
        updates of an untrained network small.
    - `key`: Draws the initial weights.
    """

    mlp: eqx.nn.MLP
    width: int = eqx.field(static=True)
    depth: int = eqx.field(static=True)
    step_scale: float | None = eqx.field(static=True)
    exp_scale: float | None = eqx.field(static=True)
    array_settings: dict[str, Float[Array, ""]]

    def __init__(
        self,
        width: int = 32,
        depth: int = 2,
        step_scale: ScalarSetting = 0.01,
        exp_scale: ScalarSetting = 0.01,
        *,
        key: PRNGKeyArray,
    ):
        self.mlp = make_mlp(19, width, depth, key)
        self.width, self.depth = width, depth
        self.step_scale, self.exp_scale, self.array_settings = scale_fields(step_scale, exp_scale)

    def init(self, params: PyTree) -> MLPState:
        return MLPState(jnp.zeros((), jnp.int32), features.init_tensors(_MOMENTA.init, params))

    def update(self, grads: PyTree, state: MLPState, params: PyTree) -> tuple[PyTree, MLPState]:
        context = features.time_features(state.step)
        head = make_head(self)

        def rule(grad: Array, momenta: Array, param: Array) -> tuple[Array, Array]:
            momenta = _MOMENTA.update(momenta, grad)
            update = features.per_parameter(
                self.mlp, lambda *inputs: inputs, [grad, param, momenta], context=context, head=head
            )
            return update, momenta

        updates, tensors = features.update_tensors(rule, grads, state.tensors, params)
        return updates, MLPState(state.step + 1, tensors)

    def state_by_path(self, state: MLPState, params: PyTree) -> dict[str, PyTree]:
        return features.by_path(state.tensors, params)


class _Averages(eqx.Module):
    """What `AdafactorMLPOptimizer` keeps for one tensor."""

    momenta: Array
    second_moment: Array
    factored: tuple[Array, Array]


@final
class AdafactorMLPOptimizer(AbstractOptimizer):
    """A very small MLP computes the update of every parameter from preconditioned features.

    It keeps three momenta, one second moment and three factored second moments, whose seven decays
    are meta-learned. Its 39 inputs are 28 features of these, each normalised over its tensor, and
    the time features. Its outputs give the update -step_scale * o0 * exp(exp_scale * o1). See
    Metz et al. 2022, "Practical tradeoffs between memory, compute, and performance in learned
    optimizers".

    **Arguments:**

    - `width`, `depth`: The size and number of hidden layers.
    - `step_scale`, `exp_scale`: The constants in the update above. Small ones keep the first
        updates of an untrained network small.
    - `key`: Draws the initial weights.
    """

    mlp: eqx.nn.MLP
    momenta: features.Momenta
    second_moment: features.Momenta
    factored: features.FactoredMoments
    width: int = eqx.field(static=True)
    depth: int = eqx.field(static=True)
    step_scale: float | None = eqx.field(static=True)
    exp_scale: float | None = eqx.field(static=True)
    array_settings: dict[str, Float[Array, ""]]

    def __init__(
        self,
        width: int = 4,
        depth: int = 2,
        step_scale: ScalarSetting = 0.01,
        exp_scale: ScalarSetting = 0.01,
        *,
        key: PRNGKeyArray,
    ):
        self.mlp = make_mlp(39, width, depth, key)
        self.momenta = features.Momenta(_ADAFACTOR_DECAYS, learned=True)
        self.second_moment = features.Momenta((0.999,), learned=True)
        self.factored = features.FactoredMoments(_ADAFACTOR_DECAYS, learned=True)
        self.width, self.depth = width, depth
        self.step_scale, self.exp_scale, self.array_settings = scale_fields(step_scale, exp_scale)

    def init(self, params: PyTree) -> MLPState:
        def rule(param: Array) -> _Averages:
            return _Averages(
                self.momenta.init(param), self.second_moment.init(param), self.factored.init(param)
            )

        return MLPState(jnp.zeros((), jnp.int32), features.init_tensors(rule, params))

    def update(self, grads: PyTree, state: MLPState, params: PyTree) -> tuple[PyTree, MLPState]:
        context = features.time_features(state.step)
        head = make_head(self)

        def rule(grad: Array, averages: _Averages, param: Array) -> tuple[Array, _Averages]:
            momenta = self.momenta.update(averages.momenta, grad)
            second_moment = self.second_moment.update(averages.second_moment, jnp.square(grad))
            factored = self.factored.update(averages.factored, grad)
            factors = self.factored.preconditioner(factored)
            inputs = [grad, param, momenta, second_moment, *factored, *factors]
            update = features.per_parameter(
                self.mlp, _adafactor_features, inputs, context=context, head=head
            )
            return update, _Averages(momenta, second_moment, factored)

        updates, tensors = features.update_tensors(rule, grads, state.tensors, params)
        return updates, MLPState(state.step + 1, tensors)

    def state_by_path(self, state: MLPState, params: PyTree) -> dict[str, PyTree]:
        return features.by_path(state.tensors, params)


def _adafactor_features(
    grad: Array,
    param: Array,
    momenta: Array,
    second_moment: Array,
    rows: Array,
    columns: Array,
    row_factor: Array,
    column_factor: Array,
) -> list[Array]:
    """The 28 features, in the order that saved weights depend on.

    An entry of the list that has an axis of decays holds one feature for each decay.
    """
    inverse_rms = lax.rsqrt(second_moment + 1e-6)
    preconditioner = row_factor * column_factor
    return [
        grad,
        param,
        momenta,
        second_moment,
        momenta * inverse_rms,
        inverse_rms,
        grad[None] * preconditioner,
        rows,
        columns,
        lax.rsqrt(rows + 1e-8),
        lax.rsqrt(columns + 1e-8),
        momenta * (preconditioner if grad.ndim >= 2 else lax.rsqrt(rows + 1e-6)),
    ]


def make_mlp(in_size: int, width: int, depth: int, key: PRNGKeyArray) -> eqx.nn.MLP:
    """A ReLU network with the two outputs that `make_head` reads."""
    check_count("width", width)
    check_depth(depth, minimum=0)
    with compilation_cache():
        return _draw_mlp(in_size, 2, width, depth, dtype=jnp.float32, key=key)


def make_head(optimizer: AbstractOptimizer) -> Callable[[Array], Array]:
    """Makes the function that turns the MLP's direction and log magnitude into an update.

    `optimizer` must have the settings `step_scale` and `exp_scale`.
    """
    step_scale = read_setting(optimizer, "step_scale")
    exp_scale = read_setting(optimizer, "exp_scale")
    return lambda outputs: -step_scale * outputs[0] * jnp.exp(exp_scale * outputs[1])


def scale_fields(
    step_scale: ScalarSetting, exp_scale: ScalarSetting
) -> tuple[Any, Any, dict[str, Array]]:
    """Checks the scales, and returns the fields `step_scale`, `exp_scale` and `array_settings`."""
    return (
        static_setting("step_scale", step_scale),
        static_setting("exp_scale", exp_scale, or_zero=True),
        array_settings(step_scale=step_scale, exp_scale=exp_scale),
    )
