"""Keys that cost nothing on a step that does not use them."""

from typing import Literal

import jax.random as jr
from jaxtyping import PRNGKeyArray

# Far from the counters that splitting a key or drawing from it reaches.
_COUNTERS = {"restart": 0xFFFF_FFFF, "step": 0xFFFF_FFFE}


def side_key(key: PRNGKeyArray, purpose: Literal["restart", "step"]) -> PRNGKeyArray:
    """A key independent of `key`, which stays usable. A split would hash on every step."""
    return jr.fold_in(key, _COUNTERS[purpose])
