"""What makes a later run the same one: its compiled programs, its data and its first step.

The lowered text of a program holds every setting, closure and line of code that affects it, and no
comment. So the digests of a run's programs, and the checksums of the data that they are given, say
whether it has changed. That text also depends on the *platform*: the libraries' versions and the
devices. So the first step is recorded too, and must come out the same wherever it is replayed.
"""

import functools
import hashlib
import importlib.metadata
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jax.stages import Traced
from jaxtyping import PyTree

from lopt._internal import jaxprs
from lopt._internal.records import checksum
from lopt._internal.trees import is_key
from lopt.parallel.host_reads import is_reader

FirstStep = dict[str, list[float | None]]
"""Some figures of a run's first step, by name. `None` stands for one that is not finite."""

_LIBRARIES = "jax", "jaxlib", "equinox", "optax", "numpy", "flax"
# The relative change that rounding may cause in each figure of the first step. Adam's first step is
# the gradient's signs, so the update's direction is the most sensitive.
_TOLERANCES = {"loss": 0.01, "validation score": 0.01, "update's length": 0.02, "update": 0.3}
# About this many entries of the first update are recorded.
_UPDATE_ENTRIES = 256
# Host data is hashed whole only if that takes no longer than this.
_HASHING_SECONDS = 3.0


@dataclass(frozen=True)
class RunIdentity:
    """What a run must share with the run that it resumes. docs/formats.md describes the fields."""

    data: dict[str, str] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    platform: str = ""
    programs: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def from_record(record: Mapping[str, Any]) -> "RunIdentity":
        """The identity in a `run.json`. One of version 1 has only its `data`."""
        names = [each.name for each in fields(RunIdentity)]
        return RunIdentity(**{name: record[name] for name in names if name in record})

    @staticmethod
    def of(
        parts: PyTree, programs: dict[str, str], mesh: jax.sharding.Mesh, began: "RunIdentity"
    ) -> "RunIdentity":
        """The identity of some programs, and of the arrays and the host data in `parts`.

        Host data is hashed whole if that is quick, or if it was when the run `began`.
        """
        data, details = {}, {}
        by_id = {}  # An array that appears in several places is hashed once.
        for path, leaf in jax.tree.leaves_with_path(parts, is_reader):
            if not (eqx.is_array(leaf) or is_reader(leaf)):
                continue
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            if id(leaf) not in by_id:
                if is_reader(leaf):
                    seconds = math.inf if began.details.get(name) else _HASHING_SECONDS
                    by_id[id(leaf)] = leaf.fingerprint(), leaf.whole_checksum(seconds)
                else:
                    by_id[id(leaf)] = array_checksum(leaf), _sum_and_norm(leaf)
            data[name], details[name] = by_id[id(leaf)]
        return RunIdentity(data, details, _describe_platform(mesh), programs)

    def differences(
        self, now: "RunIdentity", *, with_validation: bool = True, with_evaluation: bool = False
    ) -> list[str]:
        """A phrase for each difference that keeps `now` from resuming this run.

        Programs are compared only on the same platform, since their text depends on it.
        """
        is_compared = {"validation": with_validation, "evaluation": with_evaluation}

        def compared(names: Iterable[str]) -> list[str]:
            return [name for name in names if is_compared.get(name.partition(".")[0], True)]

        changed = [name for name in compared(self.data) if not self._has_same_data(now, name)]
        if changed or self.platform != now.platform:
            return [f"the data in {name} has changed" for name in changed]
        return [
            f"the code of its {name} has changed, or a value that the code reads"
            for name in compared(self.programs)
            if self.programs[name] != now.programs.get(name)
        ]

    def _has_same_data(self, now: "RunIdentity", name: str) -> bool:
        before, after = self.details.get(name), now.details.get(name)
        if self.data[name] == now.data.get(name):
            # A fingerprint only samples host data, so a checksum of all of it must agree too.
            return not isinstance(before, str) or before == after
        # Floats that were computed on another platform may have been rounded differently. Their
        # details are their sum and their norm.
        if self.platform != now.platform and isinstance(before, list) and isinstance(after, list):
            return np.allclose(before, after, rtol=0, atol=1e-5 * before[1])
        return False


def program_digest(programs: Iterable[Traced]) -> str:
    """A checksum of programs' text and constants, which ignores their functions' names.

    The names, and whether two equal functions are merged, depend on what JAX had in its caches.
    """
    digests = []
    for program in programs:
        text = program.lower().as_text()
        # A newer JAX leaves captured arrays out of the text.
        constants = [x for x in jaxprs.constants(program.jaxpr) if eqx.is_array(x)]
        unique = {id(constant): constant for constant in constants}
        checksums = {key: array_checksum(constant) for key, constant in unique.items()}
        digests += [checksums[id(constant)] for constant in constants]
        header, *functions = re.split(r"^  func\.func (?:public|private) ", text, flags=re.M)
        bodies = {}
        for function in functions:
            name, body = function.rstrip("}\n ").split("(", 1)
            bodies[name] = body
        digests += [header, _function_digest("@main", bodies, {})]
    return checksum("".join(digests).encode())


def _function_digest(name: str, bodies: Mapping[str, str], known: dict[str, str]) -> str:
    """The checksum of a function's body, with each callee's checksum in place of the callee's name.

    `known` caches the checksums. A name that is not in `bodies` is returned as it is.
    """
    if name in bodies and name not in known:
        # Callbacks are numbered in the order in which they were lowered.
        body = re.sub(r"index = \d+ : ui64", "", bodies[name])
        body = re.sub(
            r'@(?:"[^"]*"|[\w.$]+)', lambda x: _function_digest(x[0], bodies, known), body
        )
        known[name] = checksum(body.encode())
    return known.get(name, name)


def describe_first_step(loss: float, before: PyTree, after: PyTree, score: float) -> FirstStep:
    """The figures of a step that took some weights from `before` to `after`."""
    update = flat_floats(after) - flat_floats(before)
    entries = update[:: max(1, len(update) // _UPDATE_ENTRIES)]
    figures = [loss], [score], [np.linalg.norm(update)], entries
    return {
        name: [float(x) if math.isfinite(x) else None for x in values]
        for name, values in zip(_TOLERANCES, figures, strict=True)
    }


def first_step_differences(began: FirstStep, now: FirstStep, *perturbed: FirstStep) -> list[str]:
    """A phrase for each figure in which the replay `now` differs from the first step, `began`.

    `perturbed` are further replays, from slightly different weights. Their distance from `now`
    shows how much the step amplifies rounding, and the tolerances are widened to match.
    """
    differences = []
    for name, tolerance in _TOLERANCES.items():
        noise = max((_distance(now[name], other[name]) for other in perturbed), default=0)
        if _distance(began[name], now[name]) > max(tolerance, 10 * noise):
            if name == "update":
                change = "has turned"
            else:
                # These figures have one entry, and the conversion makes NaN of `None`.
                old, new = (np.array(step[name][:1], float).sum() for step in (began, now))
                change = f"was {old:.4g}, and is now {new:.4g}"
            differences.append(f"its first {name} {change}")
    return differences


def _distance(first: list[float | None], second: list[float | None]) -> float:
    """The distance between two vectors, relative to the norm of the longer."""
    if len(first) != len(second):
        return math.inf
    a, b = (np.nan_to_num(np.array(x, float), nan=1e100) for x in (first, second))
    return float(np.linalg.norm(a - b) / max(np.linalg.norm(a), np.linalg.norm(b), 1e-100))


def are_close(first: PyTree, second: PyTree) -> bool:
    """Whether two `meta`s' floats differ by no more than another machine's rounding."""
    first_leaves = map(flat_floats, jax.tree.leaves(first))
    second_leaves = map(flat_floats, jax.tree.leaves(second))
    return all(
        np.allclose(a, b, rtol=1e-5, atol=1e-6 * np.abs(a).max(initial=0), equal_nan=True)
        for a, b in zip(first_leaves, second_leaves, strict=True)
    )


def perturb(tree: PyTree, scale: float) -> PyTree:
    """Multiplies each float in a pytree by `1 + scale`, and adds a little so that zeros move."""
    floats, rest = eqx.partition(tree, eqx.is_inexact_array)
    moved = jax.tree.map(
        lambda x: np.asarray(np.asarray(x) * (1 + scale) + scale / 100, x.dtype), floats
    )
    return eqx.combine(moved, rest)


def tree_checksum(tree: PyTree) -> str:
    """The checksum of all the arrays in a pytree."""
    arrays = filter(eqx.is_array, jax.tree.leaves(tree))
    return checksum("".join(map(array_checksum, arrays)).encode())


def flat_floats(tree: PyTree) -> np.ndarray:
    """All the floats in a pytree as one vector, with the two parts of each complex number."""
    arrays: list[Any] = [np.array(x).ravel() for x in jax.tree.leaves(tree) if _has_floats(x)]
    arrays = [x.view(x.real.dtype) if np.iscomplexobj(x) else x for x in arrays]
    return np.concatenate([np.zeros(0), *(x.astype(float) for x in arrays)])


def array_checksum(leaf: Any) -> str:
    """The SHA-256 of an array's dtype, shape and bytes."""
    array = np.ascontiguousarray(jr.key_data(leaf) if is_key(leaf) else leaf)
    digest = hashlib.sha256(f"{array.dtype.name}{list(array.shape)}".encode())
    digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _has_floats(leaf: Any) -> bool:
    return eqx.is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _sum_and_norm(leaf: Any) -> list[float] | None:
    """The sum and the norm of an array's finite floats, or `None` for an array of another type.

    It works in chunks, so that a large array is never copied whole to float64.
    """
    if not _has_floats(leaf):
        return None
    values = np.asarray(leaf).reshape(-1)
    sums: list[tuple[Any, Any]] = [(0, 0)]
    for start in range(0, len(values), 2**20):
        chunk = flat_floats(values[start : start + 2**20])
        finite = chunk[np.isfinite(chunk)]
        sums.append((finite.sum(), finite @ finite))
    total, square = np.array(sums).sum(0)
    return [float(total), math.sqrt(square)]


def _describe_platform(mesh: jax.sharding.Mesh) -> str:
    devices = f"{mesh.size} {mesh.devices.flat[0].device_kind} devices"
    return f"{_describe_libraries()}, {devices} in {jax.process_count()} processes"


@functools.cache
def _describe_libraries() -> str:
    """The versions of the libraries, and a checksum of lopt's source in place of its version.

    lopt's version does not change with every commit.
    """
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    source = checksum(b"".join(file.read_bytes() for file in files))[:12]
    found = (x for name in _LIBRARIES for x in importlib.metadata.distributions(name=name))
    return ", ".join([f"lopt {source}", *(f"{x.name} {x.version}" for x in found)])
