"""Batches that a compiled step reads from the host: fetching them together, and their errors.

Data that does not fit on a device is read through `jax.pure_callback`. That brings two problems.

- A callback costs as much as a small step. So `ReadAhead` takes the reads out of a loop's step,
  and makes those of many steps in one callback. Without it, the quickstart on a memory-mapped file
  takes five times as long.
- If a callback raises on one device, the others wait for it at their next exchange until XLA aborts
  the process. So within `raising_read_errors` a failed read gives zeros, and its error is raised
  once the program has ended, before anyone sees the result.
"""

import abc
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params
from jaxtyping import Array, Bool, PyTree, UInt32

_Function = TypeVar("_Function", bound=Callable[..., Any])

# The most that is read ahead for one problem.
_MOST_BYTES, _MOST_STEPS = 2**23, 128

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
    """One kind of read. Equal ones compare equal, so that JAX can reuse what it has compiled."""

    reader: AbstractHostReader
    draw: Any
    shapes: tuple[jax.ShapeDtypeStruct, ...]

    def __call__(self, seeds: Any) -> list[np.ndarray]:
        waiting = list(_held_errors.values())
        try:
            # Once the result is sure to be thrown away, a source that fails slowly is left alone.
            if not (waiting and all(waiting)):
                return jax.tree.leaves(self.reader.read_batches(np.asarray(seeds), self.draw))
        except Exception as error:
            if not waiting:
                raise
            for errors in waiting:
                errors.append(error)
        return [np.zeros((*seeds.shape[:-1], *like.shape), like.dtype) for like in self.shapes]


def raising_read_errors(run_program: _Function) -> _Function:
    """Makes a function that runs compiled programs raise the first error that their reads met.

    While any host data is in use, the function then waits for its arrays before it returns.
    """

    @functools.wraps(run_program, updated=())
    def run(*arguments: Any, **keywords: Any) -> Any:
        call = object()
        errors = _held_errors[call] = []
        try:
            result = run_program(*arguments, **keywords)
            if _traced_readers:
                leaves = jax.tree.leaves(result)
                jax.block_until_ready([x for x in leaves if not isinstance(x, Tracer)])
        finally:
            del _held_errors[call]
        if errors:
            raise errors[0]
        return result

    return cast(_Function, run)


class ReadAhead:
    """A loop's step, split into its reads from the host and all the rest.

    `step(state, x)` is traced once. The reads that depend on nothing but `x`, which is the step's
    key or number, can be made before the loop. Any other read stays where it is. Either way the
    step computes what it did before.

    **Arguments:**

    - `step`: Takes and returns pytrees of arrays.
    - `state`, `xs`: A state of the right shapes, and the `x` of every step on a leading axis.
    - `owner`: The module whose code `step` runs. If it holds no host data, nothing is traced.
    """

    def __init__(self, step: Callable[..., PyTree], state: PyTree, xs: Array, owner: PyTree):
        self._step, self._xs, self._reads = step, xs, []
        if not any(map(is_reader, jax.tree.leaves(owner, is_reader))):
            return
        self._traced, shapes = jax.make_jaxpr(step, return_shape=True)(state, xs[0])
        self._structure = jax.tree.structure(shapes)
        jaxpr = self._traced.jaxpr
        known, self._early = {*jaxpr.constvars, jaxpr.invars[-1]}, []
        for equation in jaxpr.eqns:
            if known.issuperset(_variables(equation)) and _can_be_batched(equation):
                known.update(equation.outvars)
                self._early.append(equation)
        self._reads = [equation for equation in self._early if any(_callbacks(equation))]
        self._read_variables = [x for equation in self._reads for x in equation.outvars]

    def step(self, state: PyTree, x: Array, batches: list[Array]) -> PyTree:
        """`step(state, x)`, with the `batches` that `scan` gave for this `x`."""
        if not self._reads:
            return self._step(state, x)
        jaxpr, made = self._traced.jaxpr, set(map(id, self._reads))
        variables = [*jaxpr.invars, *self._read_variables]
        given = dict(zip(variables, [*jax.tree.leaves(state), x, *batches], strict=True))
        rest = [equation for equation in jaxpr.eqns if id(equation) not in made]
        return self._structure.unflatten(self._evaluate(rest, given, jaxpr.outvars))

    def scan(
        self,
        body: Callable[[PyTree, tuple[Array, list[Array]]], tuple[PyTree, PyTree]],
        carry: PyTree,
        is_needed: Callable[[Array], Bool[Array, ""]] | None = None,
    ) -> tuple[PyTree, PyTree]:
        """`lax.scan` of `body(carry, (x, batches))` over `xs`, reading for many steps at a time.

        If `is_needed(x)` is false, nothing is read for the stretch of steps that begins at `x`.
        """
        if not self._reads:
            return lax.scan(body, carry, (self._xs, []))

        def run_stretch(carry: PyTree, xs: Array) -> tuple[PyTree, PyTree]:
            def zeros(xs: Array) -> list[Array]:
                return jax.tree.map(jnp.zeros_like, jax.eval_shape(read, xs))

            batches = read(xs) if is_needed is None else lax.cond(is_needed(xs[0]), read, zeros, xs)
            return lax.scan(body, carry, (xs, batches))

        read, xs, length = jax.vmap(self._read), self._xs, self._stretch_length()
        end = len(xs) // length * length
        carry, outputs = lax.scan(run_stretch, carry, xs[:end].reshape(end // length, length))
        outputs = jax.tree.map(lambda y: y.reshape(end, *y.shape[2:]), outputs)
        if end < len(xs):
            carry, last = run_stretch(carry, xs[end:])
            outputs = jax.tree.map(lambda *parts: jnp.concatenate(parts), outputs, last)
        return carry, outputs

    def _stretch_length(self) -> int:
        """How many steps to read for at once. One with no remainder compiles the step only once."""
        avals: list[Any] = [variable.aval for variable in self._read_variables]
        size = sum(math.prod(aval.shape) * aval.dtype.itemsize for aval in avals)
        most = max(1, min(len(self._xs), _MOST_STEPS, _MOST_BYTES // max(size, 1)))
        return next((n for n in range(most, most // 8, -1) if len(self._xs) % n == 0), most)

    def _read(self, x: Array) -> list[Array]:
        """One step's reads, with only the operations that lead to them."""
        wanted, needed = set(self._read_variables), []
        for equation in reversed(self._early):
            if not wanted.isdisjoint(equation.outvars):
                wanted.update(_variables(equation))
                needed.append(equation)
        given = {self._traced.jaxpr.invars[-1]: x}
        return self._evaluate(needed[::-1], given, self._read_variables)

    def _evaluate(
        self, equations: list[JaxprEqn], given: dict[Any, Any], outputs: Sequence[Any]
    ) -> list[Any]:
        """Evaluates some of the step's equations, from the values of the variables in `given`."""
        values = dict(zip(self._traced.jaxpr.constvars, self._traced.consts, strict=True)) | given

        def read(variable: Any) -> Any:
            return variable.val if isinstance(variable, Literal) else values[variable]

        for equation in equations:
            primitive, operands = equation.primitive, map(read, equation.invars)
            with equation.ctx.manager:
                result = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
            results = result if primitive.multiple_results else [result]
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, outputs))


def _variables(equation: JaxprEqn) -> list[Any]:
    """An equation's inputs, without its literals."""
    return [variable for variable in equation.invars if not isinstance(variable, Literal)]


def _can_be_batched(equation: JaxprEqn) -> bool:
    """False for an effect, such as printing, and for a user's callback that refuses `vmap`."""
    return not equation.effects and all(x.params["vmap_method"] for x in _callbacks(equation))


def _callbacks(equation: JaxprEqn) -> Iterator[JaxprEqn]:
    """The equation if it is a callback, or else the callbacks in its calls and loops."""
    return (x for x in all_equations([equation]) if x.primitive.name == "pure_callback")


def all_equations(equations: Sequence[JaxprEqn]) -> Iterator[JaxprEqn]:
    """Some equations, and those within their calls and loops."""
    for equation in equations:
        yield equation
        for jaxpr in jaxprs_in_params(equation.params):
            yield from all_equations(jaxpr.eqns)


def readers_of(callbacks: Sequence[Any]) -> list[AbstractHostReader]:
    """The host data that a program reads, from the `callback` parameters of its equations."""
    functions = (getattr(callback, "callback_func", None) for callback in callbacks)
    return list(dict.fromkeys(x.reader for x in functions if isinstance(x, _Callback)))
