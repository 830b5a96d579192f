"""Builds a recipe's `[evaluation]` and no more, since the rest may name other code and data."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from lopt.recipes.building import Builder
from lopt.recipes.keys import Key
from lopt.recipes.reading import Recipe
from lopt.runs.comparison import Evaluation
from lopt.tasks.base import AbstractTaskFamily
from lopt.unrolls.inner_training import InnerTraining
from lopt.unrolls.schedules import AbstractTruncationSchedule

Build = Callable[[Any, Key, Any], Any]


class _Episodes(SimpleNamespace):
    """Stands for an `InnerTraining`: its `tasks` and `schedule`, or `None` for one not needed."""


def build_evaluation(recipe: Recipe) -> Evaluation:
    """A recipe's `[evaluation]`. What it leaves out comes from `[trainer]` or `[fit]`."""
    builder = Builder(recipe)
    with builder.blame(("trainer",)):
        defaults = _defaults(recipe, builder.build)
    table = recipe.table.get("evaluation") or {}
    return builder.construct(Evaluation, table, ("evaluation",), defaults=defaults)


def evaluation_keys(recipe: Recipe) -> list[Key]:
    """The places in the recipe that `build_evaluation` builds."""
    keys: list[Key] = [("seed",), ("evaluation",)]
    with suppress(RecursionError):  # Building reports a circle of references.
        _defaults(recipe, lambda value, key, annotation: keys.append(key))
    return keys


def trained_on(estimators: Any) -> dict[str, Any]:
    """The tasks and the longest run of a trainer's `estimators`, as arguments of `Evaluation`."""
    if not isinstance(estimators, Mapping):
        listed = estimators if isinstance(estimators, list | tuple) else [estimators]
        estimators = {str(index): estimator for index, estimator in enumerate(listed)}
    unrolls: dict[str, Any] = {name: getattr(x, "unroll", None) for name, x in estimators.items()}
    unrolls = {name: x for name, x in unrolls.items() if isinstance(x, InnerTraining | _Episodes)}
    if not unrolls:
        return {}
    tasks = {name: unroll.tasks for name, unroll in unrolls.items()}
    return {
        "tasks": list(tasks.values()) if all(map(str.isdigit, tasks)) else tasks,
        "num_steps": max(getattr(x.schedule, "max_length", 0) or 1000 for x in unrolls.values()),
    }


def _defaults(recipe: Recipe, build: Build) -> dict[str, Any]:
    """Whichever of `tasks` and `num_steps` the evaluation lacks, from parts made by `build`."""
    table = recipe.table
    lacking = {"tasks", "num_steps"} - set(_as_table(table.get("evaluation")))
    fit, trainer = _as_table(table.get("fit")), _as_table(table.get("trainer"))
    if lacking and "estimators" in trainer:
        key = ("trainer", "estimators")
        found = trained_on(_outline(recipe, trainer["estimators"], key, lacking, build))
        return {name: value for name, value in found.items() if name in lacking}
    defaults = {}
    if "tasks" in lacking and "task" in fit:
        defaults["tasks"] = [build(fit["task"], ("fit", "task"), AbstractTaskFamily)]
    if "num_steps" in lacking and "num_steps" in fit:
        defaults["num_steps"] = build(fit["num_steps"], ("fit", "num_steps"), int)
    elif "num_steps" in lacking and fit and "steps" in table:
        defaults["num_steps"] = build(table["steps"], ("steps",), int)
    return defaults


def _outline(recipe: Recipe, value: Any, key: Key, lacking: set[str], build: Build) -> Any:
    """The estimators at `key`, with stand-ins for lopt's own classes, which need not be built.

    What a user's class or function makes of its arguments is unknown, so that is built whole.
    """

    def inner(part: str | int) -> Any:
        return _outline(recipe, value[part], (*key, part), lacking, build)

    def part(name: str, needed_for: str, annotation: Any) -> Any:
        return build(value[name], (*key, name), annotation) if needed_for in lacking else None

    definitions = _as_table(recipe.table.get("define"))
    match value:
        case list():
            return [inner(index) for index in range(len(value))]
        case {"ref": str(name)} if name in definitions:
            return _outline(recipe, definitions[name], ("define", name), lacking, build)
        case {"type": "InnerTraining" | "lopt.InnerTraining", "tasks": _, "schedule": _}:
            return _Episodes(
                tasks=part("tasks", "tasks", AbstractTaskFamily),
                schedule=part("schedule", "num_steps", AbstractTruncationSchedule),
            )
        case {"type": str(name), "unroll": _} if ":" not in name:
            return SimpleNamespace(unroll=inner("unroll"))
        case dict() if not {"type", "ref"} & set(value):
            return {name: inner(name) for name in value}
    return build(value, key, Any)


def _as_table(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
