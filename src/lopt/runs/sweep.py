"""Carries out the runs of a sweep, in a folder that several processes may share.

Each run is an ordinary run in a folder of its own. A process takes a run by locking it, and records
how it ended before letting go, so no run is made twice and none is lost with a process that dies.
Runs that are alike share their compiled program, and their tuned baselines.
"""

import dataclasses
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import filelock

from lopt._internal.atomic import PARTIAL_FILE_PATTERN
from lopt._internal.checks import RunWarning, UserError
from lopt.evaluation.comparison import Evaluation
from lopt.reports.run_files import LOCK, RECORD
from lopt.reports.sweep_files import OUTCOMES, SWEEP, RunOutcome, SweepRecord, SweepRun
from lopt.reports.table import printable
from lopt.runs.compiled import CompiledTrainer
from lopt.runs.launch import launch
from lopt.runs.loop import Diverged
from lopt.runs.plan import RunIdentity, RunPlan
from lopt.runs.progress import PartDisplay, ProgressDisplay
from lopt.runs.swept_numbers import outline
from lopt.unrolls.carry import array_ids

# Builds a run's plan, and a context that names the recipe's key in a fault found by tracing.
_Prepare = Callable[[SweepRun], tuple[RunPlan, AbstractContextManager[object]]]


class SharedPrograms:
    """Compiles a trainer once for all the plans that differ only in their floats and arrays."""

    def __init__(self) -> None:
        self._floats_seen: dict[Hashable, list[tuple[float, ...]]] = {}
        self._compiled: dict[Hashable, CompiledTrainer] = {}
        self._evaluations: dict[Hashable, Evaluation] = {}

    def expect(self, plan: RunPlan) -> None:
        """Notes a plan that will be run. The floats in which such plans differ are swept."""
        shape, floats = _outline_of(plan)
        self._floats_seen.setdefault(shape, []).append(floats)

    def compile(self, plan: RunPlan) -> CompiledTrainer:
        """A compiled trainer for `plan`, which is an earlier one's program where that can be."""
        shape, floats = _outline_of(plan)
        columns = zip(*self._floats_seen.get(shape, []), strict=True)
        swept = {index for index, values in enumerate(columns) if len(set(values)) > 1}
        key = shape, tuple(None if i in swept else number for i, number in enumerate(floats))
        if key not in self._compiled:
            try:
                self._compiled[key] = CompiledTrainer(plan, swept)
            except Exception as error:
                if not swept:
                    raise
                # Either something needs a Python float, or the same error is about to come again.
                del self._floats_seen[shape]
                compiled, reason = self.compile(plan), str(error).strip().partition("\n")[0]
                message = f"A swept number cannot be traced, so each value is compiled: {reason}"
                warnings.warn(message, RunWarning, stacklevel=1)
                return compiled
        return self._compiled[key].for_plan(plan)

    def share_evaluation(self, plan: RunPlan) -> RunPlan:
        """`plan` with an earlier plan's evaluation if that is the same, since it has tuned once."""
        if plan.evaluation is None:
            return plan
        shared = self._evaluations.setdefault(outline(vars(plan.evaluation)), plan.evaluation)
        return dataclasses.replace(plan, evaluation=shared)


def _outline_of(plan: RunPlan) -> tuple[Hashable, tuple[float, ...]]:
    parts = plan.trainer, plan.meta
    return outline(parts, array_ids(parts))


def open_sweep_folder(path: Path, record: SweepRecord, *, resume: bool) -> None:
    """Begins a sweep in a new or empty folder; or, with `resume`, joins or widens the one there."""
    check_sweep_folder(path, record, resume=resume)
    (path / OUTCOMES).mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path / LOCK):
        begun = check_sweep_folder(path, record, resume=resume)
        if begun is None or record.includes(begun):
            record.write(path)


def check_sweep_folder(path: Path, record: SweepRecord, *, resume: bool) -> SweepRecord | None:
    """Refuses a folder that `record` may not use. Returns the sweep that is there, if one is."""
    if path.exists() and not path.is_dir():
        raise UserError(f"{path} is a file, and not a folder.")
    # Listed first, since another process may begin the sweep at any moment.
    found = [file for file in path.glob("*") if file.name not in (LOCK, OUTCOMES)]
    if not (path / SWEEP).exists():
        if any(not file.match(PARTIAL_FILE_PATTERN) for file in found):
            raise UserError(f"{path} exists, and holds no sweep. Choose a new or empty folder.")
        return None
    if not resume:
        raise UserError(
            f"{path} already holds a sweep. Pass --resume (`resume=True`) to carry it on or to "
            "work on it beside other processes, or choose another folder."
        )
    begun = SweepRecord.read(path)
    differences = RunIdentity(begun.recipe, {}).differences(RunIdentity(record.recipe, {}))
    if not (record.includes(begun) or begun.includes(record)):
        differences.append(f"its grid was {begun.grid}, with the seeds {begun.seeds}")
    if differences:
        raise UserError(
            f"The sweep in {path} cannot resume, since {'; '.join(differences[:5])}. It may gain "
            "values, seeds and steps, but is otherwise fixed. Choose another folder."
        )
    return begun


def run_sweep(
    path: Path,
    steps: dict[SweepRun, int],
    prepare: _Prepare,
    programs: SharedPrograms,
    *,
    progress: bool,
) -> None:
    """Makes each run of `steps` that is not done, and that no other process is making.

    A run that had failed before this call is tried again. One that diverged is not, since it would
    only diverge again.
    """
    earlier = {run: RunOutcome.read(path, run) for run in steps}

    def is_left(run: SweepRun) -> bool:
        if (outcome := RunOutcome.read(path, run)) is None:
            return True
        is_short = outcome.status == "finished" and outcome.steps < steps[run]
        return is_short or (outcome.status == "failed" and outcome == earlier[run])

    # A run that was cut off goes last, in case it was the run itself that killed the process.
    left = sorted(filter(is_left, steps), key=lambda run: (path / run.name).exists())
    display = ProgressDisplay(sum(steps.values()), is_shown=progress)
    done = sum(steps[run] for run in steps if run not in set(left))
    display.say(f"{len(left)} of {len(steps)} runs are left. The sweep's folder is {path}.")
    with display.showing(done):
        for number, run in enumerate(left, start=1 + len(steps) - len(left)):
            with _claim(path, run) as is_mine:
                if is_mine and is_left(run):
                    part = display.part(f"run {number}/{len(steps)}", done, steps[run])
                    status, message = _attempt(path / run.name, run, prepare, programs, part)
                    RunOutcome(status, message, steps[run]).write(path, run)
                    if status != "finished":
                        display.say(f"{run.name} {status}: {message}")
            done += steps[run]


@contextmanager
def _claim(path: Path, run: SweepRun) -> Iterator[bool]:
    """Whether this process has the run to itself. The lock ends with the process, if not before."""
    lock = filelock.FileLock(path / OUTCOMES / f"{run.name}.lock", blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        yield False
        return
    try:
        yield True
    finally:
        lock.release()


def _attempt(
    folder: Path, run: SweepRun, prepare: _Prepare, programs: SharedPrograms, display: PartDisplay
) -> tuple[str, str]:
    """Makes one run, and returns its status and any message. Only a signal gets through."""
    try:
        plan, compiling = prepare(run)
        resume = (folder / RECORD).exists()
        plan = programs.share_evaluation(plan)
        launch(
            plan, folder, resume, display, compiling=compiling, compile=programs.compile, draw=False
        )
    except Diverged as error:
        return "diverged", str(error)
    except Exception as error:
        is_explained = isinstance(error, UserError | OSError)
        return "failed", printable(
            str(error) if is_explained else f"{type(error).__name__}: {error}"
        )
    return "finished", ""
