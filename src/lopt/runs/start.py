"""Gives a program its first state: fresh, from given weights, or from a checkpoint."""

import dataclasses
import json
import tomllib
from collections.abc import Callable
from pathlib import Path

import jax.random as jr
from jaxtyping import PyTree

from lopt.errors import UserError
from lopt.runs import hosts
from lopt.runs.files import INITIAL, OPTIMIZER
from lopt.runs.folder import RunFolder
from lopt.runs.identity import Identity
from lopt.runs.job import Job
from lopt.runs.keeping import keep_results
from lopt.runs.program import Program
from lopt.runs.replanning import replan
from lopt.storage.leaves import decode_leaves, encode_leaves
from lopt.storage.modules import load, save
from lopt.storage.records import checksum
from lopt.training.fitter import Fitter


class Start:
    """Checks all that it can at once, before the wait for the compiler.

    **Arguments:**

    - `job`: What to run.
    - `folder`: The claimed folder, on the leader. The other processes get what they need from it.
    - `init`: Weights, or a run's folder, to start from in place of `job.meta`.
    """

    def __init__(self, job: Job, folder: RunFolder | None, init: Path | None):
        self._job, self._folder, self._identity = job, folder, Identity.of(job)
        if hosts.several():
            self._check_others()
        self._meta = self._init = None
        if folder is not None:
            folder.check_same(self._identity)
            folder.check_resumable()
            if init is not None:
                self._meta = load(init / OPTIMIZER if init.is_dir() else init, like=job.meta)
                self._init = checksum(encode_leaves(self._meta))
                if folder.record is not None and folder.record["init"] != self._init:
                    raise UserError(
                        f"The run in {folder.path} did not start from {init}. Leave out --init to "
                        "resume it."
                    )

    def apply(self, program: Program, warn: Callable[[str], None]) -> dict[str, int]:
        """Sets the state of `program`, and marks the folder as this run's.

        It returns the notes for the run's checkpoints: the length that a fit's state plans for.
        """
        trainer = self._job.trainer
        notes = {"num_steps": trainer.num_steps} if isinstance(trainer, Fitter) else {}
        step, data = (0, b"") if self._folder is None else self._find(self._folder, program, warn)
        [step], data = hosts.largest(step), hosts.share(data)
        if step:
            state = decode_leaves(Path("the checkpoint"), data, program.template, on_host=True)
            if isinstance(trainer, Fitter) and (planned := self._planned(step)):
                state, notes["num_steps"] = replan(trainer, state, self._job.seed, planned, warn)
            program.restore(state, step)
        elif data:
            program.start(decode_leaves(Path(INITIAL), data, self._job.meta, on_host=True))
        else:
            program.start(self._job.meta)
        return notes

    def _planned(self, step: int) -> int | None:
        """The length that a fit's checkpoint plans for, if `steps` has since changed it.

        A checkpoint with no note of it has the length that the run began with.
        """
        assert self._folder is not None and self._folder.record is not None
        began = tomllib.loads(self._folder.record["recipe"])
        planned = self._folder.checkpoints.notes(step).get("num_steps", began["steps"])
        return None if "num_steps" in began["fit"] or planned == self._job.steps else planned

    def _find(
        self, folder: RunFolder, program: Program, warn: Callable[[str], None]
    ) -> tuple[int, bytes]:
        def first_state() -> PyTree:
            meta = self._initial_meta(folder)
            meta = self._job.meta if meta is None else meta
            return self._job.trainer.init(meta, jr.key(self._job.seed))

        checkpoint = folder.checkpoints.newest(program.template, warn, first_state)
        if checkpoint is not None and checkpoint[0] > self._job.steps:
            raise UserError(
                f"The run in {folder.path} is at step {checkpoint[0]}, past the recipe's "
                f"{self._job.steps}. Pass --steps {checkpoint[0]} or more."
            )
        keep_results(folder.path, checkpoint[0] if checkpoint else 0, self._job.steps, warn)
        folder.begin(self._job.name, self._identity, self._init)
        if self._meta is not None:
            save(folder.path / INITIAL, self._meta)
        if checkpoint is not None:
            return checkpoint
        meta = self._initial_meta(folder)
        return 0, b"" if meta is None else encode_leaves(meta)

    def _initial_meta(self, folder: RunFolder) -> PyTree:
        if folder.record is None or folder.record["init"] is None:
            return None
        if not (folder.path / INITIAL).exists():
            raise UserError(f"The run in {folder.path} was begun with --init. Pass that again.")
        return load(folder.path / INITIAL, like=self._job.meta)

    def _check_others(self) -> None:
        """Processes that ran different programs would hang, or quietly mix their results."""
        job = self._job
        ours = [dataclasses.astuple(self._identity), job.steps, job.checkpoints.every]
        identity, *timing = json.loads(hosts.share(json.dumps(ours).encode()))
        differences = Identity(*identity).differences(self._identity)
        if timing != ours[1:]:
            differences.append(f"steps and checkpoints.every were {timing}, and are now {ours[1:]}")
        if differences:
            raise UserError(f"This process's run is not process 0's: {'; '.join(differences)}.")
