"""Compiles a plan's `init` and `step` once each, and refuses a run that cannot fit in memory.

`CompiledTrainer` traces and compiles from shapes alone, before anything large is allocated. So
`MemoryBudget` can hold the compiler's own figures against the devices' memory, and name the
settings to lower. A run that simply tried would be killed by the operating system, with no message.
"""

import copy
import math
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from lopt._internal.checks import UserError
from lopt._internal.trees import as_key
from lopt.estimators.mixture import without_members
from lopt.parallel.backend import device_capacity
from lopt.parallel.host_reads import raising_read_errors
from lopt.parallel.problems import place, replicate, replicated
from lopt.parallel.rewriting import adapt_to_cpu
from lopt.reports.run_files import MetricsRow
from lopt.runs.plan import RunPlan
from lopt.runs.swept_numbers import SweptTrainer

# Several CPU devices deadlock if more than 32 programs with an exchange in them are queued.
_LONGEST_QUEUE = 24


# A container's limit, under either version of Linux's control groups.
# Counts that take no memory.
_TAKES_NO_MEMORY = re.compile(
    r"(\.(seed|every|burn_in|outer_steps|\w*_period)|^fit\.num_steps)$|\.outer_optimizer\."
)
# Even a problem that keeps no state has a key, a loss and a gradient.
_BYTES_PER_PROBLEM = 32
# A curve is kept in float32, and summarised in float64.
_BYTES_PER_LOSS = 12


class CompiledTrainer:
    """Runs a trainer on a state that it holds, and whose memory each step reuses.

    The compiled functions take flat lists of arrays, so a step costs the host next to nothing.

    The floats at the indices `swept` become arguments of the program, as `SweptTrainer` explains.

    **Attributes:**

    - `step`: The number of steps that the state has had.
    """

    # Both are found while tracing.
    _make_state: Callable[[list[Any]], PyTree]
    _metric_names: list[str]

    def __init__(self, plan: RunPlan, swept: Collection[int] = ()):
        self._swept = swept
        self._take_up(plan)
        with self._budget.guard():
            self._shapes = self._compile_init()
            self._compile_step(self._shapes)

    def for_plan(self, plan: RunPlan) -> "CompiledTrainer":
        """The same programs, with no state yet, for a plan that they can run as well."""
        other = copy.copy(self)
        other._take_up(plan)
        return other

    @property
    def template(self) -> PyTree:
        """The state, with shapes in place of arrays."""
        return self._with_floats(self._make_state(self._shapes))

    @property
    def state(self) -> PyTree:
        """The trainer's state. The next step deletes its arrays."""
        return self._with_floats(self._make_state(self._arrays))

    @raising_read_errors
    def start(self, meta: PyTree) -> None:
        """Makes the state that `trainer.init(meta, jr.key(seed))` does."""
        with self._budget.guard():
            self._arrays, self.step = self._init(*self._init_arguments(meta)), 0
            jax.block_until_ready(self._arrays)

    def restore(self, state: PyTree, step: int) -> None:
        """Takes up a state of `step` steps, which every process must hold whole."""
        arrays = zip(_flatten(state)[0], self._init.output_shardings, strict=True)
        self._arrays, self.step = [place(array, sharding) for array, sharding in arrays], step

    def advance(self, count: int) -> list[MetricsRow]:
        """Takes `count` steps, and returns their metrics."""
        rows = []
        with self._budget.guard():
            while len(rows) < count:
                rows += self._advance_in_one_queue(min(count - len(rows), _LONGEST_QUEUE))
        return rows

    def as_text(self) -> str:
        """The compiled step, as XLA prints it."""
        return self._step.as_text() or ""

    def _take_up(self, plan: RunPlan) -> None:
        self._plan, self._mesh, self.step = plan, plan.trainer.mesh, 0
        self._arrays: list[Array] = []
        trainer, self._meta, self._with_floats = plan.trainer, plan.meta, lambda tree: tree
        if self._swept:
            trainer = SweptTrainer(plan, self._swept)
            self._meta, self._with_floats = trainer.meta, trainer.with_floats
            trainer = eqx.tree_at(lambda trainer: trainer.meta, trainer, None)
        self._trainer_arrays, self._make_trainer = _flatten(trainer)
        self._budget = MemoryBudget(self._mesh, plan.table)
        _check_counts(plan)

    @raising_read_errors
    def _advance_in_one_queue(self, count: int) -> list[MetricsRow]:
        """Queues `count` steps, at most `_LONGEST_QUEUE`, and waits only for the last."""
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
            row = dict(zip(self._metric_names, values, strict=True))
            rows.append(without_members(row, only_idle=True))
        return rows

    def _init_arguments(self, meta: PyTree) -> tuple[Any, ...]:
        seed = np.array([0, self._plan.seed], np.uint32)
        return self._trainer_arrays, *replicate((_flatten(meta)[0], seed), self._mesh)

    def _compile_init(self) -> list[jax.ShapeDtypeStruct]:
        """Compiles `init`, and returns the shapes and shardings of the state's arrays."""
        make_meta = _flatten(self._meta)[1]

        def init(trainer: list[Array], meta: list[Array], seed: Array) -> list[Array]:
            state = self._make_trainer(trainer).init(make_meta(meta), as_key(seed))
            arrays, self._make_state = _flatten(state)
            return arrays

        traced = jax.jit(adapt_to_cpu(init)).trace(*self._init_arguments(self._plan.meta))
        self._budget.check(_tree_bytes(traced.out_info) // self._mesh.size, "The run's state")
        self._init = traced.lower().compile()
        self._check_memory(self._init, "Starting the run")
        outputs = zip(traced.out_info, self._init.output_shardings, strict=True)
        return [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where) for x, where in outputs]

    def _compile_step(self, shapes: list[jax.ShapeDtypeStruct]) -> None:
        """Compiles `step` to keep the state's shardings, so that it can reuse their memory."""

        def step(trainer: list[Array], arrays: list[Array]) -> tuple[list[Array], list[Array]]:
            state, metrics = self._make_trainer(trainer).step(self._make_state(arrays))
            self._metric_names, packed = _pack_metrics(metrics)
            return _flatten(state)[0], packed

        shardings = [shape.sharding for shape in shapes], replicated(self._mesh)
        jitted = jax.jit(adapt_to_cpu(step), donate_argnums=1, out_shardings=shardings)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
            self._step = jitted.lower(self._trainer_arrays, shapes).compile()
        self._check_memory(self._step, "One step")

    def _check_memory(self, executable: Any, what: str) -> None:
        if analysis := executable.memory_analysis():
            needed = analysis.output_size_in_bytes + analysis.temp_size_in_bytes
            data = {id(array): array for array in self._trainer_arrays}
            self._budget.check(needed + _tree_bytes(data), what)


class MemoryBudget:
    """Compares what is needed on each device of `mesh` with what there is.

    Its advice names the largest counts in some `sections` of the recipe `table`.
    """

    def __init__(
        self,
        mesh: jax.sharding.Mesh,
        table: Mapping[str, Any],
        sections: Sequence[str] = ("trainer", "fit", "meta", "define"),
    ):
        device = mesh.local_devices[0]
        self._sections = {name: table.get(name) for name in sections}
        self._devices_sharing = len(mesh.local_devices) if device.platform == "cpu" else 1
        self._holder = "this machine" if device.platform == "cpu" else "each device"
        self._capacity = device_capacity(device)

    def check(self, per_device: int, what: str) -> None:
        """Refuses `what` if it needs more bytes `per_device` than a device has."""
        if (needed := per_device * self._devices_sharing) > self._capacity:
            raise UserError(
                f"{what} needs at least {_show_bytes(needed)} of memory, and {self._holder} has "
                f"{_show_bytes(self._capacity)}. {self._advice()}"
            )

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Gives the same advice if memory runs out all the same."""
        try:
            yield
        except (MemoryError, jax.errors.JaxRuntimeError) as error:
            if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
                raise
            detail = str(error).partition("\n")[0].rstrip(".")
            raise UserError(f"Memory ran out: {detail}. {self._advice()}") from error

    def _advice(self) -> str:
        """Names the largest counts in the recipe, as the likeliest causes."""
        numbers = _whole_numbers("", self._sections)
        sizes = [(key, n) for key, n in numbers if n > 1 and not _TAKES_NO_MEMORY.search(key)]
        sizes.sort(key=lambda size: -size[1])
        largest = [f"{key} = {n}" for key, n in sizes[:3] if 100 * n > sizes[0][1]]
        return f"Lower {', or '.join(largest) or 'the number of tasks, or the size of the model'}."


def _flatten(tree: PyTree) -> tuple[list[Any], Callable[[list[Any]], PyTree]]:
    """A pytree's arrays, and the function that puts others in their places."""
    arrays, rest = eqx.partition(tree, eqx.is_array)
    leaves, structure = jax.tree.flatten(arrays)
    return leaves, lambda leaves: eqx.combine(structure.unflatten(leaves), rest)


def _pack_metrics(metrics: dict[str, Any]) -> tuple[list[str], list[Array]]:
    """The names of a row, and its values as one array of floats and one of integers.

    The host then fetches two arrays for each step, however many metrics there are.
    """
    names = sorted(set(metrics) - {"step"}, key=lambda name: (name != "loss", "/" in name, name))
    floats = [name for name in names if jnp.issubdtype(jnp.result_type(metrics[name]), jnp.inexact)]
    integers = [name for name in names if name not in floats]

    def stack(names: list[str], kind: type) -> Array:
        return jnp.array([jnp.asarray(metrics[name]).astype(kind) for name in names], kind)

    return ["step", *floats, *integers], [stack(floats, float), stack(integers, int)]


def _tree_bytes(tree: PyTree) -> int:
    """The size of a pytree's arrays, or of the arrays that its shapes stand for."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _check_counts(plan: RunPlan) -> None:
    """Refuses counts so large that even tracing, or the comparison hours later, would fail."""
    mesh, estimators = plan.trainer.mesh, getattr(plan.trainer, "estimators", ())
    problems = sum(getattr(estimator, "num_tasks", 0) for estimator in estimators)
    MemoryBudget(mesh, plan.table).check(problems * _BYTES_PER_PROBLEM // mesh.size, "The run")
    evaluation = plan.evaluation and plan.evaluation.protocol
    validation = plan.validation if plan.validation and plan.validation.tasks else None
    for name, part in {"evaluation": evaluation, "validation": validation}.items():
        losses = part.num_seeds * part.num_steps if part else 0
        budget = MemoryBudget(mesh, plan.table, [name])
        budget.check(losses * _BYTES_PER_LOSS // len(mesh.local_devices), f"The {name}")


def _whole_numbers(key: str, node: Any) -> Iterator[tuple[str, int]]:
    """Each whole number within `node`, with its dotted key."""
    if isinstance(node, dict | list):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _whole_numbers(f"{key}.{name}".lstrip("."), child)
    elif type(node) is int or (type(node) is float and node.is_integer()):
        yield key, int(node)


def _show_bytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"
