"""A run's folder: who may write it, and whether a run may start or carry on in it.

The rule is that no result is ever lost. `RunFolder` locks the folder, and refuses one that holds
other files or another run. Where a run that resumes must replace its own earlier results,
`keep_replaced_results` first copies them to names that hold their step.
"""

import itertools
import re
import tomllib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock
import tomli_w

from lopt._internal.atomic import PARTIAL_FILE_PATTERN, write_atomically
from lopt._internal.checks import UserError
from lopt._internal.records import encode_record, read_record
from lopt.runs.checkpoints import Checkpoints, new_run_advice
from lopt.runs.plan import RunPlan
from lopt.storage import run_files
from lopt.storage.earlier.recipe_defaults import with_earlier_defaults
from lopt.storage.pairs import finish_interrupted_writes, manifest_path, read_pair, remove_pair
from lopt.storage.run_files import (
    EVALUATION,
    LOCK,
    METRICS,
    MODEL,
    OPTIMIZER,
    OUTCOME,
    PLOT,
    RECIPE,
    RECORD,
)

FORMAT, VERSION = run_files.RUN_FORMAT

_RECORD_TYPES = {"name": str, "recipe": str, "data": dict, "init": str | None}


class FolderInUse(UserError):
    """Another process holds a run's folder."""


class RunChanged(UserError):
    """A run is not the one that its folder holds."""


class RunFolder:
    """While it is entered, this process alone may write the folder.

    The lock is the operating system's, so it ends with the process, however that ends.

    **Attributes:**

    - `record`: What `run.json` holds, or `None` if no run has begun here.
    """

    def __init__(self, path: Path, *, resume: bool):
        self.path, self._resume = path, resume
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.record: dict[str, Any] | None = None
        self._lock = filelock.FileLock(path / LOCK, blocking=False)

    def __enter__(self) -> "RunFolder":
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file, and not a folder.")
        self._is_new = not self.path.exists()
        # Look before locking, so that a folder of other files is not left with a lock file.
        if not self._is_new and not (self.path / LOCK).exists():
            self._read_record_or_refuse()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise FolderInUse(
                f"Another run is writing to {self.path}. Stop it first, or choose another folder."
            ) from None
        try:
            self._read_record_or_refuse()
        except BaseException:
            self._lock.release()
            raise
        finish_interrupted_writes(self.path)
        finish_interrupted_writes(self.checkpoints.folder)
        return self

    def __exit__(self, *exception: object) -> None:
        if self.record is None:  # No run began, so leave nothing behind.
            with suppress(OSError):
                (self.path / LOCK).unlink()
                if self._is_new:
                    self.path.rmdir()
        self._lock.release()

    def read_record(self) -> None:
        """Sets `record`. It needs no lock, since the file is only ever replaced whole."""
        self.record = read_record(self.path / RECORD, FORMAT, VERSION, _RECORD_TYPES)

    def settings(self) -> dict[str, Any]:
        """The table that the run began with. A run of version 1 gets that release's defaults."""
        assert self.record is not None
        table = tomllib.loads(self.record["recipe"])
        return with_earlier_defaults(table) if self.record["version"] == 1 else table

    def refuse_changes(self, differences: list[str]) -> None:
        """Raises `RunChanged` if there are any `differences` between a run and the folder's."""
        if differences:
            more = f"; and {len(differences) - 5} more" if len(differences) > 5 else ""
            raise RunChanged(
                f"The run in {self.path} cannot resume, since {'; '.join(differences[:5])}{more}. "
                f"Undo that, or choose another folder. {new_run_advice(self.path)}"
            )

    def check_resumable(self) -> None:
        """Refuses a run that has results but no checkpoint, which would start again over them."""
        found = [name for name in (OPTIMIZER, MODEL, EVALUATION) if (self.path / name).exists()]
        if found and not self.checkpoints.steps():
            advice = new_run_advice(self.path) if OPTIMIZER in found else "Choose another folder."
            raise UserError(
                f"The run in {self.path} cannot resume, since {self.checkpoints.folder} holds no "
                f"checkpoint, and starting again would replace its {found[0]}. {advice}"
            )

    def begin(self, plan: RunPlan, identity: dict[str, Any], *, is_fresh: bool) -> None:
        """Marks the folder as this run's. One that resumes keeps the recipe that it began with."""
        text = tomli_w.dumps(plan.table)
        old = self.record or {"version": VERSION}
        fields = {"name": plan.name, "recipe": text if is_fresh else old["recipe"], **identity}
        (self.path / OUTCOME).unlink(missing_ok=True)
        write_atomically(self.path / RECORD, encode_record(FORMAT, old["version"], fields))
        self.record = fields | {"version": old["version"]}
        file = RECIPE if plan.is_recipe else run_files.SETTINGS
        write_atomically(self.path / file, text.encode())

    def _read_record_or_refuse(self) -> None:
        """Sets `record` if the folder holds a run to resume. Otherwise it must be empty."""
        if (self.path / RECORD).exists():
            if not self._resume:
                raise UserError(
                    f"{self.path} already holds a run. Pass --resume (`resume=True`) to carry it "
                    "on, or choose another folder."
                )
            self.read_record()
        elif any(
            file.name not in (LOCK, OUTCOME) and not file.match(PARTIAL_FILE_PATTERN)
            for file in self.path.iterdir()
        ):
            raise UserError(
                f"{self.path} already exists, and has no {RECORD} to show that it holds a run. "
                "Choose a new or empty folder."
            )


def is_recipe_of_a_run(recipe: Path) -> bool:
    """Whether this is the copy of its recipe that a run keeps in its folder."""
    return recipe.name == RECIPE and (recipe.parent / RECORD).exists()


def default_folder(recipe: Path, *, resume: bool) -> Path:
    """The next of `runs/NAME`, `runs/NAME-2`, and so on; or, on resuming, the last there is."""
    if resume and is_recipe_of_a_run(recipe):
        return recipe.parent
    pattern = re.compile(re.escape(recipe.stem) + r"(?:-([1-9]\d*))?")
    names = (pattern.fullmatch(path.name) for path in Path("runs").glob("*"))
    last = max((int(name[1] or 1) for name in names if name), default=0)
    number = last if resume else last + 1
    return Path("runs", recipe.stem if number <= 1 else f"{recipe.stem}-{number}")


def keep_replaced_results(folder: Path, step: int, steps: int, warn: Callable[[str], None]) -> None:
    """Copies what a run would replace by going on from `step` to `steps`.

    That is the result of a run that reached its end and is extended; and the weights and metrics of
    one that goes back, because its newest checkpoints are damaged or gone. Only the rows that a
    kill left after a checkpoint are dropped with no copy, since the run is about to repeat them.

    Call it before the folder's recipe is replaced, since that says where the run was to end.
    """
    published = _published_step(folder)
    reached = step if published is None else published
    results = [OPTIMIZER, run_files.BEST, MODEL, EVALUATION, PLOT, run_files.REPORT]
    if reached > step:
        keep_copies(folder, [*results, METRICS], reached)
        warn(
            f"The run had reached step {reached}, and goes back to step {step}. Its weights and "
            f"metrics are kept as {folder}/*-step-{reached}*."
        )
    elif step == 0 and (folder / METRICS).exists():
        logged_steps = (folder / METRICS).read_bytes().count(b"\n")
        keep_copies(folder, [METRICS, run_files.BEST], logged_steps)
        remove_pair(folder / run_files.BEST)  # The run may have changed since it was scored.
    elif step == steps:
        return
    elif (folder / EVALUATION).exists() or reached == _planned_last_step(folder):
        keep_copies(folder, results, reached)
    # The comparison and its plot describe weights that are about to be replaced.
    for name in (EVALUATION, PLOT):
        (folder / name).unlink(missing_ok=True)


def keep_copies(folder: Path, names: Iterable[str], step: int) -> None:
    """Copies each `NAME.EXT` that exists to `NAME-step-STEP.EXT`, and weights with their manifest.

    If other contents have such a name already, all get the first free number: `-step-STEP-2`.
    """
    files = [folder / name for name in names]
    files += [manifest_path(file) for file in files if file.suffix == ".eqx"]
    contents = {file: file.read_bytes() for file in files if file.exists()}
    for number in itertools.count(1):
        label = f"step-{step}" if number == 1 else f"step-{step}-{number}"
        copies = {file.with_stem(f"{file.stem}-{label}"): data for file, data in contents.items()}
        if all(not copy.exists() or copy.read_bytes() == data for copy, data in copies.items()):
            for copy, data in copies.items():
                write_atomically(copy, data)
            return


def _published_step(folder: Path) -> int | None:
    """The step of the folder's `optimizer.eqx`, or `None` if that is missing or damaged."""
    with suppress(FileNotFoundError, UserError):
        _, manifest = read_pair(folder / OPTIMIZER)
        return manifest.notes.get("step") if manifest else None
    return None


def _planned_last_step(folder: Path) -> int | None:
    """Where the run was to end, by the recipe that it last ran with."""
    with suppress(OSError, ValueError):
        text = run_files.description_file(folder).read_text("utf-8")
        return tomllib.loads(text).get("steps")
    return None
