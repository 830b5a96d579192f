"""Runs the rule of `lopt.optimizers.auto_soap` on PyTorch's tensors.

Parameters of one group and shape are joined in a *stack*, and updated by batched products. A stack
is only a passing copy: each parameter's state is in `optimizer.state[p]`, and nowhere else.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lopt.optimizers.auto_soap import direction, rule, timetable, trained
from lopt.optimizers.auto_soap.arrays import Backend
from lopt.optimizers.auto_soap.layout import LARGEST_STACK, PROGRESS_SIZE, Layout, stack_shape
from lopt.torch.readings import in_order, join, layout_of

State = dict[str, Tensor]


def backend_on(device: torch.device) -> Backend:
    """PyTorch's operations, with new tensors on this device."""
    return Backend(
        xp=torch,
        array=lambda values: torch.tensor(np.asarray(values, np.float32), device=device),
        einsum=torch.einsum,
        mean_product=_mean_product,
        replace_if=lambda condition, compute, old: compute() if condition else old,
        stop_gradient=torch.detach,
        take_along_axis=torch.take_along_dim,
        orthonormalise=lambda matrices: torch.linalg.qr(matrices).Q,
    )


def _mean_product(first: Tensor, second: Tensor) -> Tensor:
    if len(first) > 1:
        return (first * second).mean((1, 2))
    # A large matrix is alone in its stack, and this makes no copy of it.
    return torch.dot(first.flatten(), second.flatten())[None] / first.numel()


class Stack(NamedTuple):
    """Parameters that share a group, a shape, a reading and a device."""

    params: list[Tensor]
    letters: str
    layout: Layout
    group: dict[str, Any]

    def new_state(self, p: Tensor) -> State:
        """The state before the first step."""
        shapes = {"momentum": p.shape, "records": (*p.shape, self.layout.copies)}
        return {name: p.new_zeros(shape, dtype=torch.float32) for name, shape in shapes.items()}

    def matrices(self, tensors: Sequence[Tensor]) -> Tensor:
        """Joins tensors that are shaped like the parameters."""
        return join(tensors, self.letters, self.layout.rows, self.layout.columns)

    def grads(self) -> Tensor:
        """Zeros stand for a missing gradient, so that the parameter rests."""
        grads = (torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in self.params)
        return self.matrices(list(grads))

    def records(self, states: Sequence[State], length: int) -> Tensor:
        """The first `length` numbers of each matrix's record."""
        size = self.layout.rows * self.layout.columns * self.layout.copies
        parts = [join([state["records"]], self.letters, size)[:, :length] for state in states]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def store(self, states: Sequence[State], momentum: Tensor, records: Tensor) -> None:
        """Writes the stack's next state into its parameters' states."""
        parts = momentum.chunk(len(states)), records.chunk(len(states))
        for state, own_momentum, own_records in zip(states, *parts, strict=True):
            view = in_order(state["momentum"], self.letters)
            view.copy_(own_momentum.reshape(view.shape))
            view = in_order(state["records"], self.letters)
            flat = view.reshape(len(own_records), -1)
            flat[:, : records.shape[1]] = own_records
            if flat.data_ptr() != view.data_ptr():
                view.copy_(flat.view(view.shape))

    def settings(self) -> np.ndarray:
        """The `rule.Settings` of each matrix."""
        group, count = self.group, stack_shape(self.params[0].shape, self.letters)[0]
        decay = group["weight_decay"] if "c" in self.letters or group["decay_vectors"] else 0
        fine_tune = -1 if group["fine_tune"] is None else group["fine_tune"]
        row = [float(group["step_scale"]), float(decay), fine_tune]
        return np.tile(row, (count * len(self.params), 1))


def plan_stacks(groups: Sequence[dict[str, Any]], states: Mapping[Tensor, State]) -> list[Stack]:
    """The stacks of the parameters that have had a gradient."""
    params = [p for group in groups for p in group["params"] if p.numel() and p.is_floating_point()]
    chosen = {p for p in params if p.grad is not None or states.get(p)}
    stacks: list[Stack] = []
    for group in groups:
        unfilled: dict[Any, Stack] = {}
        for p, reading in zip(group["params"], group["readings"], strict=True):
            if p not in chosen:
                continue
            stack = unfilled.get(key := (*reading, p.shape, p.device))
            if stack is None or (len(stack.params) + 1) * p.numel() > LARGEST_STACK:
                layout = layout_of(p, reading, group["max_side"])
                stacks.append(stack := Stack([], reading[0], layout, group))
                unfilled[key] = stack
            stack.params.append(p)
    return stacks


def look_at_frozen_matrices(groups: Sequence[dict[str, Any]], stacks: Sequence[Stack]) -> None:
    """Sets `fine_tune` if only vectors are to move, and the rest of the model is trained.

    Vectors cannot show that by themselves.
    """
    if any(min(stack.layout[:2]) > 1 for stack in stacks):
        return
    params = (p for group in groups for p in group["params"] if p.is_floating_point())
    votes = []
    for p in (p for p in params if p.ndim > 1 and p.numel()):
        evidence = trained.examine(backend_on(p.device), trained.sample(p.flatten(1)[None]).float())
        votes.append((float(evidence.rectangles > trained.CLEAR), p.numel() ** 0.5))
    if sum(vote * size for vote, size in votes) > trained.MOST * sum(size for _, size in votes):
        for group in groups:
            group["fine_tune"] = group["fine_tune"] is not False


def step(
    stacks: Sequence[Stack],
    states: Mapping[Tensor, State],
    weights: Sequence[Sequence[float]],
    totals: Tensor,
    now: timetable.Moment,
) -> Tensor:
    """Updates the parameters and their states in place, and returns the next `rule.Totals`."""
    home = stacks[0].params[0].device
    backend = backend_on(home)

    def measure(stack: Stack) -> rule.Measured:
        sizes = direction.measure(
            backend, stack.layout, stack.grads(), stack.matrices(stack.params)
        )
        progress = stack.records([states[p] for p in stack.params], PROGRESS_SIZE).to(home)
        return rule.Measured(stack.layout, direction.Sizes(*(x.to(home) for x in sizes)), progress)

    def samples() -> list[Tensor]:
        return [trained.sample(x.matrices(x.params)).to(home, copy=True) for x in stacks]

    decided, after = rule.decide(
        backend,
        backend.array(weights),
        [measure(stack) for stack in stacks],
        samples,
        rule.Settings(*backend.array(np.concatenate([x.settings() for x in stacks])).T),
        rule.Totals(*totals.to(home)),
        timetable.Moment(*backend.array(now)),
    )
    for stack, choices in zip(stacks, decided, strict=True):
        _move(stack, [states[p] for p in stack.params], *choices, int(now.step))
    return torch.stack(after)


def _move(stack: Stack, states: Sequence[State], knobs: Any, progress: Any, step: int) -> None:
    device, layout = stack.params[0].device, stack.layout
    knobs, progress = (type(x)(*(part.to(device) for part in x)) for x in (knobs, progress))
    momentum = stack.matrices([state["momentum"] for state in states])
    backend, grads = backend_on(device), stack.grads()
    old = stack.records(states, layout.record_size)
    is_due, period = direction.plan_turn(layout, step, stack.group["refresh_every"])
    with torch.autocast(device.type, enabled=False):
        arrays = grads, stack.matrices(stack.params), momentum, old
        updates, momentum, records = direction.move(backend, layout, knobs, progress, arrays)
        if layout.is_rotated and is_due:
            arrays = grads, momentum, torch.cat([records, old[:, records.shape[1] :]], 1)
            momentum, records = direction.turn(backend, layout, knobs, period, arrays)
    stack.store(states, momentum, records)
    for p, update in zip(stack.params, updates.chunk(len(states)), strict=True):
        view = in_order(p, stack.letters)
        view.add_(update.reshape(view.shape))
