"""Runs or checks a recipe: what `lopt recipe run` and `lopt recipe check` do."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lopt._internal.cache import compilation_cache
from lopt._internal.checks import check_count
from lopt._pretrained.shipped import resolve_weights
from lopt.recipes.reading import Recipe, announce_code, read_recipe
from lopt.recipes.sections import build_plan, plan_keys
from lopt.recipes.stored_recipes import with_original_defaults
from lopt.runs import hosts
from lopt.runs.compiled import check_trainer, trace_scoring
from lopt.runs.folder import is_recipe_of_a_run
from lopt.runs.launch import RunResult, launch
from lopt.runs.plan import RunPlan


@compilation_cache()
def run_recipe(
    recipe: str | Path,
    *,
    overrides: Mapping[str, Any] | Sequence[str] | None = None,
    steps: int | None = None,
    seed: int | None = None,
    folder: str | Path | None = None,
    resume: bool = False,
    init: str | Path | None = None,
    devices: int | None = None,
    progress: bool = True,
) -> RunResult:
    """Runs a recipe as `lopt recipe run` does: it trains, and then compares with tuned baselines.

    On the same number of devices the result is the command's, bit for bit. The command makes a
    device of each CPU core; to do the same, call `lopt.use_cpu_cores()` first.

    ```python
    result = lopt.run_recipe("rosenbrock", steps=20, folder="runs/valley")
    print(result.comparison)
    ```

    If a `[fit]` run is resumed with other `steps`, an optimizer that plans for the run's length
    plans for the new one from that step on. One that does not keep `num_steps` unchanged in its
    state keeps its old plan, with a warning. Set `fit.num_steps` to fix the plan whatever `steps`
    is.

    **Arguments:**

    - `recipe`: A bundled recipe's name, or a TOML file. Any Python files that it names are listed
        on standard error, and then run.
    - `overrides`: Values in place of the recipe's, by dotted key or as `KEY=VALUE`. A value is
        anything that TOML can hold, and a path is relative to the working directory.
    - `steps`, `seed`: In place of the recipe's.
    - `folder`, `resume`, `progress`: As for `run`. To resume from a run's own `recipe.toml`, you
        need not give its folder.
    - `init`: The weights to start from: a saved optimizer, a run's folder, or the name of a
        pretrained one: `"v3"`, say, or `"pretrained"` for the newest.
    - `devices`: How many devices to use. By default, all.

    **Returns:**

    A `RunResult`, as `run` does.
    """
    parsed = read_recipe(recipe, overrides or {}, steps=steps, seed=seed)
    if resume and folder is None and is_recipe_of_a_run(parsed.file):
        folder = parsed.file.parent
    resumed = Path(folder) if resume and folder is not None else None
    parsed = with_original_defaults(parsed, resumed)
    if devices is not None:
        check_count("devices", devices)
    if hosts.is_multihost() and "fit" in parsed.table:
        raise parsed.error(("fit",), "It trains on one device, so run it on one host.")
    if hosts.is_multihost() and devices is not None:
        raise ValueError(
            "On several hosts a run uses every device, so leave `devices` out. To choose each "
            "process's, give `local_device_ids` to `jax.distributed.initialize`."
        )
    init = None if init is None else resolve_weights(Path(init))
    return launch(_prepare_plan(parsed, devices), folder, resume, progress, init)


@compilation_cache()
def check_recipe(
    recipe: str | Path, *, overrides: Mapping[str, Any] | Sequence[str] | None = None
) -> None:
    """Builds a recipe, and traces its step, its validation and its comparison, without training.

    ```python
    lopt.check_recipe("quickstart", overrides={"meta.width": 8})
    ```

    **Arguments:**

    - `recipe`, `overrides`: As for `run_recipe`.

    **Returns:**

    Nothing. A fault raises a `ValueError` that names the file and the key.
    """
    plan = _prepare_plan(with_original_defaults(read_recipe(recipe, overrides or {})))
    check_trainer(plan)
    trace_scoring(plan)
    if plan.validation is not None and not plan.validation.tasks:
        with plan.blame("validation"):
            plan.validation.score(plan.meta)


def _prepare_plan(recipe: Recipe, devices: int | None = None) -> RunPlan:
    """Lists the user's code that a recipe names, and then builds its plan, which runs that code."""
    if hosts.is_leader():
        announce_code([(recipe, plan_keys(recipe))])
    return build_plan(recipe, devices)
