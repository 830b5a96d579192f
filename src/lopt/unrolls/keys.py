"""Random keys: those kept in a state, and those that cost nothing on a step that ignores them."""

from typing import Literal

import jax.random as jr
from jaxtyping import Array, PRNGKeyArray, UInt32

# Far from the counters that splitting a key or drawing from it reaches.
_COUNTERS = {"restart": 0xFFFF_FFFF, "step": 0xFFFF_FFFE}


def as_key(seed: UInt32[Array, "2"]) -> PRNGKeyArray:
    """The key that a state keeps as plain data. It does not depend on JAX's default generator."""
    return jr.wrap_key_data(seed, impl="threefry2x32")


def side_key(key: PRNGKeyArray, purpose: Literal["restart", "step"]) -> PRNGKeyArray:
    """A key independent of `key`, which stays usable. A split would hash on every step."""
    return jr.fold_in(key, _COUNTERS[purpose])
