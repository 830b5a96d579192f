"""Keeps a run's results under other names before the run replaces them."""

import itertools
import tomllib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from lopt.atomic import write_atomically
from lopt.errors import UserError
from lopt.runs.files import EVALUATION, METRICS, MODEL, OPTIMIZER, PLOT, RECIPE, REPORT
from lopt.storage.pairs import manifest_path, read_pair


def keep_results(folder: Path, step: int, steps: int, warn: Callable[[str], None]) -> None:
    """Copies what a run would replace by going on from `step` to `steps`.

    That is the result of a run that reached its end and is extended; and the weights and metrics of
    one that goes back, because its newest checkpoints are damaged or gone. Only the rows that a
    kill left after a checkpoint are dropped with no copy, since the run is about to repeat them.

    Call it before the folder's recipe is replaced, since that says where the run was to end.
    """
    published = _published_step(folder)
    reached = step if published is None else published
    results = [OPTIMIZER, MODEL, EVALUATION, PLOT, REPORT]
    if reached > step:
        keep_copies(folder, [*results, METRICS], reached)
        warn(
            f"The run had reached step {reached}, and goes back to step {step}. Its weights and "
            f"metrics are kept as {folder}/*-step-{reached}*."
        )
    elif step == 0 and (folder / METRICS).exists():
        keep_copies(folder, [METRICS], (folder / METRICS).read_bytes().count(b"\n"))
    elif step == steps:
        return
    elif (folder / EVALUATION).exists() or reached == _last_step(folder):
        keep_copies(folder, results, reached)
    # They are of weights that are about to be replaced.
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
    with suppress(FileNotFoundError, UserError):
        manifest = read_pair(folder / OPTIMIZER)[1]
        return manifest.notes.get("step") if manifest else None
    return None


def _last_step(folder: Path) -> int | None:
    """Where the run was to end, by the recipe that it last ran with."""
    with suppress(OSError, ValueError):
        return tomllib.loads((folder / RECIPE).read_text("utf-8")).get("steps")
    return None
