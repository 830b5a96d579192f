"""The pretrained optimizer as a `torch.optim.Optimizer`: its settings, groups and saved state."""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lopt._internal.checks import check_count, check_positive
from lopt._internal.paths import match_paths
from lopt.optimizers.auto_soap import timetable
from lopt.optimizers.auto_soap.rule import Totals, check_settings
from lopt.storage.shipped import NEWEST, shipped_optimizers
from lopt.torch import stacks, stored
from lopt.torch.readings import read

_FORMAT = 2


class Pretrained(torch.optim.Optimizer):
    """`lopt.pretrained()` as a PyTorch optimizer. It has no rate to tune, and needs no scheduler.

    **Arguments:**

    - `params`: A module, which is best, since its embeddings and norms are then known; or named
        parameters, parameters, or groups of either. A group may set any of the arguments below but
        `num_steps` and `weights`.
    - `num_steps`: The length of the run. It holds even if a state is loaded, so a larger one
        extends the run. With `None` the run is open-ended until `cool_down` is called, or as long
        as a loaded state says.
    - `weights`: The file of an `AutoSoap` that was meta-trained further. By default, the pretrained
        one's. Its own settings hold unless you give others.
    - `axes`: Maps patterns of names to a letter for each axis, as for `lopt.AutoSoap`.
    - `weight_decay`: Decoupled, as in AdamW. It spares vectors, unless their group sets it.
    - `fine_tune`, `step_scale`, `max_side`, `refresh_every`: As for `lopt.AutoSoap`.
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
    ):
        plan = timetable.start(np)
        if num_steps is not None:
            check_count("num_steps", num_steps)
            plan = timetable.with_length(np, plan, num_steps)
        table, defaults = stored.read_optimizer(
            Path(weights or shipped_optimizers()[NEWEST]).expanduser(),
            axes=None if axes is None else dict(axes),
            weight_decay=weight_decay,
            fine_tune=fine_tune,
            step_scale=step_scale,
            max_side=max_side,
            refresh_every=refresh_every,
        )
        self._holders = {}
        if isinstance(params, nn.Module):
            # An embedding that is tied to a head is still an embedding, so those come last.
            modules = sorted(params.modules(), key=lambda x: isinstance(x, nn.Embedding))
            self._holders = {p: module for module in modules for p in module.parameters(False)}
            params = params.named_parameters()
        # Schedulers and trainers expect an `lr`. It is never read.
        super().__init__(params, defaults | {"lr": 1.0})
        del self._holders
        self.defaults["num_steps"] = None if num_steps is None else int(num_steps)
        names = [name for group in self.param_groups for name in group["param_names"]]
        origin = f"The `axes` in {weights}" if axes is None else "`axes`"
        match_paths(names, defaults["axes"], lambda x: f"{origin} names {x!r}, not in {names}.")
        # What belongs to the whole run is kept with the first group, so that it is saved.
        totals = torch.zeros(len(Totals._fields), dtype=torch.float32, device="cpu")
        self.param_groups[0] |= {"weights": table.tolist(), "totals": totals, "format": _FORMAT}
        self._timetable = plan

    @property
    def _timetable(self) -> timetable.Timetable:
        saved, like = self.param_groups[0]["timetable"], timetable.start(np)._asdict()
        return timetable.Timetable(**{x: np.asarray(saved[x], like[x].dtype) for x in like})

    @_timetable.setter
    def _timetable(self, plan: timetable.Timetable) -> None:
        # NumPy's numbers would make the saved state unsafe to load.
        self.param_groups[0]["timetable"] = {name: x.item() for name, x in plan._asdict().items()}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters, which warm up by themselves and then follow the run's decay."""
        for name in param_group.keys() & {"num_steps", "weights"}:
            raise ValueError(f"`{name}` belongs to the whole optimizer, so a group cannot set it.")
        group: dict[str, Any] = self.defaults | param_group
        group.setdefault("decay_vectors", "weight_decay" in param_group)
        for name in "step_scale", "weight_decay":
            check_positive(name, float(group[name]), or_zero=True)
            group[name] = group[name] if isinstance(group[name], Tensor) else float(group[name])
        check_settings(group["fine_tune"], group["max_side"], group["refresh_every"])
        given = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        # PyTorch wants names in all groups or in none, so a parameter without one gets "".
        named = [x if isinstance(x, tuple) else ("", x) for x in given]
        holders = getattr(self, "_holders", {})
        group["readings"] = [read(p, name, holders.get(p), group["axes"]) for name, p in named]
        if not isinstance(given, set):  # PyTorch refuses one, since it has no order.
            group |= {"params": named, "param_names": [name for name, _ in named]}
        super().add_param_group(group)

    def cool_down(self, steps_left: int) -> None:
        """Ends the run after so many more steps, with a linear decay."""
        check_count("steps_left", steps_left)
        self._timetable = timetable.ending_in(np, self._timetable, steps_left)

    def metrics(self) -> dict[str, float]:
        """The rates of the last step, and the steps that were skipped, as `lopt.AutoSoap` gives."""
        return Totals(*self.param_groups[0]["totals"].tolist()).metrics()

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Makes one update. A parameter with no gradient stays as it is."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        first = self.param_groups[0]
        if "timetable" not in first or any(
            len(group["params"]) != len(group.get("readings", ())) for group in self.param_groups
        ):
            raise ValueError("`param_groups` was edited. Add parameters with `add_param_group`.")
        self._say_if_a_rate_was_set()
        now, plan = timetable.advance(np, self._timetable)
        if planned := stacks.plan_stacks(self.param_groups, self.state):
            if not any(self.state.values()):
                stacks.look_at_frozen_matrices(self.param_groups, planned)
            for stack in planned:
                for p in stack.params:
                    self.state[p] = self.state[p] or stack.new_state(p)
                    if self.state[p]["records"].shape != (*p.shape, stack.layout.copies):
                        raise ValueError("The state that was loaded is for other shapes.")
            with torch.autocast(planned[0].params[0].device.type, enabled=False):
                totals = stacks.step(planned, self.state, first["weights"], first["totals"], now)
            first["totals"] = totals
        self._timetable = plan
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a state, by name if both sides have the same names. It stays in float32."""
        if state_dict["param_groups"][0].get("format") not in (1, _FORMAT):
            raise ValueError("This is the state of another optimizer, or of a newer lopt's.")
        given, own_groups = [], self.param_groups

        def restore(_: Any) -> None:
            is_old = self.param_groups[0]["format"] == 1
            pairs = zip(given[0]["param_groups"], own_groups, strict=True)
            for group, (saved, own) in zip(self.param_groups, pairs, strict=True):
                places = _places_in(saved["param_names"], own["param_names"])
                for key in "param_names", "readings":
                    group[key] = [saved[key][place] for place in places]
                group |= {key: own[key] for key in own.keys() - group.keys()}
                for place, p, reading in zip(places, own["params"], group["readings"], strict=True):
                    self.state.pop(p, None)
                    if not (state := given[0]["state"].get(saved["params"][place])):
                        continue
                    state = (
                        stored.migrate_state(p.detach(), state, reading, group) if is_old else state
                    )
                    self.state[p] = {key: x.to(p.device, copy=True) for key, x in state.items()}
            if is_old:
                self._timetable = stored.migrate_timetable(self.param_groups[0]["timetable"])
                self.param_groups[0] |= {"weights": own_groups[0]["weights"], "format": _FORMAT}
            if self.defaults["num_steps"] is not None:
                length = self.defaults["num_steps"]
                self._timetable = timetable.with_length(np, self._timetable, length)

        # These run next to the loading itself, within any hooks of the user's.
        with (
            self.register_load_state_dict_pre_hook(lambda _, final: given.append(final)),
            self.register_load_state_dict_post_hook(restore, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _say_if_a_rate_was_set(self) -> None:
        rates = [group["lr"] for group in self.param_groups if group["lr"] != 1]
        if rates and not getattr(self, "_has_said", False):
            self._has_said = True
            warnings.warn(
                f"Something set `lr` to {float(rates[0]):g}. This optimizer chooses its own rates "
                "and schedule, so it trains just as it would without that. To scale a group's "
                "steps, set its `step_scale`.",
                stacklevel=2,
            )


def _places_in(saved: list[str], names: list[str]) -> list[int]:
    """Where each parameter is among the saved ones: by name, or else by position."""
    places = {name: place for place, name in enumerate(saved)}
    if len(places) == len(saved) and places.keys() == set(names):
        return [places[name] for name in names]
    return list(range(len(names)))
