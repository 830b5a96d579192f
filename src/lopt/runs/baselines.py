"""The hand-designed optimizers that a comparison tunes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
import optax.contrib
from jaxtyping import Array, PyTree

from lopt.optimizers.kfac.optimizer import KFAC
from lopt.optimizers.optax_bridge import AnyOptimizer


class Problem(NamedTuple):
    """What a baseline is told of its run. `l2` is the η of a term (η/2)‖θ‖² in the loss."""

    num_steps: int
    l2: float = 0.0


@dataclass(frozen=True)
class Baseline:
    """An optimizer with one rate to tune.

    **Attributes:**

    - `label`, `description`: Its name in a table, and what a note says of it.
    - `make`: Takes the problem and the rate, which may be traced.
    - `rates`: The grid that the search starts from.
    """

    label: str
    description: str
    make: Callable[[Problem, Any], AnyOptimizer]
    rates: tuple[float, ...]
    needs_predict: bool = False


def _half_decades(lowest: int, highest: int) -> tuple[float, ...]:
    return tuple(10 ** (power / 2) for power in range(2 * lowest, 2 * highest + 1))


def warm_cosine(num_steps: int, rate: Any) -> Callable[[Any], Array]:
    """Rises over the first twentieth, then falls. Neither end wastes a step on a rate of 0."""
    warm_up = max(1, num_steps // 20)

    def schedule(count: Any) -> Array:
        step = jnp.asarray(count).astype(float) + 1
        fall = (1 + jnp.cos(jnp.pi * (step - warm_up) / (num_steps - warm_up + 1))) / 2
        return rate * jnp.where(step < warm_up, step / warm_up, fall)

    return schedule


def _sgd(problem: Problem, rate: Any) -> AnyOptimizer:
    return optax.sgd(rate, momentum=0.9)


def _adam(problem: Problem, rate: Any) -> AnyOptimizer:
    return optax.adam(rate)


def _adamw(problem: Problem, rate: Any) -> AnyOptimizer:
    return optax.adamw(warm_cosine(problem.num_steps, rate), weight_decay=1e-4)


def _muon(problem: Problem, rate: Any) -> AnyOptimizer:
    # Matching Adam's size of update lets one rate serve the matrices and the other parameters.
    muon = optax.contrib.muon(warm_cosine(problem.num_steps, rate), consistent_rms=0.2)

    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        updates, state = muon.update(_flatten(grads), state, _flatten(params))
        updates = jax.tree.unflatten(jax.tree.structure(grads), jax.tree.leaves(updates))
        return jax.tree.map(lambda u, g: u.reshape(g.shape), updates, grads), state

    return optax.GradientTransformation(lambda params: muon.init(_flatten(params)), update)  # pyright: ignore[reportArgumentType]


def _kfac(problem: Problem, rate: Any) -> AnyOptimizer:
    # With no burn-in, it sees no more batches than the others do.
    return KFAC(rate, 0.9, 1e-2, norm_constraint=1e-2, burn_in=0, l2=problem.l2)


def _flatten(tree: PyTree) -> list[Array]:
    """Makes matrices of kernels, which optax would leave to Adam, and vectors of single rows."""
    return [
        x.reshape(len(x), -1) if x.ndim > 1 and 1 < len(x) < x.size else x.ravel()
        for x in jax.tree.leaves(tree)
    ]


BASELINES = {
    "sgd": Baseline("SGD", "momentum 0.9, constant rate", _sgd, _half_decades(-5, 1)),
    "adam": Baseline("Adam", "constant rate", _adam, _half_decades(-4, 1)),
    "adamw": Baseline("AdamW", "warm-up and cosine decay", _adamw, _half_decades(-4, 1)),
    "muon": Baseline("Muon", "warm-up and cosine decay", _muon, _half_decades(-4, 1)),
    "kfac": Baseline(
        "K-FAC", "constant rate and damping", _kfac, _half_decades(-4, 1), needs_predict=True
    ),
}
