"""JAX's random generator, written so that XLA compiles each draw into one kernel on a CPU.

JAX lowers the Threefry hash (Salmon et al. 2011, "Parallel random numbers: as easy as 1, 2, 3") to
a loop there. Each draw is then about fifteen kernels to compile, and seventy to launch. These
functions write the twenty rounds out, and give the same bits.

They mirror the primitives `random_bits`, `random_split` and `random_fold_in` of partitionable
Threefry keys, whose leading axes are a batch.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jax import lax
from jaxtyping import Array, Key, UInt32

from lopt._internal.trees import as_key

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def bits(keys: Key[Array, "..."], shape: tuple[int, ...]) -> UInt32[Array, "..."]:
    """32 bits for each key and each place in `shape`, which has fewer than 2³² places."""

    def draw() -> Array:
        return lax.bitwise_xor(*_hash(keys, _counters(keys.shape, shape)))

    return _unfused(draw, keys.shape + shape)


def split(keys: Key[Array, "..."], shape: tuple[int, ...]) -> Key[Array, "..."]:
    """New keys for each key, on further axes of this shape."""
    return _hash_to_keys(keys, lambda: _counters(keys.shape, shape), keys.shape + shape)


def fold_in(keys: Key[Array, "..."], data: UInt32[Array, "..."]) -> Key[Array, "..."]:
    """A new key for each key and number, which broadcast together."""
    shape = jnp.broadcast_shapes(keys.shape, data.shape)
    return _hash_to_keys(
        jnp.broadcast_to(keys, shape), lambda: jnp.broadcast_to(data, shape), shape
    )


def _counters(batch: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    return lax.broadcast(lax.iota(np.uint32, math.prod(shape)).reshape(shape), batch)


def _hash_to_keys(keys: Array, counters: Callable[[], Array], shape: tuple[int, ...]) -> Array:
    """A kernel has one output, so each of a key's two words is picked from a hash of its own."""

    def draw() -> Array:
        words = _hash(keys, lax.broadcast_in_dim(counters(), (*shape, 2), range(len(shape))))
        return lax.select(lax.broadcasted_iota(np.uint32, (*shape, 2), len(shape)) == 0, *words)

    return as_key(_unfused(draw, (*shape, 2)))


def _unfused(draw: Callable[[], Array], shape: tuple[int, ...]) -> Array:
    """`draw()`, in a branch that is always taken.

    XLA would otherwise copy a hash into every kernel that reads it, and it drops a plain barrier
    before it fuses kernels. A chain of splits would then compile many times over.
    """
    always = lax.optimization_barrier(np.True_)
    return lax.cond(always, draw, lambda: jnp.zeros(shape, np.uint32))


def _hash(keys: Array, counters: Array) -> tuple[Array, Array]:
    """Threefry-2x32 of the words (0, counter). The axes of `keys` are the first of `counters`."""
    data = jr.key_data(keys)
    words = [
        lax.broadcast_in_dim(word, counters.shape, range(keys.ndim))
        for word in jnp.unstack(data, axis=-1)
    ]
    words.append(words[0] ^ words[1] ^ _PARITY)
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
