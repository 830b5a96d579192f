"""Runs a recipe at every point of a grid: what `lopt recipe sweep` does."""

import dataclasses
import functools
import math
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import tomli_w

from lopt._internal.checks import UserError, check_count
from lopt.recipes.reading import (
    MAX_RUNS,
    Recipe,
    announce_code,
    read_code,
    read_grid,
    read_recipe,
    stamp_files,
)
from lopt.recipes.sections import build_plan, plan_keys
from lopt.recipes.stored_recipes import (
    restore_bundled_recipe,
    with_defaults_of_version_1,
    with_original_defaults,
)
from lopt.reports.sweep_results import SweepResults
from lopt.runs import hosts
from lopt.runs.plan import RunPlan
from lopt.runs.reporting import read_sweep, write_report
from lopt.runs.sweep import Job, check_sweep_folder, run_sweep
from lopt.storage.run_files import REPORT
from lopt.storage.sweep_files import SWEEP, VERSION, SweepRecord


def sweep_recipe(
    recipe: str | Path,
    grid: Mapping[str, Any] | Sequence[str],
    *,
    folder: str | Path,
    seeds: int = 1,
    overrides: Mapping[str, Any] | Sequence[str] | None = None,
    steps: int | None = None,
    resume: bool = False,
    devices: int | None = None,
    executor: Executor | None = None,
    progress: bool = True,
) -> SweepResults:
    """Runs a recipe with every combination of some values, as `lopt recipe sweep` does.

    Each point and seed gets an ordinary run folder. One that fails or diverges is recorded, and the
    rest go on. Runs that differ only in seeds, data, first weights, `sigma` or the outer rate
    share one compiled program.

    ```python
    grid = {"trainer.estimators.chain.sigma": [0.01, 0.1]}
    results = lopt.sweep_recipe("influence-balancing", grid, seeds=2, steps=50, folder="runs/noise")
    print(results)
    ```

    Any float that a module accepts as an array is shared in that way, but only between runs that
    follow each other. So put such keys last in the grid. Baselines are tuned once for runs that
    have the same tasks. To keep its memory flat, a process empties JAX's caches after every ten
    different programs.

    Workers are sent the recipe's Python files as those were when the sweep started, and a run fails
    if a data file has been written to since then. Resuming checks one run of each point that has
    begun, which takes a compilation for each different program.

    **Arguments:**

    - `recipe`, `overrides`, `steps`, `devices`, `progress`: As for `run_recipe`.
    - `grid`: The values to try, by dotted key or as `KEY=V1,V2`. A sweep has at most 10,000 runs.
    - `folder`: A new or empty folder for the runs and the report.
    - `seeds`: How many seeds to run each point with, counting up from the recipe's.
    - `resume`: Make the runs that are left in the folder, or begin if it is new. Several processes
        may do so at once. The grid may have gained values, and `seeds` and `steps` may have grown.
    - `executor`: Makes the runs, such as Dask's `client.get_executor()`. Its workers must see
        `folder` and the data at the same paths. By default this process makes them in turn.

    **Returns:**

    The `SweepResults`.
    """
    base = read_recipe(recipe, overrides or {}, steps=steps)
    folder = Path(folder)
    values = read_grid(base, grid)
    check_count("seeds", seeds)
    if devices is not None:
        check_count("devices", devices)
    if hosts.is_multihost():
        raise UserError(
            "A sweep's processes share only its folder. Start them without joining them."
        )
    if seeds * math.prod(map(len, values.values())) > MAX_RUNS:
        raise UserError(f"The sweep has too many runs: the limit is {MAX_RUNS:,}.")
    version = VERSION
    if resume and (folder / SWEEP).exists():
        begun = SweepRecord.read(folder)
        if begun.version == 1:
            base = restore_bundled_recipe(base, begun.name, begun.recipe)
            version = 1
    first_seed = base.table.get("seed", 0)
    if type(first_seed) is not int:
        raise base.error(("seed",), f"It must be a whole number, got {first_seed!r}.")
    text = tomli_w.dumps(base.table)
    all_seeds = list(range(first_seed, first_seed + seeds))
    record = SweepRecord(base.name, text, values, all_seeds, version)
    check_sweep_folder(folder, record, resume=resume)

    lengths = record.lengths()
    recipes = {}
    for point in lengths:
        point_overrides = [f"{key}={value}" for key, value in zip(values, point, strict=True)]
        changed = base.with_overrides(point_overrides)
        if version == 1:
            recipes[point] = with_defaults_of_version_1(changed)
        else:
            recipes[point] = with_original_defaults(changed)
    announce_code((each, plan_keys(each)) for each in recipes.values())
    code = read_code(recipes.values())
    stamps = stamp_files(recipes.values())
    sweep_id = uuid.uuid4().hex
    absolute_folder = folder.absolute()
    jobs: dict[Any, list[Job]] = {point: [] for point in lengths}
    for run in record.runs():
        its_recipe = dataclasses.replace(recipes[run.point], code=code, stamps=stamps)
        build = functools.partial(_build_run, its_recipe, run.seed, devices)
        # An invalid length counts as 0 here, and is refused when the run is built.
        length = lengths[run.point]
        length = int(length) if isinstance(length, int | float) and length < 2**31 else 0
        jobs[run.point].append(Job(sweep_id, absolute_folder / run.name, length, build))
    run_sweep(folder, record, list(jobs.values()), executor, progress)
    write_report([folder], folder / REPORT)
    return read_sweep(folder)


def _build_run(recipe: Recipe, seed: int, devices: int | None, built: dict[Any, Any]) -> RunPlan:
    return build_plan(recipe.with_overrides([f"seed={seed}"]), devices, built)
