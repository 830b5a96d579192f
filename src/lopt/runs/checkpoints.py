"""When a run saves its state, and how it finds an undamaged checkpoint to resume from.

A checkpoint is the trainer's whole state, as `lopt.save` writes it. Several are kept, so that if
the newest is damaged the run goes back to the one before. A checkpoint that is whole but does not
fit is refused instead, since an older one would fit no better.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, final

from jaxtyping import PyTree

from lopt._internal.checks import DamagedFile, UserError, check_count, check_positive
from lopt.storage.earlier.migration import migrate
from lopt.storage.leaves import leaf_difference, list_leaves, list_settings, setting_difference
from lopt.storage.modules import save
from lopt.storage.pairs import manifest_path, read_pair, remove_pair
from lopt.storage.run_files import OPTIMIZER

_CHECKPOINT_NAME = re.compile(r"step-(\d+)\.(eqx|json)")


@final
@dataclass(frozen=True)
class CheckpointPolicy:
    """When a run saves its state. It also does so at its end, and when it is asked to stop.

    **Arguments:**

    - `every`: Save at each multiple of this many steps.
    - `seconds`: Save when this long has passed since the last checkpoint.
    - `keep`: How many of the newest checkpoints to keep.
    """

    every: int = 1000
    seconds: float | int = 120.0
    keep: int = 3

    def __post_init__(self) -> None:
        check_count("every", self.every)
        check_positive("seconds", self.seconds)
        check_count("keep", self.keep)


def new_run_advice(folder: Path) -> str:
    """What to tell the user of a run that cannot resume."""
    return (
        f"To go on from its weights, start a new run in another folder with --init {folder}, or "
        f"from `lopt.load` of its {OPTIMIZER}."
    )


class Checkpoints:
    """A folder of states, each saved by `lopt.save` under its step."""

    def __init__(self, folder: Path):
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08}.eqx"

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, oldest first."""
        names = (_CHECKPOINT_NAME.fullmatch(path.name) for path in self.folder.glob("step-*"))
        return sorted({int(name[1]) for name in names if name})

    def save(self, step: int, state: PyTree, keep: int, notes: Mapping[str, int] = {}) -> None:
        """Saves `state`, and only once it is on the disk removes the oldest checkpoints."""
        save(self.path(step), state, notes={"step": step, **notes})
        for old in self.steps()[:-keep]:
            remove_pair(self.path(old))

    def notes(self, step: int) -> dict[str, Any]:
        """What was saved with the checkpoint of `step`, which must be undamaged."""
        _, manifest = read_pair(self.path(step))
        return manifest.notes if manifest else {}

    def newest(
        self, like: PyTree, warn: Callable[[str], None], start: Callable[[], PyTree] | None = None
    ) -> tuple[int, bytes] | None:
        """The step and the leaves' bytes of the newest undamaged checkpoint, if there is one.

        Newer ones that are damaged are renamed, with a warning. If all are damaged it raises and
        renames nothing, so that a run never quietly starts again.

        **Arguments:**

        - `like`: The state that the checkpoint must fit, as arrays or as shapes.
        - `warn`: Takes each warning.
        - `start`: Makes the run's first state, from which a checkpoint of an older lopt takes the
            leaves that it lacks. It is needed only if `like` holds shapes.
        """
        faults = {}
        for step in reversed(self.steps()):
            try:
                data = self._read(step, like, start or (lambda: like), warn)
            except DamagedFile as error:
                faults[step] = str(error)
                continue
            for damaged, fault in faults.items():
                warn(f"{fault} Using the checkpoint of step {step} instead.")
                self._rename_as_damaged(damaged)
            return step, data
        if faults:
            raise UserError(
                f"No checkpoint can be used. {' '.join(faults.values())} "
                + new_run_advice(self.folder.parent)
            )
        return None

    def _read(
        self, step: int, like: PyTree, start: Callable[[], PyTree], warn: Callable[[str], None]
    ) -> bytes:
        """One checkpoint's leaves. It raises `DamagedFile` if an older one should be tried."""
        path = self.path(step)
        if not path.exists():
            raise DamagedFile(f"{path} is missing.")
        data, manifest = read_pair(path)
        if manifest is None:
            raise DamagedFile(f"{manifest_path(path)} is missing.")
        if manifest.notes.get("step") != step:
            raise DamagedFile(f"{path} was renamed: it is of step {manifest.notes.get('step')}.")
        # A default may have changed since, within code that no recipe shows.
        saved_settings = _settings_of_meta(manifest.settings)
        current_settings = _settings_of_meta(list_settings(like))
        if difference := setting_difference(saved_settings, current_settings):
            raise UserError(f"{path} is of another `meta`: {difference}. Give it the file's value.")
        if migrated := migrate(path, data, manifest, like, start, warn):
            return migrated
        if difference := leaf_difference(manifest.leaves, list_leaves(like)):
            raise UserError(
                f"{path} does not fit the state that this run's code now makes, which serves as "
                f"the template: {difference}. Resume with the code that wrote it."
            )
        return data

    def _rename_as_damaged(self, step: int) -> None:
        for path in (self.path(step), manifest_path(self.path(step))):
            if path.exists():
                path.replace(path.with_name(f"{path.name}.damaged"))


def _settings_of_meta(settings: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in settings.items() if name.startswith(".meta.")}
