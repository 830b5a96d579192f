"""A run from start to end: `lopt.run`, and the stages that it shares with a recipe's run.

A run claims its folder, checks that it may start or resume there, compiles the trainer, trains,
and then compares the result with tuned baselines if its plan has an evaluation.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, final

import jax
import numpy as np
from jaxtyping import PyTree

from lopt._internal.cache import compilation_cache
from lopt._internal.checks import check_count
from lopt.estimators.mixture import flatten_mixtures
from lopt.evaluation.results import Comparison
from lopt.evaluation.validation import Validation
from lopt.optimizers.optimizer import AbstractOptimizer
from lopt.runs import hosts
from lopt.runs.callbacks import AbstractCallback
from lopt.runs.checkpoints import CheckpointPolicy
from lopt.runs.compiled import CompiledTrainer
from lopt.runs.folder import RunFolder, keep_copies
from lopt.runs.loop import Diverged, RunRecorder, Stopped, StopRequest, on_device, train
from lopt.runs.plan import RunPlan, describe_settings
from lopt.runs.progress import PartDisplay, ProgressDisplay
from lopt.runs.reporting import write_report
from lopt.runs.resuming import ResumePoint
from lopt.storage.run_files import EVALUATION, PLOT, REPORT, RunOutcome
from lopt.training.trainer import Trainer
from lopt.unrolls.unroll import ENDLESS_LENGTH

_logger = logging.getLogger(__name__)


@final
@dataclasses.dataclass(frozen=True)
class RunResult:
    """What `run` and `run_recipe` return.

    **Attributes:**

    - `meta`: What was learned, as it is after the last step.
    - `step`: The number of steps taken, counting those before the run resumed.
    - `best`: `meta` at its best validation score, or `None` if there was no finite score.
    - `model`: The model that a `[fit]` recipe trained, or else `None`.
    - `comparison`: The `Comparison` that ended a recipe's run, or `None` if it has no evaluation.
    - `folder`: Where the run is kept, or `None`.

    On several hosts, only process 0 has `best`, `comparison` and `folder`.
    """

    meta: PyTree = dataclasses.field(repr=False)
    step: int
    best: PyTree = dataclasses.field(repr=False)
    model: PyTree = dataclasses.field(repr=False)
    comparison: Comparison | None = dataclasses.field(repr=False)
    folder: Path | None
    _read_metrics: Callable[[], dict[str, np.ndarray]] = dataclasses.field(repr=False)

    @functools.cached_property
    def metrics(self) -> dict[str, np.ndarray]:
        """Each metric by name, with one value for each step and NaN where it was not measured.

        `"step"` numbers the steps, so `pandas.DataFrame(result.metrics)` is the whole log. A run
        with a folder reads it from there when it is first asked for.

        **Returns:**

        A dictionary of NumPy arrays, all of one length.
        """
        return self._read_metrics()


@compilation_cache()
def run(
    trainer: Trainer,
    meta: PyTree,
    *,
    steps: int,
    folder: str | Path | None = None,
    resume: bool = False,
    seed: int = 0,
    validation: Validation | None = None,
    callbacks: Sequence[AbstractCallback] = (),
    checkpoint_every: int = 1000,
    progress: bool = True,
) -> RunResult:
    """Meta-trains `meta`, with progress, checkpoints and resuming.

    The result is that of `trainer.init(meta, jax.random.key(seed))` and `steps` calls of
    `trainer.step`. A run that is stopped and resumed on the same number of devices ends bit for bit
    as an unbroken one does; a GPU needs `XLA_FLAGS=--xla_gpu_deterministic_ops=true` for that. On
    several hosts, call `jax.distributed.initialize` first, and then this in every process; only
    process 0 prints and writes.

    ```python
    unroll = lopt.InnerTraining(lopt.tasks.Quadratics(10), lopt.ConstantSchedule(50))
    trainer = lopt.Trainer(lopt.PES(unroll, num_tasks=8, window=10))
    result = lopt.run(trainer, lopt.LearnableAdam(), steps=2000, folder="runs/mine", resume=True)
    optimizer, losses = result.meta, result.metrics["loss"]
    ```

    A run goes wrong, and raises a `ValueError`, in three cases.

    - Its last loss is over a quarter above its lowest, and has lost a tenth of the progress. This
      is confirmed by running both sets of weights on the same problems.
    - Every problem diverges for 100 steps in a row.
    - Its meta-gradient is exactly zero on all of its first 100 steps.

    To resume, the settings, the first weights, and checksums of the data and of the compiled
    programs' text must match the folder's. The first step is replayed too, and must come out the
    same to within one or two percent. A program's text changes with the libraries' versions and the
    devices, so an edit that is made together with such a change is noticed only if it shows in the
    settings or the first step. The same holds for Python code that a step calls back. Large data on
    the host is checked by a sample, as `from_source` describes.

    Before a resumed run replaces a result, it keeps a copy under a name with the step, such as
    `optimizer-step-2000.eqx`. Those copies are never removed.

    **Arguments:**

    - `trainer`: Any `Trainer`.
    - `meta`: What to learn, as it is before the first step.
    - `steps`: The step at which to end. To extend a run, resume it with more.
    - `folder`: A new or empty folder for the metrics, the checkpoints and the result. With `None`,
        nothing is written.
    - `resume`: Carry on from the folder's newest checkpoint, or start if it has no run yet. It is
        refused if the code, the settings, the first weights or the data differ from the run's.
    - `seed`: Chooses all of the run's random numbers.
    - `validation`: Scores `meta` at intervals and at the end, so that the best so far is kept.
    - `callbacks`: Each is given the run's settings, the metrics of every step, and `meta`.
    - `checkpoint_every`: The steps between checkpoints. A run also saves one every two minutes,
        when it is interrupted, and at its end.
    - `progress`: Whether to show how the run is going, in a terminal or in a notebook.

    **Returns:**

    A `RunResult`. Ctrl-C or SIGTERM ends the current steps, saves a checkpoint, and raises a
    `KeyboardInterrupt` whose `result` is the `RunResult` so far. That is `None` if training had not
    begun, or if a second Ctrl-C cut the saving short. A run that ends far worse than it has been
    raises a `ValueError`, whose `result.meta` is its good weights. So is its `optimizer.eqx`.
    An error from a validation or a callback has the `result` so far.
    """
    if not isinstance(trainer, Trainer):
        raise ValueError(f"`trainer` must be a `lopt.Trainer`, got a {type(trainer).__name__}.")
    if not isinstance(validation, Validation | None):
        raise ValueError(f"`validation` must be a `lopt.Validation`, got {validation!r}.")
    if validation and validation.tasks and not isinstance(meta, AbstractOptimizer):
        raise ValueError(
            f"`validation` trains tasks with `meta`, which is a {type(meta).__name__} and no "
            "optimizer. Give a function instead: `Validation(score=lambda meta, key: ...)`."
        )
    if not all(isinstance(callback, AbstractCallback) for callback in callbacks):
        raise ValueError(f"`callbacks` must be `lopt.AbstractCallback`s, got {callbacks!r}.")
    check_count("steps", steps, maximum=ENDLESS_LENGTH - 1)
    check_count("seed", seed, minimum=0, maximum=2**31 - 1)
    check_count("checkpoint_every", checkpoint_every)
    steps, seed = int(steps), int(seed)  # TOML cannot hold one of NumPy's integers.
    plan = RunPlan(
        name=type(meta).__name__,
        table=describe_settings(trainer, meta, validation) | {"steps": steps, "seed": seed},
        steps=steps,
        seed=seed,
        trainer=trainer,
        meta=meta,
        evaluation=None,
        validation=validation,
        checkpoints=CheckpointPolicy(int(checkpoint_every)),
        callbacks=callbacks,
        devices=tuple(trainer.mesh.local_devices),
    )
    return launch(plan, folder, resume=resume, progress=progress)


def launch(
    plan: RunPlan, path: str | Path | None, resume: bool, progress: bool, init: Path | None = None
) -> RunResult:
    """Carries out a plan, with the arguments of `run_recipe`. All hosts must call this together."""
    if resume and path is None:
        raise ValueError("`resume` needs the `folder` of the run.")
    display = ProgressDisplay(plan.steps, is_shown=progress and hosts.is_leader())
    uses_folder = hosts.is_leader() and path is not None
    claim = RunFolder(Path(path or ""), resume=resume) if uses_folder else nullcontext()
    with claim as folder:
        if folder is not None and folder.record is None and resume:
            _logger.warning(f"There is no run in {path} to resume, so one starts there.")
        return execute_plan(plan, folder, display, init)


def execute_plan(
    plan: RunPlan,
    folder: RunFolder | None,
    display: ProgressDisplay | PartDisplay,
    init: Path | None = None,
    compile: Callable[[RunPlan], CompiledTrainer] = CompiledTrainer,
    with_report: bool = True,
) -> RunResult:
    """Compiles, trains and evaluates a plan. The caller must have entered any `folder`.

    A sweep passes its own `compile`, which reuses programs between runs. Without `with_report`, no
    plots and no report are written.
    """
    if folder is not None and folder.record is not None:
        plan = dataclasses.replace(plan, name=folder.record["name"])
    with StopRequest() as stop:
        resume_point = ResumePoint(plan, folder, init)
        where = f" The run's folder is {folder.path}." if folder else ""
        display.say(f"Compiling {plan.name} for {_describe_devices(plan.trainer.mesh)}.{where}")
        if hosts.is_leader():
            _warn_of_uneven_sharding(plan)
        compiled = compile(plan)
        resume_point.check(compiled)
        notes = resume_point.apply(compiled, _logger.warning)
        if compiled.step:
            display.say(f"Resuming from step {compiled.step}.")

        recorder = RunRecorder(plan, folder, hosts.is_leader(), _logger.warning, notes)
        with stop.deferred(), recorder.recording(compiled.step), display.showing(compiled.step):
            try:
                signal = train(plan, compiled, recorder, stop, display.show)
            except Diverged as error:
                result = _result_so_far(plan, compiled, recorder, folder)
                meta = result.meta if error.good is None else error.good
                error.result = dataclasses.replace(result, meta=meta)
                if folder is not None:
                    RunOutcome("diverged", str(error), plan.steps).write(folder.path)
                raise
            except Exception as error:
                if compiled.has_valid_state and not hosts.is_multihost():
                    _attach_result(_result_so_far(plan, compiled, recorder, folder), error)
                raise
            result = _result_so_far(plan, compiled, recorder, folder)
            is_leader = hosts.is_leader()
            hosts.disconnect()
        compiled.drop_state()  # The comparison may need its memory.
        signal = signal or stop.signal_number
        if signal:
            raise Stopped(signal, result)
        try:
            return _compare_and_report(plan, result, display, with_report) if is_leader else result
        except (Stopped, Exception) as error:
            _attach_result(result, error)
            raise


def _attach_result(result: RunResult, error: Any) -> None:
    """Sets `error.result`. If the run has no folder, that is the only copy of what was learned."""
    error.result = result
    if result.folder is None:
        error.add_note(f"This error's `result` has what was learned in {result.step} steps.")


def _result_so_far(
    plan: RunPlan, compiled: CompiledTrainer, recorder: RunRecorder, folder: RunFolder | None
) -> RunResult:
    """Gathers the result from the devices. On several hosts, all must call this together."""
    trainer, state = plan.trainer, compiled.state
    return RunResult(
        meta=on_device(hosts.fetch_to_host(state.meta)),
        step=compiled.step,
        best=recorder.best,
        model=trainer.model(state),
        comparison=None,
        folder=None if folder is None else folder.path,
        _read_metrics=recorder.metrics_up_to(compiled.step),
    )


def _compare_and_report(
    plan: RunPlan, result: RunResult, display: ProgressDisplay | PartDisplay, with_report: bool
) -> RunResult:
    """Compares the result with the plan's baselines, and writes a recipe's report."""
    if plan.evaluation is not None:
        display.say("Comparing with tuned baselines, on fresh seeds.")
        comparison = plan.evaluation.compare(plan.named(result.meta), devices=plan.devices)
        result = dataclasses.replace(result, comparison=comparison)
        if result.folder is not None:
            keep_copies(result.folder, [EVALUATION, PLOT], plan.steps)
            if with_report:
                comparison.write_figures(result.folder)
            else:
                comparison.write_json(result.folder / EVALUATION)
    if result.folder is not None and plan.is_recipe and with_report:
        write_report([result.folder], result.folder / REPORT)
    if result.folder is not None:
        RunOutcome("finished", "", plan.steps).write(result.folder)
    return result


def _describe_devices(mesh: jax.sharding.Mesh) -> str:
    platform = mesh.devices.flat[0].platform.upper()
    noun = "devices" if mesh.size > 1 else "device"
    devices = f"{mesh.size} {platform} {noun}"
    return f"{devices} in {jax.process_count()} processes" if hosts.is_multihost() else devices


def _warn_of_uneven_sharding(plan: RunPlan) -> None:
    """Warns of each estimator whose problems cannot be shared equally among the hosts' devices."""
    estimators = plan.trainer.named_estimators()
    devices = plan.trainer.mesh.size
    if not hosts.is_multihost():
        return
    for estimator in flatten_mixtures(estimators, estimators.values()).values():
        count = estimator.num_tasks or 0
        if count % devices:
            _logger.warning(
                f"{devices} devices do not divide `num_tasks`, {count}, so the hosts exchange "
                f"those problems' states at every step. Make it a multiple of {devices}."
            )
