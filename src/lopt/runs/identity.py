"""What makes a run the same run: its recipe and its data."""

import hashlib
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import equinox as eqx
import jax
import jax.random as jr
import numpy as np
import tomli_w

from lopt.runs.job import Job
from lopt.trees import is_key

HARMLESS = ("description", "steps", "evaluation", "checkpoints", "callbacks")
"""The sections of a recipe that may change when a run resumes."""

_ABSENT = object()


@dataclass(frozen=True)
class Identity:
    """A recipe as TOML text, and the checksum of each array of data that it led to."""

    recipe: str
    data: dict[str, str]

    @staticmethod
    def of(job: Job) -> "Identity":
        parts = {"trainer": job.trainer, "validation": job.validation and job.validation.tasks}
        digests: dict[int, str] = {}
        data = {}
        for path, leaf in jax.tree.leaves_with_path(parts):
            if eqx.is_array(leaf):
                if id(leaf) not in digests:
                    digests[id(leaf)] = _digest(leaf)
                data[jax.tree_util.keystr(path, simple=True, separator=".")] = digests[id(leaf)]
        return Identity(tomli_w.dumps(job.table), data)

    def differences(self, now: "Identity") -> list[str]:
        """What keeps `now` from carrying on this run, in words."""
        before, after = (_essentials(tomllib.loads(x.recipe)) for x in (self, now))
        if changes := list(_changes("", before, after)):
            return changes
        names = {**self.data, **now.data}
        return [
            f"the data in {x} has changed" for x in names if self.data.get(x) != now.data.get(x)
        ]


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
    if isinstance(before, dict) and isinstance(after, dict):
        for name in {**before, **after}:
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
