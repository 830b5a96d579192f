"""What each section of a recipe stands for.

`build_plan` builds the whole recipe, for a run. `lopt evaluate` needs less: `build_evaluation`
builds `[evaluation]`, and the estimators or the fit only if it needs their tasks or their length as
defaults. Each builder has a list of the keys that it builds (`plan_keys`, `evaluation_keys`,
`META_KEYS`), so that the user's code at those keys can be announced before it runs.
"""

from typing import Any

import equinox as eqx
import jax
from jaxtyping import PyTree

from lopt._internal.paths import match_paths
from lopt._internal.trees import leaf_paths
from lopt.estimators.estimator import AbstractEstimator, name_estimators
from lopt.estimators.mixture import Mixture
from lopt.estimators.sigma import describe_unknown_part
from lopt.evaluation.comparison import Evaluation
from lopt.evaluation.validation import Validation
from lopt.optimizers.optimizer import AbstractOptimizer
from lopt.parallel.problems import make_mesh
from lopt.recipes.building import RecipeBuilder
from lopt.recipes.reading import Recipe, RecipeKey, value_at
from lopt.runs.callbacks import AbstractCallback
from lopt.runs.checkpoints import CheckpointPolicy
from lopt.runs.plan import RunPlan
from lopt.training.abstract_trainer import AbstractTrainer
from lopt.training.fitter import Fitter
from lopt.training.trainer import Trainer
from lopt.unrolls.inner_training import InnerTraining
from lopt.unrolls.unroll import ENDLESS_LENGTH

META_KEYS: list[RecipeKey] = [("seed",), ("meta",)]
# The length of the comparison, for tasks whose episodes have no end.
_ENDLESS_STEPS = 1000


def build_plan(
    recipe: Recipe, devices: int | None = None, built: dict[Any, Any] | None = None
) -> RunPlan:
    """Builds and checks everything that a recipe describes, for the first `devices` devices.

    `built` is as for `RecipeBuilder`.
    """
    builder = RecipeBuilder(recipe, built)
    table = recipe.table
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
) -> tuple[PyTree, AbstractTrainer]:
    recipe = builder.recipe
    meta = build_meta(builder)
    if "fit" in recipe.table:
        if "trainer" in recipe.table:
            raise recipe.error(("fit",), "A recipe has [trainer] or [fit], but not both.")
        table = recipe.table["fit"]
        return meta, builder.construct(Fitter, table, ("fit",), defaults={"num_steps": steps})

    table = _required(recipe, "trainer", "which meta-trains [meta], or `fit`, which trains with it")
    if devices is not None and devices > jax.device_count():
        available = jax.device_count()
        raise recipe.error((), f"It cannot run on {devices} devices: there are {available}.")
    fixed: dict[str, Any] = {"mesh": make_mesh(jax.devices()[:devices])}
    if isinstance(table, dict) and "trainable" in table:
        key = ("trainer", "trainable")
        table = dict(table)
        with builder.blame(key):
            names = builder.build(table.pop("trainable"), key, list[str])
            fixed["trainable"] = _trainable_filter(meta, names)
    trainer = builder.construct(Trainer, table, ("trainer",), fixed=fixed)
    with builder.blame(("meta",)):
        eqx.filter_eval_shape(trainer.learner.init, meta)
        if _trainer_tasks(trainer) and not isinstance(meta, AbstractOptimizer):
            raise ValueError(f"InnerTraining needs an optimizer, got a {type(meta).__name__}.")
    return meta, trainer


def _trainable_filter(meta: PyTree, patterns: list[str]) -> PyTree:
    """The filter spec for the leaves that some patterns name, such as `mlp.layers.2`."""
    matches = match_paths(
        leaf_paths(meta), patterns, lambda name: describe_unknown_part("trainable", name, meta)
    )
    return jax.tree.structure(meta).unflatten(match is not None for match in matches)


def _build_run_evaluation(builder: RecipeBuilder, trainer: AbstractTrainer) -> Evaluation | None:
    """The comparison that ends a run. By default only meta-training on tasks has one."""
    has_section = "evaluation" in builder.recipe.table
    if not has_section and not _estimator_tasks(trainer.named_estimators()):
        return None
    table = builder.recipe.table.get("evaluation", True)
    if table is False:
        return None
    table = {} if table is True else table
    return builder.construct(Evaluation, table, ("evaluation",), defaults=_trainer_tasks(trainer))


def build_evaluation(recipe: Recipe) -> Evaluation:
    """A recipe's `[evaluation]`. What it leaves out comes from `[trainer]` or `[fit]`."""
    builder = RecipeBuilder(recipe)
    defaults = {}
    key = _source_of_defaults(recipe)
    if key == ("fit",):
        steps = {"num_steps": _build_steps(builder)} if "steps" in recipe.table else {}
        fitter = builder.construct(Fitter, recipe.table["fit"], ("fit",), defaults=steps)
        defaults = _trainer_tasks(fitter)
    elif key is not None:
        with builder.blame(key):
            estimators = builder.build(value_at(recipe.table, key), key)
            defaults = _estimator_tasks(name_estimators(estimators))
    table = recipe.table.get("evaluation") or {}
    return builder.construct(Evaluation, table, ("evaluation",), defaults=defaults)


def evaluation_keys(recipe: Recipe) -> list[RecipeKey]:
    """The places in the recipe that `build_evaluation` builds."""
    key = _source_of_defaults(recipe)
    keys: list[RecipeKey] = [("seed",), ("evaluation",)]
    if key is not None:
        keys += [("steps",), key]
    return keys


def _source_of_defaults(recipe: Recipe) -> RecipeKey | None:
    """The section that supplies the tasks or the length if `[evaluation]` leaves them out."""
    match recipe.table:
        case {"evaluation": {"tasks": _, "num_steps": _}}:
            return None
        case {"trainer": {"estimators": _}}:
            return "trainer", "estimators"
        case {"fit": _}:
            return ("fit",)
    return None


def _trainer_tasks(trainer: AbstractTrainer) -> dict[str, Any]:
    """The tasks and the longest run that a trainer uses, as arguments of `Evaluation`."""
    if isinstance(trainer, Fitter):
        return {"tasks": [trainer.task], "num_steps": trainer.num_steps}
    return _estimator_tasks(trainer.named_estimators())


def _estimator_tasks(estimators: dict[str, AbstractEstimator]) -> dict[str, Any]:
    """The tasks and the longest episode of some estimators, as arguments of `Evaluation`."""
    unrolls = _inner_trainings(estimators)
    if not unrolls:
        return {}
    tasks = {name: unroll.tasks for name, unroll in unrolls.items()}
    longest = max(unroll.schedule.max_length or _ENDLESS_STEPS for unroll in unrolls.values())
    is_unnamed = all(map(str.isdigit, tasks))
    return {"tasks": list(tasks.values()) if is_unnamed else tasks, "num_steps": longest}


def _inner_trainings(estimators: dict[str, AbstractEstimator]) -> dict[str, InnerTraining]:
    """Each estimator's `InnerTraining` by name. A mixture gives one for each of its members."""
    found = {}
    for name, estimator in estimators.items():
        if isinstance(estimator, Mixture):
            members = dict(zip(estimator.names, estimator.estimators, strict=True))
            prefix = f"{name}/" if len(estimators) > 1 else ""
            found |= {prefix + member: x for member, x in _inner_trainings(members).items()}
        elif isinstance(estimator.unroll, InnerTraining):
            found[name] = estimator.unroll
    return found
