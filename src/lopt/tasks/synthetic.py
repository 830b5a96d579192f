"""Tasks that need no data."""

from typing import final

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Float, PRNGKeyArray

from lopt.checks import check_count
from lopt.tasks.base import AbstractTask, AbstractTaskFamily


@final
class Quadratic(AbstractTask):
    """One draw from `Quadratics`."""

    target: Float[Array, " dim"]

    def init(self, key: PRNGKeyArray) -> Float[Array, " dim"]:
        return jr.normal(key, self.target.shape, self.target.dtype)

    def loss(self, model: Float[Array, " dim"], batch: None, key: PRNGKeyArray) -> Float[Array, ""]:
        return jnp.sum((model - self.target) ** 2)


@final
class Quadratics(AbstractTaskFamily):
    """The squared distance to a random target."""

    dim: int = eqx.field(static=True, default=10)

    def __check_init__(self) -> None:
        check_count("dim", self.dim)

    def sample(self, key: PRNGKeyArray) -> Quadratic:
        return Quadratic(jr.normal(key, (self.dim,)))
