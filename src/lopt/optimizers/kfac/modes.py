"""The cotangents v on a model's outputs whose outer products estimate the loss's curvature."""

import math
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import jax.random as jr
import optax
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from lopt.likelihoods import AbstractLikelihood
from lopt.optimizers.kfac.devices import Shards

MODES = (
    "fisher_gradients",
    "fisher_empirical",
    "fisher_exact",
    "fisher_curvature_prop",
    "ggn_exact",
    "ggn_curvature_prop",
)


def root(mode: str, likelihood: AbstractLikelihood) -> Callable[[PyTree], PyTree]:
    """Multiplication by S, where S Sᵀ is the curvature in the outputs that `mode` stands for."""
    return likelihood.ggn_root if mode.startswith("ggn") else likelihood.fisher_root


def count_passes(mode: str, outputs: list[PyTree]) -> int:
    """The exact modes make a pass for each number that the model outputs for one example."""
    return sum(math.prod(z.shape[1:]) for z in jax.tree.leaves(outputs)) if "exact" in mode else 1


def cotangents(
    mode: str,
    likelihoods: tuple[AbstractLikelihood, ...],
    index: Int[Array, ""],
    key: PRNGKeyArray,
    shards: Shards,
) -> list[PyTree]:
    """Each likelihood's v in pass number `index`."""
    outputs = [likelihood.outputs() for likelihood in likelihoods]
    if mode == "fisher_gradients":
        keys = jr.split(shards.own_key(key), len(likelihoods))
        return [each.sample_gradient(key) for each, key in zip(likelihoods, keys, strict=True)]
    if mode.endswith("curvature_prop"):
        signs = cast(list, optax.tree.random_like(shards.own_key(key), outputs, jr.rademacher))
        return [root(mode, each)(noise) for each, noise in zip(likelihoods, signs, strict=True)]
    if mode == "fisher_empirical":
        v = [_gradient(likelihood) for likelihood in likelihoods]
    else:
        basis = _basis_vector(outputs, index)
        v = [root(mode, each)(noise) for each, noise in zip(likelihoods, basis, strict=True)]
    # Without a sign of its own for each example, the square of their sum would be biased.
    return jax.tree.map(lambda v: v * shards.signs(jr.fold_in(key, index), v), v)


def _gradient(likelihood: AbstractLikelihood) -> PyTree:
    return jax.grad(lambda outputs: likelihood.losses(outputs).sum())(likelihood.outputs())


def _basis_vector(outputs: list[PyTree], index: Int[Array, ""]) -> list[PyTree]:
    """For every example, a one at place `index` among all its outputs."""
    arrays, structure = jax.tree.flatten(outputs)
    basis = []
    for z in arrays:
        size = math.prod(z.shape[1:])
        one_hot = jax.nn.one_hot(index, size, dtype=z.dtype).reshape(z.shape[1:])
        basis.append(jnp.broadcast_to(one_hot, z.shape))
        index -= size
    return jax.tree.unflatten(structure, basis)
