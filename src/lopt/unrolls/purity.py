"""Notices code that draws from Python's or NumPy's state, which compiling would freeze."""

from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import Any

import equinox as eqx
import jax
import jax.random as jr
import numpy as np
from jax.core import Tracer

from lopt._internal import jaxprs
from lopt._internal.trees import is_key

_HOST_DATA_ADVICE = (
    "Draw from the `key` instead: keep a `Dataset` in a field, and call its `sample`. "
    "`lopt.datasets.from_source` makes one of anything that has a length and an index."
)


def check_pure(name: str, function: Callable[[], object]) -> None:
    """Traces `function` twice, and raises if that gives two different jaxprs.

    A compiled loop traces its body once. Whatever the body takes from an iterator, from NumPy's
    generator or from a counter becomes a constant, so that every step would see the same batch.
    This cannot see a source whose first two values are equal, or one inside a user's own `jit`.

    `function` may return anything. `name` says whose code it runs.
    """

    def trace() -> Iterator[Any]:
        def arrays() -> list[Any]:
            return [leaf for leaf in jax.tree.leaves(function()) if _is_numeric(leaf)]

        # `arrays` is a new function on each call, or JAX would return its cached trace.
        return jaxprs.contents(jax.make_jaxpr(arrays)())

    if not all(_same_item(*pair) for pair in zip_longest(trace(), trace())):
        raise ValueError(
            f"{name} is not pure: called twice with the same key, it computed different things. "
            "It may use `next(iterator)`, NumPy's or Python's random numbers, or a counter. These "
            "run only once, when the step is compiled, so every step would get the same values. "
            + _HOST_DATA_ADVICE
        )


def _is_numeric(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array | float):
        return True
    # A NumPy array may also hold strings or objects, which JAX cannot trace.
    return eqx.is_array(leaf) and leaf.dtype.kind in "biufc"


def _same_item(first: Any, second: Any) -> bool:
    """Whether two items of `jaxprs.contents` agree bit for bit, so that NaN equals NaN."""
    if first is second:
        return True
    if any(x is None or isinstance(x, Tracer) for x in (first, second)):
        return False
    with jax.ensure_compile_time_eval():
        first, second = (np.asarray(jr.key_data(x) if is_key(x) else x) for x in (first, second))
    return first.shape == second.shape and first.tobytes() == second.tobytes()
