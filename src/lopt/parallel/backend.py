"""The choices that depend on the hardware. None of them changes a result beyond rounding.

XLA's flags that shorten compiling make each step slower, so lopt does not set them.
"""

import math
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Array

from lopt._internal.checks import check_count
from lopt._internal.memory import host_memory

# Larger matrices are factorised one at a time. PyTorch has this limit for cuBLAS's batched QR too.
_MAX_BATCHED_SIDE = 256


def use_cpu_cores(count: int | None = None) -> None:
    """Makes one JAX device of each CPU core, so that a `Trainer` spreads its problems over them.

    XLA hardly threads the small operations of an inner problem, so this is how meta-training gets
    to use a CPU's cores. Call it before creating any array. It has no effect on accelerators.

    ```python
    import lopt

    lopt.use_cpu_cores()
    ```

    **Arguments:**

    - `count`: The number of devices. By default, the number of cores this process may use.
    """
    count = available_cores() if count is None else count
    check_count("count", count)
    try:
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError as error:
        raise RuntimeError(
            "`use_cpu_cores` must be called before JAX creates its first array or key."
        ) from error


def available_cores() -> int:
    """The number of cores this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def on_cpu() -> bool:
    """Whether programs are compiled for the CPU."""
    return jax.default_backend() == "cpu"


def unbatched(factorise: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `vmap` loop over a function that calls LAPACK. Reverse mode cannot go through it.

    It is for lopt's own calls, which a user may `vmap` outside `adapt_to_cpu`. On an accelerator it
    loops only over large matrices: cuBLAS's batched routines are meant for small ones.
    """

    def call(*arrays: Array) -> Any:
        longest_side = max((side for x in arrays for side in x.shape), default=0)
        if on_cpu() or longest_side > _MAX_BATCHED_SIDE:
            return sequential_vmap(factorise)(*arrays)
        return factorise(*arrays)

    return call


def count_devices(array: Array) -> int:
    """Over how many devices the compiler is free to spread the work on an array."""
    mesh = jax.typeof(array).sharding.mesh
    return math.prod(mesh.shape[name] for name in mesh.auto_axes)


def divide_among_devices(factorise: Callable[[Array], Array], matrices: Array) -> Array:
    """Has each device factorise its own share of a batch of square matrices.

    The compiler cannot split a factorisation, and would have every device repeat them all.
    """
    num_devices = count_devices(matrices)
    if num_devices == 1:
        return factorise(matrices)
    mesh = jax.typeof(matrices).sharding.mesh
    spec = jax.sharding.PartitionSpec(mesh.auto_axes)
    # Identity matrices pad the batch to a multiple of the number of devices.
    count, size = len(matrices), matrices.shape[-1]
    padding = jnp.tile(jnp.eye(size, dtype=matrices.dtype), (-count % num_devices, 1, 1))
    divided = jax.shard_map(
        factorise,
        mesh=mesh,
        in_specs=spec,
        out_specs=spec,
        axis_names=set(mesh.auto_axes),
        check_vma=False,
    )
    return divided(jnp.concatenate([matrices, padding]))[:count]


def problems_at_once(num_problems: int, state_bytes: int | None, most: int | None = None) -> int:
    """How many of a device's problems to vectorise; the blocks run one after another.

    An accelerator wants them all at once, or the `most` that its memory holds. A CPU core wants as
    many as keep its cache warm, which for all but the smallest problems is one. `state_bytes` is
    one problem's size, if it is known. A block also pays for any `cond` that one of its problems
    takes: with all in one block, meta-training K-FAC on a CPU takes three times as long.
    """
    if on_cpu():
        limit = max(1, 2**14 // state_bytes) if state_bytes else 1
    else:
        limit = most or num_problems
    limit = min(num_problems, limit)
    # The blocks must all have one size, so it is the largest divisor within the limit.
    return next(size for size in range(limit, 0, -1) if num_problems % size == 0)


def device_capacity(device: Any) -> int:
    """The bytes that `device` can hold. A host's CPU devices share them."""
    statistics = device.memory_stats() or {}
    return statistics.get("bytes_limit") or host_memory()


def tile_size(width: int) -> int:
    """How many of a tensor's parameters go through a network of this width at once.

    A CPU's tiles are big enough to share among threads, and small enough to stay in its cache.
    Without them, `MLPOptimizer` takes three times as long to update two million parameters.
    """
    activations_per_tile = 2**18 if on_cpu() else 2**26
    return max(1, activations_per_tile // max(width, 32))
