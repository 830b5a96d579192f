"""SGD and momentum, with meta-learned hyperparameters."""

from typing import Any, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from lopt import features
from lopt.optimizers.base import AbstractOptimizer
from lopt.optimizers.learned.hyperparameters import as_log, as_logit


@final
class LearnableSGD(AbstractOptimizer):
    """The update is -rate * g - weight_decay * p.

    **Arguments:**

    - `rate`: The initial learning rate.
    - `weight_decay`: Its initial value, which is not multiplied by the rate. `None` leaves it out.
    """

    log_rate: Float[Array, ""]
    log_weight_decay: Float[Array, ""] | None

    def __init__(
        self,
        rate: float | Float[Array, ""] = 0.01,
        weight_decay: float | Float[Array, ""] | None = None,
    ):
        self.log_rate = as_log("rate", rate)
        self.log_weight_decay = (
            None if weight_decay is None else as_log("weight_decay", weight_decay)
        )

    @property
    def rate(self) -> Float[Array, "*batch"]:
        """The learning rate."""
        return jnp.exp(self.log_rate)

    @property
    def weight_decay(self) -> Float[Array, "*batch"] | None:
        """The weight decay, if there is one."""
        return None if self.log_weight_decay is None else jnp.exp(self.log_weight_decay)

    def init(self, params: PyTree, **extra: Any) -> None:
        return None

    def update(
        self, grads: PyTree, state: None, params: PyTree, **extra: Any
    ) -> tuple[PyTree, None]:
        return sgd_updates(grads, params, self.rate, self.weight_decay), None


@final
class LearnableMomentum(AbstractOptimizer):
    """Heavy-ball momentum, as in `optax.sgd`: m <- momentum * m + g, and the update is -rate * m.

    **Arguments:**

    - `rate`: The initial learning rate.
    - `momentum`: The initial decay, between 0 and 1.
    """

    log_rate: Float[Array, ""]
    logit_momentum: Float[Array, ""]

    def __init__(
        self, rate: float | Float[Array, ""] = 0.01, momentum: float | Float[Array, ""] = 0.9
    ):
        self.log_rate = as_log("rate", rate)
        self.logit_momentum = as_logit("momentum", momentum)

    @property
    def rate(self) -> Float[Array, "*batch"]:
        """The learning rate."""
        return jnp.exp(self.log_rate)

    @property
    def momentum(self) -> Float[Array, "*batch"]:
        """The velocity's decay."""
        return jax.nn.sigmoid(self.logit_momentum)

    def init(self, params: PyTree, **extra: Any) -> list[Array]:
        return features.init_tensors(jnp.zeros_like, params)

    def update(
        self, grads: PyTree, state: list[Array], params: PyTree, **extra: Any
    ) -> tuple[PyTree, list[Array]]:
        rate, momentum = self.rate, self.momentum

        def rule(grad: Array, velocity: Array, param: Array) -> tuple[Array, Array]:
            velocity = momentum * velocity + grad
            return -rate * velocity, velocity

        return features.update_tensors(rule, grads, state, params)


def sgd_updates(
    grads: PyTree, params: PyTree, rate: Array, weight_decay: Array | None = None
) -> PyTree:
    """-rate * g - weight_decay * p for every tensor."""
    stacks = [-rate * grad for grad in features.stack(grads, params)]
    if weight_decay is not None:
        pairs = zip(stacks, features.stack(params, params), strict=True)
        stacks = [update - weight_decay * param for update, param in pairs]
    return features.unstack(stacks, grads, params)
