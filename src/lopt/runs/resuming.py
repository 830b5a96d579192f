"""Checks that a run is the one in its folder, and gives its trainer the state to go on from.

Only process 0 reads the folder, and it sends what it finds to the others, so the hosts need no
shared disk. A `[fit]` run that resumes with another length also has its optimizer told of that
length, since an optimizer may pace itself by it.
"""

import dataclasses
import json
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
from lopt.parallel.host_reads import is_reader
from lopt.reports.run_files import INITIAL, OPTIMIZER
from lopt.runs import hosts, identity
from lopt.runs.checkpoints import new_run_advice
from lopt.runs.compiled import CompiledTrainer, trace_scoring
from lopt.runs.folder import RunFolder, keep_replaced_results
from lopt.runs.identity import FirstStep, RunIdentity, flat_floats
from lopt.runs.loop import on_device
from lopt.runs.plan import RunPlan, changed_settings
from lopt.storage.leaves import decode_leaves, encode_leaves
from lopt.storage.modules import load, save
from lopt.training.fitter import Fitter, FitterState

# An optimizer that accumulates gradients may rest for nearly this many steps.
_LONGEST_REST = 100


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
        self._first_weights, self._fields = plan.meta, dict[str, Any](init=None)
        if init is not None and hosts.is_leader():
            self._first_weights = load(init / OPTIMIZER if init.is_dir() else init, like=plan.meta)
            self._fields["init"] = checksum(encode_leaves(self._first_weights))
        # A run with no checkpoint starts again, so it has nothing to agree with.
        self._began = folder.record if folder and folder.checkpoints.steps() else None
        if folder is not None:
            folder.check_resumable()
            if self._began is not None:
                folder.refuse_changes(changed_settings(folder.settings(), plan.table))
            self._recall_first_weights(folder, init)
        if hosts.is_multihost():
            ours = [plan.table, plan.steps, plan.checkpoints.every]
            table, *timing = _leaders(ours)
            changes = changed_settings(table, _as_json(plan.table))
            if timing != ours[1:]:
                changes.append(f"steps and checkpoints.every were {timing}, and are {ours[1:]}")
            _refuse_other_than_leaders(changes)
            data = hosts.broadcast_bytes(encode_leaves(self._first_weights))
            self._first_weights = decode_leaves(Path(INITIAL), data, plan.meta, on_host=True)

    def check(self, compiled: CompiledTrainer, *, with_evaluation: bool = False) -> None:
        """Refuses a run that could not be scored, or whose code or data is not the folder's."""
        plan, folder, began = self._plan, self._folder, self._began or {}
        scoring = trace_scoring(plan) if hosts.is_leader() else {}
        if hosts.is_multihost():
            ours = self._identify(compiled, {}, RunIdentity())
            theirs = RunIdentity(**_leaders(vars(ours)))
            _refuse_other_than_leaders(theirs.differences(self._identify(compiled, {}, theirs)))
        if not hosts.max_over_hosts(int(folder is not None))[0]:
            self._score(self._first_weights)
            return

        # A fit's length is part of its program, and may have changed.
        if folder and began and plan.section == "fit" and "num_steps" not in plan.table["fit"]:
            fitter: Any = plan.trainer
            if (length := folder.settings()["steps"]) != plan.steps:
                as_begun = dataclasses.replace(plan, trainer=Fitter(fitter.task, length))
                compiled = CompiledTrainer(as_begun, compiled)
        if folder is not None:
            names = (field.name for field in dataclasses.fields(RunIdentity))
            before = RunIdentity(**{x: began[x] for x in names if x in began})
            now = self._identify(compiled, scoring, before)
            folder.refuse_changes(before.differences(now, with_evaluation=with_evaluation))
            self._fields |= vars(now)

        replays = [self._replay(compiled, self._first_weights)]
        recorded = self._fields["first_step"] = began.get("first_step", replays[0])
        if hosts.max_over_hosts(len(identity.first_step_differences(recorded, *replays)))[0]:
            # A chaotic step makes much of rounding. Weights that are nudged show how much.
            replays += [
                self._replay(compiled, _nudge(self._first_weights, x)) for x in (1e-6, -1e-5)
            ]
            if folder is not None:
                folder.refuse_changes(identity.first_step_differences(recorded, *replays))

    def apply(self, compiled: CompiledTrainer, warn: Callable[[str], None]) -> dict[str, int]:
        """Sets the state of `compiled`, and marks the folder as this run's.

        It returns the notes for the run's checkpoints: the length that a fit's state plans for.
        """
        plan, folder, trainer = self._plan, self._folder, self._plan.trainer
        notes = {"num_steps": trainer.num_steps} if isinstance(trainer, Fitter) else {}
        step, data = self._read_checkpoint(folder, compiled, warn) if folder else (0, b"")
        is_extended = bool(folder and step and folder.settings()["steps"] <= step < plan.steps)
        step, is_extended = hosts.max_over_hosts(step, int(is_extended))
        if step:
            data = hosts.broadcast_bytes(data)
            state = decode_leaves(Path("the checkpoint"), data, compiled.template, on_host=True)
            if isinstance(trainer, Fitter) and (planned := self._outdated_length(step)):
                state, notes["num_steps"] = _replan_fit(trainer, state, plan.seed, planned, warn)
            if is_extended and not _can_move(compiled, state, step, plan.steps):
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
            folder.begin(plan, self._fields, is_fresh=not step)
            if not (step and (folder.path / INITIAL).exists()):
                save(folder.path / INITIAL, self._first_weights)
        return notes

    def _recall_first_weights(self, folder: RunFolder, init: Path | None) -> None:
        """Takes up the weights that the folder's run began with, and refuses others."""
        if folder.record is None:
            return
        file, given = folder.path / INITIAL, folder.record["init"]
        if init is not None and given != self._fields["init"]:
            raise UserError(
                f"The run in {folder.path} did not start from {init}. Leave out --init to resume "
                "it."
            )
        self._fields["init"] = given
        if given is not None and init is None:
            if not file.exists():
                raise UserError(f"The run in {folder.path} was begun with --init. Pass that again.")
            self._first_weights = load(file, like=self._plan.meta)
        if given is not None or self._began is None:
            return
        meta = self._plan.meta
        if file.exists():
            self._first_weights = load(file, like=meta)
            is_same = _are_close(self._first_weights, meta)
        else:  # Version 1 kept a checksum, and only for a run from Python.
            sums = "".join(map(identity.array_checksum, _arrays(meta)))
            is_same = folder.settings().get("first_weights") in (None, checksum(sums.encode()))
        # To resume with what the run has learned is to ask for the same thing.
        learned = folder.path / OPTIMIZER
        if not (is_same or (learned.exists() and _are_close(load(learned, like=meta), meta))):
            folder.refuse_changes(["`meta` has other weights than the run began with"])

    def _identify(
        self, compiled: CompiledTrainer, scoring: dict[str, list[Any]], began: RunIdentity
    ) -> RunIdentity:
        plan = self._plan
        parts = {name: getattr(plan, name).tasks for name in scoring} | {"trainer": plan.trainer}
        in_sight = set(filter(is_reader, jax.tree.leaves(plan.trainer, is_reader)))
        parts["closures"] = [reader for reader in compiled.readers if reader not in in_sight]
        programs = {plan.section: compiled.digest} | {
            name: identity.program_digest(each) for name, each in scoring.items()
        }
        return RunIdentity.of(parts, programs, plan.trainer.mesh, began)

    def _replay(self, compiled: CompiledTrainer, meta: PyTree) -> FirstStep:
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
        assert self._folder is not None
        began = self._folder.settings()
        planned = self._folder.checkpoints.notes(step).get("num_steps", began["steps"])
        return None if "num_steps" in began["fit"] or planned == self._plan.steps else planned


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


def _leaders(value: Any) -> Any:
    """The leader's `value`, as JSON's data."""
    return json.loads(hosts.broadcast_bytes(json.dumps(value, default=str).encode()))


def _refuse_other_than_leaders(differences: list[str]) -> None:
    """Such a run would hang, or quietly mix results."""
    if differences:
        raise UserError(f"This process's run is not process 0's: {'; '.join(differences)}.")


def _arrays(tree: PyTree) -> list[Any]:
    return list(filter(eqx.is_array, jax.tree.leaves(tree)))


def _are_close(first: PyTree, second: PyTree) -> bool:
    """Whether two `meta`s' floats differ by no more than another machine's rounding."""
    pairs = zip(map(flat_floats, _arrays(first)), map(flat_floats, _arrays(second)), strict=True)
    return all(np.allclose(a, b, 1e-5, 1e-6 * np.abs(a).max(initial=0), True) for a, b in pairs)


def _nudge(tree: PyTree, share: float) -> PyTree:
    """The floats in a pytree, each moved by a share of itself and a little more."""

    def nudge(x: Any) -> Any:
        is_float = eqx.is_inexact_array(x)
        return np.asarray(np.asarray(x) * (1 + share) + share / 100, x.dtype) if is_float else x

    return jax.tree.map(nudge, tree)


def _can_move(compiled: CompiledTrainer, state: PyTree, step: int, end: int) -> bool:
    """Whether steps from `state` change the weights. They are nudged, in case it has converged."""
    state = hosts.fetch_to_host(state)  # A step deletes the arrays that it is given.
    nudged = _nudge(state.weights, 1e-3)
    state = eqx.tree_at(lambda x: jax.tree.leaves(x.weights), state, jax.tree.leaves(nudged))
    compiled.restore(state, step)
    for _ in range(min(end - step, _LONGEST_REST)):
        compiled.advance(1)
        if encode_leaves(hosts.fetch_to_host(compiled.state.weights)) != encode_leaves(nudged):
            return True
    return False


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
