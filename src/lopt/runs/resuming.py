"""Gives a compiled trainer its first state: fresh, from given weights, or from a checkpoint.

Only process 0 reads the folder, and it sends what it finds to the others, so the hosts need no
shared disk. A `[fit]` run that resumes with another length also has its optimizer told of that
length, since an optimizer may pace itself by it.
"""

import dataclasses
import functools
import json
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.random as jr
import numpy as np
from jaxtyping import PyTree

from lopt._internal.checks import UserError
from lopt._internal.records import checksum
from lopt.reports.run_files import INITIAL, OPTIMIZER
from lopt.runs import hosts
from lopt.runs.compiled import CompiledTrainer
from lopt.runs.folder import RunFolder, keep_replaced_results
from lopt.runs.plan import RunIdentity, RunPlan
from lopt.storage.leaves import decode_leaves, encode_leaves
from lopt.storage.modules import load, save
from lopt.training.fitter import Fitter, FitterState


class ResumePoint:
    """Where a run starts from.

    Building one makes every check that needs no compiled trainer, so that a run is refused before
    the wait for the compiler. `apply` does the rest. On several hosts, every process must do both
    together.

    **Arguments:**

    - `plan`: What to run.
    - `folder`: The claimed folder, on the leader. The other processes get what they need from it.
    - `init`: Weights, or a run's folder, to start from in place of `plan.meta`.
    - `warn`: Is told of what is unexpected, but does not stop the run.
    """

    def __init__(
        self,
        plan: RunPlan,
        folder: RunFolder | None,
        init: Path | None,
        warn: Callable[[str], None],
    ):
        self._plan, self._folder, self._warn = plan, folder, warn
        if hosts.is_multihost():
            self._check_same_as_leader()
        self._given_meta = self._init_checksum = None
        if init is not None and hosts.is_leader():
            self._given_meta = load(init / OPTIMIZER if init.is_dir() else init, like=plan.meta)
            self._init_checksum = checksum(encode_leaves(self._given_meta))
        if folder is not None:
            folder.check_same_run(self._identity, warn)
            folder.check_resumable()
            if init and folder.record is not None and folder.record["init"] != self._init_checksum:
                raise UserError(
                    f"The run in {folder.path} did not start from {init}. Leave out --init to "
                    "resume it."
                )

    @functools.cached_property
    def _identity(self) -> RunIdentity:
        """Found only if it is needed, since it reads all the data on the devices."""
        return RunIdentity.of(self._plan)

    def apply(self, compiled: CompiledTrainer) -> dict[str, int]:
        """Sets the state of `compiled`, and marks the folder as this run's.

        It returns the notes for the run's checkpoints: the length that a fit's state plans for.
        """
        plan, trainer, warn = self._plan, self._plan.trainer, self._warn
        notes = {"num_steps": trainer.num_steps} if isinstance(trainer, Fitter) else {}
        if self._folder is None:
            step, data = 0, b"" if self._given_meta is None else encode_leaves(self._given_meta)
        else:
            step, data = self._claim_and_read(self._folder, compiled)
        [step], data = hosts.max_over_hosts(step), hosts.broadcast_bytes(data)
        if step:
            state = decode_leaves(Path("the checkpoint"), data, compiled.template, on_host=True)
            if isinstance(trainer, Fitter) and (planned := self._outdated_length(step)):
                state, notes["num_steps"] = _replan_fit(trainer, state, plan.seed, planned, warn)
            compiled.restore(state, step)
        elif data:
            compiled.start(decode_leaves(Path(INITIAL), data, plan.meta, on_host=True))
        else:
            compiled.start(plan.meta)
        return notes

    def _outdated_length(self, step: int) -> int | None:
        """The length that a fit's checkpoint plans for, if `steps` has since changed it.

        A checkpoint with no note of it has the length that the run began with.
        """
        assert self._folder is not None and self._folder.record is not None
        began = tomllib.loads(self._folder.record["recipe"])
        planned = self._folder.checkpoints.notes(step).get("num_steps", began["steps"])
        return None if "num_steps" in began["fit"] or planned == self._plan.steps else planned

    def _claim_and_read(self, folder: RunFolder, compiled: CompiledTrainer) -> tuple[int, bytes]:
        """Marks the folder as this run's, and returns the step and the bytes to start from.

        After step 0 the bytes are a whole state. At step 0 they are the weights that the run was
        given, or empty if it starts from `plan.meta`.
        """

        def first_state() -> PyTree:
            meta = self._initial_meta(folder)
            meta = self._plan.meta if meta is None else meta
            return self._plan.trainer.init(meta, jr.key(self._plan.seed))

        newest = folder.checkpoints.newest(compiled.template, self._warn, first_state)
        step, data = newest or (0, b"")
        if step > self._plan.steps:
            raise UserError(
                f"The run in {folder.path} is at step {step}, past the {self._plan.steps} asked "
                f"for. Pass --steps {step} (`steps=`) or more."
            )
        keep_replaced_results(folder.path, step, self._plan.steps, self._warn)
        folder.begin(self._plan, self._identity, self._init_checksum)
        if self._given_meta is not None:
            save(folder.path / INITIAL, self._given_meta)
        if step:
            return step, data
        meta = self._initial_meta(folder)
        return 0, b"" if meta is None else encode_leaves(meta)

    def _initial_meta(self, folder: RunFolder) -> PyTree:
        """The weights that the run was begun with by `init`, or `None` if it was given none."""
        if folder.record is None or folder.record["init"] is None:
            return None
        if not (folder.path / INITIAL).exists():
            raise UserError(f"The run in {folder.path} was begun with --init. Pass that again.")
        return load(folder.path / INITIAL, like=self._plan.meta)

    def _check_same_as_leader(self) -> None:
        """Refuses a plan that is not process 0's: the run would hang, or quietly mix results."""
        plan = self._plan
        ours = [dataclasses.astuple(self._identity), plan.steps, plan.checkpoints.every]
        identity, *timing = json.loads(hosts.broadcast_bytes(json.dumps(ours).encode()))
        differences = RunIdentity(*identity).differences(self._identity)
        if timing != ours[1:]:
            differences.append(f"steps and checkpoints.every were {timing}, and are now {ours[1:]}")
        if differences:
            raise UserError(f"This process's run is not process 0's: {'; '.join(differences)}.")


def _replan_fit(
    fitter: Fitter, state: FitterState, seed: int, planned: int, warn: Callable[[str], None]
) -> tuple[FitterState, int]:
    """Makes a state that was begun for `planned` steps plan for `fitter.num_steps`, if it can.

    An optimizer learns the length in `init` and keeps it in its state. So the plan is in those
    leaves that `init` makes differently for the two lengths, and they take their new values. If the
    run has since changed one of them, as it would a countdown, its new value is unknown and the old
    plan stands.

    **Returns:**

    The state, and the length that it plans for.
    """
    old = jax.tree.leaves(Fitter(fitter.task, planned).init(state.meta, jr.key(seed)))
    new = jax.tree.leaves(fitter.init(state.meta, jr.key(seed)))
    leaves, structure = jax.tree.flatten(state)
    planning = [index for index in range(len(leaves)) if _arrays_differ(old[index], new[index])]
    name = type(state.meta).__name__
    if any(_arrays_differ(leaves[index], old[index]) for index in planning):
        warn(
            f"{name} goes on planning for {planned} steps, since its state cannot be told of "
            f"{fitter.num_steps}. For that plan, start a new run in another folder."
        )
        return state, planned
    for index in planning:
        leaves[index] = new[index]
    if planning:
        warn(
            f"{name} planned for {planned} steps until here, and plans for {fitter.num_steps} from "
            "here on. The result will differ from that of a run that had this length throughout."
        )
    return structure.unflatten(leaves), fitter.num_steps


def _arrays_differ(first: Any, second: Any) -> bool:
    return eqx.is_array(first) and np.asarray(first).tobytes() != np.asarray(second).tobytes()
