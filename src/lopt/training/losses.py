"""Figures that sum up the training losses of several seeds."""

import numpy as np
from jaxtyping import Bool, Float


def final_loss(loss: Float[np.ndarray, "seeds steps"]) -> Float[np.ndarray, " seeds"]:
    """The mean over the final tenth of each run, since one batch's loss is noisy."""
    return loss[:, -max(1, loss.shape[1] // 10) :].mean(axis=1)


def diverged(loss: Float[np.ndarray, "seeds steps"]) -> Bool[np.ndarray, " seeds"]:
    """Whether a run's loss was ever not finite, or ended over ten times as high as runs start.

    The start is the greatest first loss in size, since one seed's may be near zero or below it.
    """
    finite = np.isfinite(loss)
    loss = np.where(finite, loss, 0)
    start = np.abs(loss[:, 0]).max()
    return ~finite.all(axis=1) | ((start > 0) & (final_loss(loss) > 10 * start))


def final_loss_so_far(loss: Float[np.ndarray, " steps"]) -> Float[np.ndarray, " steps"]:
    """What `final_loss` would be if the run had stopped after 1, 2, 3... steps."""
    ends = np.arange(1, len(loss) + 1)
    widths = np.maximum(1, ends // 10)
    # Summed from the end, or a large early loss would round away a tiny late one.
    remaining = np.append(np.cumsum(loss[::-1])[::-1], 0)
    return (remaining[ends - widths] - remaining[ends]) / widths
