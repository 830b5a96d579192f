"""SOAP as an optax transformation, with nothing learned."""

from collections.abc import Mapping
from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int, PyTree

from lopt._internal.checks import check_count
from lopt.features.matrix_stacks import init_stacks, on_automatic_axes, update_stacks
from lopt.features.tensor_layout import TensorLayout, check_axes
from lopt.optimizers.optax_bridge import to_optax
from lopt.optimizers.optimizer import AbstractOptimizer, ScalarSetting, check_decay
from lopt.optimizers.soap import eigenbases
from lopt.optimizers.soap.eigenbases import Matrix, Moments


def soap(
    learning_rate: optax.ScalarOrSchedule,
    b1: ScalarSetting = 0.9,
    b2: ScalarSetting = 0.98,
    eps: ScalarSetting = 1e-8,
    weight_decay: ScalarSetting = 0.0,
    mask: Any = None,
    *,
    refresh_every: int | None = None,
    max_side: int | None = None,
    axes: Mapping[str, str] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """SOAP (Vyas et al. 2024, arXiv 2409.11321): Adam in the eigenbases of each matrix's gradient.

    The bases are those of the KL form (Lin et al. 2025, arXiv 2509.03378). A vector gets plain
    Adam. A matrix of m by n keeps 2 (m n + m² + n²) numbers.

    ```python
    optimizer = lopt.soap(optax.cosine_decay_schedule(3e-3, 1000))
    params = grads = {"weight": jnp.ones((3, 4))}
    updates, state = optimizer.update(grads, optimizer.init(params), params)
    ```

    **Arguments:**

    - `learning_rate`, `b1`, `b2`, `eps`, `weight_decay`, `mask`: As for `optax.adamw`. `b2` is also
        the decay of the covariances.
    - `refresh_every`: How many steps pass between the QR decompositions that renew the bases.
        By default, 10.
    - `max_side`: A longer side of a matrix is not rotated. By default, 1,024.
    - `axes`: Which axes of a leaf are rows and columns, as for `AutoSoap`.

    **Returns:**

    An optax transformation, whose `update` needs `params`.
    """
    check_decay("b1", b1)
    check_decay("b2", b2)
    # `optax.inject_hyperparams` would turn a default that is a number into an array.
    refresh_every = 10 if refresh_every is None else refresh_every
    max_side = 1024 if max_side is None else max_side
    check_count("refresh_every", refresh_every)
    check_count("max_side", max_side, 0)
    direction = _SoapDirection(b1, b2, eps, refresh_every, max_side, check_axes(axes))
    return optax.chain(
        to_optax(direction),
        optax.add_decayed_weights(weight_decay, mask),
        optax.scale_by_learning_rate(learning_rate),
    )


class SoapState(eqx.Module):
    """The number of updates made, and the moments of each stack of matrices."""

    step: Int[Array, ""]
    stacks: list[Moments]


@final
class _SoapDirection(AbstractOptimizer):
    """SOAP without its rate and weight decay, as `optax.scale_by_adam` is Adam without its rate."""

    b1: ScalarSetting
    b2: ScalarSetting
    eps: ScalarSetting
    refresh_every: int
    max_side: int
    axes: tuple[tuple[str, str], ...]

    def init(self, params: PyTree) -> SoapState:
        def init_matrix(layout: TensorLayout) -> Moments:
            _, rows, columns = layout.stack_shape
            is_rotated = rows <= self.max_side, columns <= self.max_side
            return eigenbases.init_moments((rows, columns), is_rotated)

        step = jnp.zeros((), jnp.int32)
        return SoapState(step, init_stacks(init_matrix, params, dict(self.axes)))

    @on_automatic_axes
    def update(self, grads: PyTree, state: SoapState, params: PyTree) -> tuple[PyTree, SoapState]:
        b1, b2, eps = (jnp.asarray(x, jnp.float32) for x in (self.b1, self.b2, self.eps))
        count = state.step.astype(jnp.float32) + 1

        def update_matrix(
            _layout: Any, past: Moments, _mean_square: Any, grad: Matrix
        ) -> tuple[Matrix, Moments]:
            rotated = eigenbases.rotate(past, grad)
            moments = past._replace(mean=b1 * past.mean + (1 - b1) * rotated)
            moments = eigenbases.update_second_moments(moments, rotated, b2, 1 - b2)
            assert moments.squares is not None
            root = jnp.sqrt(moments.squares / (1 - b2**count))
            direction = moments.mean / (1 - b1**count) / (root + eps)
            moments = eigenbases.refresh_if_due(moments, state.step, self.refresh_every)
            return eigenbases.rotate_back(past, direction), moments

        updates, stacks = update_stacks(
            update_matrix, state.stacks, grads, params, axes=dict(self.axes)
        )
        return updates, SoapState(state.step + 1, stacks)
