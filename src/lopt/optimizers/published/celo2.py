"""Celo2 (Moudgil et al. 2026, arXiv 2602.19142)."""

from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from lopt import features
from lopt._internal.checks import check_count, check_positive
from lopt.optimizers.optimizer import (
    AbstractOptimizer,
    ScalarSetting,
    array_settings,
    read_setting,
    static_setting,
)
from lopt.optimizers.published.haiku_layout import HaikuLayout
from lopt.optimizers.published.update_rule import Averages, UpdateRule, make_mlp, zero_overflowing

_RULE = UpdateRule(decay=0.95, epsilon=1e-8, norm_epsilon=1e-9, by_matrix=True)
_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315


class Celo2State(eqx.Module):
    """The moving averages of each matrix, and Adam's two moments of each vector or embedding."""

    matrices: list[PyTree]
    vectors: list[PyTree]


@final
class Celo2(AbstractOptimizer):
    """An MLP proposes each matrix's update, which is orthogonalised and scaled to an RMS of `rate`.

    Vectors and embeddings follow Adam, with decays 0.9 and 0.95 and no bias correction.

    Any array with `embed` in its path counts as an embedding. The authors meta-trained with an
    `adam_scale` of 20; try 1 as well. For a warm-up and a decay, chain `optax.scale_by_schedule`
    after this optimizer.

    **Arguments:**

    - `rate`: The step's size. It is constant, and must be tuned.
    - `weight_decay`: Decoupled, as in AdamW, and applied to every tensor.
    - `adam_scale`: Adam's rate, as a multiple of `rate`.
    - `width`: The size of the MLP's two hidden layers.
    - `key`: Draws the initial weights.
    """

    mlp: eqx.nn.MLP
    rate: float | None = eqx.field(static=True)
    weight_decay: float | None = eqx.field(static=True)
    adam_scale: float | int = eqx.field(static=True)
    width: int = eqx.field(static=True)
    array_settings: dict[str, Float[Array, ""]]

    def __init__(
        self,
        rate: ScalarSetting = 1e-3,
        weight_decay: ScalarSetting = 0.0,
        adam_scale: float | int = 20.0,
        width: int = 8,
        *,
        key: PRNGKeyArray,
    ):
        check_positive("adam_scale", adam_scale)
        check_count("width", width)
        self.mlp = make_mlp(1, width, key)
        self.adam_scale = float(adam_scale)
        self.width = width
        self.rate = static_setting("rate", rate)
        self.weight_decay = static_setting("weight_decay", weight_decay, or_zero=True)
        self.array_settings = array_settings(rate=rate, weight_decay=weight_decay)

    def init(self, params: PyTree) -> Celo2State:
        matrices, vectors = _matrices_and_vectors(HaikuLayout(params), params)
        return Celo2State(
            features.init_tensors(_RULE.init, matrices),
            features.init_tensors(lambda p: (jnp.zeros_like(p), jnp.zeros_like(p)), vectors),
        )

    def update(self, grads: PyTree, state: Celo2State, params: PyTree) -> tuple[PyTree, Celo2State]:
        rate, decay = read_setting(self, "rate"), read_setting(self, "weight_decay")

        def update_matrix(grad: Array, past: Averages, param: Array) -> tuple[Array, Averages]:
            proposal, averages = _RULE.apply(
                self.mlp, lambda outputs: outputs[0], grad, past, param
            )
            step = _orthogonalise(proposal)
            step *= lax.rsqrt(jnp.mean(jnp.square(step), (-2, -1), keepdims=True) + 1e-9)
            return -rate * (step + decay * param), averages

        def update_vector(
            grad: Array, past: tuple[Array, Array], param: Array
        ) -> tuple[Array, PyTree]:
            grad = zero_overflowing(grad)
            mean = 0.9 * past[0] + 0.1 * grad
            square = 0.95 * past[1] + 0.05 * jnp.square(grad)
            step = mean * lax.rsqrt(square + 1e-8)
            return -rate * self.adam_scale * (step + decay * param), (mean, square)

        layout = HaikuLayout(params)
        matrix_grads, vector_grads = _matrices_and_vectors(layout, grads)
        matrices, vectors = _matrices_and_vectors(layout, params)
        matrix_updates, matrix_states = features.update_tensors(
            update_matrix, matrix_grads, state.matrices, matrices
        )
        vector_updates, vector_states = features.update_tensors(
            update_vector, vector_grads, state.vectors, vectors
        )
        updates = layout.updates(eqx.combine(matrix_updates, vector_updates), grads)
        return updates, Celo2State(matrix_states, vector_states)


def _matrices_and_vectors(
    layout: HaikuLayout, tree: PyTree
) -> tuple[list[Array | None], list[Array | None]]:
    """Separates the tensors that the MLP updates from those that Adam does.

    Embeddings go with the vectors. Each list has `None` where the other has a tensor.
    """
    tensors = layout.tensors(tree)
    pairs = zip(tensors, layout.is_embedding, strict=True)
    is_matrix = [tensor.ndim > 1 and not is_embedding for tensor, is_embedding in pairs]
    return eqx.partition(tensors, is_matrix)


def _orthogonalise(matrices: Array) -> Array:
    """Five steps of Muon's Newton-Schulz iteration, on the last two axes."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return _orthogonalise(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS

    def iterate(_: Any, x: Array) -> Array:
        gram = x @ x.mT
        return a * x + (b * gram + c * gram @ gram) @ x

    norms = jnp.sqrt(jnp.sum(jnp.square(matrices), (-2, -1), keepdims=True) + 1e-35)
    return lax.fori_loop(0, 5, iterate, matrices / (norms + 1e-8))
