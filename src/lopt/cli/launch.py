"""`lopt recipe run`: the stages of a run, and what it says however it ends."""

import dataclasses
import errno
import shlex
import traceback
from contextlib import ExitStack, nullcontext
from pathlib import Path

import jax
import typer
from jaxtyping import PyTree

from lopt.cli.common import announce_code, start_jax
from lopt.cli.progress import Display, say, warn
from lopt.errors import UserError
from lopt.recipes.building import Builder
from lopt.recipes.jobs import build_job, job_keys
from lopt.recipes.reading import Recipe
from lopt.runs import hosts
from lopt.runs.files import BEST, MODEL, OPTIMIZER, RECIPE, REPORT
from lopt.runs.folder import RunFolder, default_folder
from lopt.runs.job import Job
from lopt.runs.loop import train
from lopt.runs.memory import MemoryBudget
from lopt.runs.program import Program
from lopt.runs.signals import Stopped, StopRequest
from lopt.runs.start import Start
from lopt.runs.writer import Writer, on_device


@dataclasses.dataclass
class Launch:
    """One invocation, on one process."""

    recipe: Recipe
    out: Path | None
    devices: int | None
    resume: bool
    init: Path | None
    cluster: hosts.Cluster
    _folder: RunFolder | None = None
    _parted: bool = False

    def run(self) -> int:
        """Runs the recipe, and returns the exit status."""
        with ExitStack() as stack:
            try:
                self._run(stack.enter_context(StopRequest()), stack)
                return 0
            except Stopped as stopped:
                status = 128 + stopped.signal
                if self._folder is not None or not self.cluster.wanted:
                    _complain(f"Stopped by {stopped.signal.name}.{self._how_to_resume()}")
            except (UserError, OSError) as error:
                status = 1
                _complain(f"{typer.style('Error:', fg='red', bold=True)} {self._explain(error)}")
            except Exception as error:
                if not jax.distributed.is_initialized():
                    raise
                status = 1
                if hosts.is_lost_contact(error):
                    _complain(f"Error: Another process has failed.{self._how_to_resume()}")
                else:
                    _complain(traceback.format_exc() + self._how_to_resume().lstrip())
        if self.cluster.wanted and not self._parted and jax.distributed.is_initialized():
            hosts.abort(status)
        return status

    def _run(self, stop: StopRequest, stack: ExitStack) -> None:
        job = self._build(stop)
        if hosts.is_leader():
            path = self.out or default_folder(self.recipe.file, resume=self.resume)
            self._folder = stack.enter_context(RunFolder(path, resume=self.resume))
            if self._folder.record is not None:
                job = dataclasses.replace(job, name=self._folder.record["name"])
            elif self.resume:
                warn(f"There is no run in {path} to resume, so one starts there.")
        start = Start(job, self._folder, self.init)
        if self._folder is not None:
            devices = _describe(job.trainer.mesh)
            say(f"Compiling {job.name} for {devices}. The run's folder is {self._folder.path}.")
            _warn_of_uneven_shares(job)
        with Builder(self.recipe).blame(("fit" if "fit" in job.table else "trainer",)):
            program = Program(job)
        notes = start.apply(program, warn)
        meta = self._train(job, program, stop, notes)
        del program
        if self._folder is not None:
            self._finish(job, meta, self._folder.path)

    def _build(self, stop: StopRequest) -> Job:
        start_jax(self.devices)
        if not self.cluster.wanted:
            announce_code([(self.recipe, job_keys(self.recipe))])
            return build_job(self.recipe, self.devices)
        if "fit" in self.recipe.table:
            raise self.recipe.error(("fit",), "It trains on one device, so run it on one host.")
        with stop.fatal():
            self.cluster.join(self.devices)
        if hosts.is_leader():
            if self.devices not in (None, count := jax.local_device_count()):
                warn(
                    f"--devices is {self.devices}, but JAX gave each process {count}. To choose a "
                    "process's GPUs, list them in JAX_LOCAL_DEVICE_IDS."
                )
            announce_code([(self.recipe, job_keys(self.recipe))])
        return build_job(self.recipe)

    def _train(
        self, job: Job, program: Program, stop: StopRequest, notes: dict[str, int]
    ) -> PyTree:
        folder, step = self._folder, program.step
        if folder is not None and step:
            say(f"Resuming from step {step}.")
        with (
            stop.deferred(),
            Writer(job, folder, step, warn, notes) if folder else nullcontext() as writer,
            Display(step, job.steps) if folder else nullcontext() as display,
        ):
            signal = train(job, program, writer, stop, display.show if display else lambda _: None)
            meta = hosts.fetch(program.state.meta)
            hosts.leave()
            self._parted = True
        if signal := signal or stop.number:
            raise Stopped(signal)
        return on_device(meta)

    def _finish(self, job: Job, meta: PyTree, folder: Path) -> None:
        from lopt.cli.tables import print_comparison
        from lopt.runs.finish import finish_run

        if job.evaluation is not None:
            say("Comparing with tuned baselines, on fresh seeds.")
        with MemoryBudget(job.trainer.mesh, job.table, ["evaluation"]).guard():
            comparison = finish_run(job, meta, folder, devices=jax.local_devices()[: self.devices])
        if comparison is not None:
            print_comparison(comparison)
        names = (OPTIMIZER, BEST, MODEL, REPORT)
        say(f"Saved in {folder}: {', '.join(x for x in names if (folder / x).exists())}")

    def _explain(self, error: Exception) -> str:
        if not isinstance(error, OSError) or error.filename is None:
            return str(error)
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return (
                f"There is no room to write {error.filename} ({error.strerror}). Free some space."
                f"{self._how_to_resume()}"
            )
        return f"{error.filename}: {error.strerror}."

    def _how_to_resume(self) -> str:
        folder, cluster = self._folder, self.cluster
        if folder is None or folder.record is None:
            return ""
        recipe = folder.path.resolve() / RECIPE
        command = ["lopt", "recipe", "run", str(recipe), "--resume"]
        if not recipe.exists():
            return " To carry on, repeat the command with --resume."
        command += ["--devices", str(self.devices)] if self.devices else []
        steps = folder.checkpoints.steps()
        saved = f"Step {steps[-1]} is saved" if steps else "There is no checkpoint yet"
        where = " on every process, with the flags that join them" if cluster.wanted else ""
        return f" {saved}. To carry on, run{where}:\n  {shlex.join(command)}"


def _describe(mesh: jax.sharding.Mesh) -> str:
    devices = f"{mesh.size} {mesh.devices.flat[0].platform.upper()} device{'s' * (mesh.size > 1)}"
    return f"{devices} in {jax.process_count()} processes" if hosts.several() else devices


def _warn_of_uneven_shares(job: Job) -> None:
    devices = job.trainer.mesh.size
    for estimator in getattr(job.trainer, "estimators", ()) if hosts.several() else ():
        if (count := getattr(estimator, "num_tasks", 0)) % devices:
            warn(
                f"{devices} devices do not divide `num_tasks`, {count}, so the hosts exchange "
                f"those problems' states at every step. Make it a multiple of {devices}."
            )


def _complain(message: str) -> None:
    process = "" if hosts.is_leader() else f"Process {jax.process_index()}: "
    typer.echo(process + message, err=True)
