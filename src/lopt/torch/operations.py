"""The rule's operations in PyTorch. None of them waits for an accelerator on an ordinary step."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lopt._pretrained import constants
from lopt._pretrained.array_library import Backend


def backend_on(device: torch.device) -> Backend:
    """PyTorch's operations, with new tensors on this device."""

    def array(values: Any) -> Tensor:
        values = np.asarray(values, np.float32)
        return _constant(values.tobytes(), device).view(values.shape)

    return Backend(
        xp=torch,
        array=array,
        identity=lambda size: torch.eye(size, dtype=torch.float32, device=device),
        einsum=torch.einsum,
        add_product=Tensor.addcmul_,
        mean_product=_mean_product,
        stop_gradient=torch.detach,
        take_along_axis=torch.take_along_dim,
        orthonormalise=lambda matrices: torch.linalg.qr(matrices).Q,
    )


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turns off autocast and TF32, whose rounding would blur small eigenvalues."""
    # From PyTorch 2.9 each backend has its own setting too. Reading the general setting raises if
    # they disagree with it, so they are set first.
    places = torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul", None)
    own = [(x, x.fp32_precision) for x in places if hasattr(x, "fp32_precision")]  # pyright: ignore[reportOptionalMemberAccess]
    for place, _ in own:
        place.fp32_precision = "ieee"  # pyright: ignore
    general = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    can_cast = torch.amp.autocast_mode.is_autocast_available(device.type)
    try:
        with torch.autocast(device.type, enabled=False) if can_cast else contextlib.nullcontext():
            yield
    finally:
        torch.set_float32_matmul_precision(general)
        for place, precision in own:
            place.fp32_precision = precision  # pyright: ignore


@functools.lru_cache(64)
def _constant(data: bytes, device: torch.device) -> Tensor:
    """A float32 tensor of these bytes. It is cached, since a copy to a device waits for it."""
    return torch.frombuffer(bytearray(data), dtype=torch.float32).to(device)


def _mean_product(first: Tensor, second: Tensor) -> Tensor:
    if len(first) > 1 or first.numel() <= constants.LARGEST_STACK // 2:
        return (first * second).mean((1, 2))
    # On a CPU a large matrix is alone in its stack, and this makes no copy of it.
    return torch.dot(first.flatten(), second.flatten())[None] / first.numel()
