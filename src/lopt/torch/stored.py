"""Reads what was stored: a saved optimizer's file, and a `state_dict`."""

import ast
import collections
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lopt._internal.records import MODULE_FORMAT, checksum, read_record
from lopt._pretrained import rate_schedule
from lopt._pretrained.moments import Progress
from lopt.features.tensor_layout import TensorLayout
from lopt.torch import earlier_state, sharding
from lopt.torch.base import Group, plain_names
from lopt.torch.stacks import Stack, State, stack_of

FORMAT = 2


def read_optimizer(path: Path, **given: Any) -> tuple[np.ndarray, dict[str, Any]]:
    """A saved `AutoSoap`'s weights, and its settings wherever none is `given`."""
    data = path.read_bytes()
    manifest = path.with_name(f"{path.name.removesuffix('.eqx')}.json")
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
        """A saved setting. The manifest has it as text, unless it was given as an array."""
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


def as_numbers(schedule: rate_schedule.RateSchedule) -> dict[str, int | float]:
    """A schedule as it is stored, in Python's numbers. NumPy's would make it unsafe to load."""
    return {name: x.item() for name, x in schedule._asdict().items()}


def merge_groups(saved: Sequence[Group], own: Sequence[Group], given: Sequence[set]) -> list[Group]:
    """The saved groups, with our parameters, any names of ours, and the settings `given`."""
    version = saved[0].get("format")
    if version not in (1, FORMAT):
        raise ValueError("This is the state of another optimizer, or of a newer lopt's.")
    if len(saved) != len(own):
        raise ValueError(f"The state has {len(saved)} groups of parameters, and not {len(own)}.")
    groups = []
    for index, (theirs, ours) in enumerate(zip(saved, own, strict=True)):
        # These keys keep our values, and all the others take the saved ones.
        kept = {"params"} | (ours.keys() & {"param_names"})
        if index < len(given):
            kept |= given[index]
        if version == 1:
            kept |= {"weights", "format"}
        groups.append(ours | {x: theirs[x] for x in theirs.keys() - kept - {"readings"}})
    if version == 1:
        groups[0]["timetable"] = as_numbers(earlier_state.migrate_schedule(groups[0]["timetable"]))
    return groups


def read_states(
    saved: dict[str, Any],
    own: Sequence[Group],
    tensor_layouts: Mapping[Tensor, TensorLayout],
    mesh: sharding.Mesh,
) -> dict[Tensor, State]:
    """A copy of each of our parameters' saved state, in the place where it is kept."""
    theirs = saved["param_groups"]
    keys = [key for group in theirs for key in group["params"]]
    params = [(p, group) for group in own for p in group["params"]]
    if len(keys) != len(params):
        raise ValueError(f"The state is of {len(keys)} parameters, and not of {len(params)}.")
    # PyTorch's distributed checkpoints have already matched the parameters, and key them by name.
    places = range(len(keys)) if isinstance(keys[0], str) else _places_by_name(theirs, own)
    # Format 1 kept each parameter's layout, letters first, under "readings".
    old_letters = [layout[0] for group in theirs for layout in group.get("readings", ())]
    states = {}
    for place, (p, group) in zip(places, params, strict=True):
        state = saved["state"].get(keys[place])
        if not state:
            continue
        stack = stack_of(p, tensor_layouts[p], group, mesh)
        if theirs[0]["format"] == 1:
            state = earlier_state.migrate_state(stack, state, old_letters[place])
        if any(map(sharding.is_another_ranks, state.values())):
            raise ValueError(
                "This state is another rank's part of a sharded one. Save and load it on every "
                "rank, with `torch.distributed.checkpoint`."
            )
        state = {name: x.to(p.device, torch.float32, copy=True) for name, x in state.items()}
        for name in state.keys() - set(Progress._fields):
            state[name] = sharding.spread(state[name], stack.mesh)
        states[p] = fit_state(state, stack)
    return states


def fit_state(state: State, stack: Stack) -> State:
    """Checks a state against its parameter, which may since have changed its precision."""
    shapes = stack.state_shapes()
    if "remainder" not in shapes:
        state.pop("remainder", None)
    elif "remainder" not in state:
        state["remainder"] = torch.zeros_like(state["momentum"])
    if shapes != {name: x.shape for name, x in state.items() if name not in Progress._fields}:
        raise ValueError(
            f"The state of a parameter of shape {stack.tensor_layout.shape} was made for another "
            "shape, or with other `axes` or another `max_side`."
        )
    return state


def _places_by_name(saved: Sequence[Group], own: Sequence[Group]) -> Sequence[int]:
    """Where each parameter is among the saved ones: by name, or else by position."""
    theirs, ours = plain_names(saved), plain_names(own)
    counts = collections.Counter(theirs)
    places = {name: place for place, name in enumerate(theirs) if name and counts[name] == 1}
    found = [places.get(name, place) for place, name in enumerate(ours)]
    if len(set(found)) < len(found):
        missing = [name for name in ours if name not in places]
        raise ValueError(f"The state is in another order, and has none for {missing}.")
    return found
