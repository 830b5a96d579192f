"""What each section of a recipe stands for."""

import re
from typing import Any

import equinox as eqx
import jax
import jax.random as jr
from jaxtyping import PyTree

from lopt.checks import suggest
from lopt.mesh import make_mesh
from lopt.optimizers.base import AbstractOptimizer
from lopt.recipes.building import Builder
from lopt.recipes.comparing import trained_on
from lopt.recipes.keys import Key
from lopt.recipes.reading import Recipe
from lopt.runs.callbacks import AbstractCallback
from lopt.runs.checkpoints import CheckpointPolicy
from lopt.runs.comparison import Evaluation
from lopt.runs.job import Job
from lopt.runs.validation import Validation
from lopt.training.fitter import Fitter
from lopt.training.trainer import Trainer
from lopt.unrolls.schedules import LONGEST

META_KEYS: list[Key] = [("seed",), ("meta",)]


def build_job(recipe: Recipe, devices: int | None = None) -> Job:
    """Builds and checks everything that a recipe describes, for the first `devices` devices."""
    builder, table = Builder(recipe), recipe.table
    builder.build(table.get("description", ""), ("description",), str)
    steps = _steps(builder)
    meta, trainer = _meta_and_trainer(builder, steps, devices)
    evaluation = _evaluation(builder, trainer)
    validation = None
    if table.get("validation", False) is not False:
        validation = builder.construct(Validation, table["validation"], ("validation",))
    for name, part in {"evaluation": evaluation, "validation": validation}.items():
        if part is not None and not isinstance(meta, AbstractOptimizer):
            raise recipe.error((name,), "It trains tasks with [meta], which is not an optimizer.")
    policy = builder.construct(CheckpointPolicy, table.get("checkpoints", {}), ("checkpoints",))
    callbacks = builder.build(table.get("callbacks", []), ("callbacks",), list[AbstractCallback])
    builder.build_definitions()
    return Job(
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
    )


def job_keys(recipe: Recipe) -> list[Key]:
    """The places in the recipe that `build_job` builds: all but a description that is text."""
    return [
        (name,) for name, x in recipe.table.items() if name != "description" or type(x) is not str
    ]


def check_job(recipe: Recipe, job: Job) -> None:
    """Traces one step without compiling it, which finds the faults that lie between the parts."""

    def first_step() -> PyTree:
        state = job.trainer.init(job.meta, jr.key(0))
        return job.trainer.step(state)  # pyright: ignore[reportArgumentType]

    with Builder(recipe).blame(("fit" if "fit" in recipe.table else "trainer",)):
        eqx.filter_eval_shape(first_step)


def build_meta(recipe: Recipe) -> PyTree:
    """A recipe's `[meta]`, as it is before any training. It builds only what is at `META_KEYS`."""
    return _meta(Builder(recipe))


def _required(recipe: Recipe, name: str, meaning: str) -> Any:
    if name not in recipe.table:
        raise recipe.error((), f"The recipe needs `{name}`, {meaning}.")
    return recipe.table[name]


def _steps(builder: Builder) -> int:
    recipe = builder.recipe
    steps = builder.build(_required(recipe, "steps", "the length of the run"), ("steps",), int)
    if not 1 <= steps < LONGEST:
        raise recipe.error(("steps",), f"It must be from 1 to {LONGEST - 1}, got {steps}.")
    return steps


def _meta(builder: Builder) -> PyTree:
    recipe = builder.recipe
    table = _required(recipe, "meta", "the optimizer or whatever else is learned")
    if isinstance(table, dict) and not {"type", "ref"} & set(table):
        raise recipe.error(("meta",), 'It needs a `type`, such as "MLPOptimizer".')
    return builder.build(table, ("meta",), AbstractOptimizer if "fit" in recipe.table else Any)


def _meta_and_trainer(
    builder: Builder, steps: int, devices: int | None
) -> tuple[PyTree, Trainer | Fitter]:
    recipe, meta = builder.recipe, _meta(builder)
    if "fit" in recipe.table:
        if "trainer" in recipe.table:
            raise recipe.error(("fit",), "A recipe has [trainer] or [fit], but not both.")
        table = recipe.table["fit"]
        return meta, builder.construct(Fitter, table, ("fit",), defaults={"num_steps": steps})

    table = _required(recipe, "trainer", "which meta-trains [meta], or `fit`, which trains with it")
    if devices is not None and devices > jax.device_count():
        raise recipe.error(
            (), f"It cannot run on {devices} devices: there are {jax.device_count()}."
        )
    fixed: dict[str, Any] = {"mesh": make_mesh(jax.devices()[:devices])}
    if isinstance(table, dict) and "trainable" in table:
        key, table = ("trainer", "trainable"), dict(table)
        with builder.blame(key):
            fixed["trainable"] = _select(
                meta, builder.build(table.pop("trainable"), key, list[str])
            )
    trainer = builder.construct(Trainer, table, ("trainer",), fixed=fixed)
    with builder.blame(("meta",)):
        eqx.filter_eval_shape(trainer.learner.init, meta)
        if _trained_on(trainer) and not isinstance(meta, AbstractOptimizer):
            raise ValueError(f"InnerTraining needs an optimizer, got a {type(meta).__name__}.")
    return meta, trainer


def _select(meta: PyTree, names: list[str]) -> PyTree:
    """The filter spec for the leaves at or under some dotted names, such as `mlp.layers.2`."""
    leaves, structure = jax.tree.flatten_with_path(meta)
    paths = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in leaves]
    parts = {path[: dot.start()] for path in paths for dot in re.finditer(r"\.|$", path)}
    for name in names:
        if name not in parts:
            raise ValueError(f"[meta] has no part {name!r}. {suggest(name, parts)}")
    prefixes = tuple(f"{name}." for name in names)
    return structure.unflatten(f"{path}.".startswith(prefixes) for path in paths)


def _evaluation(builder: Builder, trainer: Trainer | Fitter) -> Evaluation | None:
    defaults = _trained_on(trainer)
    table = builder.recipe.table.get("evaluation", isinstance(trainer, Trainer) and bool(defaults))
    if table is False:
        return None
    table = {} if table is True else table
    return builder.construct(Evaluation, table, ("evaluation",), defaults=defaults)


def _trained_on(trainer: Trainer | Fitter) -> dict[str, Any]:
    """The tasks and the longest run that a trainer uses, as arguments of `Evaluation`."""
    if isinstance(trainer, Fitter):
        return {"tasks": [trainer.task], "num_steps": trainer.num_steps}
    return trained_on(dict(zip(trainer.names, trainer.estimators, strict=True)))
