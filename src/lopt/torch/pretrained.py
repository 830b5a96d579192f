"""The pretrained optimizer as a `torch.optim.Optimizer`: its settings, groups and saved state."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lopt._internal.checks import check_count, check_positive
from lopt._internal.paths import match_paths
from lopt._pretrained import rate_schedule
from lopt._pretrained.moments import PROGRESS_SIZE, summarise
from lopt._pretrained.rule import Totals, check_settings
from lopt._pretrained.shipped import NEWEST, shipped_optimizers
from lopt.features.tensor_layout import check_axes
from lopt.torch import stored
from lopt.torch.base import Group, Optimizer, find_layouts
from lopt.torch.operations import full_precision
from lopt.torch.stacks import Stack, plan_stacks, stack_of
from lopt.torch.step import looks_trained, take_step


class Pretrained(Optimizer):
    """`lopt.pretrained()` as a PyTorch optimizer. It has no rate to tune, and needs no scheduler.

    Closures, hooks, `add_param_group` and `GradScaler` work as with any optimizer. A parameter
    whose gradient is `None` does not move, a sparse gradient is made dense, and complex parameters
    are refused. `load_state_dict` matches parameters by name where both sides have names, and
    `weights_only=True` reads a saved state.

    The state is in float32, with the remainder of rounding for half-precision parameters. The
    optimizer's own products ignore autocast and TF32, and under `torch.compile` its step runs
    uncompiled. On an accelerator, parameters of one shape are updated together.

    When the state is sharded, each matrix is gathered on one rank, which computes its step. So a
    rank needs room for the largest parameter about eight times over, in float32. Prefer
    `process_group` to `ZeroRedundancyOptimizer`, under which each rank judges the model by its own
    part alone.

    It runs the same rule as the JAX version, and the tests hold the two within 1e-4 of each other
    over 30 steps. If a gradient has low rank, its eigenvectors are not unique, and their steps may
    differ.

    **Arguments:**

    - `params`: A module, its parameters with names or without, or groups of those. A group may set
        `axes`, `weight_decay`, `fine_tune`, `step_scale`, `max_side` and `refresh_every`.
    - `num_steps`: The length of the run. With `None` the run is open-ended until `cool_down` is
        called, or as long as a loaded state says. Like any setting that you give, it holds even if
        a state is loaded, so a larger one extends the run.
    - `weights`: The file of an `AutoSoap` that was meta-trained further. By default, the pretrained
        one's. Its own settings hold unless you give others.
    - `axes`: Maps patterns of names to a letter for each axis, as for `lopt.AutoSoap`.
    - `weight_decay`: Decoupled, as in AdamW. It spares vectors, unless their group sets it.
    - `fine_tune`, `step_scale`, `max_side`, `refresh_every`: As for `lopt.AutoSoap`.
    - `process_group`: Under `DistributedDataParallel`, the ranks among which to divide the work
        and the state. Save that state with `torch.distributed.checkpoint`. FSDP2 needs no group.
    - `lr`: Is not read. It is here for code that gives one to every optimizer.
    """

    def __init__(
        self,
        params: Any,
        num_steps: int | None = None,
        *,
        weights: str | Path | None = None,
        axes: Mapping[str, str] | None = None,
        weight_decay: float | int | None = None,
        fine_tune: bool | None = None,
        step_scale: float | int | None = None,
        max_side: int | None = None,
        refresh_every: int | None = None,
        process_group: Any = None,
        lr: float | int | Tensor = 1.0,
    ):
        settings = {
            "axes": None if axes is None else dict(check_axes(axes)),
            "weight_decay": weight_decay,
            "fine_tune": fine_tune,
            "step_scale": step_scale,
            "max_side": max_side,
            "refresh_every": refresh_every,
        }
        file = Path(weights or shipped_optimizers()[NEWEST]).expanduser()
        table, defaults = stored.read_optimizer(file, **settings)
        # The names of the settings that the user gave: for all groups, and then for each.
        given = settings | {"weights": weights}
        self._given = [{name for name, value in given.items() if value is not None}]
        super().__init__(params, num_steps, defaults | {"lr": lr})
        named = self._named_parameters()
        names = [name for name, _, _ in named]
        origin = f"The `axes` in {weights}" if axes is None else "`axes`"
        match_paths(names, defaults["axes"], lambda x: f"{origin} names {x!r}, not in {names}.")
        self._mesh = None
        if process_group is not None:
            meshes = torch.distributed.device_mesh.DeviceMesh
            self._mesh = meshes.from_group(process_group, named[0][1].device.type)

        # What belongs to the whole run is kept with the first group, so that it is saved.
        totals = {x: torch.zeros((), dtype=torch.float32, device="cpu") for x in Totals._fields}
        first = self.param_groups[0]
        first |= {"weights": table.tolist(), "totals": totals, "format": stored.FORMAT}
        self._schedule = rate_schedule.start(np)
        self._apply_num_steps()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_given": self._given, "_mesh": self._mesh}

    def add_param_group(self, param_group: Group) -> None:
        """Adds parameters, which warm up by themselves and then follow the run's decay."""
        group = {"decay_vectors": "weight_decay" in param_group} | self.defaults | param_group
        check_positive("weight_decay", float(group["weight_decay"]), or_zero=True)
        check_settings(group["fine_tune"], group["max_side"], group["refresh_every"])
        # NumPy's numbers would make the saved state unsafe to load.
        group |= {name: x.item() for name, x in group.items() if isinstance(x, np.generic)}
        super().add_param_group(group | {"axes": dict(check_axes(group["axes"]))})
        self._given.append(param_group.keys() & (self.defaults.keys() - {"lr", "betas"}))

    def cool_down(self, steps_left: int) -> None:
        """Ends the run after so many more steps, with a linear decay."""
        check_count("steps_left", steps_left)
        self._schedule = rate_schedule.ending_in(np, self._schedule, steps_left)

    def metrics(self) -> dict[str, float]:
        """The rates of the last step, and the steps that were skipped, as `lopt.AutoSoap` gives."""
        totals = Totals(**self.param_groups[0]["totals"])
        return {name: x.item() for name, x in totals.metrics().items()}

    def summary(self) -> str:
        """A table of how each trained parameter is read and why, and of the size of its state."""
        tensor_layouts = self._current_layouts()
        rows = []
        for index, (name, p, group) in enumerate(self._named_parameters()):
            if p.requires_grad and p.numel():
                stack = stack_of(p, tensor_layouts[p], group, self._mesh)
                size = PROGRESS_SIZE * stack.num_matrices
                size += sum(torch.Size(shape).numel() for shape in stack.state_shapes().values())
                rows.append((name or f"[{index}]", stack.tensor_layout, stack.layout, size))
        return summarise(rows)

    @torch.compiler.disable  # Its operations are batched already, and change from step to step.
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Makes one update. A parameter with no gradient stays as it is."""
        loss = self._begin_step(closure)
        first = self.param_groups[0]
        if "timetable" not in first:
            raise ValueError("The first of `param_groups` held the run's progress, and is gone.")
        active = [
            (p, group)
            for _, p, group in self._named_parameters()
            if p.numel() and (p.grad is not None or self.state.get(p))
        ]
        now, schedule = rate_schedule.advance(np, self._schedule)
        stacks = plan_stacks(active, self._current_layouts(), self._mesh)
        if stacks:
            with full_precision(stacks[0].params[0].device):
                has_new = self._prepare_states(stacks)
                totals = Totals(**first["totals"])
                totals = take_step(stacks, self.state, first["weights"], totals, now, has_new)
            first["totals"] = totals._asdict()
        self._schedule = schedule
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a state, by name if both sides have names. It stays in float32."""
        states, tensor_layouts = {}, {}

        def take_states(_: Any, final: dict[str, Any]) -> dict[str, Any]:
            for_all_groups, *for_each_group = self._given
            given = [for_all_groups | own for own in for_each_group]
            groups = stored.merge_groups(final["param_groups"], self.param_groups, given)
            tensor_layouts.update(find_layouts(groups))  # The state may have brought its `axes`.
            states.update(stored.read_states(final, groups, tensor_layouts, self._mesh))
            groups = [x | {"params": list(range(len(x["params"])))} for x in groups]
            return {"state": {}, "param_groups": groups}  # PyTorch would cast the states.

        def put_states(_: Any) -> None:
            self.state.update(states)
            self._tensor_layouts = tensor_layouts
            self._apply_num_steps()

        # These run just before and just after the loading itself, so the user's hooks enclose them.
        with (
            self.register_load_state_dict_pre_hook(take_states),
            self.register_load_state_dict_post_hook(put_states, prepend=True),
        ):
            super().load_state_dict(state_dict)

    @property
    def _schedule(self) -> rate_schedule.RateSchedule:
        """The rate's schedule. It is kept as plain numbers in the first group, to be saved."""
        saved = self.param_groups[0]["timetable"]
        like = rate_schedule.start(np)._asdict()
        return rate_schedule.RateSchedule(**{x: np.asarray(saved[x], like[x].dtype) for x in like})

    @_schedule.setter
    def _schedule(self, schedule: rate_schedule.RateSchedule) -> None:
        self.param_groups[0]["timetable"] = stored.as_numbers(schedule)

    def _prepare_states(self, stacks: Sequence[Stack]) -> bool:
        """Checks the states, makes those that are missing, and says whether any were."""
        # Vectors cannot show by themselves that they are trained, but frozen matrices can.
        is_first_step = not any(self.state.values())
        starts_with_vectors = is_first_step and all(min(x.layout.sizes) == 1 for x in stacks)
        if starts_with_vectors and looks_trained(p for _, p, _ in self._named_parameters()):
            for group in self.param_groups:
                group["fine_tune"] = group["fine_tune"] is not False
        has_new = any(not self.state.get(p) for stack in stacks for p in stack.params)
        for stack in stacks:
            for p in stack.params:
                self.state[p] = stored.fit_state(self.state.get(p) or stack.new_state(), stack)
        return has_new

    def _apply_num_steps(self) -> None:
        """Makes the schedule follow the `num_steps` that the user gave, whatever was loaded."""
        if self.num_steps is not None:
            self._schedule = rate_schedule.with_length(np, self._schedule, self.num_steps)
