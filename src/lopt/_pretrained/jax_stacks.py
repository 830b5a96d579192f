"""Sorts a model's leaves into stacks of one shape, and works through a large stack part by part.

The parts of a stack go through one loop. So the rule is compiled once for them all, however deep
the model is, and only one part's temporary arrays exist at a time.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from lopt._pretrained import constants
from lopt._pretrained.moments import Layout, choose_layout
from lopt.features import matrix_stacks
from lopt.features.matrix_stacks import StackPlan
from lopt.features.tensors import as_real_tensors
from lopt.parallel import backend

# A stack's results are all held at once. So a stack is split if they would take more than a
# gigabyte, and also more than this share of the parameters' memory.
_LARGE_STACK_BYTES, _LARGEST_SHARE = 2**30, 0.7


class Stack(NamedTuple):
    """Leaves of one tensor layout and precision, and the equal parts in which they are updated.

    `half` is the leaves' dtype if that is less precise than float32, and otherwise `None`. Such
    leaves keep a remainder of the updates that were too small for them.
    """

    plan: StackPlan
    parts: list[StackPlan]
    layout: Layout
    half: Any

    @property
    def indices(self) -> list[int]:
        """The indices of its leaves in the parameters."""
        return self.plan.indices

    @property
    def num_matrices(self) -> int:
        """How many matrices it has."""
        return len(self.indices) * self.plan.tensor_layout.stack_shape[0]

    @property
    def copies(self) -> int:
        """The size of a matrix's padded record, as a multiple of the size of the matrix."""
        entries = self.layout.rows * self.layout.columns
        return math.ceil(self.layout.record_size / entries) + (self.half is not None)


def plan_stacks(params: PyTree, axes: Mapping[str, str], max_side: int) -> list[Stack]:
    """Sorts the tensors to train into stacks."""
    tensors = as_real_tensors(params, params, dtype=None)
    halves = {index: x.dtype if x.dtype.itemsize < 4 else None for index, x in tensors.items()}
    plans = matrix_stacks.plan_stacks(params, axes, also_by=halves.get)
    room = max(_LARGE_STACK_BYTES, _LARGEST_SHARE * sum(x.nbytes for x in tensors.values()))

    def make_stacks(plan: StackPlan, half: Any) -> Iterator[Stack]:
        leaf = tensors[plan.indices[0]]
        layout = choose_layout(plan.tensor_layout, max_side)
        leaf_bytes = leaf.nbytes + 4 * leaf.size * (1 + Stack(plan, [], layout, half).copies)
        count = len(plan.indices)
        num_stacks = math.ceil(count * leaf_bytes / room)
        for own in _divide(plan, math.ceil(count / num_stacks)):
            parts = _divide(own, _leaves_at_once(own, backend.count_devices(leaf)))
            yield Stack(own, parts, layout, half)

    return [stack for plan in plans for stack in make_stacks(plan, halves[plan.indices[0]])]


def _divide(plan: StackPlan, size: int) -> list[StackPlan]:
    indices = plan.indices
    return [
        StackPlan(plan.tensor_layout, indices[i : i + size]) for i in range(0, len(indices), size)
    ]


def _leaves_at_once(plan: StackPlan, num_devices: int) -> int:
    """How many leaves go in each part of a stack, which must divide the number of leaves.

    It is the most that stay within the limit on a stack's size, unless more are needed to give each
    device a matrix to factorise.
    """
    count = len(plan.indices)
    matrices_per_leaf = plan.tensor_layout.stack_shape[0]
    entries_per_leaf = math.prod(plan.tensor_layout.shape)
    limit = constants.LARGEST_STACK if backend.on_cpu() else constants.LARGEST_STACK_ON_ACCELERATOR
    divisors = [size for size in range(1, count + 1) if count % size == 0]
    least = next((size for size in divisors if size * matrices_per_leaf >= num_devices), count)
    return max(size for size in divisors if size == least or size * entries_per_leaf <= limit)


def map_parts(
    compute: Callable[[PyTree, PyTree], PyTree],
    read: Callable[[StackPlan], PyTree],
    stack: Stack,
    numbers: PyTree = None,
    after: Array | None = None,
) -> PyTree:
    """`compute(read(part), numbers)` for each part, with a first axis over the parts.

    `numbers` has arrays with a row for each of the stack's matrices, and `compute` sees those of
    its part. The results start out filled with the scalar `after`, so their memory is not allocated
    until that has been computed.
    """
    count = len(stack.parts)
    if count == 1:
        return jax.tree.map(lambda x: x[None], compute(read(stack.parts[0]), numbers))
    numbers = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), numbers)

    @jax.jit  # So that it is traced only once.
    def on_part(index: Any) -> PyTree:
        arrays = jax.lax.switch(index, [functools.partial(read, part) for part in stack.parts])
        return compute(arrays, jax.tree.map(lambda x: x[index], numbers))

    def step(index: Any, results: PyTree) -> PyTree:
        def put(result: Array, new: Array) -> Array:
            return jax.lax.dynamic_update_index_in_dim(result, new, index, 0)

        return jax.tree.map(put, results, on_part(jnp.int32(index)))

    fill = 0 if after is None else after
    like = on_part.eval_shape(jnp.int32(0))
    blank = jax.tree.map(lambda x: jnp.full((count, *x.shape), fill, x.dtype), like)
    return jax.lax.fori_loop(0, count, step, blank)


def hidden_range(count: int) -> list[Array]:
    """The numbers from 0 to `count - 1`, as arrays whose values the compiler cannot see."""
    numbers = list(np.arange(count, dtype=np.int32))
    always = jax.lax.optimization_barrier(np.True_)
    return jax.lax.cond(always, lambda: numbers, lambda: numbers[::-1])


def take_leaves(stack: Stack, results: PyTree, places: list[Array]) -> dict[int, PyTree]:
    """Each leaf's matrices, by its index, out of what `map_parts` returned.

    `places` is a `hidden_range`. The compiler then makes one kernel for all the leaves of a stack,
    where an index that it could see would give each leaf a kernel of its own.
    """
    num_leaves = len(stack.parts[0].indices)

    @jax.jit  # So that it is traced only once.
    def take(results: PyTree, part: Array, leaf: Array) -> PyTree:
        def take_one(result: Array) -> Array:
            by_leaf = result.reshape(len(result), -1, num_leaves, *result.shape[2:])
            of_part = jax.lax.dynamic_index_in_dim(by_leaf, part, 0, keepdims=False)
            return jax.lax.dynamic_index_in_dim(of_part, leaf, 1, keepdims=False)

        return jax.tree.map(take_one, results)

    return {
        index: take(results, places[number // num_leaves], places[number % num_leaves])
        for number, index in enumerate(stack.indices)
    }
