"""A recurrent network for each parameter."""

from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from lopt import features
from lopt.checks import check_count
from lopt.optimizers.base import AbstractOptimizer
from lopt.optimizers.learned.hyperparameters import Scalar, array_settings, setting, static_setting


@final
class CoordinateRNN(AbstractOptimizer):
    """One GRU, run on every parameter, reads (log(1 + |g|), sign g) and gives the update.

    The update is `step_scale` times a linear read-out that starts at zero, so before meta-training
    nothing moves. Each parameter keeps `width` numbers of state. See Andrychowicz et al. 2016,
    "Learning to learn by gradient descent by gradient descent".

    **Arguments:**

    - `width`: The number of units.
    - `step_scale`: The scale of the read-out.
    - `key`: Draws the initial weights.
    """

    cell: eqx.nn.GRUCell
    readout: Float[Array, " width"]
    width: int = eqx.field(static=True)
    step_scale: float | None = eqx.field(static=True)
    array_settings: dict[str, Float[Array, ""]]

    def __init__(self, width: int = 16, step_scale: Scalar = 1e-3, *, key: PRNGKeyArray):
        check_count("width", width)
        self.cell = eqx.nn.GRUCell(2, width, dtype=jnp.float32, key=key)
        self.readout = jnp.zeros(width, jnp.float32)
        self.width, self.step_scale = width, static_setting("step_scale", step_scale)
        self.array_settings = array_settings(step_scale=step_scale)

    def init(self, params: PyTree, **extra: Any) -> list[Array]:
        return features.init_tensors(lambda p: jnp.zeros((self.width, p.size), p.dtype), params)

    def update(
        self, grads: PyTree, state: list[Array], params: PyTree, **extra: Any
    ) -> tuple[PyTree, list[Array]]:
        def rule(grad: Array, hidden: Array, param: Array) -> tuple[Array, Array]:
            # Parameters go on the last axis, where the processor's vectors run.
            inputs = jnp.stack([jnp.log1p(jnp.abs(grad)), jnp.sign(grad)]).reshape(2, -1)
            hidden = jax.vmap(self.cell, in_axes=1, out_axes=1)(inputs, hidden)
            return setting(self, "step_scale") * (self.readout @ hidden).reshape(grad.shape), hidden

        return features.update_tensors(rule, grads, state, params)
