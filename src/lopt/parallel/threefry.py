"""JAX's random generator, written so that XLA compiles each draw into one kernel on a CPU.

JAX lowers the Threefry hash (Salmon et al. 2011, "Parallel random numbers: as easy as 1, 2, 3") to
a loop there. Each draw is then about fifteen kernels to compile, and seventy to launch. These
functions write the twenty rounds out, and give the same bits. Without them, a step of the
`fashion-mnist` recipe takes 1.3 times as long, and the quickstart's 1.3 times as long to compile.

They mirror the primitives `random_bits`, `random_split` and `random_fold_in` of partitionable
Threefry keys, whose leading axes are a batch.
"""

import functools
import math

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Key, UInt32

from lopt._internal.trees import as_key

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)
# XLA compiles identical kernels only once. So a small draw is rounded up to one of these sizes.
_PADDED_COUNTS = 8, 64, 512, 4096


def bits(keys: Key[Array, "..."], shape: tuple[int, ...]) -> UInt32[Array, "..."]:
    """32 bits for each key and each place in `shape`, which has fewer than 2³² places."""
    return _draw(keys, np.uint32(0), shape, as_pairs=False)


def split(keys: Key[Array, "..."], shape: tuple[int, ...]) -> Key[Array, "..."]:
    """New keys for each key, on further axes of this shape."""
    return as_key(_draw(keys, np.uint32(0), shape, as_pairs=True))


def fold_in(keys: Key[Array, "..."], data: UInt32[Array, "..."]) -> Key[Array, "..."]:
    """A new key for each key and number, which broadcast together."""
    keys = jnp.broadcast_to(keys, jnp.broadcast_shapes(keys.shape, data.shape))
    return as_key(_draw(keys, data, (), as_pairs=True))


def _draw(keys: Array, first: ArrayLike, shape: tuple[int, ...], *, as_pairs: bool) -> Array:
    """Hashes consecutive counters under each key, from `first` on, to fill `shape`.

    A hash has two words. With `as_pairs` both are kept, on a last axis, as the data of a new key.
    Otherwise the result is their exclusive or.
    """
    count = math.prod(shape)
    padded_count = count
    if keys.size == 1:
        padded_count = next((size for size in _PADDED_COUNTS if size >= count), count)
    data = jr.key_data(keys).reshape(-1, 2)
    first = jnp.broadcast_to(first, keys.shape).ravel()
    hashes = _kernel(data, first, padded_count, as_pairs)[:, :count]
    return hashes.reshape(keys.shape + shape + hashes.shape[2:])


@functools.partial(jax.jit, static_argnums=(2, 3))
def _kernel(data: Array, first: Array, count: int, as_pairs: bool) -> Array:
    """Computes `count` hashes for each key, inside a `cond` whose branch is always taken.

    The `cond` stops XLA from copying the hash into every kernel that reads it, which would compile
    a chain of splits many times over. A plain barrier would not do: XLA drops it before fusing.
    """
    shape = (len(data), count, 2) if as_pairs else (len(data), count)

    def compute() -> Array:
        per_key = data[:, 0], data[:, 1], first
        key_0, key_1, first_counter = (lax.broadcast_in_dim(x, shape, [0]) for x in per_key)
        counters = first_counter + lax.broadcasted_iota(np.uint32, shape, 1)
        x, y = _hash([key_0, key_1], counters)
        if not as_pairs:
            return x ^ y
        # A kernel has one output, so each word of a pair is picked from a hash of its own.
        is_first_word = lax.broadcasted_iota(np.uint32, shape, 2) == 0
        return lax.select(is_first_word, x, y)

    always = lax.optimization_barrier(np.True_)
    return lax.cond(always, compute, lambda: jnp.zeros(shape, np.uint32))


def _hash(key: list[Array], counters: Array) -> tuple[Array, Array]:
    """Threefry-2x32 of the words (0, counter), under the two words of `key`."""
    words = [*key, key[0] ^ key[1] ^ _PARITY]
    x, y = words[0], lax.add(counters, words[1])
    for group in range(1, 6):
        for places in _ROTATIONS[(group - 1) % 2]:
            x = lax.add(x, y)
            left = lax.shift_left(y, np.uint32(places))
            right = lax.shift_right_logical(y, np.uint32(32 - places))
            y = lax.bitwise_xor(x, lax.bitwise_or(left, right))
        x = lax.add(x, words[group % 3])
        y = lax.add(y, lax.add(words[(group + 1) % 3], np.uint32(group)))
    return x, y
