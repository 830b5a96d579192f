"""Runs one step of the rule of `lopt._pretrained` on PyTorch's tensors, in place."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lopt._pretrained import constants, control, direction, rate_schedule, rule, trained
from lopt._pretrained.array_library import round_updates
from lopt._pretrained.direction import Coefficients, Signals, Sizes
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
    now: rate_schedule.SchedulePoint,
    has_new_parameters: bool,
) -> rule.Totals:
    """Updates the parameters and their states, and returns the next totals.

    Every rank makes the same decisions, from the sizes that each has measured of its own matrices.
    """
    home = stacks[0].params[0].device
    counts = [stack.num_matrices for stack in stacks]
    backend = backend_on(home)

    def join(found: Iterable[Tensor]) -> Tensor:
        return torch.cat([x.to(home) for x in found], 1)

    shapes = control.describe_shapes(backend, [stack.layout for stack in stacks], counts)
    settings = rule.Settings(*backend.array(np.concatenate([x.settings() for x in stacks]).T))
    sizes = Sizes(*join(map(_measure, stacks)))
    kept = [states[p][name] for name in Progress._fields for stack in stacks for p in stack.params]
    past = Progress(*torch.cat([x.to(home) for x in kept]).view(PROGRESS_SIZE, -1))
    if has_new_parameters:
        evidence = trained.Evidence(*join(map(_gather_evidence, stacks)))
        past = trained.mark_trained(backend, evidence, shapes, settings.fine_tune, past)
    point = rate_schedule.SchedulePoint(*(sizes.square.new_full((), float(x)) for x in now))
    totals = rule.Totals(*(x.to(home) for x in totals))
    coefficients, progress, totals = rule.decide(
        backend, backend.array(weights), shapes, sizes, past, settings, totals, point
    )
    chosen = torch.stack([*coefficients, *progress]).split(counts, 1)
    signals = join(map(functools.partial(_move, states, int(now.step)), stacks, chosen))
    progress = direction.average_signals(progress, coefficients, Signals(*signals))
    _copy_each(kept, torch.cat(progress).split([len(x) for x in kept]))
    return totals


def looks_trained(params: Iterable[Tensor]) -> bool:
    """Whether the matrices among these parameters are those of a trained model."""
    votes = []
    for p in params:
        if p.ndim > 1 and p.numel() and p.is_floating_point():
            sample = trained.sample(sharding.spread(p, None).flatten(1)[None]).float()
            evidence = trained.gather_evidence(backend_on(p.device), sample)
            fan = p.numel() ** 0.5
            votes.append((float(evidence.rectangles > constants.CLEAR_EVIDENCE), fan))
    trained_weight = sum(is_trained * fan for is_trained, fan in votes)
    return trained_weight > constants.TRAINED_MODEL_SHARE * sum(fan for _, fan in votes)


def _measure(stack: Stack) -> Tensor:
    grads = _grads(stack).own
    params = Batch(stack.params, stack.mesh).own
    sizes = None
    if len(grads):
        backend = backend_on(grads.device)
        sizes = direction.measure(
            backend, stack.layout, stack.as_matrices(grads), stack.as_matrices(params)
        )
    return _collect(stack, sizes, len(Sizes._fields))


def _gather_evidence(stack: Stack) -> Tensor:
    params = Batch(stack.params, stack.mesh).own
    evidence = None
    if len(params):
        samples = trained.sample(stack.as_matrices(params))
        evidence = trained.gather_evidence(backend_on(params.device), samples)
    return _collect(stack, evidence, len(trained.Evidence._fields))


def _move(states: Mapping[Tensor, State], step: int, stack: Stack, chosen: Tensor) -> Tensor:
    """Updates one stack and its state in place, and returns its `Signals`.

    `chosen` has a column for each matrix, of its `Coefficients` and then its `Progress`.
    """
    params, grads = Batch(stack.params, stack.mesh), _grads(stack)
    state = {
        name: Batch([states[p][name] for p in stack.params], stack.mesh)
        for name in stack.state_shapes()
    }
    is_due, period = direction.plan_refresh(stack.layout, step, stack.group["refresh_every"])
    period = period if is_due and stack.layout.is_rotated else None
    # A rank that has none of the tensors still joins in the exchanges, with these empty batches.
    updates, signals = grads.own, None
    arrays = {name: batch.own for name, batch in state.items()}
    own = sharding.own_range(len(stack.params), stack.mesh)
    if own:
        chosen = chosen.unflatten(1, (len(stack.params), -1))[:, own.start : own.stop].flatten(1)
        updates, arrays, signals = _compute(stack, grads.own, params.own, arrays, chosen, period)

    pairs = []
    for name, batch in state.items():
        if period is not None or not name.endswith("basis"):
            pairs += batch.pair(arrays[name])
    targets, values = zip(*pairs, strict=True)
    _copy_each(targets, values)
    if stack.params[0].grad is not None:
        pairs = params.pair(updates.to(stack.params[0].dtype))
        targets, values = zip(*pairs, strict=True)
        _add_each(targets, values)
    return _collect(stack, signals, len(Signals._fields))


def _compute(
    stack: Stack, grads: Tensor, params: Tensor, state: State, chosen: Tensor, period: int | None
) -> tuple[Tensor, State, Signals]:
    """The updates, next state and signals of a batch. A `period` also refreshes its bases."""
    backend, dtype = backend_on(grads.device), params.dtype
    chosen = chosen.to(grads.device)
    coefficients = Coefficients(*chosen[:-PROGRESS_SIZE])
    progress = Progress(*chosen[-PROGRESS_SIZE:])
    grads, params, mean = map(stack.as_matrices, (grads, params, state["momentum"]))
    updates, mean, moments, signals = direction.move(
        backend, stack.layout, coefficients, (grads, params, mean, stack.read_moments(state))
    )
    if period is not None:
        progress = direction.average_signals(progress, coefficients, signals)
        mean, moments = direction.refresh_bases(
            backend, coefficients, progress, period, (grads, mean, moments)
        )
    new = {"momentum": stack.as_tensors(mean)} | stack.write_moments(moments)
    if "remainder" in state:
        old = stack.as_matrices(state["remainder"])
        updates, rest = round_updates(torch, lambda x: x.to(dtype).float(), params, updates, old)
        new["remainder"] = stack.as_tensors(rest)
    return stack.as_tensors(updates), new, signals


def _grads(stack: Stack) -> Batch:
    """The stack's gradients. Zeros stand for a missing one, so that its parameter does not move."""
    grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in stack.params]
    return Batch([x.to_dense() if x.is_sparse else x for x in grads], stack.mesh)


def _collect(stack: Stack, found: Any, num_fields: int) -> Tensor:
    """Gathers what each rank `found`, with a row for each field and a column for each matrix.

    `found` is a named tuple of arrays, or `None` on a rank that has none of the stack's matrices.
    """
    shape = stack.tensor_layout.stack_shape[0], num_fields
    if found is None:
        own = torch.empty((0, *shape), dtype=torch.float32, device=stack.params[0].device)
    else:
        own = torch.stack(found, 1).view(-1, *shape)
    return sharding.collect(own, len(stack.params), stack.mesh).reshape(-1, num_fields).T
