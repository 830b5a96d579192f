"""Reads back what a run, or `lopt evaluate`, left in its folder."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lopt.errors import UserError
from lopt.runs.files import EVALUATION, METRICS, RECIPE, TASKS
from lopt.runs.metrics import Row, read_metrics
from lopt.runs.results import Comparison


@dataclass(frozen=True)
class RunRecord:
    """A folder's contents. A run that is under way, or an evaluation, has only some of them.

    **Attributes:**

    - `planned_steps`: The recipe's `steps`.
    - `plain`: Whether the run trained a model, and not an optimizer.
    """

    name: str
    recipe: str
    description: str
    planned_steps: int | None
    plain: bool
    rows: list[Row]
    comparison: Comparison | None

    def series(self, metric: str) -> tuple[list[float], list[float]] | None:
        """The steps at which `metric` was logged and its values, or `None` if it never was."""
        rows = [row for row in self.rows if metric in row]
        steps, values = ([float(row[name]) for row in rows] for name in ("step", metric))
        return (steps, values) if rows else None


def read_records(folders: Sequence[Path]) -> list[RunRecord]:
    """Reads each folder once, however often it is given."""
    unique = list({folder.resolve(): folder for folder in folders}.values())
    return [_read(name, folder) for name, folder in zip(short_names(unique), unique, strict=True)]


def short_names(paths: Sequence[Path]) -> list[str]:
    """The fewest last parts of each path that tell it from the others."""
    parts = [path.resolve().parts for path in paths]

    def shortest(own: tuple[str, ...]) -> tuple[str, ...]:
        others = [other for other in parts if other != own]
        endings = (own[-count:] for count in range(1, len(own)))
        return next((e for e in endings if all(o[-len(e) :] != e for o in others)), own)

    return [Path(*shortest(own)).as_posix() for own in parts]


def _read(name: str, folder: Path) -> RunRecord:
    if not folder.is_dir():
        problem = "is not a folder" if folder.exists() else "does not exist"
        raise UserError(f"{folder} {problem}. Give the folder of a run or of an evaluation.")
    recipe, metrics, evaluation = (folder / file for file in (RECIPE, METRICS, EVALUATION))
    recipe = recipe if recipe.is_file() else folder / TASKS
    if not metrics.is_file() and not evaluation.is_file():
        inside = sorted(str(file.parent) for file in folder.glob(f"*/{METRICS}"))
        hint = f" Did you mean a run inside it, such as {inside[0]}?" if inside else ""
        raise UserError(f"{folder} has neither {METRICS} nor {EVALUATION} to report on.{hint}")
    text = recipe.read_text("utf-8-sig", "replace") if recipe.is_file() else ""
    try:
        table = tomllib.loads(text)
    except ValueError as error:
        raise UserError(f"{recipe} is not valid TOML: {error}.") from error
    return RunRecord(
        name=name,
        recipe=text,
        description=str(table.get("description", "")),
        planned_steps=table["steps"] if isinstance(table.get("steps"), int) else None,
        plain="fit" in table,
        rows=read_metrics(metrics) if metrics.is_file() else [],
        comparison=Comparison.load(evaluation) if evaluation.is_file() else None,
    )
