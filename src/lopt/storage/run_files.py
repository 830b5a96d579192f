"""The files in a run's folder: their names, the log of metrics, and reading them all back.

The log has one line of JSON for each step, and is only appended to. So it can be read while the run
goes on, and a kill can tear no more than its last line. `MetricsLog` writes it, and `MetricsTable`
stands in for it in a run with no folder. `read_records` gathers all that a report shows of a
folder. docs/formats.md says what each file holds.
"""

import array
import json
import math
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from lopt._internal.atomic import naming_path_in_errors, write_atomically
from lopt._internal.checks import DamagedFile, UserError
from lopt._internal.records import encode_record, read_record
from lopt.storage.comparison_file import ComparisonRecord

RUN_FORMAT = "lopt.run", 2
"""The name and version of the format of `run.json`."""

_OUTCOME_FORMAT = "lopt.sweep.outcome", 1

OPTIMIZER = "optimizer.eqx"
BEST = "best.eqx"
MODEL = "model.eqx"
GOOD_WEIGHTS = "checkpoints/good.eqx"
INITIAL = "initial.eqx"
RECORD = "run.json"
OUTCOME = "outcome.json"
LOCK = ".lock"
RECIPE = "recipe.toml"
SETTINGS = "settings.toml"
TASKS = "tasks.toml"
METRICS = "metrics.jsonl"
EVALUATION = "evaluation.json"
PLOT = "curves.png"
REPORT = "report.html"


MetricsRow = dict[str, float | int]

_STEP_OF_LINE = re.compile(rb'\{"step": (\d+)[,}]')


def read_metrics(path: str | Path) -> list[MetricsRow]:
    """The rows, with NaN for `null`. A last line that is still being written is left out."""
    rows = []
    with Path(path).open("rb") as file:
        for number, line in enumerate(file, start=1):
            if line.endswith(b"\n") and line.strip():
                rows.append(_decode_row(line, f"Line {number} of {path}"))
    return rows


def read_metrics_table(path: Path, step: int) -> dict[str, np.ndarray]:
    """The rows up to `step`, as `MetricsTable.as_arrays` gives them."""
    table = MetricsTable()
    table.append([row for row in read_metrics(path) if row["step"] <= step])
    return table.as_arrays()


class MetricsTable:
    """Holds rows in memory, at eight bytes a value."""

    def __init__(self) -> None:
        self._columns = {"step": array.array("d")}

    def append(self, rows: Sequence[Mapping[str, float | int]]) -> None:
        """Adds rows. A metric that a row lacks is NaN there."""
        for row in rows:
            for name in [name for name in row if name not in self._columns]:
                self._columns[name] = array.array("d", [math.nan]) * len(self._columns["step"])
            for name, column in self._columns.items():
                column.append(row.get(name, math.nan))

    def as_arrays(self) -> dict[str, np.ndarray]:
        """Each metric's values. `"step"` has integers, and the others floats."""
        return {k: np.array(x, int if k == "step" else float) for k, x in self._columns.items()}


class MetricsLog:
    """Appends rows to the file, after dropping those that came after `step`.

    **Attributes:**

    - `found_step`: The last step kept. It is `step` unless the file has been cut or removed.
    """

    def __init__(self, path: Path, step: int):
        self.path = path
        self._size, self.found_step = _measure_lines_up_to(path, step)
        self._file = path.open("ab", buffering=0)
        self._file.truncate(self._size)

    def append(self, rows: Sequence[Mapping[str, float | int]]) -> None:
        """Writes whole lines, or nothing: if the disk fills up, the torn line is removed."""
        data = "".join(map(_encode_row, rows)).encode()
        try:
            with naming_path_in_errors(self.path):
                written = 0
                while written < len(data):
                    written += self._file.write(data[written:])
        except OSError:
            with suppress(OSError):
                self._file.truncate(self._size)
            raise
        self._size += len(data)

    def sync(self) -> None:
        """Waits until every row is on the disk."""
        with naming_path_in_errors(self.path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def _measure_lines_up_to(path: Path, step: int) -> tuple[int, int]:
    """The size in bytes of the whole lines up to `step`, and the step of the last of them."""
    size = last = 0
    with suppress(FileNotFoundError), path.open("rb") as file:
        position = 0
        for line in file:
            position += len(line)
            match = _STEP_OF_LINE.match(line)
            if match and line.endswith(b"\n"):
                line_step = int(match[1])
                if line_step > step:
                    break
                size, last = position, line_step
    return size, last


def _encode_row(row: Mapping[str, float | int]) -> str:
    # JSON has no NaN or infinity.
    return json.dumps({k: v if math.isfinite(v) else None for k, v in row.items()}) + "\n"


def _decode_row(line: bytes, where: str) -> MetricsRow:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise DamagedFile(f"{where} is not valid JSON.") from error
    if not isinstance(row, dict) or not isinstance(row.get("step"), int):
        raise DamagedFile(f"{where} has no `step`.")
    if not all(isinstance(value, int | float | None) for value in row.values()):
        raise DamagedFile(f"{where} holds something other than numbers.")
    return {name: math.nan if value is None else value for name, value in row.items()}


@dataclass(frozen=True)
class RunOutcome:
    """How a run ended.

    **Attributes:**

    - `status`: `"finished"`, `"diverged"` or `"failed"`.
    - `steps`: The step at which it was to end.
    """

    status: str
    message: str
    steps: int

    def write(self, folder: Path) -> None:
        """Records this in a run's folder."""
        write_atomically(folder / OUTCOME, encode_record(*_OUTCOME_FORMAT, asdict(self)))

    @staticmethod
    def read(file: Path) -> "RunOutcome | None":
        """The outcome in a file, or `None` if that is missing or damaged."""
        types = {"status": str, "message": str, "steps": int}
        with suppress(OSError, DamagedFile):
            record = read_record(file, *_OUTCOME_FORMAT, types)
            return RunOutcome(**{name: record[name] for name in types})
        return None


@dataclass(frozen=True)
class RunRecord:
    """A folder's contents. A run that is under way, or an evaluation, has only some of them.

    **Attributes:**

    - `recipe`: The text of the recipe; or, unless `is_recipe`, the settings of a run from Python.
    - `planned_steps`: The recipe's `steps`.
    - `is_fit`: Whether the run trained a model, and not an optimizer.
    """

    name: str
    recipe: str = ""
    is_recipe: bool = False
    description: str = ""
    planned_steps: int | None = None
    is_fit: bool = False
    rows: list[MetricsRow] = field(default_factory=list)
    comparison: ComparisonRecord | None = None

    def series(self, metric: str) -> tuple[list[float], list[float]] | None:
        """The steps at which `metric` was logged and its values, or `None` if it never was."""
        rows = [row for row in self.rows if metric in row]
        if not rows:
            return None
        return [float(row["step"]) for row in rows], [float(row[metric]) for row in rows]


def read_records(folders: Sequence[Path]) -> list[RunRecord]:
    """Reads each folder once, however often it is given."""
    unique = list({folder.resolve(): folder for folder in folders}.values())
    return list(map(_read_folder, short_names(unique), unique))


def description_file(folder: Path) -> Path:
    """The TOML file that says what was run in a folder. It may not exist."""
    files = [folder / name for name in (RECIPE, SETTINGS, TASKS)]
    return next((file for file in files if file.is_file()), files[0])


def check_is_free(folder: Path) -> None:
    """Refuses to put a comparison's files where they could replace anything."""
    if folder.exists() and (not folder.is_dir() or set(folder.iterdir()) - {folder / LOCK}):
        raise UserError(f"{folder} already exists. Choose a new or empty folder.")


def short_names(paths: Sequence[Path]) -> list[str]:
    """For each path, its shortest ending that no other path has."""
    parts = [path.resolve().parts for path in paths]

    def shortest(path: tuple[str, ...]) -> tuple[str, ...]:
        others = [other for other in parts if other != path]
        for count in range(1, len(path)):
            ending = path[-count:]
            if all(other[-count:] != ending for other in others):
                return ending
        return path

    return [Path(*shortest(path)).as_posix() for path in parts]


def suggest_inner_run(folder: Path, file_name: str) -> str:
    """A hint to append to an error, if a folder within `folder` has the file that it lacks."""
    inside = sorted(str(file.parent) for file in folder.glob(f"*/{file_name}"))
    return f" Did you mean a run inside it, such as {inside[0]}?" if inside else ""


def _read_folder(name: str, folder: Path) -> RunRecord:
    if not folder.is_dir():
        fault = "is not a folder" if folder.exists() else "does not exist"
        raise UserError(f"{folder} {fault}. Give the folder of a run or of an evaluation.")
    metrics = folder / METRICS
    evaluation = folder / EVALUATION
    recipe = description_file(folder)
    if not metrics.is_file() and not evaluation.is_file():
        hint = suggest_inner_run(folder, METRICS)
        raise UserError(f"{folder} has neither {METRICS} nor {EVALUATION} to report on.{hint}")
    text = recipe.read_text("utf-8-sig", "replace") if recipe.is_file() else ""
    try:
        table = tomllib.loads(text)
    except ValueError as error:
        raise UserError(f"{recipe} is not valid TOML: {error}.") from error
    return RunRecord(
        name=name,
        recipe=text,
        is_recipe=recipe.name != SETTINGS,
        description=str(table.get("description", "")),
        planned_steps=table["steps"] if isinstance(table.get("steps"), int) else None,
        is_fit="fit" in table,
        rows=read_metrics(metrics) if metrics.is_file() else [],
        comparison=ComparisonRecord.load(evaluation) if evaluation.is_file() else None,
    )
