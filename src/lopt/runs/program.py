"""A job's `init` and `step`, each traced and compiled once, ahead of any allocation."""

import warnings
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from lopt.backend import loop_over_matrices
from lopt.mesh import place, replicate, replicated
from lopt.runs.job import Job
from lopt.runs.memory import MemoryBudget, check_counts, tree_bytes
from lopt.runs.metrics import Row
from lopt.unrolls.keys import as_key

# Several CPU devices deadlock if more than 32 programs with an exchange in them are queued.
_LONGEST_QUEUE = 24


class Program:
    """Runs a trainer on a state that it holds, and whose memory each step reuses.

    The compiled functions take flat lists of arrays, so a step costs the host next to nothing.

    **Attributes:**

    - `template`: The state, with shapes in place of arrays.
    - `step`: The number of steps that the state has had.
    """

    # Both are found while tracing.
    _make_state: Callable[[list[Any]], PyTree]
    _names: list[str]

    def __init__(self, job: Job):
        self._job, self._mesh, self.step = job, job.trainer.mesh, 0
        self._arrays: list[Array] = []
        self._trainer_arrays, self._make_trainer = _flatten(job.trainer)
        self._budget = MemoryBudget(self._mesh, job.table)
        check_counts(job)
        with self._budget.guard():
            self._compile_step(self._compile_init())

    @property
    def state(self) -> PyTree:
        """The trainer's state. The next step deletes its arrays."""
        return self._make_state(self._arrays)

    def start(self, meta: PyTree) -> None:
        """Makes the state that `trainer.init(meta, jr.key(seed))` does."""
        with self._budget.guard():
            self._arrays, self.step = self._init(*self._init_arguments(meta)), 0

    def restore(self, state: PyTree, step: int) -> None:
        """Takes up a state that every process holds whole."""
        arrays = zip(_flatten(state)[0], self._init.output_shardings, strict=True)
        self._arrays, self.step = [place(array, sharding) for array, sharding in arrays], step

    def advance(self, count: int) -> list[Row]:
        """Takes `count` steps, and returns their metrics."""
        rows = []
        with self._budget.guard():
            while len(rows) < count:
                rows += self._advance_together(min(count - len(rows), _LONGEST_QUEUE))
        return rows

    def as_text(self) -> str:
        """The compiled step, as XLA prints it."""
        return self._step.as_text() or ""

    def _advance_together(self, count: int) -> list[Row]:
        packed = []
        for _ in range(count):
            self._arrays, metrics = self._step(self._trainer_arrays, self._arrays)
            packed.append(metrics)
        # Waiting on each step in turn would wake this thread while every core is busy.
        jax.block_until_ready(self._arrays)
        rows = []
        for floats, integers in packed:
            self.step += 1
            values = [self.step, *np.asarray(floats).tolist(), *np.asarray(integers).tolist()]
            rows.append(dict(zip(self._names, values, strict=True)))
        return rows

    def _init_arguments(self, meta: PyTree) -> tuple[Any, ...]:
        seed = np.array([0, self._job.seed], np.uint32)
        return self._trainer_arrays, *replicate((_flatten(meta)[0], seed), self._mesh)

    def _compile_init(self) -> list[jax.ShapeDtypeStruct]:
        make_meta = _flatten(self._job.meta)[1]

        def init(trainer: list[Array], meta: list[Array], seed: Array) -> list[Array]:
            state = self._make_trainer(trainer).init(make_meta(meta), as_key(seed))
            arrays, self._make_state = _flatten(state)
            return arrays

        traced = jax.jit(loop_over_matrices(init)).trace(*self._init_arguments(self._job.meta))
        self._budget.check(tree_bytes(traced.out_info) // self._mesh.size, "The run's state")
        self._init = traced.lower().compile()
        self._check_memory(self._init, "Starting the run")
        outputs = zip(traced.out_info, self._init.output_shardings, strict=True)
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where) for x, where in outputs]
        self.template = self._make_state(shapes)
        return shapes

    def _compile_step(self, shapes: list[jax.ShapeDtypeStruct]) -> None:
        def step(trainer: list[Array], arrays: list[Array]) -> tuple[list[Array], list[Array]]:
            state, metrics = self._make_trainer(trainer).step(self._make_state(arrays))
            self._names, packed = _pack(metrics)
            return _flatten(state)[0], packed

        shardings = [shape.sharding for shape in shapes], replicated(self._mesh)
        jitted = jax.jit(loop_over_matrices(step), donate_argnums=1, out_shardings=shardings)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
            self._step = jitted.lower(self._trainer_arrays, shapes).compile()
        self._check_memory(self._step, "One step")

    def _check_memory(self, compiled: Any, what: str) -> None:
        if use := compiled.memory_analysis():
            needed = use.output_size_in_bytes + use.temp_size_in_bytes
            data = {id(array): array for array in self._trainer_arrays}
            self._budget.check(needed + tree_bytes(data), what)


def _flatten(tree: PyTree) -> tuple[list[Any], Callable[[list[Any]], PyTree]]:
    """A pytree's arrays, and the function that puts others in their places."""
    arrays, rest = eqx.partition(tree, eqx.is_array)
    leaves, structure = jax.tree.flatten(arrays)
    return leaves, lambda leaves: eqx.combine(structure.unflatten(leaves), rest)


def _pack(metrics: dict[str, Any]) -> tuple[list[str], list[Array]]:
    """The names of a row, and its values as one array of floats and one of integers."""
    names = sorted(set(metrics) - {"step"}, key=lambda name: (name != "loss", "/" in name, name))
    floats = [name for name in names if jnp.issubdtype(jnp.result_type(metrics[name]), jnp.inexact)]
    integers = [name for name in names if name not in floats]

    def stack(names: list[str], kind: type) -> Array:
        return jnp.array([jnp.asarray(metrics[name]).astype(kind) for name in names], kind)

    return ["step", *floats, *integers], [stack(floats, float), stack(integers, int)]
