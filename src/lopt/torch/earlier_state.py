"""Carries a `state_dict` of the first format, which was v2's, over to the present rule."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lopt._pretrained import constants, rate_schedule
from lopt._pretrained.bases import change_bases
from lopt._pretrained.moments import PROGRESS_SIZE, Progress, Side
from lopt.torch.operations import backend_on
from lopt.torch.stacks import Stack, State


def migrate_schedule(old: dict[str, Any]) -> rate_schedule.RateSchedule:
    """The schedule at the same step of a run of the same length. The rate warms up again."""
    schedule = rate_schedule.start(np)
    if old["end"] is not None:
        schedule = rate_schedule.with_length(np, schedule, old["end"])
    return schedule._replace(step=np.int32(old["step"]))


def migrate_state(stack: Stack, old: State, letters: str) -> State:
    """The state of a stack of one, with its momentum and second moments in the new bases.

    `letters` are those by which v2 read the parameter.
    """
    [p] = stack.params
    layout, group = stack.layout, stack.group
    old = {name: x.to(p.device).float() for name, x in old.items()}
    if letters != stack.tensor_layout.letters:
        old_stack = stack._replace(tensor_layout=stack.tensor_layout._replace(letters=letters))
        old = _change_letters(old, old_stack, stack)
    # v2's moments were in units of the largest gradient, and these are in those of a recent one.
    unit = old["recent"].clamp(min=1e-30)[:, None, None]
    left, right = old.get("left basis"), old.get("right basis")
    mean = old["mean"] if left is None else left @ old["mean"]
    mean = (mean if right is None else mean @ right.mT) / unit.sqrt()

    def covariance_blocks(side: str, block: int) -> Tensor:
        """The diagonal blocks of one side's covariance, as `(count, blocks, block, block)`."""
        basis = old.get(f"{side} basis")
        if basis is not None:
            whole = (basis @ old[side] @ basis.mT).unflatten(2, (-1, block))
            return whole.unflatten(1, (-1, block)).diagonal(0, 1, 3).permute(0, 3, 1, 2)
        other_axis = 2 if side == "left" else 1
        values = old[side] if side in old else old["squares"].mean(other_axis)
        return values.unflatten(1, (-1, block)).diag_embed()

    def make_side(side: str, block: int) -> Side:
        values, basis = torch.linalg.eigh(covariance_blocks(side, block) / unit[..., None])
        return Side(basis.flip(3) if block > 1 else None, values.abs().flip(2).flatten(1))

    backend = backend_on(p.device)
    if layout.is_rotated:
        moments = make_side("left", layout.blocks[0]), make_side("right", layout.blocks[1])
        mean = change_bases(backend, mean, moments[0].basis, moments[1].basis)
    elif "squares" in old:
        moments = old["squares"] / unit
    else:
        rows, columns = (covariance_blocks(side, 1).flatten(1) for side in ("left", "right"))
        moments = rows[:, :, None] * columns[:, None] / (rows.mean(1)[:, None, None] + 1e-30) / unit

    # A model that has grown since its start must not be taken for one that started large.
    rms = stack.as_matrices(p.detach()[None]).square().mean((1, 2)).sqrt() + 1e-18
    usual = constants.USUAL_SIZES[0] / (layout.rows * layout.columns) ** 0.25
    progress = Progress(*torch.zeros(PROGRESS_SIZE, len(mean), device=p.device))._replace(
        num_used=old["num_used"],
        size=old["peak"] * old["recent"].sqrt(),
        noise=torch.full_like(rms, 0.15),
        first_rms=rms if group["fine_tune"] else rms.clamp(max=usual),
        trained=torch.full_like(rms, bool(group["fine_tune"])),
    )
    arrays = {"momentum": stack.as_tensors(mean)} | stack.write_moments(moments)
    return progress._asdict() | {name: x[0].contiguous() for name, x in arrays.items()}


def _change_letters(old: State, old_stack: Stack, new_stack: Stack) -> State:
    """v2's state for a tensor that is now read by other letters. Each entry keeps its moments."""
    left, right = old.get("left basis"), old.get("right basis")
    mean = old["mean"]
    if left is not None:
        mean = left @ mean
    if right is not None:
        mean = mean @ right.mT

    def variances(side: str, basis: Tensor | None) -> Tensor:
        """The diagonal of one side's covariance, in the parameter's own coordinates."""
        return old[side] if basis is None else (basis @ old[side] * basis).sum(2)

    if "left" in old:
        rows, columns = variances("left", left), variances("right", right)
        squares = rows[:, :, None] * columns[:, None] / (rows.mean(1)[:, None, None] + 1e-30)
    else:
        squares = old["squares"]

    # Each old matrix had units of its own. The new ones all take the largest of those.
    peak = old["peak"].max()
    scale = (old["peak"] / (peak + 1e-37))[:, None, None]
    mean = new_stack.as_matrices(old_stack.as_tensors(scale * mean))
    squares = new_stack.as_matrices(old_stack.as_tensors(scale**2 * squares))
    return {
        "mean": mean,
        "squares": squares,
        "recent": squares.mean((1, 2)),
        "peak": peak.repeat(new_stack.num_matrices),
        "num_used": old["num_used"].max().repeat(new_stack.num_matrices),
    }
