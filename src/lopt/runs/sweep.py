"""Carries out the runs of a sweep, in a folder that several processes may share.

Each is an ordinary run, and its own folder is the only record of how it went. A process takes a run
by locking that folder, so no run is made twice and none is lost with a process that dies. The runs
that one thread makes in turn share their data, their compiled programs and their tuned baselines.
"""

import dataclasses
import threading
import tomllib
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import filelock
import jax

from lopt._internal.atomic import PARTIAL_FILE_PATTERN
from lopt._internal.checks import DamagedFile, UserError
from lopt.evaluation.comparison import Evaluation
from lopt.runs.compiled import CompiledTrainer
from lopt.runs.dispatch import BUSY, FAILED, dispatch
from lopt.runs.folder import FolderInUse, RunChanged, RunFolder
from lopt.runs.launch import execute_plan
from lopt.runs.loop import Diverged
from lopt.runs.plan import CHANGEABLE_SECTIONS, RunPlan, changed_settings
from lopt.runs.progress import PartDisplay, ProgressDisplay
from lopt.runs.resuming import ResumePoint
from lopt.storage.run_files import EVALUATION, LOCK, RunOutcome
from lopt.storage.sweep_files import SWEEP, SweepRecord, read_outcome

# JAX keeps what it has traced and compiled for the parts of each run, and Linux would end the
# process after about 60 comparisons. So its caches are emptied after this many different trainers.
_MAX_TRAINERS = 10


class Job(NamedTuple):
    """One run of a sweep, as it is sent to a worker.

    **Attributes:**

    - `sweep`: Tells this call of `sweep_recipe` from any other that the worker serves.
    - `build`: Builds the plan, given a dictionary in which builders share their data.
    """

    sweep: str
    folder: Path
    steps: int
    build: Callable[[dict[Any, Any]], RunPlan]

    def needs_running(self) -> bool:
        """Whether the run has not ended, has failed, or has finished at another length.

        A run that diverged is not tried again, since it would only diverge again.
        """
        outcome = read_outcome(self.folder)
        if outcome is None or outcome.status == FAILED:
            return True
        return outcome.status == "finished" and outcome.steps != self.steps


class _ThreadCache(threading.local):
    """What a thread keeps from one run of a sweep for the next."""

    def __init__(self, sweep: str = ""):
        self._sweep = sweep
        self._built = {}
        self._compiled = None
        self._num_trainers = 0  # Trainers and evaluations compiled since the caches were emptied.
        self._evaluations: list[tuple[str, Evaluation]] = []

    def plan(self, job: Job) -> RunPlan:
        """The job's plan, with an earlier plan's evaluation if that is the same."""
        if job.sweep != self._sweep:
            self.__init__(job.sweep)
        if self._num_trainers >= _MAX_TRAINERS:
            self._num_trainers = 0
            self._evaluations = []
            jax.clear_caches()
        plan = job.build(self._built)
        if plan.evaluation is None:
            return plan
        table = plan.table.get("evaluation")
        definitions = plan.table.get("define") if "'ref'" in repr(table) else None
        settings = repr([table, definitions, plan.evaluation.protocol.num_steps])
        for other_settings, other in self._evaluations:
            if other_settings == settings and eqx.tree_equal(other.tasks, plan.evaluation.tasks):
                return dataclasses.replace(plan, evaluation=other)
        self._evaluations.append((settings, plan.evaluation))
        self._num_trainers += 1
        return plan

    def compile(self, plan: RunPlan) -> CompiledTrainer:
        """A compiled trainer, which reuses the previous one's programs if they are the same."""
        previous = self._compiled
        self._compiled = CompiledTrainer(plan, previous)
        if previous is None or previous.digest != self._compiled.digest:
            self._num_trainers += 1
        return self._compiled


_cache = _ThreadCache()


def run_sweep(
    path: Path,
    record: SweepRecord,
    points: Sequence[Sequence[Job]],
    executor: Executor | None,
    progress: bool,
) -> None:
    """Begins or joins the sweep in `path`, and makes those of its points' runs that are left."""
    try:
        _check_points(points, executor)
        path.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path / LOCK):
            begun = check_sweep_folder(path, record, resume=True)
            widest = record if begun is None or record.includes(begun) else begun
            dataclasses.replace(widest, recipe=record.recipe).write(path)
        _run_jobs(path, [job for jobs in points for job in jobs], executor, progress)
    finally:
        _cache.__init__()


def check_sweep_folder(path: Path, record: SweepRecord, *, resume: bool) -> SweepRecord | None:
    """Refuses a folder that `record` may not use. Returns the sweep that is there, if one is."""
    if path.exists() and not path.is_dir():
        raise UserError(f"{path} is a file, and not a folder.")
    # Listed first, since another process may begin the sweep at any moment.
    found = [file for file in path.glob("*") if file.name != LOCK]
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
    before, after = (tomllib.loads(sweep.recipe) for sweep in (begun, record))
    changeable = [name for name in CHANGEABLE_SECTIONS if name != "evaluation"]
    differences = changed_settings(before, after, changeable)
    old_steps, new_steps = before.get("steps"), after.get("steps")
    if (
        isinstance(old_steps, int | float)
        and isinstance(new_steps, int | float)
        and new_steps < old_steps
    ):
        differences.append(f"steps was {old_steps}, and is now {new_steps}")
    if not (record.includes(begun) or begun.includes(record)):
        differences.append(f"its grid was {begun.grid}, with the seeds {begun.seeds}")
    if differences:
        raise UserError(
            f"The sweep in {path} cannot resume, since {'; '.join(differences[:5])}. It may gain "
            "values, seeds and steps, but is otherwise fixed. Choose another folder."
        )
    return begun


def _check_points(points: Sequence[Sequence[Job]], executor: Executor | None) -> None:
    """Refuses a sweep of which no point can be built, or whose runs so far could not resume.

    One run of each point is checked, even if it is finished, since new runs will be ranked with it.
    """
    jobs_to_check = []
    for jobs in points:
        begun = [job for job in jobs if any(job.folder.glob("checkpoints/step-*"))]
        if begun:
            # Prefer a run that has its comparison, so that the evaluation is checked too.
            jobs_to_check.append(max(begun, key=_has_comparison))
    if jobs_to_check:
        with closing(dispatch(_check_same_run, jobs_to_check, executor)) as results:
            for job, status, message in results:
                if status == FAILED:
                    raise UserError(f"The run in {job.folder} cannot be checked. {message}")
                if status != "same":
                    raise UserError(message)
        return
    messages = []
    with closing(dispatch(_build, [jobs[0] for jobs in points], executor)) as results:
        for _, status, message in results:
            if status != FAILED:
                return
            messages.append(message)
    raise UserError(messages[0])


def _run_jobs(path: Path, jobs: list[Job], executor: Executor | None, progress: bool) -> None:
    # A run that was cut off goes last, in case it was the run itself that killed the process.
    left = sorted(filter(Job.needs_running, jobs), key=lambda job: job.folder.exists())
    total_steps = sum(job.steps for job in jobs)
    steps_done = total_steps - sum(job.steps for job in left)
    runs_done = len(jobs) - len(left)
    display = ProgressDisplay(total_steps, is_shown=progress)
    display.say(f"{len(left)} of {len(jobs)} runs are left. The sweep's folder is {path}.")

    def run_here(job: Job) -> tuple[str, str]:
        label = f"run {runs_done + 1}/{len(jobs)}"
        return _run_job(job, display.part(label, steps_done, job.steps))

    results = dispatch(run_here if executor is None else _run_job, left, executor)
    # Workers do not report their steps, so with an executor the bar is hidden by starting it full.
    with closing(results), display.showing(steps_done if executor is None else total_steps):
        for job, status, message in results:
            runs_done += 1
            steps_done += job.steps
            if status == FAILED and job.needs_running():
                job.folder.mkdir(exist_ok=True)
                RunOutcome(status, message, job.steps).write(job.folder)
            if message or executor is not None:
                line = f"{runs_done}/{len(jobs)} {job.folder.name} {status}. {message}"
                display.say(line.strip())


def _has_comparison(job: Job) -> bool:
    return (job.folder / EVALUATION).exists()


def _build(job: Job) -> tuple[str, str]:
    _cache.plan(job)
    return "built", ""


def _check_same_run(job: Job) -> tuple[str, str]:
    """Checks that a job's plan is that of the run in its folder, without locking the folder."""
    plan = _cache.plan(job)
    folder = RunFolder(job.folder, resume=True)
    try:
        folder.read_record()
        resume_point = ResumePoint(plan, folder)
        resume_point.check(_cache.compile(plan), with_evaluation=_has_comparison(job))
    except RunChanged as error:
        return "changed", str(error)
    except (DamagedFile, FileNotFoundError):  # A damaged run must not block the others.
        pass
    return "same", ""


def _run_job(job: Job, display: ProgressDisplay | PartDisplay | None = None) -> tuple[str, str]:
    """Makes one run, unless another process has made it or is making it."""
    if not (job.folder.parent / SWEEP).exists():
        raise UserError(f"A worker cannot see {job.folder.parent}. Choose a folder that all share.")
    try:
        with RunFolder(job.folder, resume=True) as folder:
            if job.needs_running():
                display = display or ProgressDisplay(job.steps, is_shown=False)
                plan = _cache.plan(job)
                execute_plan(plan, folder, display, compile=_cache.compile, with_report=False)
    except FolderInUse:
        return BUSY, "Another process is making it."
    except Diverged as error:
        return "diverged", str(error)
    return "finished", ""
