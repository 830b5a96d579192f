"""Refuses a run that cannot fit in memory, before anything large is allocated."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import psutil
from jaxtyping import PyTree

from lopt.errors import UserError
from lopt.runs.job import Job

# A container's limit, under either version of Linux's control groups.
_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# Counts that take no memory.
_NO_SIZE = re.compile(
    r"(\.(seed|every|burn_in|outer_steps|\w*_period)|^fit\.num_steps)$|\.outer_optimizer\."
)
# Even a problem that keeps no state has a key, a loss and a gradient.
_BYTES_PER_PROBLEM = 32
# A curve is kept in float32, and summarised in float64.
_BYTES_PER_LOSS = 12


def capacity(device: Any) -> int:
    """The bytes that `device` can hold. A host's CPU devices share them."""
    if limit := (device.memory_stats() or {}).get("bytes_limit"):
        return limit
    limits = [psutil.virtual_memory().total]
    for file in _LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits)


def tree_bytes(tree: PyTree) -> int:
    """The size of a pytree's arrays, or of the arrays that its shapes stand for."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def check_counts(job: Job) -> None:
    """Refuses counts so large that even tracing, or the comparison hours later, would fail."""
    mesh, estimators = job.trainer.mesh, getattr(job.trainer, "estimators", ())
    problems = sum(getattr(estimator, "num_tasks", 0) for estimator in estimators)
    MemoryBudget(mesh, job.table).check(problems * _BYTES_PER_PROBLEM // mesh.size, "The run")
    for name, part in {"evaluation": job.evaluation, "validation": job.validation}.items():
        losses = part.num_seeds * part.num_steps if part else 0
        budget = MemoryBudget(mesh, job.table, [name])
        budget.check(losses * _BYTES_PER_LOSS // len(mesh.local_devices), f"The {name}")


class MemoryBudget:
    """Compares what is needed on each device of `mesh` with what there is.

    Its advice names the largest counts in some `sections` of the recipe `table`.
    """

    def __init__(
        self,
        mesh: jax.sharding.Mesh,
        table: Mapping[str, Any],
        sections: Sequence[str] = ("trainer", "fit", "meta", "define"),
    ):
        device = mesh.local_devices[0]
        self._sections = {name: table.get(name) for name in sections}
        self._sharing = len(mesh.local_devices) if device.platform == "cpu" else 1
        self._holder = "this machine" if device.platform == "cpu" else "each device"
        self._capacity = capacity(device)

    def check(self, per_device: int, what: str) -> None:
        """Refuses `what` if its bytes on each device are more than there are."""
        if (needed := per_device * self._sharing) > self._capacity:
            raise UserError(
                f"{what} needs at least {_show(needed)} of memory, and {self._holder} has "
                f"{_show(self._capacity)}. {self._advice()}"
            )

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Gives the same advice if memory runs out all the same."""
        try:
            yield
        except (MemoryError, jax.errors.JaxRuntimeError) as error:
            if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
                raise
            detail = str(error).partition("\n")[0].rstrip(".")
            raise UserError(f"Memory ran out: {detail}. {self._advice()}") from error

    def _advice(self) -> str:
        sizes = [(k, n) for k, n in _counts("", self._sections) if n > 1 and not _NO_SIZE.search(k)]
        sizes.sort(key=lambda size: -size[1])
        largest = [f"{key} = {n}" for key, n in sizes[:3] if 100 * n > sizes[0][1]]
        return f"Lower {', or '.join(largest) or 'the number of tasks, or the size of the model'}."


def _counts(key: str, node: Any) -> Iterator[tuple[str, int]]:
    if isinstance(node, dict | list):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _counts(f"{key}.{name}".lstrip("."), child)
    elif type(node) is int or (type(node) is float and node.is_integer()):
        yield key, int(node)


def _show(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"
