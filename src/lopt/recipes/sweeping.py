"""Runs a recipe at every point of a grid: what `lopt recipe sweep` does.

Every point is built before any is run. That refuses a bad key at once, and shows which numbers
differ between the points, so that those can be arguments of one compiled program.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from lopt._internal.checks import UserError, check_count
from lopt.recipes.reading import Recipe, announce_code, read_grid, read_recipe
from lopt.recipes.running import blaming_the_trainer
from lopt.recipes.sections import build_plan, plan_keys
from lopt.recipes.stored_recipes import as_it_was_bundled, as_meant, with_defaults_of_version_1
from lopt.reports.page import write_report
from lopt.reports.run_files import REPORT
from lopt.reports.sweep_files import SWEEP, VERSION, SweepRecord, SweepRun
from lopt.reports.sweep_results import SweepResults
from lopt.runs import hosts
from lopt.runs.plan import RunPlan
from lopt.runs.sweep import SharedPrograms, check_sweep_folder, open_sweep_folder, run_sweep

_MOST_RUNS = 10_000


def sweep_recipe(
    recipe: str | Path,
    grid: Mapping[str, Any],
    *,
    folder: str | Path,
    seeds: int = 1,
    overrides: Mapping[str, Any] | None = None,
    steps: int | None = None,
    resume: bool = False,
    devices: int | None = None,
    progress: bool = True,
) -> SweepResults:
    """Runs a recipe with every combination of some values, as `lopt recipe sweep` does.

    Each point and seed gets an ordinary run folder. One that fails or diverges is recorded, and the
    rest go on. Points that differ only in seeds and in numbers that are not counts are compiled
    once. Tracing such numbers empties JAX's caches in this process.

    ```python
    grid = {"trainer.estimators.digits.sigma": [0.003, 0.01, 0.03]}
    results = lopt.sweep_recipe("quickstart", grid, seeds=3, steps=200, folder="runs/sigmas")
    print(results)
    ```

    **Arguments:**

    - `recipe`, `overrides`, `steps`, `devices`, `progress`: As for `run_recipe`.
    - `grid`: The values to try, by dotted key. A sweep has at most 10,000 runs.
    - `folder`: A new or empty folder for the runs and the report.
    - `seeds`: How many seeds to run each point with, counting up from the recipe's.
    - `resume`: Make the runs that are left in the folder, or begin if it is new. Several processes
        may do so at once. The grid may have gained values, and `seeds` and `steps` may have grown.

    **Returns:**

    The `SweepResults`.
    """
    base = read_recipe(recipe, overrides or {}, steps=steps)
    options = {"seeds": seeds, "resume": resume, "devices": devices, "progress": progress}
    return sweep(base, read_grid(base, grid), Path(folder), **options)


def sweep(
    recipe: Recipe,
    grid: dict[str, list[str]],
    folder: Path,
    *,
    seeds: int,
    resume: bool,
    devices: int | None,
    progress: bool = True,
) -> SweepResults:
    """`sweep_recipe`, for a recipe and a grid that have been read."""
    check_count("seeds", seeds)
    if devices is not None:
        check_count("devices", devices)
    if hosts.is_multihost():
        raise UserError(
            "A sweep's processes share only its folder. Start them without joining them."
        )
    if (count := seeds * math.prod(map(len, grid.values()))) > _MOST_RUNS:
        raise UserError(f"The sweep would have {count:,} runs, and the limit is {_MOST_RUNS:,}.")
    version = VERSION
    if resume and (folder / SWEEP).exists() and (begun := SweepRecord.read(folder)).version == 1:
        recipe, version = as_it_was_bundled(recipe, begun.name, begun.recipe), 1
    if type(first := recipe.table.get("seed", 0)) is not int:
        raise recipe.error(("seed",), f"It must be a whole number, got {first!r}.")
    text = tomli_w.dumps(recipe.table)
    record = SweepRecord(recipe.name, text, grid, list(range(first, first + seeds)), version)
    check_sweep_folder(folder, record, resume=resume)

    built: dict[Any, Any] = {}

    def recipe_of(run: SweepRun) -> Recipe:
        values = (f"{key}={value}" for key, value in zip(grid, run.point, strict=True))
        point = recipe.with_overrides([*values, f"seed={run.seed}"])
        return with_defaults_of_version_1(point) if version == 1 else as_meant(point)

    def prepare(run: SweepRun) -> tuple[RunPlan, Any]:
        return build_plan(recipe_of(run), devices, built), blaming_the_trainer(recipe_of(run))

    runs, programs, steps, errors = record.runs(), SharedPrograms(), {}, []
    points = {run: recipe_of(run) for run in runs if run.seed == first}
    announce_code((point, plan_keys(point)) for point in points.values())
    for run, point in points.items():
        try:
            programs.expect(plan := build_plan(point, devices, built))
            steps[run.point] = plan.steps
        except UserError as error:
            errors.append(error)
    if not steps:
        raise errors[0]
    open_sweep_folder(folder, record, resume=resume)
    lengths = {run: steps.get(run.point, 0) for run in runs}
    run_sweep(folder, lengths, prepare, programs, progress=progress)
    write_report([folder], folder / REPORT)
    return SweepResults(folder)
