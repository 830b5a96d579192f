"""Tasks that need no data. The model of each is a bare vector.

They are cheap and their minima are known, so they suit tests and first experiments. `Quadratics`
varies conditioning and gradient noise separately, and `Rosenbrock` has curvature that changes along
the way.
"""

from typing import final

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Float, PRNGKeyArray

from lopt._internal.checks import check_count
from lopt.parallel import backend
from lopt.tasks.families import NumberOrRange, as_range, log_uniform
from lopt.tasks.task import AbstractTask, AbstractTaskFamily


@final
class Quadratic(AbstractTask):
    """One draw from `Quadratics`. `matrix` and `noise` are `None` when they are not in use."""

    target: Float[Array, " dim"]
    matrix: Float[Array, "dim dim"] | None
    noise: Float[Array, ""] | None

    def init(self, key: PRNGKeyArray) -> Float[Array, " dim"]:
        return jr.normal(key, self.target.shape, self.target.dtype)

    def batch(self, key: PRNGKeyArray, split: str) -> Float[Array, " dim"] | None:
        if self.noise is None or split != "train":
            return None
        return self.noise * jr.normal(key, self.target.shape, self.target.dtype)

    def loss(
        self, model: Float[Array, " dim"], batch: Float[Array, " dim"] | None, key: PRNGKeyArray
    ) -> Float[Array, ""]:
        error = model - (self.target if batch is None else self.target + batch)
        if self.matrix is not None:
            # An accelerator's usual rounding would swamp the directions of least curvature.
            error = jnp.matmul(self.matrix, error, precision="highest")
        return jnp.sum(error**2)


@final
class Quadratics(AbstractTaskFamily):
    """The squared distance to a random target: |A (x - target - ε)|².

    The target and the starting point are standard normal. By default A is the identity and ε is 0.

    ```python
    family = lopt.tasks.Quadratics(20, condition=(1, 1000), noise=0.1)
    task = family.sample(jr.key(0))
    ```

    **Arguments:**

    - `dim`: The number of parameters.
    - `condition`: The Hessian's condition number, or a range `(low, high)` to draw it from,
        log-uniformly. The eigenvalues of AᵀA fall geometrically from 1, along random axes.
    - `noise`: The standard deviation of ε, or a range likewise. Each training batch draws a new ε;
        the other splits have none.
    """

    dim: int = eqx.field(static=True)
    condition: tuple[float, float] = eqx.field(static=True)
    noise: tuple[float, float] | float = eqx.field(static=True)

    def __init__(
        self, dim: int = 10, *, condition: NumberOrRange = 1.0, noise: NumberOrRange = 0.0
    ):
        check_count("dim", dim)
        self.dim = dim
        self.condition = as_range("condition", condition)
        self.noise = 0.0 if noise == 0 else as_range("noise", noise)
        if self.condition[0] < 1:
            raise ValueError(f"`condition` must be at least 1, got {condition!r}.")
        if dim == 1 and self.condition[1] > 1:
            raise ValueError(f"`condition` must be 1 when `dim` is 1, got {condition!r}.")

    def sample(self, key: PRNGKeyArray) -> Quadratic:
        target_key, condition_key, axes_key, noise_key = jr.split(key, 4)
        matrix = noise = None
        if self.condition[1] > 1:
            condition = log_uniform(condition_key, self.condition)
            singular_values = condition ** jnp.linspace(0, -0.5, self.dim)
            axes = backend.unbatched(lambda key: jr.orthogonal(key, self.dim))(axes_key)
            matrix = singular_values[:, None] * axes
        if isinstance(self.noise, tuple):
            noise = log_uniform(noise_key, self.noise)
        return Quadratic(jr.normal(target_key, (self.dim,)), matrix, noise)


@final
class Rosenbrock(AbstractTask):
    """Rosenbrock's curved valley, Σ 100 (xᵢ₊₁ - xᵢ²)² + (1 - xᵢ)², from a start in [-2, 2].

    The minimum is 0, where every coordinate is 1. `normalise` is log(1 + loss).

    **Arguments:**

    - `dim`: The number of parameters, at least 2.
    """

    dim: int = eqx.field(static=True, default=2)

    def __check_init__(self) -> None:
        check_count("dim", self.dim, minimum=2)

    def init(self, key: PRNGKeyArray) -> Float[Array, " dim"]:
        return jr.uniform(key, (self.dim,), minval=-2, maxval=2)

    def loss(self, model: Float[Array, " dim"], batch: None, key: PRNGKeyArray) -> Float[Array, ""]:
        return jnp.sum(100 * (model[1:] - model[:-1] ** 2) ** 2 + (1 - model[:-1]) ** 2)

    def normalise(self, loss: Float[Array, ""]) -> Float[Array, ""]:
        return jnp.log1p(loss)
