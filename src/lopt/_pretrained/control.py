"""The rate and the other knobs of each of a model's matrices: a rule, and learned corrections.

The scaling laws are in the rule's form, so that they hold far beyond meta-training:

    rate = 0.079 · schedule · unit / √fan · (own size)^¾ · (15 / the trained layers' fan)^trained

A matrix's *fan* is the geometric mean of its sides, and its *size* is its RMS times √fan, which is
about 1 under the usual initialisations. The `unit` is 1 if the model started at such a size, and
follows it otherwise. The *own size* is relative to that at which the model started. The rate also
falls with the gradient's noise, which stands for a small batch, and a table's rises if few of its
rows are used at a time. Nothing here tells rows from columns, so a layer is trained alike in any
library's layout.

Every array has one entry for each matrix or vector.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lopt._pretrained.array_library import Array, Backend, average
from lopt._pretrained.moments import Layout, Progress
from lopt._pretrained.rate_schedule import Moment

_RATE, _POWER, _DECAY = 0.079, 0.75, 0.6
USUAL_SIZES = 0.58, 1.0
_VECTOR_FAN, _TRAINED_FAN = 64, 15
# A trained convolutional network needs longer steps than a trained transformer can bear.
_KERNEL_FACTOR = 4
# The steps that the momentum and the squares remember, in a run of 400.
_MOMENTUM, _MEMORY = 6, 15

# For each knob, what a weight of 1 adds to its logarithm, and the least and the most that is added.
KNOBS = {
    "rate": (1.0, -4.0, 2.5),
    "momentum": (1.5, -2.0, 2.5),
    "memory": (2.0, -1.0, 4.0),
    "decay": (2.5, -6.0, 4.5),
}
INPUTS = (
    *("constant", "vector", "table", "sparsity", "own_size", "fan", "horizon", "progress"),
    *("trained", "doubtful", "own_agreement", "agreement", "noise", "inflation"),
    *("trained_inflation", "memorising"),
)


class Shapes(NamedTuple):
    """What the matrices' shapes say of them. A *layer* is neither a vector nor a table.

    `votes` are their weights in judgements of the whole model.
    """

    is_vector: Array
    is_table: Array
    is_kernel: Array
    may_be_head: Array
    is_layer: Array
    is_shortest_vector: Array
    fan: Array
    root_fan: Array
    votes: Array


class Choice(NamedTuple):
    """The rate and the decay, before the schedule; and the steps that the two averages remember."""

    rate: Array
    decay: Array
    momentum: Array
    memory: Array


def read_shapes(backend: Backend, layouts: Sequence[Layout], counts: Sequence[int]) -> Shapes:
    """The shapes of stacks with so many matrices each."""
    facts = np.repeat(np.array([x[:5] for x in layouts], float), counts, 0)
    rows, columns, is_table, is_kernel, may_be_head = facts.T
    is_vector = np.minimum(rows, columns) == 1
    is_table, fan = is_table * ~is_vector, np.sqrt(rows * columns)
    is_layer = (1 - is_table) * ~is_vector
    root_fan = np.sqrt(np.where(is_layer, fan, _VECTOR_FAN))
    # A table may be fixed, as sinusoidal positions are, so it counts only where there is no layer.
    votes = fan * (is_layer + 1e-3 * is_table)
    is_shortest_vector = is_vector & (fan == fan.min(where=is_vector, initial=np.inf))
    kinds = is_vector, is_table, is_kernel, may_be_head, is_layer, is_shortest_vector
    return Shapes(*backend.array([*kinds, fan, root_fan, votes]))


def choose(
    backend: Backend,
    weights: Array,
    shapes: Shapes,
    past: Progress,
    rms: Array,
    density: Array,
    inflation: Array,
    softmax: Array,
    now: Moment,
) -> Choice:
    """The rule's knobs, with the corrections that `weights` make.

    The more each gradient repeats the last, the less noise there is to average. Whatever the
    weights are, first the decay then fades, next the corrections do, and at last the rate rises.
    The decay also fades if later steps undo much of each step, which noise does not make them do.

    A softmax over examples that it has learned by heart has no minimum to converge to, and its
    held-out loss would rise for ever. So there the fading is undone.
    """
    xp = backend.xp
    scale, own_size = _scale(backend, shapes, past, rms)
    inputs = _gather_inputs(backend, shapes, past, density, own_size, inflation, now)
    scale = scale * xp.exp(0.6 * inputs["sparsity"] - 0.3 * inputs["noise"])
    scale = scale * _brake(backend, shapes, past, inflation, inputs)
    undone = xp.clip(2 * softmax - 1, 0, 1) * xp.clip(0.3 * (inputs["memorising"] - 2), 0, 1)
    inputs = xp.stack([xp.broadcast_to(inputs[name], scale.shape) for name in INPUTS])
    gain, low, high = backend.array(list(KNOBS.values())).T[:, :, None]
    wanted = gain * (weights[:, :, None] * inputs).sum(1)
    bound = xp.where(wanted < 0, low, high)
    limits = backend.array([0.2, 0.3, 0.45])[:, None]
    keeps_decay, trust, keeps_rate = xp.clip((limits - past.repetition) / 0.1, 0, 1)
    keeps_decay = keeps_decay * xp.clip((_shared_ratio(backend, past) + 0.55) / 0.2, 0, 1)
    keeps_decay, trust, keeps_rate = (
        xp.maximum(x, undone) for x in (keeps_decay, trust, keeps_rate)
    )
    rate, momentum, memory, decay = xp.exp(trust * bound * xp.tanh(wanted / bound))
    # A tensor that may be trained is not pulled towards zero, and nor is a bias or a gain.
    decay = _DECAY * decay * keeps_decay * (past.trained == 0) * (1 - shapes.is_vector)
    return Choice(
        _RATE * scale * rate * xp.exp(2 * (1 - keeps_rate) * (past.trained == 0)),
        decay / xp.sqrt(1000 * now.horizon),
        _MOMENTUM * momentum * (now.horizon / 400) ** 0.4,
        xp.minimum(_MEMORY * memory, _MEMORY + now.horizon / 4),
    )


def _shared_ratio(backend: Backend, past: Progress) -> Array:
    """0 if the gradients are independent, and -1 if later steps undo each step in full."""
    return past.shared / backend.xp.where(past.energy > 1e-12, past.energy, 1)


def _scale(backend: Backend, shapes: Shapes, past: Progress, rms: Array) -> tuple[Array, Array]:
    """The factors of the rate that follow from the weights' shapes and sizes, and the own size."""
    xp = backend.xp
    was_drawn = (past.first_rms > 1e-17) & xp.isfinite(past.first_rms)
    log_sizes = xp.log(xp.where(was_drawn, past.first_rms, 1) * shapes.root_fan)
    # The trained layers of a model and its new ones each have a size of their own.
    voices, is_trained = shapes.fan * shapes.is_layer * was_drawn, past.trained == 1
    groups = (average(log_sizes, voices * x) for x in (is_trained, ~is_trained))
    size = xp.exp(xp.where(is_trained, *groups))
    unit = size / xp.clip(size, *USUAL_SIZES)
    own_size = xp.where(xp.isfinite(rms), rms, 0) * shapes.root_fan
    own_size = own_size / xp.where(shapes.is_layer > 0, size, unit) + 0.08
    # A larger model has learned more, from more data than it will now see.
    log_fan = xp.log(shapes.fan) - math.log(_KERNEL_FACTOR) * shapes.is_kernel
    log_fan = average(log_fan, shapes.votes * is_trained)
    caution = xp.exp(past.trained * xp.clip(math.log(_TRAINED_FAN) - log_fan, None, -1.5))
    return unit / shapes.root_fan * own_size**_POWER * caution, own_size


def _brake(
    backend: Backend, shapes: Shapes, past: Progress, inflation: Array, inputs: dict[str, Any]
) -> Array:
    """Slows a trained model that is learning its new examples by heart.

    On fresh data, a trained model gains nothing by being more confident. If it keeps gaining, and
    its gradients agree, it is meeting the same examples again. A new head has another reason to
    want confidence, so a model that has one is slowed only once its gradient has shrunk.
    """
    xp, may_be_new = backend.xp, shapes.may_be_head * (past.trained < 1)
    early = xp.clip(inflation, 0, None) * (0.3 + 6 * xp.clip(inputs["agreement"], 0, None))
    force = (may_be_new.sum() == 0) * early + inputs["memorising"]
    return xp.exp(-past.trained * xp.clip(force, None, 4))


def _gather_inputs(
    backend: Backend,
    shapes: Shapes,
    past: Progress,
    density: Array,
    own_size: Array,
    inflation: Array,
    now: Moment,
) -> dict[str, Any]:
    """The inputs of the corrections, of order one.

    Each is held to the range that meta-training covers, so that a larger model or a longer run
    meets no setting that was never tried.
    """
    xp, voices = backend.xp, shapes.fan * (past.num_used > 1)
    own_agreement = xp.log(xp.clip(1 + _shared_ratio(backend, past), 0, 7) + 0.15)
    agreement = average(own_agreement, voices)
    noise = average(xp.log(xp.clip(past.noise, 0.03, 1) / 0.15), voices)
    shrinkage = average(xp.clip(past.shrinkage, -1.5, 0), voices)
    return {
        "constant": backend.array(1),
        "vector": shapes.is_vector,
        "table": shapes.is_table,
        "sparsity": -xp.log(xp.clip(density, 0.02, 1)) / 2,
        "own_size": xp.clip(xp.log(own_size) - 0.5, -2.5, 2.5) / 1.5,
        "fan": shapes.is_layer * xp.clip(xp.log(shapes.fan / 48), -1.5, 1.5),
        "horizon": xp.clip(xp.log(now.horizon / 400), -2.5, 4) / 1.5,
        "progress": 1 - 2 * now.remaining,
        "trained": past.trained,
        "doubtful": 4 * past.trained * (1 - past.trained),
        "own_agreement": 2 * (own_agreement - agreement) * (past.num_used > 1),
        "agreement": 1.5 * agreement,
        "noise": 1.5 * noise,
        "inflation": 2 * inflation - 0.5,
        "trained_inflation": 2 * past.trained * inflation,
        "memorising": -3 * shrinkage * xp.clip(inflation, 0, None) ** 2,
    }
