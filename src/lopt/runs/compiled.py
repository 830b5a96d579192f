"""Compiles a plan's `init` and `step` once each, and refuses a run that cannot fit in memory.

`CompiledTrainer` traces and compiles from shapes alone, before anything large is allocated. So the
compiler's own estimate of the memory needed can be compared with what the devices have. A run that
simply tried would be killed by the operating system, with no message.
"""

import gc
import math
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jax.stages import Traced
from jaxtyping import Array, PyTree

from lopt._internal import jaxprs
from lopt._internal.checks import UserError
from lopt._internal.records import checksum
from lopt._internal.trees import as_key
from lopt.estimators.mixture import without_members
from lopt.evaluation.validation import trace_validation
from lopt.parallel.backend import device_capacity
from lopt.parallel.host_reads import raising_read_errors, readers_of
from lopt.parallel.problems import place, replicate, replicated
from lopt.parallel.rewriting import adapt_to_cpu
from lopt.runs.identity import program_digest
from lopt.runs.plan import RunPlan
from lopt.storage.run_files import MetricsRow

# Several CPU devices deadlock if more than 32 programs with collective operations are queued.
_MAX_QUEUED_STEPS = 24

# Even a problem that keeps no state has a key, a loss and a gradient.
_BYTES_PER_PROBLEM = 32
# A curve is kept in float32, and summarised in float64.
_BYTES_PER_LOSS = 12
# The names that a run's log and `read_runs` add to the metrics of a step.
_RESERVED_METRICS = re.compile(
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

    The trainer's arrays are arguments of its programs, not constants in them. So if an `earlier`
    compiled trainer differs only in those arrays, as in a sweep, its executables are reused.

    **Attributes:**

    - `step`: The number of steps that the state has had.
    - `has_valid_state`: False once a step has failed, which leaves no state that can be used.
    - `digest`: The checksum of its programs and of its metrics' names.
    - `readers`: The host data that its programs read.
    """

    # Both are set while the programs are traced.
    _make_state: Callable[[list[Any]], PyTree]
    _metric_names: list[str]

    def __init__(self, plan: RunPlan, earlier: "CompiledTrainer | None" = None):
        self._plan = plan
        self._mesh = plan.trainer.mesh
        self.step = 0
        self.has_valid_state = True
        self._arrays: list[Array] = []
        self._trainer_arrays, self._make_trainer = _flatten(plan.trainer)
        self._programs: list[_Program] = []
        reusable = [] if earlier is None else earlier._programs
        with plan.blame(plan.trainer.section), _garbage_collection_paused():
            _check_counts(plan)
            self._shapes = self._compile_init(reusable)
            self._compile_step(self._shapes, reusable)
        digests = [program.digest for program in self._programs]
        self.digest = checksum(repr([self._metric_names, *digests]).encode())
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
        self._arrays = self._init(*self._init_arguments(meta))
        self.step = 0
        jax.block_until_ready(self._arrays)

    def restore(self, state: PyTree, step: int) -> None:
        """Sets the state to one that has had `step` steps. Every process must hold all of it."""
        arrays = zip(_flatten(state)[0], self._init.output_shardings, strict=True)
        self._arrays = [place(array, sharding) for array, sharding in arrays]
        self.step = step

    def advance(self, count: int) -> list[MetricsRow]:
        """Takes `count` steps, and returns their metrics."""
        rows = []
        self.has_valid_state = False
        while len(rows) < count:
            rows += self._advance_in_one_queue(min(count - len(rows), _MAX_QUEUED_STEPS))
        self.has_valid_state = True
        return rows

    def drop_state(self) -> None:
        """Frees the state's memory."""
        self._arrays = []

    def as_text(self) -> str:
        """The compiled step, as XLA prints it."""
        return self._step.as_text() or ""

    @raising_read_errors
    def _advance_in_one_queue(self, count: int) -> list[MetricsRow]:
        """Queues `count` steps, at most `_MAX_QUEUED_STEPS`, and waits only for the last."""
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
        meta_arrays, _ = _flatten(meta)
        meta_arrays, seed = replicate((meta_arrays, seed), self._mesh)
        return self._trainer_arrays, meta_arrays, seed

    def _compile_init(self, reusable: list[_Program]) -> list[jax.ShapeDtypeStruct]:
        """Compiles `init`, and returns the shapes and shardings of the state's arrays."""
        _, make_meta = _flatten(self._plan.meta)

        def init(trainer: list[Array], meta: list[Array], seed: Array) -> list[Array]:
            state = self._make_trainer(trainer).init(make_meta(meta), as_key(seed))
            arrays, self._make_state = _flatten(state)
            return arrays

        jitted = jax.jit(adapt_to_cpu(init), keep_unused=True)
        traced = jitted.trace(*self._init_arguments(self._plan.meta))
        _check_memory(
            self._mesh, _tree_bytes(traced.out_info) // self._mesh.size, "The run's state"
        )
        self._init = self._compile(traced, reusable, "Starting the run")
        outputs = zip(traced.out_info, self._init.output_shardings, strict=True)
        return [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where) for x, where in outputs]

    def _compile_step(self, shapes: list[jax.ShapeDtypeStruct], reusable: list[_Program]) -> None:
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
            traced = jitted.trace(self._trainer_arrays, shapes)
            self._step = self._compile(traced, reusable, "One step")

    def _compile(self, traced: Any, reusable: list[_Program], what: str) -> Any:
        """Compiles `traced`, unless `reusable` has the same program, and checks that it fits.

        `what` names the program in the error that is raised if it needs too much memory.
        """
        equations = jaxprs.walk(traced.jaxpr.eqns)
        callbacks = [x.params["callback"] for x in equations if "callback" in x.params]
        digest = program_digest([traced])
        same = [x.executable for x in reusable if (x.digest, x.callbacks) == (digest, callbacks)]
        executable = same[0] if same else traced.lower().compile()
        self._programs.append(_Program(digest, callbacks, executable))
        if analysis := executable.memory_analysis():
            needed = analysis.output_size_in_bytes + analysis.temp_size_in_bytes
            data = {id(array): array for array in self._trainer_arrays}
            _check_memory(self._mesh, needed + _tree_bytes(data), what)
        return executable


def check_trainer(plan: RunPlan) -> None:
    """Traces one step, to find parts of a plan that do not fit together or do not fit in memory."""
    trainer = plan.trainer

    def first_step() -> PyTree:
        state, metrics = trainer.step(trainer.init(plan.meta, jr.key(0)))
        return state, _pack_metrics(metrics)[1]

    with plan.blame(plan.trainer.section):
        _check_counts(plan)
        jaxpr, shapes, _ = eqx.filter_make_jaxpr(first_step)()
        _check_memory(trainer.mesh, _tree_bytes(shapes) // trainer.mesh.size, "The run's state")
        # Other arrays may be fused away, but not the inputs and outputs of a loop.
        for loop in (x for x in jaxprs.walk(jaxpr.eqns) if x.primitive.name == "scan"):
            _check_memory(trainer.mesh, _tree_bytes([x.aval for x in loop.outvars]), "One step")


def trace_scoring(plan: RunPlan) -> dict[str, list[Traced]]:
    """Traces the validation and the comparison, so that neither fails after hours of training."""
    programs = {}
    if plan.validation is not None:
        with plan.blame("validation"):
            programs["validation"] = trace_validation(plan.validation, plan.meta, plan.devices)
    if plan.evaluation is not None:
        with plan.blame("evaluation"):
            programs["evaluation"] = plan.evaluation.trace(plan.named(plan.meta), plan.devices)
    for name, traced in programs.items():
        needed = max((_tree_bytes(x.out_info) for x in traced), default=0) // len(plan.devices)
        _check_memory(plan.trainer.mesh, needed, f"The {name}")
    return programs


def _check_memory(mesh: jax.sharding.Mesh, per_device: int, what: str) -> None:
    """Refuses `what` if it needs more bytes on each device of `mesh` than a device has."""
    device = mesh.local_devices[0]
    needed, holder = per_device, "each device"
    if device.platform == "cpu":  # A host's CPU devices share its memory.
        needed, holder = per_device * len(mesh.local_devices), "this machine"
    capacity = device_capacity(device)
    if needed > capacity:
        raise UserError(
            f"{what} needs at least {_show_bytes(needed)} of memory, and {holder} has "
            f"{_show_bytes(capacity)}. Use fewer problems, seeds or steps, or a smaller model."
        )


@contextmanager
def _garbage_collection_paused() -> Iterator[None]:
    """Speeds up tracing, whose many long-lived objects the collector would keep visiting."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _flatten(tree: PyTree) -> tuple[list[Any], Callable[[list[Any]], PyTree]]:
    """A pytree's arrays, and a function that rebuilds the pytree from a list of arrays."""
    arrays, rest = eqx.partition(tree, eqx.is_array)
    leaves, structure = jax.tree.flatten(arrays)
    return leaves, lambda leaves: eqx.combine(structure.unflatten(leaves), rest)


def _pack_metrics(metrics: dict[str, Any]) -> tuple[list[str], list[Array]]:
    """The names of a row, and its values as one array of floats and one of integers.

    The host then fetches two arrays for each step, however many metrics there are.
    """
    for name in filter(_RESERVED_METRICS.fullmatch, metrics):
        raise UserError(
            f"A run logs {name!r} itself. Rename the estimator or the metric that it comes from."
        )
    # The loss comes first, then the overall metrics, and then those with a prefix.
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
    mesh = plan.trainer.mesh
    problems = sum(x.num_tasks or 0 for x in plan.trainer.named_estimators().values())
    _check_memory(mesh, problems * _BYTES_PER_PROBLEM // mesh.size, "The run")
    evaluation = plan.evaluation and plan.evaluation.protocol
    validation = plan.validation if plan.validation and plan.validation.tasks else None
    for name, part in {"evaluation": evaluation, "validation": validation}.items():
        losses = part.num_seeds * part.num_steps if part else 0
        _check_memory(mesh, losses * _BYTES_PER_LOSS // len(mesh.local_devices), f"The {name}")


def _show_bytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"
