"""Carries a `state_dict` of the first format, which was v2's, over to the present rule."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lopt._pretrained import rate_schedule
from lopt._pretrained.bases import change_bases
from lopt._pretrained.control import USUAL_SIZES
from lopt._pretrained.moments import PROGRESS_SIZE, Progress, Side
from lopt.torch.operations import backend_on
from lopt.torch.stacks import SIDES, Stack, State


def migrate_timetable(old: dict[str, Any]) -> rate_schedule.Timetable:
    """The timetable at the same step of a run of the same length. The rate warms up again."""
    plan = rate_schedule.start(np)
    if old["end"] is not None:
        plan = rate_schedule.with_length(np, plan, old["end"])
    return plan._replace(step=np.int32(old["step"]))


def migrate_state(stack: Stack, old: State, letters: str) -> State:
    """The state of a stack of one, with its momentum and second moments in the new bases.

    `letters` are those by which v2 read the parameter.
    """
    [p], layout, group = stack.params, stack.layout, stack.group
    old = {name: x.to(p.device).float() for name, x in old.items()}
    if letters != stack.reading.letters:
        was = stack._replace(reading=stack.reading._replace(letters=letters))
        old = _read_anew(old, was, stack)
    # v2's moments were in units of the largest gradient, and these are in those of a recent one.
    unit = old["recent"].clamp(min=1e-30)[:, None, None]
    left, right = (old.get(f"{side} basis") for side in ("left", "right"))
    mean = old["mean"] if left is None else left @ old["mean"]
    mean = (mean if right is None else mean @ right.mT) / unit.sqrt()

    def covariance_blocks(side: str, block: int) -> Tensor:
        basis = old.get(f"{side} basis")
        if basis is not None:
            whole = (basis @ old[side] @ basis.mT).unflatten(2, (-1, block))
            return whole.unflatten(1, (-1, block)).diagonal(0, 1, 3).permute(0, 3, 1, 2)
        values = old[side] if side in old else old["squares"].mean(2 if side == "left" else 1)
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
    usual = USUAL_SIZES[0] / (layout.rows * layout.columns) ** 0.25
    progress = Progress(*torch.zeros(PROGRESS_SIZE, len(mean), device=p.device))._replace(
        num_used=old["num_used"],
        size=old["peak"] * old["recent"].sqrt(),
        noise=torch.full_like(rms, 0.15),
        first_rms=rms if group["fine_tune"] else rms.clamp(max=usual),
        trained=torch.full_like(rms, bool(group["fine_tune"])),
    )
    arrays = {"momentum": stack.as_tensors(mean)} | stack.write_moments(moments)
    return progress._asdict() | {name: x[0].contiguous() for name, x in arrays.items()}


def _read_anew(old: State, was: Stack, now: Stack) -> State:
    """v2's state for a tensor that is now read by other letters. Each entry keeps its moments."""
    mean, variances = old["mean"], []
    if (left := old.get("left basis")) is not None:
        mean = left @ mean
    if (right := old.get("right basis")) is not None:
        mean = mean @ right.mT
    for side, basis in zip(SIDES, (left, right), strict=True) if "left" in old else ():
        variances.append(old[side] if basis is None else (basis @ old[side] * basis).sum(2))
    if variances:
        rows, columns = variances
        squares = rows[:, :, None] * columns[:, None] / (rows.mean(1)[:, None, None] + 1e-30)
    else:
        squares = old["squares"]
    peak = old["peak"].max()
    scale, count = (old["peak"] / (peak + 1e-37))[:, None, None], now.num_matrices
    mean, squares = (now.as_matrices(was.as_tensors(x)) for x in (scale * mean, scale**2 * squares))
    whole = {"peak": peak, "num_used": old["num_used"].max()}
    each = {"mean": mean, "squares": squares, "recent": squares.mean((1, 2))}
    return each | {name: x.repeat(count) for name, x in whole.items()}
