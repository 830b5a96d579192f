"""Trains a task from several seeds with a finished optimizer, in one compiled function.

The seeds are spread over the devices as an estimator's problems are. A seed's key alone decides its
task, first model and batches, so optimizers that are given one key face the same runs. A
`MultiSeedRunner` keeps the task on the devices, for tuning and validation to run again and again.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.stages import Traced
from jaxtyping import Array, Float, Key, PRNGKeyArray, PyTree

from lopt._internal.cache import compilation_cache
from lopt._internal.checks import check_choice, check_count
from lopt._internal.trees import as_threefry
from lopt.optimizers.optax_bridge import AnyOptimizer, as_optimizer
from lopt.optimizers.optimizer import AbstractOptimizer
from lopt.parallel import backend
from lopt.parallel.host_reads import raising_read_errors
from lopt.parallel.problems import make_mesh, map_problems, replicate, use_mesh
from lopt.parallel.read_ahead import ReadAhead
from lopt.tasks.task import AbstractTask, AbstractTaskFamily
from lopt.unrolls import descent
from lopt.unrolls.purity import check_pure

OptimizerFactory = Callable[[Any], AnyOptimizer]
RecordFunction = Callable[..., PyTree]

# How many batches a final model is scored on.
_SCORING_BATCHES = 32
# The rest of an accelerator's memory is left for whatever else the caller keeps there.
_MEMORY_SHARE = 0.7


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
class MultiSeedRunner(eqx.Module):
    """A task laid out on this process's devices, ready for any optimizer to train."""

    tasks: AbstractTaskFamily
    num_steps: int = eqx.field(static=True)
    num_seeds: int = eqx.field(static=True)
    record: RecordFunction | None
    splits: tuple[str, ...] = eqx.field(static=True)
    mesh: Mesh = eqx.field(static=True)

    def __init__(
        self,
        task: AbstractTaskFamily,
        num_steps: int,
        num_seeds: int,
        record: RecordFunction | None = None,
        splits: Sequence[str] = (),
        devices: Sequence[Any] | None = None,
    ):
        check_count("num_steps", num_steps)
        check_count("num_seeds", num_seeds)
        if not isinstance(task, AbstractTaskFamily):
            raise ValueError(f"`task` must be a task or a task family, got {type(task).__name__}.")
        self.splits = (splits,) if isinstance(splits, str) else tuple(splits)
        for split in self.splits:
            check_choice("splits", split, ["train", "valid", "test"])
        self.mesh = make_mesh((devices or jax.local_devices())[:num_seeds])
        self.tasks = replicate(task, self.mesh)
        self.num_steps, self.num_seeds, self.record = num_steps, num_seeds, record

    def run(
        self, optimizer: AnyOptimizer, key: PRNGKeyArray, *, scored: Sequence[str] | None = None
    ) -> Curves:
        """Trains from every seed, and scores the final models on the splits in `scored`.

        By default those are all of `splits`. Any other split gets scores of zero. The choice is
        passed as traced flags, so that leaving a split out compiles nothing new.
        """
        return self.run_with_factory(as_optimizer, as_optimizer(optimizer), key, scored=scored)

    def run_with_factory(
        self,
        make: OptimizerFactory,
        argument: PyTree,
        key: PRNGKeyArray,
        *,
        scored: Sequence[str] | None = None,
    ) -> Curves:
        """Trains with `make(argument)`, called under `jit` so that all values compile once."""
        arguments = self._arguments(make, argument, key, scored)
        curves = raising_read_errors(_run)(*arguments, at_once=self._seeds_at_once(arguments))
        # CPU devices deadlock once a few dozen computations that exchange data are queued.
        return jax.block_until_ready(curves)

    def trace(self, make: OptimizerFactory, argument: PyTree, key: PRNGKeyArray) -> Traced:
        """Traces `run_with_factory`, and so raises if the optimizer cannot train the task."""
        arrays, rest = eqx.partition(self._arguments(make, argument, key, None), eqx.is_array)

        def run(arrays: PyTree) -> list[Array]:
            curves = _run(*eqx.combine(arrays, rest), at_once=1)
            return jax.tree.leaves(eqx.filter(curves, eqx.is_array))

        return jax.jit(run, keep_unused=True).trace(arrays)

    def lower(self, make: OptimizerFactory, argument: PyTree, key: PRNGKeyArray) -> Any:
        """Lowers the program that `run_with_factory` tries first, so it can be compiled ahead."""
        arguments = self._arguments(make, argument, key, None)
        return _run.lower(*arguments, at_once=self._most_seeds_at_once())  # pyright: ignore[reportFunctionMemberAccess]

    def _most_seeds_at_once(self) -> int:
        """How many seeds a device trains together if memory allows: one on a CPU, else all."""
        return 1 if backend.on_cpu() else math.ceil(self.num_seeds / self.mesh.size)

    def _arguments(
        self, make: OptimizerFactory, argument: PyTree, key: Array, scored: Sequence[str] | None
    ) -> tuple:
        """The positional arguments of `_run`, with their arrays copied to every device."""
        is_scored = {split: np.asarray(scored is None or split in scored) for split in self.splits}
        return self, make, *replicate((argument, key, is_scored), self.mesh)

    @eqx.filter_jit
    def normalise(
        self, loss: Float[Array, "seeds n"], key: PRNGKeyArray
    ) -> Float[Array, "seeds n"]:
        """Puts each row of `loss` through the `normalise` of the task that its seed drew."""

        def normalise_seed(loss: Array, key: PRNGKeyArray) -> Array:
            task_key = jr.split(key, 4)[0]  # As in `_train`.
            task = self.tasks.sample(task_key)
            return jax.vmap(task.normalise)(loss)

        return jax.vmap(normalise_seed)(loss, self._seed_keys(key))

    def _seeds_at_once(self, arguments: tuple) -> int:
        """How many seeds fit in an accelerator's memory, by the compiler's memory analysis."""
        count = self._most_seeds_at_once()
        while count > 1:
            program = _run.lower(*arguments, at_once=count).compile()  # pyright: ignore[reportFunctionMemberAccess]
            use = program.compiled.memory_analysis()
            needed = use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes
            room = _MEMORY_SHARE * backend.device_capacity(self.mesh.local_devices[0])
            if needed <= room:
                break
            count = max(int(count * room / needed), 1)
        return count

    def _seed_keys(self, key: PRNGKeyArray) -> Key[Array, " seeds"]:
        return jr.split(as_threefry(key), self.num_seeds)

    def _train(self, optimizer: AbstractOptimizer, key: PRNGKeyArray, is_scored: PyTree) -> PyTree:
        """One seed's run, as the fields of `Curves`. `normalise` splits `key` in the same way."""
        task_key, start_key, step_key, score_key = jr.split(key, 4)
        descent.check_start(optimizer, self.tasks, self.num_steps)
        task = self.tasks.sample(task_key)
        state = descent.start(optimizer, task, self.num_steps, start_key)
        layout = descent.find_layout(optimizer, task, state)

        def step(arrays: list[Array], key: PRNGKeyArray) -> PyTree:
            before = layout.unpack(arrays)
            after, report = descent.step(optimizer, task, before, key)
            recorded = None
            if self.record is not None:
                params = before.partition()[0]
                arguments = [params, report.grads, before.optimizer_state]
                if _takes_updates(self.record):
                    arguments.append(report.updates)
                recorded = self.record(*arguments)
            return layout.pack(after), (report.loss, eqx.filter(recorded, eqx.is_array_like))

        arrays = layout.pack(state)
        reader = ReadAhead(step, arrays, jr.split(step_key, self.num_steps), task)

        def body(arrays: list[Array], key_and_batches: PyTree) -> PyTree:
            return reader.step(arrays, *key_and_batches)

        arrays, (losses, records) = reader.feed(partial(jax.lax.scan, body), arrays)
        state = layout.unpack(arrays)
        for split in self.splits:
            check_pure(type(task).__name__, partial(task.batch, score_key, split))
        final = {
            split: _score(task, state, split, score_key, is_scored[split]) for split in self.splits
        }
        return losses, eqx.filter(state.model, eqx.is_inexact_array), records, final


@eqx.filter_jit
def _run(
    runner: MultiSeedRunner,
    make: Callable,
    argument: PyTree,
    key: PRNGKeyArray,
    is_scored: PyTree,
    at_once: int,
) -> Curves:
    """Trains every seed with `make(argument)`, up to `at_once` of them at a time on each device.

    `is_scored` has a flag for each split, which says whether to score the final models on it.
    """

    def prepare(shared: PyTree) -> PyTree:
        runner, make, argument, is_scored = shared
        optimizer = as_optimizer(make(argument))
        return lambda key: (None, runner._train(optimizer, key, is_scored))

    with use_mesh(runner.mesh):
        shared = runner, make, argument, is_scored
        keys = runner._seed_keys(key)
        _, fields = map_problems(prepare, shared, keys, vectorise=False, max_block_size=at_once)
        return Curves(*fields)


def held_out_splits(tasks: AbstractTaskFamily) -> list[str]:
    """Those of `"valid"` and `"test"` from which a task can draw a batch that has any data."""

    def has_data(split: str) -> bool:
        try:
            batch = eqx.filter_eval_shape(
                lambda x: x.sample(jr.key(0)).batch(jr.key(0), split), tasks
            )
        except (ValueError, KeyError):  # A user's data may have left the split empty.
            return False
        return batch is not None

    return list(filter(has_data, ["valid", "test"]))


def check_measure(measure: str, tasks: Mapping[str, AbstractTaskFamily]) -> None:
    """Refuses a `measure` that is unknown, or that one of the named tasks cannot supply."""
    check_choice("measure", measure, ["mean", "final", "valid"])
    if measure != "valid":
        return
    for name, task in tasks.items():
        if "valid" not in held_out_splits(task):
            raise ValueError(
                f"`measure` is 'valid', but the task {name!r} has no such split. Give it one, "
                "or choose from: final, mean."
            )


def _takes_updates(record: RecordFunction) -> bool:
    """Whether `record` has a fourth positional parameter for the updates.

    One that has a default counts only if it is called `update` or `updates`.
    """
    parameters = list(inspect.signature(record).parameters.values())
    if len(parameters) < 4:
        return False
    fourth = parameters[3]
    if fourth.kind not in (fourth.POSITIONAL_ONLY, fourth.POSITIONAL_OR_KEYWORD):
        return False
    return fourth.default is fourth.empty or fourth.name in ("update", "updates")


def _score(
    task: AbstractTask, state: descent.DescentState, split: str, key: PRNGKeyArray, wanted: Array
) -> dict[str, Array]:
    """The mean loss and metrics of a final model on `split`, or zeros if they are not `wanted`."""

    @jax.jit
    def score() -> dict[str, Array]:
        keys = jr.split(key, _SCORING_BATCHES)
        loss, aux = lax.map(lambda key: descent.score(task, state, split, key), keys)
        return {name: jnp.mean(x.astype(float)) for name, x in (aux | {"loss": loss}).items()}

    return lax.cond(wanted, score, lambda: jax.tree.map(jnp.zeros_like, jax.eval_shape(score)))


@compilation_cache()
def evaluate(
    optimizer: AnyOptimizer,
    task: AbstractTaskFamily,
    *,
    num_steps: int,
    num_seeds: int = 8,
    key: PRNGKeyArray,
    record: RecordFunction | None = None,
    splits: Sequence[str] = (),
) -> Curves:
    """Trains a task from several seeds, spread over this process's devices.

    One `key` gives every optimizer the same tasks, initial models and batches.

    ```python
    curves = lopt.evaluate(optax.adam(1e-2), task, num_steps=200, key=jax.random.key(0))
    print(curves.loss[:, -1].mean())
    ```

    **Arguments:**

    - `optimizer`: An `AbstractOptimizer`, or one of optax's.
    - `task`: A task, or a family from which each seed draws one.
    - `num_steps`, `num_seeds`: The length and the number of the runs.
    - `key`: The randomness of all the runs.
    - `record`: `record(params, grads, state, updates)` is kept from every step. It is given the
        parameters and the optimizer's state before the update, the gradient at those parameters,
        and the update, which it may leave out. The optimizer's `state_by_path` finds one
        parameter's part of the state.
    - `splits`: The splits to score the final models on: in inference mode, over 32 batches.

    **Returns:**

    The `Curves` of the runs.
    """
    return MultiSeedRunner(task, num_steps, num_seeds, record, splits).run(optimizer, key)
