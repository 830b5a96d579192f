"""Runs as the rows of a table: each one's settings, last metrics and scores."""

import math
import statistics
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lopt._internal.checks import UserError
from lopt.storage.run_files import (
    METRICS,
    OUTCOME,
    RunOutcome,
    RunRecord,
    read_records,
    short_names,
)
from lopt.storage.sweep_files import SWEEP, SweepRecord, parse_value, read_outcome

RECENT_LOSS = "recent_loss"
BEST_VALIDATION = "validation/best_loss"


def read_runs(folders: str | Path | Sequence[str | Path]) -> list[dict[str, Any]]:
    """Reads runs as rows, for `pandas.DataFrame`. It runs no code of theirs.

    ```python
    frame = pandas.DataFrame(lopt.read_runs(["runs/a", "runs/b"]))
    print(frame[["run", "seed", "recent_loss"]])
    ```

    ES measures `recent_loss` on perturbed weights, so that figure flatters a small `sigma`. Rank
    runs by their comparison's or their validation's scores.

    **Arguments:**

    - `folders`: The folder of a run or of a sweep, or several. A run may still be going.

    **Returns:**

    A dictionary for each run, and for each run of a sweep, with these entries:

    - `run`, `folder`: A short name, and the path.
    - `status`: `"finished"`, `"unfinished"`, `"diverged"` or, in a sweep, `"failed"`. The last two
        have their reason as `message`.
    - Every setting by its dotted key, such as `seed` and `meta.width`.
    - The last value of every metric, such as `step` and `loss`.
    - `recent_loss`: The mean of `loss` over the last tenth of the steps.
    - `validation/best_loss`: The best validation score, if the run validates.
    - `evaluation/TASK/mean_loss`, `final_loss`, `valid_NAME` and `test_NAME`: The means over the
        seeds of the comparison, or NaN if one diverged. A baseline's are
        `evaluation/TASK/BASELINE/mean_loss` and so on.
    """
    paths = [Path(folders)] if isinstance(folders, str | Path) else list(map(Path, folders))
    paths = list({path.resolve(): path for path in paths}.values())
    rows = []
    for name, path in zip(short_names(paths), paths, strict=True):
        if (path / SWEEP).exists():
            rows += sweep_rows(path, SweepRecord.read(path))
        else:
            row = {"run": name, "folder": str(path)} | _row(read_records([path])[0])
            rows.append(row | _failure_fields(RunOutcome.read(path / OUTCOME)))
    return rows


def sweep_rows(folder: Path, record: SweepRecord) -> list[dict[str, Any]]:
    """A row for each of `record.runs()`, even one that has not begun."""
    rows = []
    lengths = record.lengths()
    for run in record.runs():
        path = folder / run.name
        row: dict[str, Any] = {"run": run.name, "folder": str(path)}
        row |= {"status": "unfinished", "seed": run.seed}
        row |= dict(zip(record.grid, map(parse_value, run.point), strict=True))
        try:
            if (path / METRICS).is_file():
                row |= _row(read_records([path])[0])
        except UserError as error:
            row |= {"status": "failed", "message": f"{error} Delete its folder to make it again."}
        else:
            # A run that has made all its steps may still be comparing, or the sweep may have been
            # extended since. So only an outcome for the current length shows that it is finished.
            outcome = read_outcome(path)
            is_finished = outcome is not None and outcome.steps == lengths[run.point]
            row["status"] = "finished" if is_finished else "unfinished"
            row |= _failure_fields(outcome)
        rows.append(row)
    return rows


def _failure_fields(outcome: RunOutcome | None) -> dict[str, str]:
    if outcome is None or outcome.status == "finished":
        return {}
    return {"status": outcome.status, "message": outcome.message}


def _row(record: RunRecord) -> dict[str, Any]:
    last = {name: value for row in record.rows for name, value in row.items()}
    is_finished = last.get("step", 0) >= (record.planned_steps or 0)
    row: dict[str, Any] = {"status": "finished" if is_finished else "unfinished"}
    row |= dict(flatten_settings(tomllib.loads(record.recipe))) | last
    if record.rows:
        num_recent = max(1, len(record.rows) // 10)
        recent = [step["loss"] for step in record.rows[-num_recent:]]
        finite = [loss for loss in recent if math.isfinite(loss)]
        row[RECENT_LOSS] = statistics.fmean(finite) if finite else math.nan
    validation = record.series("validation/loss")
    if validation is not None:
        _, scores = validation
        row[BEST_VALIDATION] = min(filter(math.isfinite, scores), default=math.nan)
    tasks = record.comparison.tasks if record.comparison else []
    for task in tasks:
        for index, result in enumerate(task.results):
            is_the_runs_own = bool(record.rows) and index == 0
            prefix = f"evaluation/{task.name}/" + ("" if is_the_runs_own else f"{result.name}/")
            figures = {"mean_loss": result.mean_loss, "final_loss": result.final_loss}
            figures |= result.held_out_figures()
            row |= {prefix + name: statistics.fmean(values) for name, values in figures.items()}
    return row


def flatten_settings(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each value within a recipe, by the key that `--set` takes. A list of numbers is one value."""
    if isinstance(node, list) and not any(isinstance(item, dict | list) for item in node):
        yield key, tuple(node)
    elif isinstance(node, dict | list):
        children = node.items() if isinstance(node, dict) else enumerate(node)
        for name, child in children:
            yield from flatten_settings(child, f"{key}.{name}".lstrip("."))
    else:
        yield key, node
