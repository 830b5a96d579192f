"""The hand-designed optimizers that a comparison tunes, and the class for a user's own.

A built-in baseline has a rate, and a few choices for each of its other settings. Every one of those
is a float, so that a baseline is compiled once however many of them are tried.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib
from jaxtyping import Array, PyTree

from lopt.features.axes import matrix_shapes
from lopt.features.roles import TensorRole, tensor_roles
from lopt.kfac.algorithm import KFAC
from lopt.optimizers.optax_bridge import AnyOptimizer
from lopt.optimizers.optimizer import AbstractOptimizer
from lopt.optimizers.soap.transformation import soap

Setting = Mapping[str, Any]


@final
class Baseline:
    """An optimizer of your own for `compare` to tune, as it tunes its built-in baselines.

    ```python
    def make(setting, num_steps):
        schedule = optax.linear_schedule(setting["rate"], 0, num_steps)
        return optax.lion(schedule, weight_decay=setting["decay"])


    lion = lopt.Baseline("Lion", make, {"rate": [1e-3, 1e-2, 1e-1], "decay": [0.0, 1.0]})
    ```

    **Arguments:**

    - `name`: What the tables call it.
    - `make`: `make(setting, num_steps)` gives one of lopt's optimizers or of optax's. If it can
        take traced numbers in place of floats, it is compiled only once.
    - `grid`: A list of settings, which may be anything. Or a dictionary of lists, of which every
        combination is tried; a setting is then a dictionary too.
    """

    def __init__(
        self,
        name: str,
        make: Callable[[Any, int], AnyOptimizer],
        grid: Mapping[str, Any] | Sequence[Any] | np.ndarray | Array,
    ):
        if not isinstance(name, str) or not callable(make):
            raise ValueError("A baseline is `Baseline(name, make, grid)`, with a function `make`.")
        self.name, self.make = name, make
        if isinstance(grid, Mapping):
            lists = [list_settings(f"grid[{key!r}]", values) for key, values in grid.items()]
            grid = [dict(zip(grid, values, strict=True)) for values in itertools.product(*lists)]
        self.settings = list_settings("grid", grid)


def list_settings(name: str, grid: Any) -> list[Any]:
    """Converts `grid`, a non-empty list or array, to a list. Errors call the argument `name`."""
    values = grid.tolist() if isinstance(grid, np.ndarray | Array) else grid
    if isinstance(values, str) or not isinstance(values, Sequence):
        raise ValueError(f"`{name}` must be a list of the values to try, got {grid!r}.")
    if not values:
        raise ValueError(f"`{name}` is empty. Give at least one value to try.")
    return [value.item() if isinstance(value, np.generic) else value for value in values]


@dataclass(frozen=True)
class BuiltInBaseline:
    """An optimizer with a rate and some other settings to tune.

    **Attributes:**

    - `name`, `description`: Its name in a table, and what a sentence says of it.
    - `make`: Takes a setting, whose values may be traced, and the length of the run.
    - `rates`: The rates that the search starts with.
    - `choices`: The values of each other setting. The search starts from the first.
    - `needs_predict`: Whether it can only train tasks that define `predict`.
    """

    name: str
    description: str
    make: Callable[[Setting, int], AnyOptimizer]
    rates: tuple[float, ...]
    choices: Mapping[str, tuple[float, ...]]
    needs_predict: bool = False

    def setting(self, rate: Any) -> dict[str, Any]:
        """The setting with this rate, and the first choice of everything else."""
        return {"rate": rate} | {name: values[0] for name, values in self.choices.items()}


def _half_decades(lowest: int, highest: int) -> tuple[float, ...]:
    """The rates from 10^`lowest` to 10^`highest`, two to each factor of ten."""
    return tuple(10 ** (power / 2) for power in range(2 * lowest, 2 * highest + 1))


def _warm_up_steps(num_steps: int) -> int:
    return max(1, num_steps // 20)


def _schedule(setting: Setting, num_steps: int) -> Callable[[Any], Array]:
    """A rate that rises over the first twentieth of a run, and falls linearly at its end.

    The fall takes the share `decay_share` of the steps after the rise. Neither the first step nor
    the last is wasted on a rate of 0.
    """
    warm_up = _warm_up_steps(num_steps)

    def schedule(count: Any) -> Array:
        step = jnp.asarray(count).astype(float) + 1
        fall = (num_steps + 1 - step) / (setting["decay_share"] * (num_steps + 1 - warm_up))
        return setting["rate"] * jnp.clip(jnp.minimum(step / warm_up, fall), 0, 1)

    return schedule


def _clipped(setting: Setting, *rest: optax.GradientTransformation) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(setting["clip"]), *rest)


def _is_matrix(params: PyTree) -> PyTree:
    """The mask for weight decay, which is true for matrices and false for biases and gains."""
    flags = [min(rows, columns) > 1 for _, rows, columns in matrix_shapes(params)]
    return jax.tree.unflatten(jax.tree.structure(params), flags)


def _sgd(setting: Setting, num_steps: int) -> AnyOptimizer:
    decay = optax.add_decayed_weights(setting["weight_decay"], _is_matrix)
    return _clipped(setting, decay, optax.sgd(_schedule(setting, num_steps), momentum=0.9))


def _adam(setting: Setting, num_steps: int) -> AnyOptimizer:
    return _clipped(setting, optax.adam(_schedule(setting, num_steps), b2=setting["b2"]))


def _adamw(setting: Setting, num_steps: int) -> AnyOptimizer:
    decay = {"weight_decay": setting["weight_decay"], "mask": _is_matrix}
    return _clipped(setting, optax.adamw(_schedule(setting, num_steps), b2=setting["b2"], **decay))


def _muon(setting: Setting, num_steps: int) -> AnyOptimizer:
    def is_for_adam(role: TensorRole) -> bool:
        return bool(role.is_embedding or role.is_output)

    rate = _schedule(setting, num_steps)
    b2, decay = setting["b2"], setting["weight_decay"]
    decay_and_scale = optax.chain(
        optax.add_decayed_weights(decay, _is_matrix), optax.scale_by_learning_rate(rate)
    )
    return _clipped(setting, muon_direction(b2, is_for_adam), decay_and_scale)


def muon_direction(b2: Any, is_for_adam: Callable[[TensorRole], bool]) -> Any:
    """Optax's Muon as a direction, which the caller must still scale by a negative rate.

    Each parameter is first reshaped to the matrices that `matrix_shapes` finds in it. Vectors, and
    the tensors that `is_for_adam` picks, get Nesterov Adam instead.
    """
    # Matching Adam's size of update lets one rate serve the matrices and the other parameters.
    muon = optax.contrib.muon(
        -1.0, adam_b2=b2, consistent_rms=0.2, muon_weight_dimension_numbers=_last_two_axes
    )

    def as_matrices(tree: PyTree) -> list[Array]:
        """Each leaf as a matrix or a stack of them, for Muon, or else flat, for Adam."""
        leaves, structure = jax.tree.flatten(tree)
        roles = structure.flatten_up_to(tensor_roles(tree))
        reshaped = []
        for leaf, shape, role in zip(leaves, matrix_shapes(tree), roles, strict=True):
            count, rows, columns = shape
            if min(rows, columns) <= 1 or is_for_adam(role):
                reshaped.append(leaf.ravel())
            elif count == 1:
                reshaped.append(leaf.reshape((rows, columns)))
            else:
                reshaped.append(leaf.reshape(shape))
        return reshaped

    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        updates, state = muon.update(as_matrices(grads), state, as_matrices(params))
        updates = jax.tree.unflatten(jax.tree.structure(grads), jax.tree.leaves(updates))
        return jax.tree.map(lambda u, g: u.reshape(g.shape), updates, grads), state

    return optax.GradientTransformation(lambda params: muon.init(as_matrices(params)), update)  # pyright: ignore[reportArgumentType]


def _last_two_axes(leaves: PyTree) -> PyTree:
    """Tells Muon to orthogonalise over the last two axes, and to leave flat leaves to Adam."""

    def axes(leaf: Array) -> optax.contrib.MuonDimensionNumbers | None:
        rank = leaf.ndim
        return optax.contrib.MuonDimensionNumbers(rank - 2, rank - 1) if rank > 1 else None

    return jax.tree.map(axes, leaves)


def _soap(setting: Setting, num_steps: int) -> AnyOptimizer:
    decay = {"weight_decay": setting["weight_decay"], "mask": _is_matrix}
    return _clipped(setting, soap(_schedule(setting, num_steps), b2=setting["b2"], **decay))


def _prodigy(setting: Setting, num_steps: int) -> AnyOptimizer:
    prodigy = optax.contrib.prodigy(
        _schedule(setting, num_steps),
        betas=(0.9, setting["b2"]),
        weight_decay=setting["weight_decay"],
        safeguard_warmup=True,
    )
    # Its estimate of the distance is an inner product, which must be real.
    return _clipped(setting, optax.contrib.split_real_and_imaginary(prodigy))


def _schedule_free(setting: Setting, num_steps: int) -> AnyOptimizer:
    """Schedule-Free AdamW, whose last update moves the model to the average of its iterates.

    That average, and not the last iterate, is the method's result.
    """
    inner = optax.contrib.schedule_free_adamw(
        setting["rate"],
        _warm_up_steps(num_steps),
        b2=setting["b2"],
        weight_decay=setting["weight_decay"],
    )

    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        updates, state = inner.update(grads, state, params)
        moved = optax.apply_updates(params, updates)
        average = optax.contrib.schedule_free_eval_params(state, moved)
        is_last = state.step_count > num_steps  # pyright: ignore[reportAttributeAccessIssue]
        to_average = optax.tree.sub(average, params)
        return optax.tree.where(is_last, to_average, updates), state

    return _clipped(setting, optax.GradientTransformation(inner.init, update))  # pyright: ignore[reportArgumentType]


@final
class _PenalisedKFAC(AbstractOptimizer):
    """K-FAC, with the curvature of the task's L2 penalty added to its damping.

    A family may draw another penalty for each task, so it cannot be `KFAC`'s own fixed `l2`.
    """

    kfac: KFAC
    damping: Any

    def init(self, params: PyTree, **extra: Any) -> PyTree:
        return self.kfac.init(params, **extra)

    def update(
        self, grads: PyTree, state: PyTree, params: PyTree, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        damping = self.damping + extra.get("l2", 0)
        return self.kfac.update(grads, state, params, damping=damping, **extra)


def _kfac(setting: Setting, num_steps: int) -> AnyOptimizer:
    # With no burn-in, it sees no more batches than the others do.
    kfac = KFAC(_schedule(setting, num_steps), 0.9, norm_constraint=1e-2, burn_in=0)
    return _PenalisedKFAC(kfac, setting["damping"])


_DECAYING = "warm-up and linear decay"
_RATES = _half_decades(-4, 1)

# The values to try for the settings other than the rate. The search starts from the first.
_WEIGHT_DECAY = {"weight_decay": (0.0, 0.01, 0.1, 1.0, 10.0)}
_CLIP = {"clip": (1.0, math.inf)}
_B2 = {"b2": (0.999, 0.95)}
_DECAY_SHARE = {"decay_share": (1.0, 0.3)}
_ADAMW_CHOICES = _WEIGHT_DECAY | _B2 | _CLIP | _DECAY_SHARE
_SGD_CHOICES = {"weight_decay": (0.0, 1e-4, 1e-3, 1e-2, 0.1)} | _CLIP | _DECAY_SHARE

BASELINES = {
    "sgd": BuiltInBaseline(
        "SGD", f"momentum, {_DECAYING}", _sgd, _half_decades(-5, 1), _SGD_CHOICES
    ),
    "adam": BuiltInBaseline("Adam", _DECAYING, _adam, _RATES, _B2 | _CLIP | _DECAY_SHARE),
    "adamw": BuiltInBaseline("AdamW", _DECAYING, _adamw, _RATES, _ADAMW_CHOICES),
    "muon": BuiltInBaseline("Muon", _DECAYING, _muon, _RATES, _ADAMW_CHOICES),
    "soap": BuiltInBaseline(
        "SOAP", _DECAYING, _soap, _RATES, _ADAMW_CHOICES | {"b2": (0.98, 0.95, 0.999)}
    ),
    "schedule-free": BuiltInBaseline(
        "Schedule-Free AdamW", "warm-up", _schedule_free, _RATES, _WEIGHT_DECAY | _B2 | _CLIP
    ),
    "prodigy": BuiltInBaseline(
        "Prodigy", _DECAYING, _prodigy, _half_decades(-1, 1), _ADAMW_CHOICES
    ),
    "kfac": BuiltInBaseline(
        "K-FAC",
        _DECAYING,
        _kfac,
        _RATES,
        {"damping": (1e-2, 1e-3, 0.1, 1.0)} | _DECAY_SHARE,
        needs_predict=True,
    ),
}
