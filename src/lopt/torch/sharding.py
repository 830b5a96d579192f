"""Joins tensors of one shape into a batch. On a mesh of ranks, each rank gets some of them whole.

The state is sharded along its first axis, so PyTorch's distributed checkpoints save and reshard it
as they do AdamW's. For each step a matrix and its state meet on one rank, which alone computes its
products and factorisations. With no mesh, all of this comes to `torch.stack` and `unbind`.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Mesh = Any
"""A `DeviceMesh`, or `None` for tensors that each process keeps whole."""


class Batch:
    """Tensors of one shape. `own` has those that are this rank's to work on, whole and stacked."""

    def __init__(self, tensors: Sequence[Tensor], mesh: Mesh):
        self._mesh, self._count = mesh, len(tensors)
        if mesh is None:
            self._pieces = list(tensors)
            self.own = tensors[0][None] if len(tensors) == 1 else torch.stack(self._pieces)
            return
        self._pieces = [x.to_local() if is_sharded(x) else x for x in tensors]  # pyright: ignore[reportAttributeAccessIssue]
        joined = _as_dtensor(torch.stack(list(tensors)), mesh)
        self._placements = joined.placements
        self.own = joined.redistribute(placements=_by_first_axis(mesh)).to_local()

    def pair(self, new: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Pairs this rank's piece of each tensor with the matching piece of its new value.

        `new` has the new values of the tensors in `own`. Every rank must make this call.
        """
        if self._mesh is not None:
            whole = _from_own(new, self._count, self._mesh)
            new = whole.redistribute(placements=self._placements).to_local()
        return list(zip(self._pieces, new.unbind(), strict=True))


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a `DTensor`. Importing that class would take a second."""
    return hasattr(tensor, "device_mesh")


def is_another_ranks(tensor: Tensor) -> bool:
    """Whether it is a shard that was saved by another rank than this one."""
    if not is_sharded(tensor):
        return False
    mesh = tensor.device_mesh  # pyright: ignore[reportAttributeAccessIssue]
    return mesh.mesh[tuple(mesh.get_coordinate())] != torch.distributed.get_rank()


def own_range(count: int, mesh: Mesh) -> range:
    """Which tensors of a batch are this rank's. They are divided as `torch.chunk` divides."""
    own = range(count)
    if mesh is None:
        return own
    for axis in range(mesh.ndim):
        size = math.ceil(len(own) / mesh.size(axis))
        rank = mesh.get_local_rank(axis)
        own = own[rank * size : (rank + 1) * size]
    return own


def collect(own: Tensor, count: int, mesh: Mesh) -> Tensor:
    """The rows of all `count` tensors of a batch, from each rank's own."""
    return own if mesh is None else _from_own(own, count, mesh).full_tensor()


def spread(tensor: Tensor, mesh: Mesh) -> Tensor:
    """A tensor of the state, whole or sharded, as it is kept on this mesh."""
    if is_sharded(tensor) and mesh is None:
        return tensor.full_tensor()  # pyright: ignore[reportAttributeAccessIssue]
    if mesh is None or tensor.ndim == 0:
        return tensor
    return _as_dtensor(tensor, mesh).redistribute(placements=_by_first_axis(mesh))


def _as_dtensor(tensor: Tensor, mesh: Mesh) -> Any:
    """The tensor as a `DTensor`. A plain one is taken to be the same on every rank."""
    from torch.distributed.tensor import DTensor

    return tensor if is_sharded(tensor) else DTensor.from_local(tensor, mesh)


def _by_first_axis(mesh: Mesh) -> list[Any]:
    from torch.distributed.tensor import Shard

    return [Shard(0)] * mesh.ndim


def _from_own(own: Tensor, count: int, mesh: Mesh) -> Any:
    """The `DTensor` of a whole batch of `count` tensors, of which this rank has `own`."""
    from torch.distributed.tensor import DTensor

    like = torch.empty((count, *own.shape[1:]), device="meta")
    whole = {"shape": like.shape, "stride": like.stride()}
    return DTensor.from_local(own.contiguous(), mesh, _by_first_axis(mesh), **whole)
