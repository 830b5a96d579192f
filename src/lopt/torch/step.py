"""Runs one step of the rule of `lopt._pretrained` on PyTorch's tensors, in place."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lopt._pretrained import control, direction, rate_schedule, rule, trained
from lopt._pretrained.array_library import round_updates
from lopt._pretrained.direction import Knobs, Signals, Sizes
from lopt._pretrained.moments import PROGRESS_SIZE, Progress
from lopt.torch import sharding
from lopt.torch.operations import backend_on
from lopt.torch.sharding import Batch
from lopt.torch.stacks import Stack, State

# Each is one operation on a list of tensors, as in PyTorch's own optimizers.
_copy_each: Any = torch._foreach_copy_  # pyright: ignore[reportPrivateImportUsage]
_add_each: Any = torch._foreach_add_  # pyright: ignore[reportPrivateImportUsage]


def take_step(
    stacks: Sequence[Stack],
    states: Mapping[Tensor, State],
    weights: Sequence[Sequence[float]],
    totals: rule.Totals,
    now: rate_schedule.Moment,
    has_new_parameters: bool,
) -> rule.Totals:
    """Updates the parameters and their states, and returns the next totals.

    Every rank makes the same decisions, from the sizes that each has measured of its own matrices.
    """
    home, counts = stacks[0].params[0].device, [stack.num_matrices for stack in stacks]
    backend = backend_on(home)

    def join(found: Iterable[Tensor]) -> Tensor:
        return torch.cat([x.to(home) for x in found], 1)

    shapes = control.read_shapes(backend, [stack.layout for stack in stacks], counts)
    settings = rule.Settings(*backend.array(np.concatenate([x.settings() for x in stacks]).T))
    sizes = Sizes(*join(map(_measure, stacks)))
    kept = [states[p][name] for name in Progress._fields for stack in stacks for p in stack.params]
    past = Progress(*torch.cat([x.to(home) for x in kept]).view(PROGRESS_SIZE, -1))
    if has_new_parameters:
        evidence = trained.Evidence(*join(map(_examine, stacks)))
        past = trained.judge(backend, evidence, shapes, settings.fine_tune, past)
    moment = rate_schedule.Moment(*(sizes.square.new_full((), float(x)) for x in now))
    totals = rule.Totals(*(x.to(home) for x in totals))
    knobs, progress, totals = rule.decide(
        backend, backend.array(weights), shapes, sizes, past, settings, totals, moment
    )
    chosen = torch.stack([*knobs, *progress]).split(counts, 1)
    signals = join(map(functools.partial(_move, states, int(now.step)), stacks, chosen))
    progress = direction.watch(progress, knobs, Signals(*signals))
    _copy_each(kept, torch.cat(progress).split([len(x) for x in kept]))
    return totals


def looks_trained(params: Iterable[Tensor]) -> bool:
    """Whether the matrices among these parameters are those of a trained model."""
    votes = []
    for p in params:
        if p.ndim > 1 and p.numel() and p.is_floating_point():
            sample = trained.sample(sharding.spread(p, None).flatten(1)[None]).float()
            evidence = trained.examine(backend_on(p.device), sample)
            votes.append((float(evidence.rectangles > trained.CLEAR), p.numel() ** 0.5))
    return sum(vote * size for vote, size in votes) > trained.MOST * sum(size for _, size in votes)


def _measure(stack: Stack) -> Tensor:
    def measure(*tensors: Tensor) -> Sizes:
        backend = backend_on(tensors[0].device)
        return direction.measure(backend, stack.layout, *map(stack.as_matrices, tensors))

    tensors = _grads(stack).own, Batch(stack.params, stack.mesh).own
    return _collect(stack, measure(*tensors) if len(tensors[0]) else None, len(Sizes._fields))


def _examine(stack: Stack) -> Tensor:
    params, evidence = Batch(stack.params, stack.mesh).own, None
    if len(params):
        samples = trained.sample(stack.as_matrices(params))
        evidence = trained.examine(backend_on(params.device), samples)
    return _collect(stack, evidence, len(trained.Evidence._fields))


def _move(states: Mapping[Tensor, State], step: int, stack: Stack, chosen: Tensor) -> Tensor:
    """Moves one stack, and returns its `Signals`. `chosen` has its `Knobs`, then its `Progress`."""
    params, grads = Batch(stack.params, stack.mesh), _grads(stack)
    state = {
        name: Batch([states[p][name] for p in stack.params], stack.mesh)
        for name in stack.state_shapes()
    }
    is_due, period = direction.plan_turn(stack.layout, step, stack.group["refresh_every"])
    period = period if is_due and stack.layout.is_rotated else None
    updates, arrays, signals = grads.own, {name: x.own for name, x in state.items()}, None
    if own := sharding.own_range(len(stack.params), stack.mesh):
        chosen = chosen.unflatten(1, (len(stack.params), -1))[:, own.start : own.stop].flatten(1)
        updates, arrays, signals = _compute(stack, grads.own, params.own, arrays, chosen, period)

    pairs = []
    for name, batch in state.items():
        if period is not None or not name.endswith("basis"):
            pairs += batch.pair(arrays[name])
    _copy_each(*zip(*pairs, strict=True))
    if stack.params[0].grad is not None:
        _add_each(*zip(*params.pair(updates.to(stack.params[0].dtype)), strict=True))
    return _collect(stack, signals, len(Signals._fields))


def _compute(
    stack: Stack, grads: Tensor, params: Tensor, state: State, chosen: Tensor, period: int | None
) -> tuple[Tensor, State, Signals]:
    """The updates, next state and signals of a batch. Given a `period`, its bases turn too."""
    backend, dtype = backend_on(grads.device), params.dtype
    chosen = chosen.to(grads.device)
    knobs, progress = Knobs(*chosen[:-PROGRESS_SIZE]), Progress(*chosen[-PROGRESS_SIZE:])
    grads, params, mean = map(stack.as_matrices, (grads, params, state["momentum"]))
    updates, mean, moments, signals = direction.move(
        backend, stack.layout, knobs, (grads, params, mean, stack.read_moments(state))
    )
    if period is not None:
        progress = direction.watch(progress, knobs, signals)
        mean, moments = direction.turn(backend, knobs, progress, period, (grads, mean, moments))
    new = {"momentum": stack.as_tensors(mean)} | stack.write_moments(moments)
    if "remainder" in state:
        old = stack.as_matrices(state["remainder"])
        updates, rest = round_updates(torch, lambda x: x.to(dtype).float(), params, updates, old)
        new["remainder"] = stack.as_tensors(rest)
    return stack.as_tensors(updates), new, signals


def _grads(stack: Stack) -> Batch:
    """Zeros stand for a missing gradient, so that the parameter rests."""
    grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in stack.params]
    return Batch([x.to_dense() if x.is_sparse else x for x in grads], stack.mesh)


def _collect(stack: Stack, found: Any, num_fields: int) -> Tensor:
    """A row for each field, over all the stack's matrices. A rank that has none `found` `None`."""
    shape = stack.reading.stack_shape[0], num_fields
    if found is None:
        own = torch.empty((0, *shape), dtype=torch.float32, device=stack.params[0].device)
    else:
        own = torch.stack(found, 1).view(-1, *shape)
    return sharding.collect(own, len(stack.params), stack.mesh).reshape(-1, num_fields).T
