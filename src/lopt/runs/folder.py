"""A run's folder: who may write it, and whether a run may start or carry on in it."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock

from lopt.atomic import PARTIAL, write_atomically
from lopt.errors import UserError
from lopt.runs.checkpoints import Checkpoints
from lopt.runs.files import EVALUATION, LOCK, MODEL, OPTIMIZER, RECIPE, RECORD
from lopt.runs.identity import HARMLESS, Identity
from lopt.storage.pairs import tidy_up
from lopt.storage.records import encode_record, read_record

FORMAT, VERSION = "lopt.run", 1

_TYPES = {"name": str, "recipe": str, "data": dict, "init": str | None}


def default_folder(recipe: Path, *, resume: bool) -> Path:
    """The next of `runs/NAME`, `runs/NAME-2`, and so on; or, on resuming, the last there is."""
    if resume and recipe.name == RECIPE and (recipe.parent / RECORD).exists():
        return recipe.parent
    pattern = re.compile(re.escape(recipe.stem) + r"(?:-([1-9]\d*))?")
    names = (pattern.fullmatch(path.name) for path in Path("runs").glob("*"))
    last = max((int(name[1] or 1) for name in names if name), default=0)
    number = last if resume else last + 1
    return Path("runs", recipe.stem if number <= 1 else f"{recipe.stem}-{number}")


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
            raise UserError(f"{self.path} is a file. Give --out a folder.")
        self._made = not self.path.exists()
        if not self._made and not (self.path / LOCK).exists():
            self._inspect()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise UserError(
                f"Another run is writing to {self.path}. Stop it first, or choose another --out."
            ) from None
        try:
            self._inspect()
        except BaseException:
            self._lock.release()
            raise
        tidy_up(self.path)
        tidy_up(self.checkpoints.folder)
        return self

    def __exit__(self, *exception: object) -> None:
        if self.record is None:
            with suppress(OSError):
                (self.path / LOCK).unlink()
                if self._made:
                    self.path.rmdir()
        self._lock.release()

    def check_same(self, identity: Identity) -> None:
        """Refuses to carry on a run with another recipe or other data."""
        if self.record is None:
            return
        began = Identity(self.record["recipe"], self.record["data"])
        if differences := began.differences(identity):
            more = f"; and {len(differences) - 5} more" if len(differences) > 5 else ""
            raise UserError(
                f"The run in {self.path} cannot resume, since {'; '.join(differences[:5])}{more}. "
                f"Only these may change: {', '.join(HARMLESS)}. To go on from its weights in a new "
                f"run, pass --init {self.path} and another --out."
            )

    def check_resumable(self) -> None:
        """Refuses a run that has results but no checkpoint, which would start again over them."""
        found = [name for name in (OPTIMIZER, MODEL, EVALUATION) if (self.path / name).exists()]
        if found and not self.checkpoints.steps():
            init = f", and --init {self.path} to go on from its weights" * (OPTIMIZER in found)
            raise UserError(
                f"The run in {self.path} cannot resume, since {self.checkpoints.folder} holds no "
                f"checkpoint, and starting again would replace its {found[0]}. Pass another --out "
                f"for a new run{init}."
            )

    def begin(self, name: str, identity: Identity, init: str | None) -> None:
        """Marks the folder as this run's. `init` is the checksum of the weights it starts from."""
        if self.record is None:
            fields = {"name": name, "recipe": identity.recipe, "data": identity.data, "init": init}
            write_atomically(self.path / RECORD, encode_record(FORMAT, VERSION, fields))
            self.record = fields
        write_atomically(self.path / RECIPE, identity.recipe.encode())

    def _inspect(self) -> None:
        if (self.path / RECORD).exists():
            if not self._resume:
                raise UserError(
                    f"{self.path} already holds a run. Pass --resume to carry it on, or choose "
                    "another --out."
                )
            self.record = read_record(self.path / RECORD, FORMAT, VERSION, _TYPES)
        elif any(x.name != LOCK and not x.match(PARTIAL) for x in self.path.iterdir()):
            raise UserError(
                f"{self.path} already exists, and has no {RECORD} to show that it holds a run. "
                "Choose a new or empty folder for --out."
            )
