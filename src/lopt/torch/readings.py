"""Reads a PyTorch parameter as a stack of matrices, by the letters of `lopt.features.axes`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lopt._internal.paths import match_path
from lopt.optimizers.auto_soap.layout import Layout, choose_layout


def read(p: Tensor, name: str, holder: Any, axes: Mapping[str, str]) -> tuple[str, bool]:
    """A letter for each axis, and whether the parameter is an embedding."""
    if not isinstance(p, Tensor):
        raise TypeError(f"`params` must hold tensors, got a {type(p).__name__}.")
    if p.is_complex() or hasattr(p, "device_mesh") or nn.parameter.is_lazy(p):
        raise ValueError(
            "Pretrained takes no complex parameters, DTensors, or unbuilt lazy layers."
        )
    *_, layer, own = "", *name.lower().split(".")
    kind = layer if holder is None else type(holder).__name__.lower()
    tables = r"(^|_)emb(ed)?(_tokens|_positions|_in)?$|embedding(s|bag)?$|^w[tp]e$|^shared$"
    is_table = isinstance(holder, nn.Embedding) or (own == "weight" and re.search(tables, kind))
    if own == "bias" or re.search(r"norm(\d+d?)?$|^ln(_|\d|$)", kind):
        letters = "r" * p.ndim
    else:
        letters = "rcccc"[: p.ndim] if "conv" in kind and p.ndim < 6 else _guess_letters(p.shape)
    if (pattern := match_path(name, axes)) is not None:
        letters = axes[pattern]
    if not re.fullmatch(f"[src]{{{p.ndim}}}", letters):
        raise ValueError(f"`axes` must give {name} {p.ndim} of the letters s, r and c.")
    return letters, bool(is_table) and p.ndim == 2


def _guess_letters(shape: tuple[int, ...]) -> str:
    """A first axis that is short stacks layers, unless the tensor looks like a kernel."""
    is_kernel = len(shape) > 3 and len(set(shape[2:])) == 1 and shape[2] <= max(shape[:2])
    if len(shape) > 2 and not is_kernel and shape[0] <= min(shape[1], shape[-1]):
        return "s" + _guess_letters(shape[1:])
    return "r".ljust(len(shape), "c")[: len(shape)]


def layout_of(p: Tensor, reading: Sequence[Any], max_side: int) -> Layout:
    """What the rule keeps for each of the parameter's matrices."""
    letters, is_table = reading
    return choose_layout(p.shape, letters, is_table, not is_table, max_side)


def in_order(tensor: Tensor, letters: str) -> Tensor:
    """A view with the stacking axes first, then the rows', the columns', and any further ones."""
    order = sorted(range(len(letters)), key=lambda axis: "src".index(letters[axis]))
    return tensor.permute([*order, *range(len(letters), tensor.ndim)])


def join(tensors: Sequence[Tensor], letters: str, *shape: int) -> Tensor:
    """The tensors' matrices in one float32 stack, each in `shape`. It may be a view."""
    parts = [in_order(tensor, letters).reshape(-1, *shape).float() for tensor in tensors]
    return parts[0] if len(parts) == 1 else torch.cat(parts)
