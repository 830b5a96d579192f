"""The moving averages, the thirty features and the small MLP that Celo2, Celo and VeLO share."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from lopt import features

NUM_FEATURES = 30
_MOMENTA = features.Momenta((0.9, 0.99, 0.999))
_FACTORED = features.FactoredMoments((0.9, 0.99, 0.999))


class Averages(NamedTuple):
    """The moving averages of one tensor's gradient and of its square."""

    momenta: Array
    second_moment: Array
    factored: tuple[Array, Array]


class UpdateRule(NamedTuple):
    """The per-parameter rule, with the constants in which Celo2 differs from Celo and VeLO.

    - `decay`, `epsilon`: The second moment's decay, and what is added to it under its root.
    - `norm_epsilon`: What is added to a feature's mean square when it is normalised.
    - `by_matrix`: Whether features are normalised over the last two axes, and not over all.
    """

    decay: float
    epsilon: float
    norm_epsilon: float
    by_matrix: bool

    def init(self, param: Array) -> Averages:
        second_moment = features.Momenta((self.decay,)).init(param)
        return Averages(_MOMENTA.init(param), second_moment, _FACTORED.init(param))

    def apply(
        self,
        mlp: eqx.nn.MLP,
        head: Callable[[Array], Array],
        grad: Array,
        past: Averages,
        param: Array,
    ) -> tuple[Array, Averages]:
        """Runs the MLP on every parameter of one tensor.

        Returns `head` of the MLP's outputs, in the tensor's shape, and the next averages.
        """
        grad = jnp.clip(zero_overflowing(grad), -1000, 1000)
        averages = Averages(
            _MOMENTA.update(past.momenta, grad),
            features.Momenta((self.decay,)).update(past.second_moment, jnp.square(grad)),
            _FACTORED.update(past.factored, grad),
        )
        factors = _FACTORED.preconditioner(averages.factored)
        blocks = [averages.momenta, averages.second_moment, *averages.factored, *factors]

        def run(grad: Array, param: Array, blocks: list[Array]) -> Array:
            if self.by_matrix and grad.ndim > 2:
                # Map over the tensor's first axis, which in `blocks` follows that of the decays.
                blocks = [jnp.broadcast_to(x, (len(x), len(grad), *x.shape[2:])) for x in blocks]
                return jax.vmap(run, (0, 0, 1))(grad, param, blocks)
            return features.per_parameter(
                mlp,
                functools.partial(_compute_features, self.epsilon),
                [grad, param, *blocks],
                context=jnp.zeros(0, jnp.float32),
                head=head,
                epsilon=self.norm_epsilon,
            )

        return run(grad, param, blocks), averages


def zero_overflowing(grad: Array) -> Array:
    """Zeroes the entries whose squares are not finite, which would spoil an average for good."""
    return jnp.where(jnp.abs(grad) < 1e18, grad, 0)


def make_mlp(out_size: int, width: int, key: PRNGKeyArray) -> eqx.nn.MLP:
    """The authors' networks have three outputs, of which only the first `out_size` are used."""
    return eqx.nn.MLP(NUM_FEATURES, out_size, width, 2, dtype=jnp.float32, key=key)


def _compute_features(
    epsilon: float,
    grad: Array,
    param: Array,
    momenta: Array,
    second_moment: Array,
    rows: Array,
    columns: Array,
    row_factor: Array,
    column_factor: Array,
) -> list[Array]:
    """The 30 features, in the order that the authors' weights expect.

    An entry of the list that has an axis of decays holds one feature for each decay.
    """
    inverse_rms = lax.rsqrt(second_moment + epsilon)
    preconditioner = row_factor * column_factor
    return [
        grad,
        jnp.clip(grad, -0.1, 0.1),
        param,
        momenta,
        second_moment,
        momenta * inverse_rms,
        inverse_rms,
        grad[None] * preconditioner,
        grad[None] * inverse_rms,
        rows,
        columns,
        lax.rsqrt(rows + 1e-8),
        lax.rsqrt(columns + 1e-8),
        momenta * (preconditioner if grad.ndim >= 2 else lax.rsqrt(rows)),
    ]
