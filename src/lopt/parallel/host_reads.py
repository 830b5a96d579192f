"""Batches that a compiled step reads from the host, and the errors of those reads.

Data that does not fit on a device is read through `jax.pure_callback`. If a callback raises on one
device, the others wait for it at their next exchange until XLA aborts the process. So within
`raising_read_errors` a failed read gives zeros, and its error is raised once the program has ended,
before anyone sees the result.
"""

import abc
import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, PyTree, UInt32

_Function = TypeVar("_Function", bound=Callable[..., Any])

# The readers that a compiled program may call. A task can hide one in a closure, so they are noted
# as they are traced, and not looked for in the task.
_traced_readers: weakref.WeakSet[Any] = weakref.WeakSet()
# For each call of `raising_read_errors` that is under way, the errors since it began.
_held_errors: dict[object, list[Exception]] = {}


class AbstractHostReader(abc.ABC):
    """Data on the host. To JAX it is a pytree with no leaves, which is compared by identity."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    @abc.abstractmethod
    def fingerprint(self) -> str:
        """A checksum that tells this data from other data, without reading all of it."""

    @abc.abstractmethod
    def whole_checksum(self, seconds: float) -> str | None:
        """A checksum of all of the data, or `None` if that would take longer than this."""

    @abc.abstractmethod
    def read_batches(self, seeds: np.ndarray, draw: Any) -> PyTree:
        """The batch that each seed chooses, stacked on the leading axes of `seeds`.

        `draw` is any hashable value that says what kind of batch is wanted.
        """

    def fetch(self, seed: UInt32[Array, "2"], draw: Any, like: PyTree) -> PyTree:
        """`read_batches` for one seed, which may be traced. `like` has the batch's shapes."""
        if not isinstance(seed, Tracer):
            return jax.device_put(self.read_batches(np.asarray(seed), draw))
        _traced_readers.add(self)
        leaves, structure = jax.tree.flatten(like)
        callback = _Callback(self, draw, tuple(leaves))
        return structure.unflatten(
            jax.pure_callback(callback, leaves, seed, vmap_method="expand_dims")
        )


def is_reader(node: Any) -> bool:
    """Whether `node` is host data. Pass this as `is_leaf` to find the readers in a pytree."""
    return isinstance(node, AbstractHostReader)


@dataclass(frozen=True)
class _Callback:
    """The function that `pure_callback` calls to read one kind of batch from one reader.

    It is compared by value, unlike a closure, so that JAX can reuse what it has compiled.
    """

    reader: AbstractHostReader
    draw: Any
    shapes: tuple[jax.ShapeDtypeStruct, ...]

    def __call__(self, seeds: Any) -> list[np.ndarray]:
        error_lists = list(_held_errors.values())
        # If every call under way already has an error to raise, this batch would be thrown away.
        # It is not read then, since a source that has failed may be slow to fail again.
        all_have_failed = bool(error_lists) and all(error_lists)
        try:
            if not all_have_failed:
                return jax.tree.leaves(self.reader.read_batches(np.asarray(seeds), self.draw))
        except Exception as error:
            if not error_lists:
                raise
            for errors in error_lists:
                errors.append(error)
        return [np.zeros((*seeds.shape[:-1], *like.shape), like.dtype) for like in self.shapes]


def raising_read_errors(run_program: _Function) -> _Function:
    """Makes a function that runs compiled programs raise the first error that their reads met.

    While any host data is in use, the function then waits for its arrays before it returns.
    """

    @functools.wraps(run_program, updated=())
    def run(*arguments: Any, **keywords: Any) -> Any:
        call_id = object()
        errors: list[Exception] = []
        _held_errors[call_id] = errors
        try:
            result = run_program(*arguments, **keywords)
            if _traced_readers:
                leaves = jax.tree.leaves(result)
                jax.block_until_ready([x for x in leaves if not isinstance(x, Tracer)])
        finally:
            del _held_errors[call_id]
        if errors:
            raise errors[0]
        return result

    return cast(_Function, run)


def readers_of(callbacks: Sequence[Any]) -> list[AbstractHostReader]:
    """The host data that a program reads, from the `callback` parameters of its equations."""
    functions = (getattr(callback, "callback_func", None) for callback in callbacks)
    return list(dict.fromkeys(x.reader for x in functions if isinstance(x, _Callback)))
