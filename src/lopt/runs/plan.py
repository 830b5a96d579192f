"""What a run is to do, and its settings: a recipe, or the plain fields of objects from Python.

The settings say in the user's own words what has changed when a run cannot resume. They miss all
that lies in code or in a closure, which `identity.py` finds.
"""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
import optax
from jaxtyping import PyTree

from lopt.evaluation.comparison import Evaluation
from lopt.evaluation.validation import Validation
from lopt.optimizers.optax_bridge import FromOptax
from lopt.runs.callbacks import AbstractCallback
from lopt.runs.checkpoints import CheckpointPolicy
from lopt.training.abstract_trainer import AbstractTrainer
from lopt.training.trainer import Trainer

CHANGEABLE_SECTIONS = ("description", "steps", "evaluation", "checkpoints", "callbacks")
"""The sections of a recipe that may change when a run resumes."""

# The key that marks the settings of a run that has no recipe.
_FROM_PYTHON = "from_python"
# Stands for a value that has no form in TOML, such as an array or a function.
_OPAQUE = "..."
_ABSENT = object()


@dataclass(frozen=True)
class RunPlan:
    """Everything that a run needs, built and checked.

    **Attributes:**

    - `name`: What messages and tables call the run.
    - `table`: The recipe as TOML data, with overrides applied and paths made absolute; or
        what `describe_settings` gives.
    - `trainer`: A `Trainer` meta-trains `meta`; a `Fitter` trains a model with it.
    - `meta`: As it is before the first step.
    - `devices`: Those of this process on which validation and the comparison run.
    - `blame`: Gives a context in which an error names that section of the recipe.
    """

    name: str
    table: dict[str, Any]
    steps: int
    seed: int
    trainer: AbstractTrainer
    meta: PyTree
    evaluation: Evaluation | None
    validation: Validation | None
    checkpoints: CheckpointPolicy
    callbacks: Sequence[AbstractCallback]
    devices: tuple[Any, ...]
    blame: Callable[[str], AbstractContextManager[Any]] = nullcontext

    @property
    def is_recipe(self) -> bool:
        """Whether `table` is a recipe, which can be run again."""
        return _FROM_PYTHON not in self.table

    def named(self, meta: PyTree) -> dict[str, PyTree]:
        """`meta`, under its name in the comparison."""
        return {self.name if isinstance(meta, FromOptax) else type(meta).__name__: meta}


def describe_settings(
    trainer: Trainer, meta: PyTree, validation: Validation | None
) -> dict[str, Any]:
    """The settings of a run from Python, as TOML data."""
    learner = trainer.learner
    estimators = trainer.named_estimators()
    parts = {"outer_optimizer": _OPAQUE, "trainable": learner.trainable, "l2": learner.l2}
    scoring = None
    if validation is not None:
        scoring = {name: x for name, x in vars(validation).items() if not name.startswith("_")}
    table = {"trainer": {"estimators": estimators, **parts}, "meta": meta}
    return _plain_fields(table | {"validation": scoring or False, _FROM_PYTHON: True})


def _plain_fields(node: Any, enclosing: tuple[int, ...] = ()) -> Any:
    """The numbers and the text in modules and containers, as TOML data. The rest is `_OPAQUE`.

    `enclosing` has the ids of the containers around `node`, so that a cycle ends the recursion.
    """
    if isinstance(node, np.generic):
        node = node.item()
    if node is None or type(node) in (bool, int, float, str):
        return "None" if node is None else node
    if id(node) in enclosing:
        return _OPAQUE
    enclosing = (*enclosing, id(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        fields = {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
        return _plain_fields(fields, enclosing) | {"class": type(node).__name__}
    if isinstance(node, Mapping):
        return {str(key): _plain_fields(x, enclosing) for key, x in node.items()}
    if isinstance(node, list | tuple) and not isinstance(node, optax.GradientTransformation):
        return [_plain_fields(x, enclosing) for x in node]
    return _OPAQUE


def changed_settings(
    before: dict[str, Any], after: dict[str, Any], changeable: Sequence[str] = CHANGEABLE_SECTIONS
) -> list[str]:
    """A phrase for each difference between two plans' tables, outside the `changeable` sections."""
    # Version 1 of the format marked a run from Python by the version of optax.
    was_from_python = _FROM_PYTHON in before or "optax_version" in before
    if was_from_python != (_FROM_PYTHON in after):
        return ["one was begun from a recipe, and the other by `lopt.run`"]
    fixed_before = _fixed_settings(before, changeable)
    fixed_after = _fixed_settings(after, changeable)
    return list(_describe_changes("", fixed_before, fixed_after))


def _fixed_settings(table: dict[str, Any], changeable: Sequence[str]) -> dict[str, Any]:
    """The recipe without the sections that may change, or the definitions that only they use."""
    ignored = (*changeable, "define", "first_weights", "optax_version", _FROM_PYTHON)
    kept = {name: table[name] for name in table if name not in ignored}
    kept.setdefault("validation", False)
    used = {}
    pending = list(_references(kept))
    while pending:
        name = pending.pop()
        if name not in used:
            used[name] = table.get("define", {}).get(name)
            pending += _references(used[name])
    return kept | {"define": used}


def _references(node: Any) -> Iterator[str]:
    """The name in each `{ ref = NAME }` within `node`."""
    if isinstance(node, dict) and isinstance(node.get("ref"), str):
        yield node["ref"]
    elif isinstance(node, dict | list):
        children = node.values() if isinstance(node, dict) else node
        for child in children:
            yield from _references(child)


def _describe_changes(key: str, before: Any, after: Any) -> Iterator[str]:
    """A phrase for each difference between two settings, which lie at the dotted `key`."""
    if isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        before, after = dict(enumerate(before)), dict(enumerate(after))
    if isinstance(before, dict) and isinstance(after, dict):
        has_class = "class" in before and "class" in after
        if has_class and before["class"] != after["class"]:
            yield f"{key} was {before['class']}, and is now {after['class']}"
            return
        # A later release may give a class more fields, so only those that both have are compared.
        names = [name for name in before if name in after] if has_class else list(before | after)
        for name in names:
            inner = f"{key}.{name}".lstrip(".")
            yield from _describe_changes(inner, before.get(name, _ABSENT), after.get(name, _ABSENT))
        # An estimator's place decides its random numbers, and which of the states is its own.
        is_reordered = set(before) == set(after) and list(before) != list(after)
        if key.endswith(".estimators") and is_reordered:
            yield f"{key} were in the order {list(before)}, and are now in the order {list(after)}"
    elif after != _OPAQUE and _comparable(before) != _comparable(after):
        yield f"{key} was {_show_value(before)}, and is now {_show_value(after)}"


def _comparable(value: Any) -> Any:
    """A value in the form in which it is compared.

    An absolute path is cut to its file's name: a file may move, since its data has a checksum. NaN
    becomes text, so that it equals itself.
    """
    if isinstance(value, str) and PurePath(value).is_absolute():
        return re.split(r"[/\\]", value)[-1]
    return "nan" if value != value else value


def _show_value(value: Any) -> str:
    if value is _ABSENT:
        return "not set"
    text = str(value).lower() if isinstance(value, bool) else repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
