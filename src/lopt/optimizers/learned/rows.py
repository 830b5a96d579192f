"""One row for each tensor of a model, so that one recurrent network runs on all of them at once."""

from collections.abc import Sequence
from itertools import accumulate

import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from lopt import features


def init_memories(lstm: features.LSTM, params: PyTree) -> Float[Array, "tensors 2 width"]:
    """The LSTM's initial memory, once for each tensor."""
    count = sum(len(stack) for stack in features.stack(params, params))
    return jnp.repeat(lstm.init()[None], count, axis=0)


def join_rows(stacks: Sequence[Array], size: int) -> Float[Array, "tensors size"]:
    """Puts the rows of every stack in one matrix. There may be none: optax can mask every leaf."""
    return jnp.concatenate(stacks) if stacks else jnp.zeros((0, size), jnp.float32)


def split_rows(rows: Float[Array, "tensors size"], stacks: Sequence[Array]) -> list[Array]:
    """Undoes `join_rows`."""
    ends = accumulate(len(stack) for stack in stacks)
    return [rows[end - len(stack) : end] for stack, end in zip(stacks, ends, strict=True)]


def append_to_rows(
    rows: Float[Array, "tensors size"], *shared: Array
) -> Float[Array, "tensors longer"]:
    """Appends the same vectors to every row."""
    tail = jnp.concatenate(shared)
    return jnp.concatenate([rows, jnp.broadcast_to(tail, (len(rows), len(tail)))], axis=1)
