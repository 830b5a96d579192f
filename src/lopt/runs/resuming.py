"""Checks that a run is the one in its folder, and gives its trainer the state to go on from.

Only process 0 reads the folder, and it sends what it finds to the others, so the hosts need no
shared disk.
"""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.random as jr
from jaxtyping import PyTree

from lopt._internal.checks import UserError
from lopt._internal.records import checksum
from lopt.parallel.host_reads import is_reader
from lopt.runs import hosts, identity
from lopt.runs.checkpoints import new_run_advice
from lopt.runs.compiled import CompiledTrainer, trace_scoring
from lopt.runs.extending import replan, weights_still_change
from lopt.runs.folder import RunFolder, keep_replaced_results
from lopt.runs.identity import FirstStep, RunIdentity
from lopt.runs.loop import on_device
from lopt.runs.plan import RunPlan, changed_settings
from lopt.storage.leaves import decode_leaves, encode_leaves
from lopt.storage.modules import load, save
from lopt.storage.run_files import INITIAL, OPTIMIZER


class ResumePoint:
    """Where a run starts from.

    Building one makes every check that needs no compiled trainer, so that a run is refused before
    the wait for the compiler. `check` and then `apply` do the rest. On several hosts, every process
    must do all three together.

    **Arguments:**

    - `plan`: What to run.
    - `folder`: The folder, on the leader. The other processes get what they need from it.
    - `init`: Weights, or a run's folder, to start from in place of `plan.meta`.
    """

    def __init__(self, plan: RunPlan, folder: RunFolder | None, init: Path | None = None):
        self._plan, self._folder = plan, folder
        self._first_weights = plan.meta
        self._record_fields: dict[str, Any] = {"init": None}  # To be written to `run.json`.
        if init is not None and hosts.is_leader():
            file = init / OPTIMIZER if init.is_dir() else init
            self._first_weights = load(file, like=plan.meta)
            self._record_fields["init"] = checksum(encode_leaves(self._first_weights))
        # A run with no checkpoint starts again, so it has nothing to agree with.
        self._previous_record = folder.record if folder and folder.checkpoints.steps() else None
        if folder is not None:
            folder.check_resumable()
            if self._previous_record is not None:
                folder.refuse_changes(changed_settings(folder.settings(), plan.table))
            self._load_first_weights(folder, init)
        if hosts.is_multihost():
            ours = plan.table | {"length": plan.steps, "checkpoint_every": plan.checkpoints.every}
            leader_settings, local_settings = hosts.leader_and_local_values(ours)
            _refuse_differences_from_leader(changed_settings(leader_settings, local_settings))
            data = hosts.broadcast_bytes(encode_leaves(self._first_weights))
            self._first_weights = decode_leaves(Path(INITIAL), data, plan.meta, on_host=True)

    def check(self, compiled: CompiledTrainer, *, with_evaluation: bool = False) -> None:
        """Refuses a run that could not be scored, or whose code or data is not the folder's."""
        scoring = trace_scoring(self._plan) if hosts.is_leader() else {}
        if self._folder is None and not hosts.is_multihost():
            self._score(self._first_weights)
            return
        compiled = self._with_original_length(compiled)
        self._check_identity(compiled, scoring, with_evaluation)
        self._check_first_step(compiled)

    def apply(self, compiled: CompiledTrainer, warn: Callable[[str], None]) -> dict[str, Any]:
        """Sets the state of `compiled`, and marks the folder as this run's.

        It returns the notes for the run's checkpoints: the length that a fit's state plans for.
        """
        plan, folder, trainer = self._plan, self._folder, self._plan.trainer
        notes: dict[str, Any] = {}
        if trainer.planned_steps is not None:
            notes["num_steps"] = trainer.planned_steps
        step, data = self._read_checkpoint(folder, compiled, warn) if folder else (0, b"")
        # A run is extended if it has reached its original length, and is now to go further.
        is_extended = bool(folder and step and folder.settings()["steps"] <= step < plan.steps)
        step, is_extended = hosts.max_over_hosts(step, int(is_extended))
        if step:
            data = hosts.broadcast_bytes(data)
            state = decode_leaves(Path("the checkpoint"), data, compiled.template, on_host=True)
            planned = self._outdated_length(step)
            if planned:
                state, notes["num_steps"] = replan(trainer, state, plan.seed, planned, warn)
            if is_extended and not weights_still_change(compiled, state, step, plan.steps):
                advice = new_run_advice(folder.path) if folder else ""
                raise UserError(
                    f"The run cannot be extended, since its optimizer takes no steps after step "
                    f"{step}. Its schedule seems to have ended. {advice}"
                )
            compiled.restore(state, step)
        else:
            compiled.start(self._first_weights)
        if folder is not None:
            keep_replaced_results(folder.path, step, plan.steps, warn)
            folder.begin(plan, self._record_fields, is_fresh=not step)
            if not (step and (folder.path / INITIAL).exists()):
                save(folder.path / INITIAL, self._first_weights)
        return notes

    def _load_first_weights(self, folder: RunFolder, init: Path | None) -> None:
        """Loads the weights that the folder's run began with, and refuses to start from others."""
        if folder.record is None:
            return
        file = folder.path / INITIAL
        init_checksum = folder.record["init"]
        if init is not None and init_checksum != self._record_fields["init"]:
            raise UserError(
                f"The run in {folder.path} did not start from {init}. Leave out --init to resume "
                "it."
            )
        self._record_fields["init"] = init_checksum
        if init_checksum is not None and init is None:
            if not file.exists():
                raise UserError(f"The run in {folder.path} was begun with --init. Pass that again.")
            self._first_weights = load(file, like=self._plan.meta)
        if init_checksum is not None or self._previous_record is None:
            return
        meta = self._plan.meta
        if file.exists():
            self._first_weights = load(file, like=meta)
            is_same = identity.are_close(self._first_weights, meta)
        else:  # Version 1 kept a checksum, and only for a run from Python.
            is_same = folder.settings().get("first_weights") in (None, identity.tree_checksum(meta))
        # A caller may also pass the weights that the run has learned, and mean the same run.
        learned = folder.path / OPTIMIZER
        if not is_same and learned.exists():
            is_same = identity.are_close(load(learned, like=meta), meta)
        if not is_same:
            folder.refuse_changes(["`meta` has other weights than the run began with"])

    def _with_original_length(self, compiled: CompiledTrainer) -> CompiledTrainer:
        """The compiled trainer for the length that the run began with, if that matters.

        A fit's length is part of its program. So only the program for the original length can match
        the one that the folder records.
        """
        plan = self._plan
        if self._folder is None or self._previous_record is None or not self._plans_for_steps():
            return compiled
        length = self._folder.settings()["steps"]
        if length == plan.steps:
            return compiled
        original_plan = dataclasses.replace(plan, trainer=plan.trainer.with_planned_steps(length))
        return CompiledTrainer(original_plan, compiled)

    def _check_identity(
        self, compiled: CompiledTrainer, scoring: dict[str, list[Any]], with_evaluation: bool
    ) -> None:
        """Compares the leader's run with the folder's, and every other process's with that."""
        now = before = RunIdentity.from_record(self._previous_record or {})
        if hosts.is_leader():
            now = self._identify(compiled, scoring, before)
            self._record_fields |= vars(now)
        if self._folder is not None:
            self._folder.refuse_changes(before.differences(now, with_evaluation=with_evaluation))
        leader_fields, _ = hosts.leader_and_local_values(vars(now))
        leader = RunIdentity(**leader_fields)
        if not hosts.is_leader():
            local = self._identify(compiled, {}, leader)
            _refuse_differences_from_leader(leader.differences(local, with_validation=False))

    def _check_first_step(self, compiled: CompiledTrainer) -> None:
        """Takes the run's first step, which must come out as it was recorded, if it was."""
        replays = [self._replay_first_step(compiled, self._first_weights)]
        recorded = (self._previous_record or {}).get("first_step", replays[0])
        self._record_fields["first_step"] = recorded
        differences = identity.first_step_differences(recorded, *replays)
        (num_differences,) = hosts.max_over_hosts(len(differences))
        if num_differences:
            # A chaotic step amplifies rounding. Replays from perturbed weights show by how much.
            for scale in 1e-6, -1e-5:
                perturbed = identity.perturb(self._first_weights, scale)
                replays.append(self._replay_first_step(compiled, perturbed))
            if self._folder is not None:
                self._folder.refuse_changes(identity.first_step_differences(recorded, *replays))

    def _identify(
        self, compiled: CompiledTrainer, scoring: dict[str, list[Any]], began: RunIdentity
    ) -> RunIdentity:
        plan = self._plan
        parts = {name: getattr(plan, name).tasks for name in scoring} | {"trainer": plan.trainer}
        # A program may also read host data that only a closure holds.
        trainer_readers = set(filter(is_reader, jax.tree.leaves(plan.trainer, is_reader)))
        parts["closures"] = [reader for reader in compiled.readers if reader not in trainer_readers]
        programs = {plan.trainer.section: compiled.digest}
        for name, traced in scoring.items():
            programs[name] = identity.program_digest(traced)
        return RunIdentity.of(parts, programs, plan.trainer.mesh, began)

    def _replay_first_step(self, compiled: CompiledTrainer, meta: PyTree) -> FirstStep:
        compiled.start(meta)
        before = hosts.fetch_to_host(compiled.state.weights)
        loss = compiled.advance(1)[0]["loss"]
        after = hosts.fetch_to_host(compiled.state.weights)
        return identity.describe_first_step(loss, before, after, self._score(meta))

    def _score(self, meta: PyTree) -> float:
        """The validation score. Taking it before training shows that it can be taken."""
        if self._plan.validation is None or not hosts.is_leader():
            return 0.0
        with self._plan.blame("validation"):
            return self._plan.validation.score(on_device(meta), self._plan.devices)

    def _read_checkpoint(
        self, folder: RunFolder, compiled: CompiledTrainer, warn: Callable[[str], None]
    ) -> tuple[int, bytes]:
        """The step and the bytes of the state to go on from, or step 0 if there is none."""

        def first_state() -> PyTree:
            return self._plan.trainer.init(self._first_weights, jr.key(self._plan.seed))

        step, data = folder.checkpoints.newest(compiled.template, warn, first_state) or (0, b"")
        if step > self._plan.steps:
            raise UserError(
                f"The run in {folder.path} is at step {step}, past the {self._plan.steps} asked "
                f"for. Pass --steps {step} (`steps=`) or more."
            )
        return step, data

    def _outdated_length(self, step: int) -> int | None:
        """The length that a fit's checkpoint plans for, if `steps` has since changed it.

        A checkpoint with no note of it has the length that the run began with.
        """
        if self._folder is None or not self._plans_for_steps():
            return None
        began = self._folder.settings()
        planned = self._folder.checkpoints.notes(step).get("num_steps", began["steps"])
        return None if planned == self._plan.steps else planned

    def _plans_for_steps(self) -> bool:
        """Whether the optimizer plans for the run's `steps`, so that its plan changes with them."""
        trainer, table = self._plan.trainer, self._plan.table
        return trainer.planned_steps is not None and "num_steps" not in table[trainer.section]


def _refuse_differences_from_leader(differences: list[str]) -> None:
    """Refuses a process whose run is not the leader's, since it would hang or mix results."""
    if differences:
        raise UserError(f"This process's run is not process 0's: {'; '.join(differences)}.")
