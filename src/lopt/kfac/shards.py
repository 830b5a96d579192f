"""Lets K-FAC work on a batch that is split over devices, and give the same result as on one.

Under `shard_map`, `pmap` or a named `vmap`, each device sees only its shard of the batch, and
`BatchShards` combines their results. Under `jit` the compiler does that, and `shard_automatically`
makes it do so even along a mesh's explicit axes.

Inside `shard_map`, an array's type says along which axes it may differ between devices, and the
cotangent of an array that may not differ is summed over them. `vary` and `varying_axes` set and
read those types, so that each shard's cotangents stay its own.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import equinox as eqx
import jax
import jax.random as jr
from jax import lax
from jax.core import ShapedArray
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from lopt.parallel.problems import DEVICE_AXIS


@dataclass(frozen=True)
class BatchShards:
    """The equal parts of a batch along the named `axes`.

    With no axes the batch is whole, and nothing is sent between devices.
    """

    axes: tuple[str, ...] = ()

    @staticmethod
    def along(axis_name: str | tuple[str, ...] | None) -> "BatchShards":
        if isinstance(axis_name, str):
            return BatchShards((axis_name,))
        return BatchShards(axis_name or ())

    @staticmethod
    def check_named(axis_name: str | tuple[str, ...] | None) -> None:
        """Refuses to guess whether the devices of an enclosing `pmap` or `shard_map` share a model.

        If they do, each would otherwise keep its own curvature, and the copies would drift apart.
        """
        mesh = jax.sharding.get_abstract_mesh()
        axes = [x for x in mesh.manual_axes if mesh.shape[x] > 1 and x != DEVICE_AXIS]
        axes = [x for x in axes if isinstance(x, str)]
        if axis_name is None and axes:
            name = axes[0] if len(axes) == 1 else tuple(axes)
            raise ValueError(
                f"K-FAC is called under a `pmap` or `shard_map` over {name!r}. If the devices "
                f"share one model, give K-FAC `axis_name={name!r}`, so that it averages the "
                "curvature too. If each trains a model of its own, give it `axis_name=()`."
            )

    def check_bound(self) -> None:
        """Raises a `ValueError` unless an enclosing transformation defines each of the axes."""
        for axis in self.axes:
            try:
                lax.axis_size(axis)
            except NameError:
                raise ValueError(
                    f"`axis_name` is {axis!r}, but `update` was called outside any `shard_map`, "
                    "`pmap` or `vmap` with that axis. A sharded batch under `jit` needs no name."
                ) from None

    def mean(self, tree: PyTree) -> PyTree:
        return lax.pmean(tree, self.axes) if self.axes else tree

    def pool(self, total: Array) -> Array:
        """Turns a sum over this shard's n examples, divided by √n, into that of the whole batch."""
        return lax.psum(total, self.axes) / math.sqrt(self.count()) if self.axes else total

    def shard_key(self, key: PRNGKeyArray) -> PRNGKeyArray:
        """A key that differs from shard to shard."""
        return jr.fold_in(key, lax.axis_index(self.axes)) if self.axes else key

    def signs(self, key: PRNGKeyArray, like: Array) -> Float[Array, "..."]:
        """A random sign for each example of `like`, the same however the batch is split."""
        signs = jr.rademacher(key, (self.count(), len(like)), like.dtype)
        local = signs[lax.axis_index(self.axes) if self.axes else 0]
        trailing_axes = [1] * (like.ndim - 1)
        return local.reshape(-1, *trailing_axes)

    def localise(self, tree: PyTree) -> PyTree:
        """Marks arrays as varying by shard, so that `shard_map` does not sum their cotangents."""
        return vary(tree, set(self.axes) & set(jax.sharding.get_abstract_mesh().manual_axes))

    def count(self) -> int:
        """The number of shards."""
        return math.prod(lax.axis_size(axis) for axis in self.axes)


def shard_automatically(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Calls `function` with the mesh's explicit axes left to the compiler. Results are replicated.

    Along an explicit axis, every sum over the batch would have to be told its result's sharding.
    """
    axes = jax.sharding.get_abstract_mesh().explicit_axes
    if not axes:
        return function(*arguments)
    arrays, rest = eqx.partition(arguments, eqx.is_array)
    return jax.sharding.auto_axes(
        lambda arrays: function(*eqx.combine(arrays, rest)),
        axes=axes,
        out_sharding=PartitionSpec(),
    )(arrays)


def varying_axes(*avals: ShapedArray) -> set[str]:
    """The axes of an enclosing `shard_map` along which any array of these types may differ."""
    return {axis for aval in avals for axis in aval.manual_axis_type.varying}


def vary(tree: PyTree, axes: Iterable[str]) -> PyTree:
    """Gives every array a type that may differ along `axes`."""

    def cast(array: Array) -> Array:
        missing = set(axes) - varying_axes(jax.typeof(array))
        return lax.pcast(array, tuple(sorted(missing)), to="varying") if missing else array

    return jax.tree.map(cast, tree)
