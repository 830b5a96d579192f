"""What lopt's PyTorch optimizers share: how they take parameters, and that they never read `lr`."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lopt._internal.checks import check_count, check_positive
from lopt.features.tensor_layout import TensorLayout
from lopt.torch.parameter_layouts import find_owners, infer_layout

Group = dict[str, Any]


class Optimizer(torch.optim.Optimizer):
    """An optimizer that knows each parameter's `TensorLayout`, and that has its own schedule."""

    def __init__(self, params: Any, num_steps: int | None, defaults: Group):
        if num_steps is not None:
            check_count("num_steps", num_steps)
        self.num_steps = None if num_steps is None else int(num_steps)
        self.warns_of_rates = True
        self._tensor_layouts: dict[Tensor, TensorLayout] = {}
        params = params.named_parameters() if isinstance(params, nn.Module) else params
        # Schedulers and trainers expect these two. They are never read.
        super().__init__(params, {"lr": 1.0, "betas": (0.9, 0.999)} | defaults)
        self._current_layouts()

    def __getstate__(self) -> dict[str, Any]:
        own = "num_steps", "warns_of_rates", "_tensor_layouts"
        return super().__getstate__() | {name: getattr(self, name) for name in own}

    def add_param_group(self, param_group: Group) -> None:
        """Adds parameters, with names or without."""
        group = dict(param_group)
        if group.get("num_steps") == self.num_steps:  # `ZeroRedundancyOptimizer` repeats it there.
            group.pop("num_steps", None)
        for name in group.keys() & {"num_steps", "weights", "process_group"}:
            raise ValueError(f"`{name}` belongs to the whole optimizer, so a group cannot set it.")
        check_positive("step_scale", float((self.defaults | group)["step_scale"]), or_zero=True)
        params = group["params"]
        if not isinstance(params, set):  # A set has no order, so it is left for PyTorch to refuse.
            params = [params] if isinstance(params, Tensor) else list(params)
            group["params"] = params
            # PyTorch wants names in all groups or in none, so a parameter without one gets "".
            groups = [*self.param_groups, group]
            if any("param_names" in x for x in groups) or any(isinstance(p, tuple) for p in params):
                for other in groups:
                    other.setdefault("param_names", [""] * len(other["params"]))
        super().add_param_group(group)

    def _named_parameters(self) -> list[tuple[str, Tensor, Group]]:
        """Every parameter, with its name or else "", and its group."""
        return [
            (name, p, group)
            for group in self.param_groups
            for name, p in zip(_names_in(group), group["params"], strict=True)
        ]

    def _current_layouts(self) -> dict[Tensor, TensorLayout]:
        """Each parameter's layout, found again if any were added, swapped or reshaped."""
        named, known = self._named_parameters(), self._tensor_layouts
        if not all(p in known and known[p].shape == p.shape for _, p, _ in named):
            self._tensor_layouts = find_layouts(self.param_groups)
        return self._tensor_layouts

    def _begin_step(self, closure: Callable[[], Any] | None) -> Any:
        """Warns once if something has set `lr`, and returns the loss of the closure, if any."""
        rates = [group["lr"] for group in self.param_groups if group["lr"] != 1]
        # PyTorch's checkpoints make a first state by a step with no gradient, at a rate of 0.
        if self.warns_of_rates and rates and (self.state or any(rates)):
            self.warns_of_rates = False
            warnings.warn(
                f"Something set `lr` to {float(rates[0]):g}. This optimizer has its own rates and "
                "schedule, so it trains just as it would without that. To scale a group's steps, "
                "set its `step_scale`.",
                stacklevel=2,
            )
        with torch.enable_grad():
            return None if closure is None else closure()


def find_layouts(groups: Sequence[Group]) -> dict[Tensor, TensorLayout]:
    """The layout of each parameter of these groups."""
    owners = find_owners()
    return {
        p: infer_layout(p, name, owners, group.get("axes", {}))
        for group in groups
        for name, p in zip(_names_in(group), group["params"], strict=True)
    }


def _names_in(group: Group) -> list[str]:
    """The names of a group's parameters, or "" for each if they are not known."""
    names, count = group.get("param_names", ()), len(group["params"])
    return list(names) if len(names) == count else [""] * count


def plain_names(groups: Sequence[Group]) -> list[str]:
    """The parameters' names, without what DDP, `torch.compile` and checkpointing add to them."""
    wrappers = "module", "_orig_mod", "_checkpoint_wrapped_module"
    paths = (name.split(".") for group in groups for name in _names_in(group))
    return [".".join(part for part in path if part not in wrappers) for path in paths]
