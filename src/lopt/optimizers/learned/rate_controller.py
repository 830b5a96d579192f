"""SGD with a learning rate that a recurrent network sets."""

from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from lopt import features
from lopt.features.losses import scalar_loss
from lopt.optimizers.base import AbstractOptimizer, require
from lopt.optimizers.learned.hyperparameters import Scalar, array_settings, setting, static_setting
from lopt.optimizers.learned.sgd import sgd_updates


class RateControllerState(eqx.Module):
    """The LSTM's memory, and the rate of the last update."""

    memory: Float[Array, "2 width"]
    rate: Float[Array, ""]


@final
class RateController(AbstractOptimizer):
    """An LSTM reads the loss at each step, and multiplies SGD's `rate` by exp(its output).

    It reads the loss through asinh, which keeps a large one from saturating the gates, and reads a
    non-finite loss as zero. `update` needs `loss`. The rate is reported as the metric `rate`.

    **Arguments:**

    - `width`: The number of units.
    - `rate`: The rate before meta-training, nearly.
    - `key`: Draws the initial weights.
    """

    lstm: features.LSTM
    width: int = eqx.field(static=True)
    rate: float | None = eqx.field(static=True)
    array_settings: dict[str, Float[Array, ""]]

    def __init__(self, width: int = 128, rate: Scalar = 0.01, *, key: PRNGKeyArray):
        self.lstm = features.LSTM(1, 1, width, readout_scale=0.1, key=key)
        self.width, self.rate = width, static_setting("rate", rate)
        self.array_settings = array_settings(rate=rate)

    def init(self, params: PyTree, **extra: Any) -> RateControllerState:
        return RateControllerState(self.lstm.init(), jnp.array(setting(self, "rate"), jnp.float32))

    def update(
        self, grads: PyTree, state: RateControllerState, params: PyTree, **extra: Any
    ) -> tuple[PyTree, RateControllerState]:
        loss = scalar_loss(require(self, extra, "loss"))
        reading = jnp.arcsinh(jnp.where(jnp.isfinite(loss), loss, 0))
        output, memory = self.lstm.update(state.memory, reading[None])
        rate = setting(self, "rate") * jnp.exp(output[0])
        return sgd_updates(grads, params, rate), RateControllerState(memory, rate)

    def metrics(self, state: RateControllerState) -> dict[str, Array]:
        return {"rate": state.rate}
