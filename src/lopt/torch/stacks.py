"""Sorts parameters into *stacks* of one shape, and says what each one's state is.

A stack is updated by batched products, but is only a temporary copy: each parameter's state is in
`optimizer.state[p]`, and nowhere else. That has the fields of `Progress`, with an entry for each of
its matrices, and the arrays that `state_shapes` lists.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lopt._pretrained import constants
from lopt._pretrained.moments import Layout, Moments, Progress, Side, choose_layout
from lopt.features.tensor_layout import TensorLayout, group_alike
from lopt.torch import sharding
from lopt.torch.base import Group

State = dict[str, Tensor]
SIDES = "left", "right"


class Stack(NamedTuple):
    """Parameters that share a group, a tensor layout, a dtype and a placement on devices.

    Either all of them have a gradient, or none has.
    """

    params: list[Tensor]
    tensor_layout: TensorLayout
    layout: Layout
    group: Group
    mesh: sharding.Mesh

    @property
    def num_matrices(self) -> int:
        """How many matrices it has."""
        return len(self.params) * self.tensor_layout.stack_shape[0]

    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        """The arrays of one parameter's state, beside its progress."""
        shape, count = self.tensor_layout.shape, self.tensor_layout.stack_shape[0]
        shapes = {"momentum": shape}
        if self.params[0].dtype.itemsize < 4:
            shapes["remainder"] = shape
        if not self.layout.is_rotated:
            return shapes | {"squares": shape}
        for side, size, block in zip(SIDES, self.layout.sizes, self.layout.blocks, strict=True):
            shapes[f"{side}_values"] = (count * size,)
            if block > 1:
                shapes[f"{side}_basis"] = count * size, block
        return shapes

    def new_state(self) -> State:
        """One parameter's state before its first step."""
        options: dict[str, Any] = {"dtype": torch.float32, "device": self.params[0].device}
        state = {
            x: torch.zeros(self.tensor_layout.stack_shape[0], **options) for x in Progress._fields
        }
        for name, shape in self.state_shapes().items():
            array = torch.zeros(shape, **options)
            if name.endswith("basis"):
                array.view(-1, shape[1], shape[1]).diagonal(0, 1, 2).fill_(1)
            state[name] = sharding.spread(array, self.mesh)
        return state

    def as_matrices(self, tensors: Tensor) -> Tensor:
        """A batch of tensors in the parameters' shape, as matrices in float32. It may be a view."""
        in_order = tensors.permute(0, *(1 + axis for axis in self.tensor_layout.axis_order))
        return in_order.reshape(-1, self.layout.rows, self.layout.columns).float()

    def as_tensors(self, matrices: Tensor) -> Tensor:
        """Undoes `as_matrices`."""
        order = self.tensor_layout.axis_order
        in_order = matrices.reshape(-1, *(self.tensor_layout.shape[axis] for axis in order))
        return in_order.permute(0, *(1 + order.index(axis) for axis in range(len(order))))

    def read_moments(self, arrays: Mapping[str, Tensor]) -> Moments:
        """The second moments, from batches of the state's arrays."""
        if not self.layout.is_rotated:
            return self.as_matrices(arrays["squares"])

        def read_side(side: str, size: int, block: int) -> Side:
            basis = arrays.get(f"{side}_basis")
            basis = None if basis is None else basis.reshape(-1, size // block, block, block)
            return Side(basis, arrays[f"{side}_values"].reshape(-1, size))

        left, right = map(read_side, SIDES, self.layout.sizes, self.layout.blocks)
        return left, right

    def write_moments(self, moments: Moments) -> dict[str, Tensor]:
        """Undoes `read_moments`."""
        if not isinstance(moments, tuple):
            return {"squares": self.as_tensors(moments)}
        shapes = self.state_shapes()
        return {
            f"{name}_{part}": array.reshape(-1, *shapes[f"{name}_{part}"])
            for name, side in zip(SIDES, moments, strict=True)
            for part, array in side._asdict().items()
            if array is not None
        }

    def settings(self) -> np.ndarray:
        """The `rule.Settings` of each matrix."""
        group = self.group
        decays = "c" in self.tensor_layout.letters or group["decay_vectors"]
        fine_tune = -1 if group["fine_tune"] is None else group["fine_tune"]
        row = [float(group["step_scale"]), float(group["weight_decay"]) * decays, fine_tune]
        return np.tile(row, (self.num_matrices, 1))


def stack_of(p: Tensor, tensor_layout: TensorLayout, group: Group, mesh: sharding.Mesh) -> Stack:
    """A stack of one. A sharded parameter has its own mesh."""
    layout = choose_layout(tensor_layout, group["max_side"])
    return Stack([p], tensor_layout, layout, group, getattr(p, "device_mesh", mesh))


def plan_stacks(
    params: Iterable[tuple[Tensor, Group]],
    tensor_layouts: Mapping[Tensor, TensorLayout],
    mesh: sharding.Mesh,
) -> Sequence[Stack]:
    """Sorts these parameters into stacks. On a mesh, the limit on their size is for each rank."""
    groups = dict(params)

    def kind(p: Tensor) -> Hashable:
        tensor_layout = tensor_layouts[p]._replace(reason="", is_guess=False)
        place = p.device, getattr(p, "device_mesh", None), getattr(p, "placements", None)
        return id(groups[p]), tensor_layout, p.dtype, place, p.grad is None

    def capacity(p: Tensor) -> int:
        on_cpu = p.device.type == "cpu"
        largest = constants.LARGEST_STACK if on_cpu else constants.LARGEST_STACK_ON_ACCELERATOR
        its_mesh = getattr(p, "device_mesh", mesh)
        ranks = 1 if its_mesh is None else its_mesh.size()
        return ranks * max(largest // p.numel(), 1)

    stacks = [
        stack_of(alike[0], tensor_layouts[alike[0]], groups[alike[0]], mesh)._replace(params=alike)
        for alike in group_alike(((p, kind(p)) for p in groups), capacity)
    ]
    # In a fixed order, sums over the model round alike even if a wrapper reorders the parameters.
    return sorted(
        stacks, key=lambda stack: (stack.tensor_layout.shape, stack.tensor_layout.letters)
    )
