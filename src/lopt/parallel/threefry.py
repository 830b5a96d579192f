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
# XLA compiles kernels that are alike only once. So a small draw is cut from one of these sizes.
_USUAL_COUNTS = 8, 64, 512, 4096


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
    """Each key's hashes of the numbers from `first` on: both words, or their exclusive or."""
    count = math.prod(shape)
    usual = next((x for x in _USUAL_COUNTS if x >= count and keys.size == 1), count)
    data, first = jr.key_data(keys).reshape(-1, 2), jnp.broadcast_to(first, keys.shape).ravel()
    hashes = _kernel(data, first, usual, as_pairs)[:, :count]
    return hashes.reshape(keys.shape + shape + hashes.shape[2:])


@functools.partial(jax.jit, static_argnums=(2, 3))
def _kernel(data: Array, first: Array, count: int, as_pairs: bool) -> Array:
    """The hashes, in a branch that is always taken.

    XLA would otherwise copy a hash into every kernel that reads it, and it drops a plain barrier
    before it fuses kernels. A chain of splits would then compile many times over.
    """
    shape = (len(data), count, 2) if as_pairs else (len(data), count)

    def compute() -> Array:
        words = (lax.broadcast_in_dim(x, shape, [0]) for x in (data[:, 0], data[:, 1], first))
        *key, counters = words
        x, y = _hash(key, counters + lax.broadcasted_iota(np.uint32, shape, 1))
        # A kernel has one output, so each word of a pair is picked from a hash of its own.
        return (
            lax.select(lax.broadcasted_iota(np.uint32, shape, 2) == 0, x, y) if as_pairs else x ^ y
        )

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
