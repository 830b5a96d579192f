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
from contextlib import suppress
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

from lopt._internal.records import checksum
from lopt._internal.trees import is_key
from lopt.evaluation.comparison import Evaluation
from lopt.evaluation.validation import Validation
from lopt.parallel.host_reads import is_reader
from lopt.runs.callbacks import AbstractCallback
from lopt.runs.checkpoints import CheckpointPolicy
from lopt.storage.earlier_defaults import with_earlier_defaults
from lopt.training.fitter import Fitter
from lopt.training.trainer import Trainer

CHANGEABLE_SECTIONS = ("description", "steps", "evaluation", "checkpoints", "callbacks")
"""The sections of a recipe that may change when a run resumes."""

# Only the settings of a run from Python have this key, so it also tells them from a recipe.
_OPTAX_VERSION = "optax_version"
# Such a run also has a checksum of the arrays that `meta` began with.
_FIRST_WEIGHTS = "first_weights"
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


@dataclass(frozen=True)
class RunIdentity:
    """What a run must share with the run that it resumes.

    **Attributes:**

    - `recipe`: The plan's `table`, as TOML text.
    - `data`: The checksum of each array in the trainer and in the validation's tasks, by its path.
    """

    recipe: str
    data: dict[str, str]

    @staticmethod
    def of(plan: RunPlan) -> "RunIdentity":
        """The identity of a plan. An array that several tasks share is read only once."""
        parts = {"trainer": plan.trainer, "validation": plan.validation and plan.validation.tasks}
        checksums: dict[int, str] = {}
        data = {}
        for path, leaf in jax.tree.leaves_with_path(parts, is_reader):
            if eqx.is_array(leaf) or is_reader(leaf):
                if id(leaf) not in checksums:
                    checksums[id(leaf)] = array_checksum(leaf)
                data[jax.tree_util.keystr(path, simple=True, separator=".")] = checksums[id(leaf)]
        return RunIdentity(tomli_w.dumps(plan.table), data)

    def of_version_1(self) -> "RunIdentity":
        """What this identity means in a record of version 1, when some defaults were others."""
        table = with_earlier_defaults(tomllib.loads(self.recipe))
        return RunIdentity(tomli_w.dumps(table), self.data)

    def differences(self, now: "RunIdentity") -> list[str]:
        """What keeps `now` from carrying on this run, in words."""
        before, after = (_fixed_settings(tomllib.loads(run.recipe)) for run in (self, now))
        versions = {table.pop(_OPTAX_VERSION, None) for table in (before, after)}
        if None in versions and len(versions) > 1:
            return ["one was begun from a recipe, and the other by `lopt.run`"]
        if len(versions) > 1:  # What an optimizer's closures hold differs between them.
            for table in before, after:
                del table["trainer"]["outer_optimizer"]
        if changes := list(_describe_changes("", before, after)):
            return changes
        changed = [key for key in self.data | now.data if self.data.get(key) != now.data.get(key)]
        return [f"the data in {key} has changed" for key in changed]

    def began_with_other_weights(self, now: "RunIdentity") -> bool:
        """Whether the arrays of a `meta` from Python differ, which is no reason to refuse it.

        They may be what the run has learned, or only be rounded otherwise on another machine.
        """
        before, after = (tomllib.loads(run.recipe).get(_FIRST_WEIGHTS) for run in (self, now))
        return before not in (None, after)


def describe_settings(
    trainer: Trainer, meta: PyTree, validation: Validation | None
) -> dict[str, Any]:
    """The settings of a run from Python, as TOML data that is the same in every process."""
    learner, estimators = trainer.learner, dict(zip(trainer.names, trainer.estimators, strict=True))
    parts = {name: getattr(learner, name) for name in ("outer_optimizer", "trainable", "l2")}
    scoring = validation and {k: x for k, x in vars(validation).items() if not k.startswith("_")}
    table = {"trainer": {"estimators": estimators, **parts}, "meta": meta}
    weights = "".join(array_checksum(x) for x in jax.tree.leaves(meta) if eqx.is_array(x))
    return _describe(table | {"validation": scoring or False}) | {
        _OPTAX_VERSION: optax.__version__,
        _FIRST_WEIGHTS: checksum(weights.encode()),
    }


def _describe(node: Any, enclosing: tuple[int, ...] = (), in_closure: bool = False) -> Any:
    """`node` as TOML data: an object's class and fields, or a function's name and captured values.

    An optax optimizer keeps its rate among its captured values. An array is described by its shape,
    since data has checksums of its own and weights change. But an array `in_closure` is neither
    data nor weights, so its checksum is given here. `enclosing` holds the ids of the objects that
    contain `node`, to end a circle of references.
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
        return array_checksum(node) if in_closure else f"{node.dtype}{list(node.shape)}"
    if is_reader(node):
        return array_checksum(node) if in_closure else "on the host"
    if isinstance(node, optax.GradientTransformation):
        return _describe(node.update, enclosing)
    if isinstance(node, types.FunctionType):
        captured = {}
        for name, cell in zip(node.__code__.co_freevars, node.__closure__ or (), strict=True):
            with suppress(ValueError):  # A variable that was never assigned has an empty cell.
                captured[name] = cell.cell_contents
        captured |= {"defaults": node.__defaults__} if node.__defaults__ else {}
        return inner(captured, True) | {"function": node.__qualname__.replace(".<locals>", "")}
    if isinstance(node, types.MethodType):
        return inner({"self": node.__self__}, True) | {"function": node.__name__}
    if isinstance(node, functools.partial):
        return inner({"of": node.func, "arguments": node.args, **node.keywords}, True)
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        fields = {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
        return inner(fields) | {"class": type(node).__name__}
    if isinstance(node, Mapping):
        return inner(node)
    if isinstance(node, list | tuple):
        return list(inner(dict(enumerate(node))).values())
    return "None" if node is None else str(getattr(node, "__name__", type(node).__name__))


def array_checksum(leaf: Any) -> str:
    """The SHA-256 of an array's dtype, shape and bytes; or the fingerprint of data on the host."""
    if is_reader(leaf):
        return leaf.fingerprint()
    array = np.ascontiguousarray(jr.key_data(leaf) if is_key(leaf) else leaf)
    digest = hashlib.sha256(f"{array.dtype.name}{list(array.shape)}".encode())
    digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _fixed_settings(table: dict[str, Any]) -> dict[str, Any]:
    """The recipe without the sections that may change, or the definitions that only they use."""
    ignored = (*CHANGEABLE_SECTIONS, "define", _FIRST_WEIGHTS)
    kept = {name: table[name] for name in table if name not in ignored}
    kept.setdefault("validation", False)
    used, pending = {}, list(_references(kept))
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
        for child in node.values() if isinstance(node, dict) else node:
            yield from _references(child)


def _describe_changes(key: str, before: Any, after: Any) -> Iterator[str]:
    """A phrase for each difference between two settings, which lie at the dotted `key`."""
    if isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        before, after = dict(enumerate(before)), dict(enumerate(after))
    tables = [side for side in (before, after) if isinstance(side, dict)]
    kinds = [table.get("class", table.get("function")) for table in tables]
    if len(kinds) == 2 and None not in kinds and kinds[0] != kinds[1]:
        yield f"{key} was {kinds[0]}, and is now {kinds[1]}"
    elif isinstance(before, dict) and isinstance(after, dict):
        # A later release may give a class more fields.
        is_one_class = "class" in before and before["class"] == after.get("class")
        for name in [name for name in before if name in after] if is_one_class else before | after:
            inner = f"{key}.{name}".lstrip(".")
            yield from _describe_changes(inner, before.get(name, _ABSENT), after.get(name, _ABSENT))
        # An estimator's place decides its random numbers, and which of the states is its own.
        if key.endswith(".estimators") and set(before) == set(after) and [*before] != [*after]:
            yield f"{key} were in the order {[*before]}, and are now in the order {[*after]}"
    elif _comparable(before) != _comparable(after):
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
