"""Settings that several estimators have."""

import math
from collections.abc import Callable
from typing import Any

import jax

from lopt.checks import check_positive

Remat = bool | Callable[[Callable[..., Any]], Callable[..., Any]]


def rematerialise(step: Callable[..., Any], remat: Remat) -> Callable[..., Any]:
    """Wraps the body of a scan as `remat` says."""
    if callable(remat):
        return remat(step)
    return jax.checkpoint(step, prevent_cse=False) if remat else step  # pyright: ignore[reportPrivateImportUsage]


def check_remat(remat: object) -> None:
    """Refuses a senseless `remat`."""
    if not (isinstance(remat, bool) or callable(remat)):
        raise ValueError(
            f"`remat` must be a flag, or a wrapper like jax.checkpoint, got {remat!r}."
        )


def check_noise(sigma: float, divergence_loss: float | None) -> None:
    """Refuses senseless settings of the ES family."""
    check_positive("sigma", sigma)
    if divergence_loss is not None and not math.isfinite(divergence_loss):
        raise ValueError(f"`divergence_loss` must be finite or None, got {divergence_loss!r}.")
