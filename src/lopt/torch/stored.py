"""Reads what was stored: a saved optimizer's file, and a `state_dict` of the first format."""

import ast
import io
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lopt._internal.records import MODULE_FORMAT, checksum, read_record
from lopt.optimizers.auto_soap import timetable
from lopt.optimizers.auto_soap.bases import change_bases
from lopt.optimizers.auto_soap.control import USUAL_SIZES
from lopt.optimizers.auto_soap.layout import PROGRESS_SIZE, Progress, Side, write_records
from lopt.torch.readings import in_order, layout_of
from lopt.torch.stacks import Stack, backend_on


def read_optimizer(path: Path, **given: Any) -> tuple[np.ndarray, dict[str, Any]]:
    """A saved `AutoSoap`'s weights, and its settings wherever none is `given`."""
    data, manifest = path.read_bytes(), path.with_name(f"{path.name.removesuffix('.eqx')}.json")
    if not manifest.exists():
        raise ValueError(f"{path} has no {manifest.name} with its settings. Use `lopt.save`.")
    types = {"class": str, "settings": dict, "leaves": list, "sha256": str}
    record = read_record(manifest, *MODULE_FORMAT, types)
    if record["sha256"] != checksum(data):
        raise ValueError(f"{path} is not the file that {manifest.name} describes, or was altered.")
    if record["class"] != "AutoSoap":
        raise ValueError(
            f"{path} holds a {record['class']}, but PyTorch can run only an AutoSoap. Leave out "
            "`weights`, or meta-train again with `--init pretrained`."
        )
    file = io.BytesIO(data)
    arrays = {leaf["path"]: np.lib.format.read_array(file) for leaf in record["leaves"]}

    def saved(name: str) -> Any:
        """A setting is kept as text, unless it was given as an array."""
        array = arrays.get(f".array_settings[{name!r}]")
        return ast.literal_eval(record["settings"][f".{name}"]) if array is None else array.item()

    settings = {name: saved(name) if value is None else value for name, value in given.items()}
    has_mask = record["settings"].get(".mask") != "None"
    if has_mask and settings["weight_decay"] and given["weight_decay"] is None:
        raise ValueError(
            f"{path} decays the weights that its `mask` chooses in a JAX model. Pass "
            "`weight_decay=0`, and set it again in the groups of parameters that are to decay."
        )
    return arrays[".weights"], settings | {"axes": dict(settings["axes"])}


def migrate_timetable(old: dict[str, Any]) -> timetable.Timetable:
    """The timetable at the same step of a run of the same length. The rate warms up again."""
    plan = timetable.start(np)
    if old["end"] is not None:
        plan = timetable.with_length(np, plan, old["end"])
    return plan._replace(step=np.int32(old["step"]))


def migrate_state(
    p: Tensor, old: dict[str, Tensor], reading: Any, group: dict[str, Any]
) -> dict[str, Tensor]:
    """One parameter's state from v2's, with its momentum and second moments in the new bases."""
    old = {name: x.to(p.device).float() for name, x in old.items()}
    layout = layout_of(p, reading, group["max_side"])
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
    rms = in_order(p, reading[0]).reshape(mean.shape).float().square().mean((1, 2)).sqrt() + 1e-18
    usual = USUAL_SIZES[0] / (layout.rows * layout.columns) ** 0.25
    progress = Progress(*torch.zeros(PROGRESS_SIZE, len(mean), device=p.device))._replace(
        num_used=old["num_used"],
        size=old["peak"] * old["recent"].sqrt(),
        noise=torch.full_like(rms, 0.15),
        first_rms=rms if group["fine_tune"] else rms.clamp(max=usual),
        trained=torch.full_like(rms, bool(group["fine_tune"])),
    )
    stack = Stack([p], reading[0], layout, group)
    state = stack.new_state(p)
    stack.store([state], mean, write_records(backend, layout, progress, moments))
    return state
