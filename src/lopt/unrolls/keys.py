"""Random keys: those kept in a state, and those that cost nothing on a step that ignores them."""

from typing import Literal

import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, PRNGKeyArray, UInt32

from lopt.trees import is_key

# Far from the counters that splitting a key or drawing from it reaches.
_COUNTERS = {"restart": 0xFFFF_FFFF, "step": 0xFFFF_FFFE}


def as_key(seed: UInt32[Array, "2"]) -> PRNGKeyArray:
    """The key that a state keeps as plain data. It does not depend on JAX's default generator."""
    return jr.wrap_key_data(seed, impl="threefry2x32")


def as_threefry(key: PRNGKeyArray) -> PRNGKeyArray:
    """`key` as a typed key of JAX's usual generator, or one drawn from it if it is of another.

    Under `vmap`, the `rbg` generators draw every lane from the first lane's key. A problem's
    numbers would then depend on which problems share its device.
    """
    key = key if is_key(key) else jr.wrap_key_data(key)
    return key if jr.key_impl(key) == "threefry2x32" else as_key(jr.bits(key, (2,), jnp.uint32))


def side_key(key: PRNGKeyArray, purpose: Literal["restart", "step"]) -> PRNGKeyArray:
    """A key independent of `key`, which stays usable. A split would hash on every step."""
    return jr.fold_in(key, _COUNTERS[purpose])
