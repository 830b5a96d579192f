"""What a run is to do, and what makes a later run the same one.

A run may only resume as the run that it was. Its identity is its settings and the checksums of its
data. The settings are its recipe or, for a run from Python, a description of its objects.
"""

import dataclasses
import functools
import hashlib
import re
import tomllib
import types
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import equinox as eqx
import jax
import jax.random as jr
import numpy as np
import optax
import tomli_w
from jaxtyping import PyTree

from lopt._internal.trees import is_key
from lopt.evaluation.comparison import Evaluation
from lopt.evaluation.validation import Validation
from lopt.runs.callbacks import AbstractCallback
from lopt.runs.checkpoints import CheckpointPolicy
from lopt.training.fitter import Fitter
from lopt.training.trainer import Trainer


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
    """

    name: str
    table: dict[str, Any]
    steps: int
    seed: int
    trainer: Trainer | Fitter
    meta: PyTree
    evaluation: Evaluation | None
    validation: Validation | None
    checkpoints: CheckpointPolicy
    callbacks: Sequence[AbstractCallback]
    devices: tuple[Any, ...]

    @property
    def is_recipe(self) -> bool:
        """Whether `table` is a recipe, which can be run again."""
        return _OPTAX_VERSION not in self.table


HARMLESS = ("description", "steps", "evaluation", "checkpoints", "callbacks")
"""The sections of a recipe that may change when a run resumes."""

_OPTAX_VERSION = "optax_version"
_ABSENT = object()


@dataclass(frozen=True)
class RunIdentity:
    """A recipe as TOML text, and the checksum of each array of data that it led to."""

    recipe: str
    data: dict[str, str]

    @staticmethod
    def of(plan: RunPlan) -> "RunIdentity":
        parts = {"trainer": plan.trainer, "validation": plan.validation and plan.validation.tasks}
        digests: dict[int, str] = {}
        data = {}
        for path, leaf in jax.tree.leaves_with_path(parts):
            if eqx.is_array(leaf):
                if id(leaf) not in digests:
                    digests[id(leaf)] = _digest(leaf)
                data[jax.tree_util.keystr(path, simple=True, separator=".")] = digests[id(leaf)]
        return RunIdentity(tomli_w.dumps(plan.table), data)

    def differences(self, now: "RunIdentity") -> list[str]:
        """What keeps `now` from carrying on this run, in words."""
        before, after = (_essentials(tomllib.loads(x.recipe)) for x in (self, now))
        versions = {table.pop(_OPTAX_VERSION, None) for table in (before, after)}
        if None in versions and len(versions) > 1:
            return ["one was begun from a recipe, and the other by `lopt.run`"]
        if len(versions) > 1:  # What an optimizer's closures hold differs between them.
            for table in before, after:
                del table["trainer"]["outer_optimizer"]
        if changes := list(_changes("", before, after)):
            return changes
        names = {**self.data, **now.data}
        return [
            f"the data in {x} has changed" for x in names if self.data.get(x) != now.data.get(x)
        ]


def describe_settings(
    trainer: Trainer, meta: PyTree, validation: Validation | None
) -> dict[str, Any]:
    """The settings of a run from Python, as TOML data that is the same in every process."""
    learner, estimators = trainer.learner, dict(zip(trainer.names, trainer.estimators, strict=True))
    parts = {name: getattr(learner, name) for name in ("outer_optimizer", "trainable", "l2")}
    scoring = validation and {k: x for k, x in vars(validation).items() if not k.startswith("_")}
    table = {"trainer": {"estimators": estimators, **parts}, "meta": meta}
    return _describe(table | {"validation": scoring or False}) | {_OPTAX_VERSION: optax.__version__}


def _describe(node: Any, enclosing: tuple[int, ...] = (), in_closure: bool = False) -> Any:
    """An object's class and fields, or a function's name and the values that it has captured.

    The latter is where an optax optimizer keeps its rate. An array stands as its shape, since data
    has checksums of its own and weights change; one that a function has captured is neither.
    """

    def inner(items: Mapping[Any, Any], in_closure: bool = in_closure) -> dict[str, Any]:
        return {str(k): _describe(x, (*enclosing, id(node)), in_closure) for k, x in items.items()}

    if id(node) in enclosing:
        return "itself"
    if isinstance(node, np.generic):
        node = node.item()
    if type(node) in (bool, int, float, str):
        return node
    if eqx.is_array(node):
        return _digest(node) if in_closure else f"{node.dtype}{list(node.shape)}"
    if isinstance(node, optax.GradientTransformation):
        return _describe(node.update, enclosing)
    if isinstance(node, types.FunctionType):
        values = [cell.cell_contents for cell in node.__closure__ or ()]
        captured = dict(zip(node.__code__.co_freevars, values, strict=True))
        captured |= {"defaults": node.__defaults__} if node.__defaults__ else {}
        return inner(captured, True) | {"function": node.__qualname__.replace(".<locals>", "")}
    if isinstance(node, types.MethodType):
        return inner({"self": node.__self__}, True) | {"function": node.__name__}
    if isinstance(node, functools.partial):
        return inner({"of": node.func, "arguments": node.args, **node.keywords}, True)
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        fields = {x.name: getattr(node, x.name, None) for x in dataclasses.fields(node)}
        return inner(fields) | {"class": type(node).__name__}
    if isinstance(node, Mapping):
        return inner(node)
    if isinstance(node, list | tuple):
        return list(inner(dict(enumerate(node))).values())
    return "None" if node is None else str(getattr(node, "__name__", type(node).__name__))


def _digest(leaf: Any) -> str:
    array = np.ascontiguousarray(jr.key_data(leaf) if is_key(leaf) else leaf)
    digest = hashlib.sha256(f"{array.dtype.name}{list(array.shape)}".encode())
    digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _essentials(table: dict[str, Any]) -> dict[str, Any]:
    """The recipe without its harmless sections, or the definitions that only they use."""
    kept = {name: x for name, x in table.items() if name not in (*HARMLESS, "define")}
    kept.setdefault("validation", False)
    used, pending = {}, list(_references(kept))
    while pending:
        name = pending.pop()
        if name not in used:
            used[name] = table.get("define", {}).get(name)
            pending += _references(used[name])
    return kept | {"define": used}


def _references(node: Any) -> Iterator[str]:
    if isinstance(node, dict) and isinstance(node.get("ref"), str):
        yield node["ref"]
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _references(child)


def _changes(key: str, before: Any, after: Any) -> Iterator[str]:
    if isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        before, after = dict(enumerate(before)), dict(enumerate(after))
    kinds = [
        x.get("class", x.get("function")) if isinstance(x, dict) else None for x in (before, after)
    ]
    if None not in kinds and kinds[0] != kinds[1]:
        yield f"{key} was {kinds[0]}, and is now {kinds[1]}"
    elif isinstance(before, dict) and isinstance(after, dict):
        # A later release may give a class more fields.
        is_one_class = "class" in before and before["class"] == after.get("class")
        for name in [x for x in before if x in after] if is_one_class else {**before, **after}:
            inner = f"{key}.{name}".lstrip(".")
            yield from _changes(inner, before.get(name, _ABSENT), after.get(name, _ABSENT))
        # An estimator's place decides its random numbers, and which of the states is its own.
        if key == "trainer.estimators" and set(before) == set(after) and [*before] != [*after]:
            yield f"{key} were in the order {[*before]}, and are now in the order {[*after]}"
    elif _comparable(before) != _comparable(after):
        yield f"{key} was {_show(before)}, and is now {_show(after)}"


def _comparable(value: Any) -> Any:
    """A file may move, since its data is checked; and a NaN is the same as another."""
    if isinstance(value, str) and PurePath(value).is_absolute():
        return re.split(r"[/\\]", value)[-1]
    return "nan" if value != value else value


def _show(value: Any) -> str:
    if value is _ABSENT:
        return "not set"
    text = str(value).lower() if isinstance(value, bool) else repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
