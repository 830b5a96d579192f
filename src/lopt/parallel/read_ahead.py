"""Fetches the batches of many steps from the host at once, ahead of the loop that uses them.

A callback to the host costs as much as a small step. Without this, the quickstart on a
memory-mapped file takes five times as long. For data that is on the device, it changes nothing.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PyTree

from lopt._internal import jaxprs
from lopt._internal.jaxprs import Equation
from lopt.parallel.host_reads import is_reader

# The most that is read ahead for one problem.
_MAX_CHUNK_BYTES = 2**23
_MAX_CHUNK_STEPS = 128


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
        self._step = step
        self._xs = xs
        self._reads = []  # The equations that read from the host, and can do so before the loop.
        if not any(map(is_reader, jax.tree.leaves(owner, is_reader))):
            return
        self._traced, shapes = jax.make_jaxpr(step, return_shape=True)(state, xs[0])
        self._structure = jax.tree.structure(shapes)
        jaxpr = self._traced.jaxpr

        # Find the equations that depend only on constants and on `x`, which is the last input.
        known = {*jaxpr.constvars, jaxpr.invars[-1]}
        self._stateless = []
        for equation in jaxpr.eqns:
            if known.issuperset(jaxprs.input_variables(equation)) and _can_be_batched(equation):
                known.update(equation.outvars)
                self._stateless.append(equation)
        self._reads = [equation for equation in self._stateless if _callbacks(equation)]
        self._read_variables = [x for equation in self._reads for x in equation.outvars]

    def step(self, state: PyTree, x: Array, batches: list[Array]) -> PyTree:
        """Computes `step(state, x)`, with the `batches` that `feed` gave for this `x`."""
        if not self._reads:
            return self._step(state, x)
        jaxpr = self._traced.jaxpr
        already_read = {id(equation) for equation in self._reads}
        variables = [*jaxpr.invars, *self._read_variables]
        values = [*jax.tree.leaves(state), x, *batches]
        given = dict(zip(variables, values, strict=True))
        rest = [equation for equation in jaxpr.eqns if id(equation) not in already_read]
        return self._structure.unflatten(jaxprs.evaluate(self._traced, rest, given, jaxpr.outvars))

    def feed(
        self,
        scan: Callable[[PyTree, tuple[Array, list[Array]]], tuple[PyTree, PyTree]],
        carry: PyTree,
        is_needed: Callable[[Array], Bool[Array, ""]] | None = None,
    ) -> tuple[PyTree, PyTree]:
        """Calls `carry, outputs = scan(carry, (xs, batches))`, and returns those.

        If the batches of all the steps are too large to hold, `scan` is given a chunk of the steps
        at a time. If `is_needed(x)` is false, nothing is read for the chunk that begins at `x`.
        """
        if not self._reads:
            return scan(carry, (self._xs, []))
        read = jax.vmap(self._read)

        def zeros(xs: Array) -> list[Array]:
            return jax.tree.map(jnp.zeros_like, jax.eval_shape(read, xs))

        def run_chunk(carry: PyTree, xs: Array) -> tuple[PyTree, PyTree]:
            batches = read(xs) if is_needed is None else lax.cond(is_needed(xs[0]), read, zeros, xs)
            return scan(carry, (xs, batches))

        # The whole chunks run in a scan of their own. Any steps left over make one shorter chunk.
        xs = self._xs
        length = self._chunk_length()
        num_chunks = len(xs) // length
        end = num_chunks * length
        carry, outputs = lax.scan(run_chunk, carry, xs[:end].reshape(num_chunks, length))
        outputs = jax.tree.map(lambda y: y.reshape(end, *y.shape[2:]), outputs)
        if end < len(xs):
            carry, last_outputs = run_chunk(carry, xs[end:])
            outputs = jax.tree.map(lambda *parts: jnp.concatenate(parts), outputs, last_outputs)
        return carry, outputs

    def _chunk_length(self) -> int:
        """How many steps to read for at once.

        A length that divides the number of steps is preferred, since a shorter last chunk would
        compile the step a second time.
        """
        shapes = [variable.aval for variable in self._read_variables]
        bytes_per_step = sum(math.prod(shape.shape) * shape.dtype.itemsize for shape in shapes)
        num_steps = len(self._xs)
        steps_that_fit = _MAX_CHUNK_BYTES // max(bytes_per_step, 1)
        longest = max(1, min(num_steps, _MAX_CHUNK_STEPS, steps_that_fit))
        for length in range(longest, longest // 8, -1):
            if num_steps % length == 0:
                return length
        return longest

    def _read(self, x: Array) -> list[Array]:
        """Makes one step's reads, with only the operations that lead to them."""
        wanted = set(self._read_variables)
        needed = []
        for equation in reversed(self._stateless):
            if not wanted.isdisjoint(equation.outvars):
                wanted.update(jaxprs.input_variables(equation))
                needed.append(equation)
        given = {self._traced.jaxpr.invars[-1]: x}
        return jaxprs.evaluate(self._traced, needed[::-1], given, self._read_variables)


def _can_be_batched(equation: Equation) -> bool:
    """False for an effect, such as printing, and for a user's callback that refuses `vmap`."""
    return not equation.effects and all(x.params["vmap_method"] for x in _callbacks(equation))


def _callbacks(equation: Equation) -> list[Equation]:
    """The equation if it is a callback, or else the callbacks in its calls and loops."""
    return [x for x in jaxprs.walk([equation]) if x.primitive.name == "pure_callback"]
