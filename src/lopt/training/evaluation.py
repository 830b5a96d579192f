"""Trains tasks with a finished optimizer, and tunes baselines to compare it with."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from lopt.checks import check_choice, check_count
from lopt.mesh import make_mesh, map_problems, replicate, use_mesh
from lopt.optimizers.base import AbstractOptimizer
from lopt.optimizers.optax_bridge import FromOptax
from lopt.tasks.base import AbstractTaskFamily
from lopt.unrolls import descent

AnyOptimizer = AbstractOptimizer | optax.GradientTransformation
Record = Callable[[PyTree, PyTree, PyTree], PyTree]

# How many batches a final model is scored on.
_SCORING_BATCHES = 32


@final
class Curves(eqx.Module):
    """What `evaluate` returns. Every array has the seeds on its leading axis.

    **Attributes:**

    - `loss`: The training loss before each update, not normalised.
    - `params`: The floating-point arrays of the final models.
    - `records`: What `record` returned, with the steps on the second axis.
    - `final`: For each of `splits`, the final models' `"loss"` and metrics.
    """

    loss: Float[Array, "seeds steps"]
    params: PyTree
    records: PyTree
    final: dict[str, dict[str, Float[Array, " seeds"]]]


@final
class Tuned(eqx.Module):
    """What `tune` returns.

    **Attributes:**

    - `best`: The value of the grid with the lowest score.
    - `optimizer`, `curves`: The optimizer made from it, and its runs.
    - `grid`, `scores`: Every value and its score, which is infinite if any seed diverged.
    - `at_edge`: Whether `best` is the grid's least or greatest value.
    """

    best: Any
    optimizer: AbstractOptimizer
    curves: Curves
    grid: tuple[Any, ...]
    scores: tuple[float, ...]
    at_edge: bool


def evaluate(
    optimizer: AnyOptimizer,
    task: AbstractTaskFamily,
    *,
    num_steps: int,
    num_seeds: int = 8,
    key: PRNGKeyArray,
    record: Record | None = None,
    splits: Sequence[str] = (),
) -> Curves:
    """Trains a task from several seeds, spread over this process's devices.

    One `key` gives every optimizer the same tasks, initial models and batches.

    **Arguments:**

    - `optimizer`: One of ours or of optax's.
    - `task`: A task, or a family from which each seed draws one.
    - `num_steps`, `num_seeds`: The length and the number of the runs.
    - `record`: `record(params, grads, state)` is kept from every step. It is given the parameters
        and the optimizer's state before the update, and the gradient at those parameters.
    - `splits`: The splits to score the final models on: in inference mode, over 32 batches.
    """
    return _run(
        _as_optimizer, _as_optimizer(optimizer), task, num_steps, num_seeds, key, record, splits
    )


def tune(
    make_optimizer: Callable[[Any], AnyOptimizer],
    grid: Sequence[Any] | np.ndarray | Array,
    task: AbstractTaskFamily,
    *,
    num_steps: int,
    num_seeds: int = 8,
    key: PRNGKeyArray,
    score: Literal["mean", "final"] = "mean",
    splits: Sequence[str] = (),
) -> Tuned:
    """Finds the value of `grid` for which `make_optimizer(value)` trains `task` best.

    It warns if that is at the edge of the grid, where a wider grid may do better. Report the
    winner's figures from another `key`: those it was chosen on flatter it.

    **Arguments:**

    - `make_optimizer`: For example `optax.adam`. If it can take a traced number, a grid of floats
        is compiled only once.
    - `score`: The mean training loss over the whole run, or over its final tenth.
    - `task`, `num_steps`, `num_seeds`, `key`, `splits`: As for `evaluate`.
    """
    check_choice("score", score, ["mean", "final"])
    grid = tuple(grid if isinstance(grid, Sequence) else grid.tolist())
    if not grid:
        raise ValueError("`grid` is empty.")
    traceable = all(isinstance(value, float) for value in grid)

    def run(value: Any) -> Curves:
        nonlocal traceable
        settings = task, num_steps, num_seeds, key, None, splits
        if traceable:
            try:
                return _run(make_optimizer, jnp.asarray(value), *settings)
            except (TypeError, ValueError):
                # Either it needs a Python number, or the same error is about to come up again.
                traceable = False
        return _run(_as_optimizer, _as_optimizer(make_optimizer(value)), *settings)

    scores, best_curves = [], None
    for value in grid:
        curves = run(value)
        loss = np.asarray(curves.loss, np.float64)
        scored = final_loss(loss) if score == "final" else loss
        scores.append(float(scored.mean()) if np.isfinite(loss).all() else np.inf)
        if np.argmin(scores) == len(scores) - 1:
            best_curves = curves
    assert best_curves is not None
    best = grid[int(np.argmin(scores))]
    at_edge = all(isinstance(v, int | float) for v in grid) and best in (min(grid), max(grid))
    if min(scores) == np.inf:
        warnings.warn("Every value of `grid` diverged.", stacklevel=2)
    elif at_edge and len(grid) > 1:
        warnings.warn(f"The best value, {best:g}, is at the edge of `grid`.", stacklevel=2)
    optimizer = _as_optimizer(make_optimizer(best))
    return Tuned(best, optimizer, best_curves, grid, tuple(scores), at_edge)


def final_loss(loss: Float[np.ndarray, "seeds steps"]) -> Float[np.ndarray, " seeds"]:
    """The mean over the final tenth of each run, since one batch's loss is noisy."""
    return loss[:, -max(1, loss.shape[1] // 10) :].mean(axis=1)


def _as_optimizer(optimizer: Any) -> AbstractOptimizer:
    if isinstance(optimizer, optax.GradientTransformation):
        return FromOptax(optimizer)
    if not isinstance(optimizer, AbstractOptimizer):
        raise ValueError(f"`optimizer` must be ours or optax's, got a {type(optimizer).__name__}.")
    return optimizer


def _run(
    make: Callable[[Any], AnyOptimizer],
    argument: PyTree,
    task: AbstractTaskFamily,
    num_steps: int,
    num_seeds: int,
    key: PRNGKeyArray,
    record: Record | None,
    splits: Sequence[str],
) -> Curves:
    check_count("num_steps", num_steps)
    check_count("num_seeds", num_seeds)
    if not isinstance(task, AbstractTaskFamily):
        raise ValueError(f"`task` must be a task or a task family, got a {type(task).__name__}.")
    for split in splits:
        check_choice("splits", split, ["train", "valid", "test"])
    mesh = make_mesh(jax.local_devices()[:num_seeds])
    inputs = replicate((argument, task, jr.split(key, num_seeds)), mesh)
    return _run_seeds(make, *inputs, mesh, num_steps, record, tuple(splits))


@eqx.filter_jit
def _run_seeds(
    make: Callable[[Any], AnyOptimizer],
    argument: PyTree,
    tasks: AbstractTaskFamily,
    keys: Array,
    mesh: Mesh,
    num_steps: int,
    record: Record | None,
    splits: tuple[str, ...],
) -> Curves:
    def prepare(shared: PyTree) -> PyTree:
        optimizer = _as_optimizer(make(shared[0]))
        return lambda key: (None, _train(optimizer, shared[1], key, num_steps, record, splits))

    with use_mesh(mesh):
        return Curves(*map_problems(prepare, (argument, tasks), keys, vectorise=False)[1])


def _train(
    optimizer: AbstractOptimizer,
    tasks: AbstractTaskFamily,
    key: PRNGKeyArray,
    num_steps: int,
    record: Record | None,
    splits: tuple[str, ...],
) -> PyTree:
    task_key, start_key, step_key, score_key = jr.split(key, 4)
    task = tasks.sample(task_key)
    state = descent.start(optimizer, task, num_steps, start_key)
    layout = descent.find_layout(optimizer, task, state)

    def step(arrays: list[Array], key: PRNGKeyArray) -> PyTree:
        before = layout.unpack(arrays)
        after, loss, grads, _ = descent.step(optimizer, task, before, key)
        params = eqx.filter(before.model, eqx.is_inexact_array)
        kept = None if record is None else record(params, grads, before.optimizer_state)
        return layout.pack(after), (loss, eqx.filter(kept, eqx.is_array_like))

    arrays, (losses, records) = lax.scan(step, layout.pack(state), jr.split(step_key, num_steps))
    state = layout.unpack(arrays)

    def score(split: str) -> dict[str, Array]:
        keys = jr.split(score_key, _SCORING_BATCHES)
        loss, aux = lax.map(lambda key: descent.score(task, state, split, key), keys)
        return {name: jnp.mean(x.astype(jnp.float32)) for name, x in (aux | {"loss": loss}).items()}

    params = eqx.filter(state.model, eqx.is_inexact_array)
    return losses, params, records, {split: score(split) for split in splits}
