"""What each section of a recipe stands for.

`build_plan` builds the whole recipe, for a run. `lopt evaluate` needs less: `build_evaluation`
builds `[evaluation]`, and of the trainer only the tasks and schedules that serve as its defaults,
since the rest may name code and data that are not at hand. Each builder has a list of the keys that
it builds (`plan_keys`, `evaluation_keys`, `META_KEYS`), so that the user's code at those keys can
be announced before it runs.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PyTree

from lopt._internal.checks import suggest
from lopt.estimators.mixture import Mixture
from lopt.evaluation.comparison import Evaluation
from lopt.evaluation.validation import Validation
from lopt.optimizers.optimizer import AbstractOptimizer
from lopt.parallel.problems import make_mesh
from lopt.recipes.building import RecipeBuilder
from lopt.recipes.reading import Recipe, RecipeKey
from lopt.runs.callbacks import AbstractCallback
from lopt.runs.checkpoints import CheckpointPolicy
from lopt.runs.plan import RunPlan
from lopt.tasks.task import AbstractTaskFamily
from lopt.training.fitter import Fitter
from lopt.training.trainer import Trainer
from lopt.unrolls.inner_training import InnerTraining
from lopt.unrolls.unroll import ENDLESS_LENGTH, AbstractTruncationSchedule

META_KEYS: list[RecipeKey] = [("seed",), ("meta",)]


# Takes a value, its key and its annotation, as `RecipeBuilder.build` does.
_Build = Callable[[Any, RecipeKey, Any], Any]


def build_plan(
    recipe: Recipe, devices: int | None = None, built: dict[Any, Any] | None = None
) -> RunPlan:
    """Builds and checks everything that a recipe describes, for the first `devices` devices.

    `built` is as for `RecipeBuilder`.
    """
    builder, table = RecipeBuilder(recipe, built), recipe.table
    builder.build(table.get("description", ""), ("description",), str)
    steps = _build_steps(builder)
    meta, trainer = _build_meta_and_trainer(builder, steps, devices)
    evaluation = _build_run_evaluation(builder, trainer)
    validation = None
    if table.get("validation", False) is not False:
        validation = builder.construct(Validation, table["validation"], ("validation",))
    for name, part in {"evaluation": evaluation, "validation": validation}.items():
        if part is not None and part.tasks and not isinstance(meta, AbstractOptimizer):
            raise recipe.error((name,), "It trains tasks with [meta], which is not an optimizer.")
    policy = builder.construct(CheckpointPolicy, table.get("checkpoints", {}), ("checkpoints",))
    callbacks = builder.build(table.get("callbacks", []), ("callbacks",), list[AbstractCallback])
    builder.build_definitions()
    return RunPlan(
        name=recipe.name,
        table=builder.table | {"steps": steps, "seed": builder.seed},
        steps=steps,
        seed=builder.seed,
        trainer=trainer,
        meta=meta,
        evaluation=evaluation,
        validation=validation,
        checkpoints=policy,
        callbacks=callbacks,
        devices=tuple(jax.local_devices()[:devices]),
        blame=lambda section: builder.blame((section,)),
    )


def plan_keys(recipe: Recipe) -> list[RecipeKey]:
    """The places in the recipe that `build_plan` builds: all but a description that is text."""
    is_text = type(recipe.table.get("description")) is str
    return [(name,) for name in recipe.table if not (name == "description" and is_text)]


def _required(recipe: Recipe, name: str, meaning: str) -> Any:
    if name not in recipe.table:
        raise recipe.error((), f"The recipe needs `{name}`, {meaning}.")
    return recipe.table[name]


def _build_steps(builder: RecipeBuilder) -> int:
    recipe = builder.recipe
    steps = builder.build(_required(recipe, "steps", "the length of the run"), ("steps",), int)
    if not 1 <= steps < ENDLESS_LENGTH:
        raise recipe.error(("steps",), f"It must be from 1 to {ENDLESS_LENGTH - 1}, got {steps}.")
    return steps


def build_meta(builder: RecipeBuilder) -> PyTree:
    """A recipe's `[meta]`, as it is before any training. It builds only what is at `META_KEYS`."""
    recipe = builder.recipe
    table = _required(recipe, "meta", "the optimizer or whatever else is learned")
    if isinstance(table, dict) and not {"type", "ref"} & set(table):
        raise recipe.error(("meta",), 'It needs a `type`, such as "MLPOptimizer".')
    return builder.build(table, ("meta",), AbstractOptimizer if "fit" in recipe.table else Any)


def _build_meta_and_trainer(
    builder: RecipeBuilder, steps: int, devices: int | None
) -> tuple[PyTree, Trainer | Fitter]:
    recipe, meta = builder.recipe, build_meta(builder)
    if "fit" in recipe.table:
        if "trainer" in recipe.table:
            raise recipe.error(("fit",), "A recipe has [trainer] or [fit], but not both.")
        table = recipe.table["fit"]
        return meta, builder.construct(Fitter, table, ("fit",), defaults={"num_steps": steps})

    table = _required(recipe, "trainer", "which meta-trains [meta], or `fit`, which trains with it")
    if devices is not None and devices > (available := jax.device_count()):
        raise recipe.error((), f"It cannot run on {devices} devices: there are {available}.")
    fixed: dict[str, Any] = {"mesh": make_mesh(jax.devices()[:devices])}
    if isinstance(table, dict) and "trainable" in table:
        key, table = ("trainer", "trainable"), dict(table)
        with builder.blame(key):
            names = builder.build(table.pop("trainable"), key, list[str])
            fixed["trainable"] = _trainable_filter(meta, names)
    trainer = builder.construct(Trainer, table, ("trainer",), fixed=fixed)
    with builder.blame(("meta",)):
        eqx.filter_eval_shape(trainer.learner.init, meta)
        if _evaluation_defaults(trainer) and not isinstance(meta, AbstractOptimizer):
            raise ValueError(f"InnerTraining needs an optimizer, got a {type(meta).__name__}.")
    return meta, trainer


def _trainable_filter(meta: PyTree, names: list[str]) -> PyTree:
    """The filter spec for the leaves at or under some dotted names, such as `mlp.layers.2`."""
    leaves, structure = jax.tree.flatten_with_path(meta)
    paths = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in leaves]
    parts = {path[: dot.start()] for path in paths for dot in re.finditer(r"\.|$", path)}
    for name in names:
        if name not in parts:
            raise ValueError(f"[meta] has no part {name!r}. {suggest(name, parts)}")
    prefixes = tuple(f"{name}." for name in names)
    return structure.unflatten(f"{path}.".startswith(prefixes) for path in paths)


def _build_run_evaluation(builder: RecipeBuilder, trainer: Trainer | Fitter) -> Evaluation | None:
    """The comparison that ends a run. By default only meta-training on tasks has one."""
    defaults = _evaluation_defaults(trainer)
    table = builder.recipe.table.get("evaluation", isinstance(trainer, Trainer) and bool(defaults))
    if table is False:
        return None
    table = {} if table is True else table
    return builder.construct(Evaluation, table, ("evaluation",), defaults=defaults)


def _evaluation_defaults(trainer: Trainer | Fitter) -> dict[str, Any]:
    """The tasks and the longest run that a trainer uses, as arguments of `Evaluation`."""
    if isinstance(trainer, Fitter):
        return {"tasks": [trainer.task], "num_steps": trainer.num_steps}
    return _tasks_of_estimators(dict(zip(trainer.names, trainer.estimators, strict=True)))


class _InnerTrainingOutline(SimpleNamespace):
    """Stands for an `InnerTraining`: its `tasks` and `schedule`, or `None` for one not needed."""


class _MixtureOutline(SimpleNamespace):
    """Stands for a `Mixture`: its `estimators`."""


def build_evaluation(recipe: Recipe) -> Evaluation:
    """A recipe's `[evaluation]`. What it leaves out comes from `[trainer]` or `[fit]`."""
    builder = RecipeBuilder(recipe)
    with builder.blame(("trainer",)):
        defaults = _read_evaluation_defaults(recipe, builder.build)
    table = recipe.table.get("evaluation") or {}
    return builder.construct(Evaluation, table, ("evaluation",), defaults=defaults)


def evaluation_keys(recipe: Recipe) -> list[RecipeKey]:
    """The places in the recipe that `build_evaluation` builds."""
    keys: list[RecipeKey] = [("seed",), ("evaluation",)]
    with suppress(RecursionError):  # Building reports a circle of references.
        _read_evaluation_defaults(recipe, lambda value, key, annotation: keys.append(key))
    return keys


def _tasks_of_estimators(estimators: Any) -> dict[str, Any]:
    """The tasks and the longest run of a trainer's `estimators`, as arguments of `Evaluation`."""
    if not (unrolls := _inner_trainings(estimators)):
        return {}
    tasks = {name: unroll.tasks for name, unroll in unrolls.items()}
    longest = max(getattr(unroll.schedule, "max_length", 0) or 1000 for unroll in unrolls.values())
    is_unnamed = all(map(str.isdigit, tasks))
    return {"tasks": list(tasks.values()) if is_unnamed else tasks, "num_steps": longest}


def _inner_trainings(estimators: Any) -> dict[str, Any]:
    """Each estimator's `InnerTraining` by name. Those of a mixture's members go by their names."""
    if not isinstance(estimators, Mapping):
        listed = estimators if isinstance(estimators, list | tuple) else [estimators]
        estimators = {str(index): estimator for index, estimator in enumerate(listed)}
    found = {}
    for name, estimator in estimators.items():
        if isinstance(estimator, Mixture):
            members = dict(zip(estimator.names, estimator.estimators, strict=True))
            estimator = _MixtureOutline(estimators=members)
        if isinstance(estimator, _MixtureOutline):
            prefix = f"{name}/" if len(estimators) > 1 else ""
            found |= {prefix + k: x for k, x in _inner_trainings(estimator.estimators).items()}
        elif isinstance(getattr(estimator, "unroll", None), InnerTraining | _InnerTrainingOutline):
            found[name] = estimator.unroll
    return found


def _read_evaluation_defaults(recipe: Recipe, build: _Build) -> dict[str, Any]:
    """Whichever of `tasks` and `num_steps` the evaluation lacks, from parts made by `build`.

    `evaluation_keys` passes a `build` that only notes each key, so the list cannot drift from what
    is built.
    """
    table = recipe.table
    lacking = {"tasks", "num_steps"} - set(_as_table(table.get("evaluation")))
    fit, trainer = _as_table(table.get("fit")), _as_table(table.get("trainer"))
    if lacking and "estimators" in trainer:
        key = ("trainer", "estimators")
        found = _tasks_of_estimators(_outline(recipe, trainer["estimators"], key, lacking, build))
        return {name: value for name, value in found.items() if name in lacking}
    defaults = {}
    if "tasks" in lacking and "task" in fit:
        defaults["tasks"] = [build(fit["task"], ("fit", "task"), AbstractTaskFamily)]
    if "num_steps" in lacking and "num_steps" in fit:
        defaults["num_steps"] = build(fit["num_steps"], ("fit", "num_steps"), int)
    elif "num_steps" in lacking and fit and "steps" in table:
        defaults["num_steps"] = build(table["steps"], ("steps",), int)
    return defaults


def _outline(recipe: Recipe, value: Any, key: RecipeKey, lacking: set[str], build: _Build) -> Any:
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
            return _InnerTrainingOutline(
                tasks=part("tasks", "tasks", AbstractTaskFamily),
                schedule=part("schedule", "num_steps", AbstractTruncationSchedule),
            )
        case {"type": "Mixture" | "lopt.Mixture", "estimators": _}:
            return _MixtureOutline(estimators=inner("estimators"))
        case {"type": str(name), "unroll": _} if ":" not in name:
            return SimpleNamespace(unroll=inner("unroll"))
        case dict() if not {"type", "ref"} & set(value):
            return {name: inner(name) for name in value}
    return build(value, key, Any)


def _as_table(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
