"""Compiles a plan's `init` and `step` once each, and refuses a run that cannot fit in memory.

`CompiledTrainer` traces and compiles from shapes alone, before anything large is allocated. So
`MemoryBudget` can hold the compiler's own figures against the devices' memory, and name the
settings to lower. A run that simply tried would be killed by the operating system, with no message.
"""

import gc
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jax.stages import Traced
from jaxtyping import Array, PyTree

from lopt._internal.checks import UserError
from lopt._internal.records import checksum
from lopt._internal.trees import as_key
from lopt.estimators.mixture import without_members
from lopt.evaluation.validation import trace_validation
from lopt.parallel.backend import device_capacity
from lopt.parallel.host_reads import all_equations, raising_read_errors, readers_of
from lopt.parallel.problems import place, replicate, replicated
from lopt.parallel.rewriting import adapt_to_cpu
from lopt.reports.run_files import MetricsRow
from lopt.runs.identity import program_digest
from lopt.runs.plan import RunPlan

# Several CPU devices deadlock if more than 32 programs with an exchange in them are queued.
_LONGEST_QUEUE = 24

# Counts that take no memory.
_TAKES_NO_MEMORY = re.compile(
    r"(\.(seed|every|burn_in|outer_steps|\w*_period)|^fit\.num_steps)$|\.outer_optimizer\."
)
# Even a problem that keeps no state has a key, a loss and a gradient.
_BYTES_PER_PROBLEM = 32
# A curve is kept in float32, and summarised in float64.
_BYTES_PER_LOSS = 12
# What a run's log and `read_runs` add to the metrics of a step.
_OWN_METRICS = re.compile(
    r"step|steps|seed|run|folder|status|message|recent_loss|validation/(best_)?loss"
    r"|evaluation/.*/(mean_loss|final_loss|valid_.*|test_.*)"
)


class _Program(NamedTuple):
    """An executable, the checksum of its text, and the Python functions that it calls."""

    digest: str
    callbacks: list[Any]
    executable: Any


class CompiledTrainer:
    """Runs a trainer on a state that it holds, and whose memory each step reuses.

    The compiled functions take flat lists of arrays, so a step costs the host next to nothing.

    The trainer's arrays are arguments of its programs. So an `earlier` compiled trainer that
    differs only in those lends it its own, as in a sweep.

    **Attributes:**

    - `step`: The number of steps that the state has had.
    - `is_sound`: False once a step has failed, which leaves no state that can be used.
    - `digest`: The checksum of its programs and of its metrics' names.
    - `readers`: The host data that its programs read.
    """

    # Both are found while tracing.
    _make_state: Callable[[list[Any]], PyTree]
    _metric_names: list[str]

    def __init__(self, plan: RunPlan, earlier: "CompiledTrainer | None" = None):
        self._plan, self._mesh, self.step, self.is_sound = plan, plan.trainer.mesh, 0, True
        self._arrays: list[Array] = []
        self._trainer_arrays, self._make_trainer = _flatten(plan.trainer)
        self._budget = MemoryBudget(self._mesh, plan.table)
        self._programs: list[_Program] = []
        lent = [] if earlier is None else earlier._programs
        with plan.blame(plan.section), self._budget.guard(), _garbage_left_alone():
            _check_counts(plan)
            self._shapes = self._compile_init(lent)
            self._compile_step(self._shapes, lent)
        self.digest = checksum(repr([self._metric_names, *(x[0] for x in self._programs)]).encode())
        self.readers = readers_of([x for program in self._programs for x in program.callbacks])

    @property
    def template(self) -> PyTree:
        """The state, with shapes in place of arrays."""
        return self._make_state(self._shapes)

    @property
    def state(self) -> PyTree:
        """The trainer's state. The next step deletes its arrays."""
        return self._make_state(self._arrays)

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
        self.is_sound = False
        with self._budget.guard():
            while len(rows) < count:
                rows += self._advance_in_one_queue(min(count - len(rows), _LONGEST_QUEUE))
        self.is_sound = True
        return rows

    def drop_state(self) -> None:
        """Frees the state's memory."""
        self._arrays = []

    def as_text(self) -> str:
        """The compiled step, as XLA prints it."""
        return self._step.as_text() or ""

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

    def _compile_init(self, lent: list[_Program]) -> list[jax.ShapeDtypeStruct]:
        """Compiles `init`, and returns the shapes and shardings of the state's arrays."""
        make_meta = _flatten(self._plan.meta)[1]

        def init(trainer: list[Array], meta: list[Array], seed: Array) -> list[Array]:
            state = self._make_trainer(trainer).init(make_meta(meta), as_key(seed))
            arrays, self._make_state = _flatten(state)
            return arrays

        jitted = jax.jit(adapt_to_cpu(init), keep_unused=True)
        traced = jitted.trace(*self._init_arguments(self._plan.meta))
        self._budget.check(_tree_bytes(traced.out_info) // self._mesh.size, "The run's state")
        self._init = self._compile(traced, lent, "Starting the run")
        outputs = zip(traced.out_info, self._init.output_shardings, strict=True)
        return [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where) for x, where in outputs]

    def _compile_step(self, shapes: list[jax.ShapeDtypeStruct], lent: list[_Program]) -> None:
        """Compiles `step` to keep the state's shardings, so that it can reuse their memory."""

        def step(trainer: list[Array], arrays: list[Array]) -> tuple[list[Array], list[Array]]:
            state, metrics = self._make_trainer(trainer).step(self._make_state(arrays))
            self._metric_names, packed = _pack_metrics(metrics)
            return _flatten(state)[0], packed

        shardings = [shape.sharding for shape in shapes], replicated(self._mesh)
        jitted = jax.jit(
            adapt_to_cpu(step), donate_argnums=1, out_shardings=shardings, keep_unused=True
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
            self._step = self._compile(jitted.trace(self._trainer_arrays, shapes), lent, "One step")

    def _compile(self, traced: Any, lent: list[_Program], what: str) -> Any:
        """The executable, which is one that was `lent` if that is the same."""
        equations = all_equations(traced.jaxpr.eqns)
        callbacks = [x.params["callback"] for x in equations if "callback" in x.params]
        digest = program_digest([traced])
        same = [x.executable for x in lent if (x.digest, x.callbacks) == (digest, callbacks)]
        executable = same[0] if same else traced.lower().compile()
        self._programs.append(_Program(digest, callbacks, executable))
        if analysis := executable.memory_analysis():
            needed = analysis.output_size_in_bytes + analysis.temp_size_in_bytes
            data = {id(array): array for array in self._trainer_arrays}
            self._budget.check(needed + _tree_bytes(data), what)
        return executable


def check_trainer(plan: RunPlan) -> None:
    """Traces a step, which finds the faults between a plan's parts, and the impossible sizes."""
    trainer: Any = plan.trainer
    budget = MemoryBudget(trainer.mesh, plan.table)

    def first_step() -> PyTree:
        state, metrics = trainer.step(trainer.init(plan.meta, jr.key(0)))
        return state, _pack_metrics(metrics)[1]

    with plan.blame(plan.section):
        _check_counts(plan)
        jaxpr, shapes, _ = eqx.filter_make_jaxpr(first_step)()
        budget.check(_tree_bytes(shapes) // trainer.mesh.size, "The run's state")
        # Other arrays may be fused away, but not those that a loop takes or gives.
        for loop in (x for x in all_equations(jaxpr.eqns) if x.primitive.name == "scan"):
            budget.check(_tree_bytes([x.aval for x in loop.outvars]), "One step")


def trace_scoring(plan: RunPlan) -> dict[str, list[Traced]]:
    """Traces the validation and the comparison, so that neither fails after hours of training."""
    programs = {}
    if plan.validation is not None:
        with plan.blame("validation"):
            programs["validation"] = trace_validation(plan.validation, plan.meta, plan.devices)
    if plan.evaluation is not None:
        with plan.blame("evaluation"):
            programs["evaluation"] = plan.evaluation.trace(plan.named(plan.meta), plan.devices)
    for name, each in programs.items():
        needed = max((_tree_bytes(x.out_info) for x in each), default=0) // len(plan.devices)
        MemoryBudget(plan.trainer.mesh, plan.table, [name, "define"]).check(needed, f"The {name}")
    return programs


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


@contextmanager
def _garbage_left_alone() -> Iterator[None]:
    """Tracing makes many objects that live on, and Python's collector would keep visiting them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _flatten(tree: PyTree) -> tuple[list[Any], Callable[[list[Any]], PyTree]]:
    """A pytree's arrays, and the function that puts others in their places."""
    arrays, rest = eqx.partition(tree, eqx.is_array)
    leaves, structure = jax.tree.flatten(arrays)
    return leaves, lambda leaves: eqx.combine(structure.unflatten(leaves), rest)


def _pack_metrics(metrics: dict[str, Any]) -> tuple[list[str], list[Array]]:
    """The names of a row, and its values as one array of floats and one of integers.

    The host then fetches two arrays for each step, however many metrics there are.
    """
    for name in filter(_OWN_METRICS.fullmatch, metrics):
        raise UserError(
            f"A run logs {name!r} itself. Rename the estimator or the metric that it comes from."
        )
    names = sorted(metrics, key=lambda name: (name != "loss", "/" in name, name))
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
