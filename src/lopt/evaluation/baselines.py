"""The hand-designed optimizers that a comparison tunes.

Each has a single rate to tune, and its other settings fixed, so that one sweep serves them all.
`BASELINES`, at the end, lists them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, final

import jax
import jax.numpy as jnp
import optax
import optax.contrib
from jaxtyping import Array, PyTree

from lopt.optimizers.axes import read_matrices
from lopt.optimizers.kfac.algorithm import KFAC
from lopt.optimizers.optax_bridge import AnyOptimizer
from lopt.optimizers.optimizer import AbstractOptimizer
from lopt.optimizers.soap.transformation import soap


@dataclass(frozen=True)
class Baseline:
    """An optimizer with one rate to tune.

    **Attributes:**

    - `label`, `description`: Its name in a table, and what a note says of it.
    - `make`: Takes the length of the run and the rate, which may be traced.
    - `rates`: The grid that the search starts from.
    - `needs_predict`: Whether it can only train tasks that define `predict`.
    """

    label: str
    description: str
    make: Callable[[int, Any], AnyOptimizer]
    rates: tuple[float, ...]
    needs_predict: bool = False


def _half_decades(lowest: int, highest: int) -> tuple[float, ...]:
    """The rates from 10^`lowest` to 10^`highest`, two to each factor of ten."""
    return tuple(10 ** (power / 2) for power in range(2 * lowest, 2 * highest + 1))


def warm_cosine(num_steps: int, rate: Any) -> Callable[[Any], Array]:
    """A rate that rises linearly over the first twentieth of a run, and then falls as a cosine.

    Neither the first step nor the last is wasted on a rate of 0.
    """
    warm_up = max(1, num_steps // 20)

    def schedule(count: Any) -> Array:
        step = jnp.asarray(count).astype(float) + 1
        fall = (1 + jnp.cos(jnp.pi * (step - warm_up) / (num_steps - warm_up + 1))) / 2
        return rate * jnp.where(step < warm_up, step / warm_up, fall)

    return schedule


def _sgd(num_steps: int, rate: Any) -> AnyOptimizer:
    return optax.sgd(rate, momentum=0.9)


def _adam(num_steps: int, rate: Any) -> AnyOptimizer:
    return optax.adam(rate)


def _adamw(num_steps: int, rate: Any) -> AnyOptimizer:
    return optax.adamw(warm_cosine(num_steps, rate), weight_decay=1e-4)


def _muon(num_steps: int, rate: Any) -> AnyOptimizer:
    """Optax's Muon, given each parameter as the matrices that `read_matrices` finds in it."""
    # Matching Adam's size of update lets one rate serve the matrices and the other parameters.
    muon = optax.contrib.muon(
        warm_cosine(num_steps, rate),
        consistent_rms=0.2,
        muon_weight_dimension_numbers=_last_two_axes,
    )

    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        updates, state = muon.update(_as_matrices(grads), state, _as_matrices(params))
        updates = jax.tree.unflatten(jax.tree.structure(grads), jax.tree.leaves(updates))
        return jax.tree.map(lambda u, g: u.reshape(g.shape), updates, grads), state

    return optax.GradientTransformation(lambda params: muon.init(_as_matrices(params)), update)  # pyright: ignore[reportArgumentType]


def _as_matrices(tree: PyTree) -> list[Array]:
    """Each leaf as a matrix or a stack of them, for Muon, or else flat, for Adam."""

    def reshape(leaf: Array, count: int, rows: int, columns: int) -> Array:
        if min(rows, columns) <= 1:
            return leaf.ravel()
        return leaf.reshape((rows, columns) if count == 1 else (count, rows, columns))

    readings = zip(jax.tree.leaves(tree), read_matrices(tree), strict=True)
    return [reshape(leaf, *reading) for leaf, reading in readings]


def _last_two_axes(leaves: PyTree) -> PyTree:
    """Tells Muon to orthogonalise over the last two axes, and to leave flat leaves to Adam."""

    def axes(leaf: Array) -> optax.contrib.MuonDimensionNumbers | None:
        rank = leaf.ndim
        return optax.contrib.MuonDimensionNumbers(rank - 2, rank - 1) if rank > 1 else None

    return jax.tree.map(axes, leaves)


def _soap(num_steps: int, rate: Any) -> AnyOptimizer:
    return soap(warm_cosine(num_steps, rate))


@final
class _PenalisedKFAC(AbstractOptimizer):
    """K-FAC at a damping of 0.01, with the curvature of the task's L2 penalty added to that.

    A family may draw another penalty for each task, so it cannot be `KFAC`'s own fixed `l2`.
    """

    kfac: KFAC

    def init(self, params: PyTree, **extra: Any) -> PyTree:
        return self.kfac.init(params, **extra)

    def update(
        self, grads: PyTree, state: PyTree, params: PyTree, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        return self.kfac.update(grads, state, params, damping=1e-2 + extra.get("l2", 0), **extra)


def _kfac(num_steps: int, rate: Any) -> AnyOptimizer:
    # With no burn-in, it sees no more batches than the others do.
    return _PenalisedKFAC(KFAC(rate, 0.9, norm_constraint=1e-2, burn_in=0))


BASELINES = {
    "sgd": Baseline("SGD", "momentum 0.9, constant rate", _sgd, _half_decades(-5, 1)),
    "adam": Baseline("Adam", "constant rate", _adam, _half_decades(-4, 1)),
    "adamw": Baseline("AdamW", "warm-up and cosine decay", _adamw, _half_decades(-4, 1)),
    "muon": Baseline("Muon", "warm-up and cosine decay", _muon, _half_decades(-4, 1)),
    "soap": Baseline("SOAP", "warm-up and cosine decay", _soap, _half_decades(-4, 1)),
    "kfac": Baseline(
        "K-FAC", "constant rate and damping", _kfac, _half_decades(-4, 1), needs_predict=True
    ),
}
