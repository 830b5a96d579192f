"""Inverts the blocks of the curvature. On several devices, each inversion is done by only one.

The compiler cannot split a factorisation, and would have every device repeat them all. So the work
is cut into jobs, one for each Kronecker factor, and those are dealt out by their cost. Each device
runs the branch of a `switch` that holds its own jobs and leaves zeros for the rest, and one sum
over the devices then gives every result to all.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, PyTree

from lopt._internal.trees import all_finite, select
from lopt.kfac.curvature.blocks import AbstractBlock, Kronecker
from lopt.kfac.curvature.estimation import Average
from lopt.kfac.curvature.layers import Layer
from lopt.kfac.curvature.traced_model import TracedModel
from lopt.kfac.shards import BatchShards, vary, varying_axes
from lopt.parallel import backend


class _Job(NamedTuple):
    """A part of one block's inverse, and about how much arithmetic it takes."""

    cost: float
    compute: Callable[[], PyTree]


def invert_blocks(
    model: TracedModel,
    layers: Sequence[Layer],
    average: Average,
    damping: Float[Array, ""],
    old: list[PyTree],
) -> list[PyTree]:
    """Inverts every block. A block keeps its `old` inverse if the new one is not finite.

    All the blocks keep theirs until the average has taken in a batch.
    """
    blocks = [layer.block for layer in layers]
    # The step runs on the devices of whichever of these arrays is spread over the most.
    arrays = jax.tree.leaves(eqx.filter((model.leaves, model.batch, average), _is_jax_array))
    most_spread = max(arrays, key=backend.count_devices)
    if model.shards.axes or backend.count_devices(most_spread) == 1:
        inverses = _invert_along(model.shards, blocks, average.statistics, damping)
    else:
        mesh = jax.typeof(most_spread).sharding.mesh
        inverses = jax.shard_map(
            functools.partial(_invert_along, BatchShards(mesh.auto_axes), blocks),
            mesh=mesh,
            in_specs=PartitionSpec(),
            out_specs=PartitionSpec(),
            axis_names=set(mesh.auto_axes),
            check_vma=False,
        )(average.statistics, damping)
    return [
        select(all_finite(inverse) & (average.weight > 0), inverse, previous)
        for inverse, previous in zip(inverses, old, strict=True)
    ]


def _is_jax_array(leaf: PyTree) -> bool:
    return isinstance(leaf, Array)


def _invert_along(
    shards: BatchShards, blocks: list[AbstractBlock], statistics: list[PyTree], damping: Array
) -> list[PyTree]:
    """The blocks' inverses, with the work shared among the devices of some named axes."""
    pairs = list(zip(blocks, statistics, strict=True))
    num_devices = shards.count()
    if num_devices == 1:
        return [block.invert(inputs, passes, damping) for block, (inputs, passes) in pairs]
    jobs = [_split_into_jobs(*pair, damping, num_devices) for pair in pairs]
    flat, structure = jax.tree.flatten(jobs, is_leaf=lambda node: isinstance(node, _Job))
    varying = varying_axes(*map(jax.typeof, jax.tree.leaves((statistics, damping))))
    results = structure.unflatten(_run_on_devices(flat, shards, varying))
    return [
        tuple(map(jnp.concatenate, result)) if isinstance(block, Kronecker) else result
        for block, result in zip(blocks, results, strict=True)
    ]


def _split_into_jobs(
    block: AbstractBlock, statistics: PyTree, damping: Array, num_devices: int
) -> PyTree:
    """The jobs that invert one block.

    A Kronecker block gives a list for each of its two factors, with a job for each piece of the
    stack. Any other block is a single job.
    """

    def cost(statistics: PyTree) -> float:
        return sum(x.size for x in jax.tree.leaves(statistics)) ** 1.5

    if not isinstance(block, Kronecker):
        return _Job(cost(statistics), lambda: block.invert(statistics[0], statistics[1], damping))
    stack = len(jax.tree.leaves(statistics)[0])
    count = min(stack, num_devices)
    bounds = list(itertools.pairwise(stack * index // count for index in range(count + 1)))

    def job(side: int, start: int, stop: int) -> _Job:
        def invert() -> Array:
            # The damping of one side depends on both. The compiler drops the other's inversion.
            inputs, passes = jax.tree.map(lambda x: x[start:stop], statistics)
            return block.invert(inputs, passes, damping)[side]

        return _Job(cost(statistics[side]) * (stop - start) / stack**1.5, invert)

    return [[job(side, *ends) for ends in bounds] for side in (0, 1)]


def _run_on_devices(jobs: list[_Job], shards: BatchShards, varying: set[str]) -> list[PyTree]:
    """Runs each job on one device, and gives every device all the results.

    The costliest jobs are assigned first, each to the device that has the least work so far.
    """
    loads = [0.0] * shards.count()
    owners = {}
    for index in sorted(range(len(jobs)), key=lambda index: -jobs[index].cost):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += jobs[index].cost
    shapes = [jax.eval_shape(job.compute) for job in jobs]

    def run_jobs_of(device: int) -> list[PyTree]:
        results = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        for index, owner in owners.items():
            if owner == device:
                results[index] = jobs[index].compute()
        return shards.localise(vary(results, varying))

    # A device whose index is past the last branch takes that one, which then has no job.
    devices = range(min(len(loads), len(jobs) + 1))
    branches = [functools.partial(run_jobs_of, device) for device in devices]
    return lax.psum(lax.switch(lax.axis_index(shards.axes), branches), shards.axes)
