"""The per-parameter MLP optimizer with Adafactor's features."""

from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from lopt import features
from lopt.optimizers.base import AbstractOptimizer
from lopt.optimizers.learned.hyperparameters import Scalar
from lopt.optimizers.learned.mlp import MLPState, make_head, make_mlp, scale_fields

_DECAYS = (0.9, 0.99, 0.999)


class _Averages(eqx.Module):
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
    - `step_scale`, `exp_scale`: The scales of the two outputs.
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
        step_scale: Scalar = 1e-3,
        exp_scale: Scalar = 1e-3,
        *,
        key: PRNGKeyArray,
    ):
        self.mlp = make_mlp(39, width, depth, key)
        self.momenta = features.Momenta(_DECAYS, learned=True)
        self.second_moment = features.Momenta((0.999,), learned=True)
        self.factored = features.FactoredMoments(_DECAYS, learned=True)
        self.width, self.depth = width, depth
        self.step_scale, self.exp_scale, self.array_settings = scale_fields(step_scale, exp_scale)

    def init(self, params: PyTree, **extra: Any) -> MLPState:
        def rule(param: Array) -> _Averages:
            return _Averages(
                self.momenta.init(param), self.second_moment.init(param), self.factored.init(param)
            )

        return MLPState(jnp.zeros((), jnp.int32), features.init_tensors(rule, params))

    def update(
        self, grads: PyTree, state: MLPState, params: PyTree, **extra: Any
    ) -> tuple[PyTree, MLPState]:
        time = features.time_features(state.step)
        head = make_head(self)

        def rule(grad: Array, averages: _Averages, param: Array) -> tuple[Array, _Averages]:
            momenta = self.momenta.update(averages.momenta, grad)
            second_moment = self.second_moment.update(averages.second_moment, jnp.square(grad))
            factored = self.factored.update(averages.factored, grad)
            factors = self.factored.preconditioner(factored)
            inputs = [grad, param, momenta, second_moment, *factored, *factors]
            update = features.per_parameter(self.mlp, _features, inputs, context=time, head=head)
            return update, _Averages(momenta, second_moment, factored)

        updates, tensors = features.update_tensors(rule, grads, state.tensors, params)
        return updates, MLPState(state.step + 1, tensors)


def _features(
    grad: Array,
    param: Array,
    momenta: Array,
    second_moment: Array,
    rows: Array,
    columns: Array,
    row_factor: Array,
    column_factor: Array,
) -> list[Array]:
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
