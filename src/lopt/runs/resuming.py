"""Tells the optimizer of a `[fit]` run that the run's length has changed.

Gives a program its first state: fresh, from given weights, or from a checkpoint.
"""

import dataclasses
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
from lopt.reports.run_files import INITIAL, OPTIMIZER
from lopt.runs import hosts
from lopt.runs.compiled import CompiledTrainer
from lopt.runs.folder import RunFolder, keep_results
from lopt.runs.plan import RunIdentity, RunPlan
from lopt.storage.leaves import decode_leaves, encode_leaves
from lopt.storage.manifest import checksum
from lopt.storage.modules import load, save
from lopt.training.fitter import Fitter, FitterState


class ResumePoint:
    """Checks all that it can at once, before the wait for the compiler.

    **Arguments:**

    - `plan`: What to run.
    - `folder`: The claimed folder, on the leader. The other processes get what they need from it.
    - `init`: Weights, or a run's folder, to start from in place of `plan.meta`.
    """

    def __init__(self, plan: RunPlan, folder: RunFolder | None, init: Path | None):
        self._plan, self._folder, self._identity = plan, folder, RunIdentity.of(plan)
        if hosts.is_multihost():
            self._check_others()
        self._meta = self._init = None
        if init is not None and hosts.is_leader():
            self._meta = load(init / OPTIMIZER if init.is_dir() else init, like=plan.meta)
            self._init = checksum(encode_leaves(self._meta))
        if folder is not None:
            folder.check_same(self._identity)
            folder.check_resumable()
            if init and folder.record is not None and folder.record["init"] != self._init:
                raise UserError(
                    f"The run in {folder.path} did not start from {init}. Leave out --init to "
                    "resume it."
                )

    def apply(self, compiled: CompiledTrainer, warn: Callable[[str], None]) -> dict[str, int]:
        """Sets the state of `compiled`, and marks the folder as this run's.

        It returns the notes for the run's checkpoints: the length that a fit's state plans for.
        """
        trainer = self._plan.trainer
        notes = {"num_steps": trainer.num_steps} if isinstance(trainer, Fitter) else {}
        if self._folder is None:
            step, data = 0, b"" if self._meta is None else encode_leaves(self._meta)
        else:
            step, data = self._find(self._folder, compiled, warn)
        [step], data = hosts.max_over_hosts(step), hosts.broadcast_bytes(data)
        if step:
            state = decode_leaves(Path("the checkpoint"), data, compiled.template, on_host=True)
            if isinstance(trainer, Fitter) and (planned := self._planned(step)):
                state, notes["num_steps"] = replan(trainer, state, self._plan.seed, planned, warn)
            compiled.restore(state, step)
        elif data:
            compiled.start(decode_leaves(Path(INITIAL), data, self._plan.meta, on_host=True))
        else:
            compiled.start(self._plan.meta)
        return notes

    def _planned(self, step: int) -> int | None:
        """The length that a fit's checkpoint plans for, if `steps` has since changed it.

        A checkpoint with no note of it has the length that the run began with.
        """
        assert self._folder is not None and self._folder.record is not None
        began = tomllib.loads(self._folder.record["recipe"])
        planned = self._folder.checkpoints.notes(step).get("num_steps", began["steps"])
        return None if "num_steps" in began["fit"] or planned == self._plan.steps else planned

    def _find(
        self, folder: RunFolder, compiled: CompiledTrainer, warn: Callable[[str], None]
    ) -> tuple[int, bytes]:
        def first_state() -> PyTree:
            meta = self._initial_meta(folder)
            meta = self._plan.meta if meta is None else meta
            return self._plan.trainer.init(meta, jr.key(self._plan.seed))

        checkpoint = folder.checkpoints.newest(compiled.template, warn, first_state)
        if checkpoint is not None and checkpoint[0] > self._plan.steps:
            raise UserError(
                f"The run in {folder.path} is at step {checkpoint[0]}, past the "
                f"{self._plan.steps} asked for. Pass --steps {checkpoint[0]} (`steps=`) or more."
            )
        keep_results(folder.path, checkpoint[0] if checkpoint else 0, self._plan.steps, warn)
        folder.begin(self._plan, self._identity, self._init)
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
        return load(folder.path / INITIAL, like=self._plan.meta)

    def _check_others(self) -> None:
        """Processes that ran different programs would hang, or quietly mix their results."""
        plan = self._plan
        ours = [dataclasses.astuple(self._identity), plan.steps, plan.checkpoints.every]
        identity, *timing = json.loads(hosts.broadcast_bytes(json.dumps(ours).encode()))
        differences = RunIdentity(*identity).differences(self._identity)
        if timing != ours[1:]:
            differences.append(f"steps and checkpoints.every were {timing}, and are now {ours[1:]}")
        if differences:
            raise UserError(f"This process's run is not process 0's: {'; '.join(differences)}.")


def replan(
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
    fresh = [x.init(state.meta, jr.key(seed)) for x in (Fitter(fitter.task, planned), fitter)]
    old, new = map(jax.tree.leaves, fresh)
    leaves, structure = jax.tree.flatten(state)
    planning = [index for index in range(len(leaves)) if _differ(old[index], new[index])]
    name = type(state.meta).__name__
    if any(_differ(leaves[index], old[index]) for index in planning):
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


def _differ(first: Any, second: Any) -> bool:
    return eqx.is_array(first) and np.asarray(first).tobytes() != np.asarray(second).tobytes()
