"""Chooses each matrix's hyperparameters, by a hand-written rule with learned corrections.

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

from lopt._pretrained import constants
from lopt._pretrained.array_library import Array, Backend, average
from lopt._pretrained.moments import Layout, Progress
from lopt._pretrained.rate_schedule import SchedulePoint

# The inputs of the learned corrections, in the order of the weights' columns.
INPUTS = (
    "constant",
    "vector",
    "table",
    "sparsity",
    "own_size",
    "fan",
    "horizon",
    "progress",
    "trained",
    "doubtful",
    "own_agreement",
    "agreement",
    "noise",
    "inflation",
    "trained_inflation",
    "memorising",
)


class Shapes(NamedTuple):
    """What follows from each matrix's `Layout`. The flags are 0 or 1.

    A *layer* is a matrix that is neither a vector nor an embedding table. `votes` are the matrices'
    weights in averages that describe the whole model, such as whether it is trained.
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


class Hyperparameters(NamedTuple):
    """What is chosen for each matrix.

    - `rate`, `decay`: The learning rate and the weight decay, before the schedule multiplies them.
    - `momentum`, `memory`: The numbers of steps that the first and the second moments remember.
    """

    rate: Array
    decay: Array
    momentum: Array
    memory: Array


def describe_shapes(backend: Backend, layouts: Sequence[Layout], counts: Sequence[int]) -> Shapes:
    """The `Shapes` of all the matrices, from each stack's layout and its number of matrices."""
    by_stack = [(x.rows, x.columns, x.is_table, x.is_kernel, x.may_be_head) for x in layouts]
    facts = np.repeat(np.array(by_stack, float), counts, 0)
    rows, columns, is_table, is_kernel, may_be_head = facts.T
    is_vector = np.minimum(rows, columns) == 1
    is_table = is_table * ~is_vector
    fan = np.sqrt(rows * columns)
    is_layer = (1 - is_table) * ~is_vector
    root_fan = np.sqrt(np.where(is_layer, fan, constants.VECTOR_FAN))
    # A table may be fixed, as sinusoidal positions are, so it counts only where there is no layer.
    votes = fan * (is_layer + constants.TABLE_VOTE * is_table)
    is_shortest_vector = is_vector & (fan == fan.min(where=is_vector, initial=np.inf))
    kinds = is_vector, is_table, is_kernel, may_be_head, is_layer, is_shortest_vector
    return Shapes(*backend.array([*kinds, fan, root_fan, votes]))


def choose_hyperparameters(
    backend: Backend,
    weights: Array,
    shapes: Shapes,
    past: Progress,
    rms: Array,
    density: Array,
    inflation: Array,
    softmax: Array,
    now: SchedulePoint,
) -> Hyperparameters:
    """The hand-written rule's hyperparameters, with the corrections that `weights` make.

    `rms` is that of each matrix's values, and `density` is the share of a table's rows that have a
    gradient. `inflation` and `softmax` are those of `rule.Totals`.

    Three safeguards make a problem without noise converge, whatever the weights are. The more each
    gradient repeats the last, the less noise there is. As that repetition grows, first the decay
    fades, next the corrections do, and at last the rate rises. The decay also fades if later steps
    undo much of each step, which noise does not make them do.

    A softmax over examples that it has learned by heart has no minimum to converge to, and its
    held-out loss would rise for ever. So such a model is exempt from the safeguards.
    """
    xp = backend.xp
    scale, own_size = _rate_scale(backend, shapes, past, rms)
    inputs = _gather_inputs(backend, shapes, past, density, own_size, inflation, now)
    sparsity_gain = constants.SPARSITY_GAIN * inputs["sparsity"]
    scale = scale * xp.exp(sparsity_gain - constants.NOISE_PENALTY * inputs["noise"])
    scale = scale * _overfitting_factor(backend, shapes, past, inflation, inputs)

    has_softmax = xp.clip(2 * softmax - 1, 0, 1)
    memorising = inputs["memorising"] - constants.MEMORISING_THRESHOLD
    exemption = has_softmax * xp.clip(constants.MEMORISING_SLOPE * memorising, 0, 1)

    # The corrections are linear in the inputs, until a tanh holds them within their bounds.
    stacked = xp.stack([xp.broadcast_to(inputs[name], scale.shape) for name in INPUTS])
    gain, low, high = backend.array(list(constants.HYPERPARAMETERS.values())).T[:, :, None]
    corrections = gain * (weights[:, :, None] * stacked).sum(1)
    bound = xp.where(corrections < 0, low, high)

    # Each of these is 1 in ordinary training, and 0 once its safeguard is in full force.
    limits = backend.array(constants.REPETITION_LIMITS)[:, None]
    headroom = (limits - past.repetition) / constants.REPETITION_RAMP
    keeps_decay, keeps_corrections, keeps_rate = xp.clip(headroom, 0, 1)
    headroom = _agreement(backend, past) + constants.CANCELLATION_LIMIT
    keeps_decay = keeps_decay * xp.clip(headroom / constants.CANCELLATION_RAMP, 0, 1)
    keeps_decay = xp.maximum(keeps_decay, exemption)
    keeps_corrections = xp.maximum(keeps_corrections, exemption)
    keeps_rate = xp.maximum(keeps_rate, exemption)

    factors = xp.exp(keeps_corrections * bound * xp.tanh(corrections / bound))
    rate_factor, momentum_factor, memory_factor, decay_factor = factors
    # A tensor that may be trained is not pulled towards zero, and nor is a bias or a gain.
    decay = constants.BASE_DECAY * decay_factor * keeps_decay
    decay = decay * (past.trained == 0) * (1 - shapes.is_vector)
    rate = constants.BASE_RATE * scale * rate_factor
    rate = rate * xp.exp(constants.NOISELESS_LOG_GAIN * (1 - keeps_rate) * (past.trained == 0))
    decay = decay / xp.sqrt(constants.REFERENCE_HORIZON * now.horizon)
    momentum = constants.MOMENTUM_STEPS * momentum_factor
    relative_horizon = now.horizon / constants.TYPICAL_HORIZON
    momentum = momentum * relative_horizon**constants.MOMENTUM_HORIZON_POWER
    memory = constants.MEMORY_STEPS * memory_factor
    longest_memory = constants.MEMORY_STEPS + now.horizon / constants.MEMORY_HORIZON_DIVISOR
    return Hyperparameters(rate, decay, momentum, xp.minimum(memory, longest_memory))


def _agreement(backend: Backend, past: Progress) -> Array:
    """How far successive whitened gradients agree.

    It is 0 if they are independent, and -1 if later steps undo each step in full.
    """
    return past.shared / backend.xp.where(past.energy > 1e-12, past.energy, 1)


def _rate_scale(
    backend: Backend, shapes: Shapes, past: Progress, rms: Array
) -> tuple[Array, Array]:
    """The factor of the rate that follows from the matrices' shapes and sizes, and the own size.

    The terms are those of the formula at the top of this file.
    """
    xp = backend.xp
    started_nonzero = (past.first_rms > 1e-17) & xp.isfinite(past.first_rms)
    log_sizes = xp.log(xp.where(started_nonzero, past.first_rms, 1) * shapes.root_fan)
    # The trained layers of a model and its new ones each have a starting size of their own.
    layer_weights = shapes.fan * shapes.is_layer * started_nonzero
    is_trained = past.trained == 1
    is_new = ~is_trained
    trained_log_size = average(log_sizes, layer_weights * is_trained)
    new_log_size = average(log_sizes, layer_weights * is_new)
    size = xp.exp(xp.where(is_trained, trained_log_size, new_log_size))
    unit = size / xp.clip(size, *constants.USUAL_SIZES)
    own_size = xp.where(xp.isfinite(rms), rms, 0) * shapes.root_fan
    own_size = own_size / xp.where(shapes.is_layer > 0, size, unit) + constants.OWN_SIZE_FLOOR

    # A wider trained model gets shorter steps: it has learned more, from more data than it will
    # now see.
    log_fan = xp.log(shapes.fan) - math.log(constants.KERNEL_FAN_DIVISOR) * shapes.is_kernel
    log_fan = average(log_fan, shapes.votes * is_trained)
    log_factor = math.log(constants.TRAINED_FAN) - log_fan
    log_factor = xp.clip(log_factor, None, constants.MAX_TRAINED_LOG_FACTOR)
    trained_factor = xp.exp(past.trained * log_factor)
    return unit / shapes.root_fan * own_size**constants.OWN_SIZE_POWER * trained_factor, own_size


def _overfitting_factor(
    backend: Backend, shapes: Shapes, past: Progress, inflation: Array, inputs: dict[str, Any]
) -> Array:
    """A factor of the rate, which slows a trained model that is learning its new examples by heart.

    On fresh data, a trained model gains nothing from larger weights, which only make it more
    confident. If it keeps gaining from them, and its gradients agree, it is meeting the same
    examples again. A new head needs larger weights in any case, so a model that has one is slowed
    only once its gradient has shrunk.
    """
    xp = backend.xp
    may_be_new_head = shapes.may_be_head * (past.trained < 1)
    inflation = xp.clip(inflation, 0, None)
    agreement = xp.clip(inputs["agreement"], 0, None)
    slope = constants.INFLATION_PENALTY + constants.INFLATION_PENALTY_PER_AGREEMENT * agreement
    early_penalty = inflation * slope
    has_no_new_head = may_be_new_head.sum() == 0
    penalty = has_no_new_head * early_penalty + inputs["memorising"]
    return xp.exp(-past.trained * xp.clip(penalty, None, constants.MAX_OVERFITTING_PENALTY))


def _gather_inputs(
    backend: Backend,
    shapes: Shapes,
    past: Progress,
    density: Array,
    own_size: Array,
    inflation: Array,
    now: SchedulePoint,
) -> dict[str, Any]:
    """The inputs of the corrections, of order one.

    Each is held to the range that meta-training covers, so that a larger model or a longer run
    meets no setting that was never tried. `agreement` and `noise` are means over the model, and
    `own_agreement` is a matrix's difference from that mean. `doubtful` is 1 if it is unclear
    whether a matrix is trained. `memorising` is large if the gradients have shrunk while larger
    weights would still lower the loss.
    """
    xp = backend.xp
    mean_weights = shapes.fan * (past.num_used > 1)
    own_agreement = xp.log(xp.clip(1 + _agreement(backend, past), 0, 7) + 0.15)
    agreement = average(own_agreement, mean_weights)
    noise = average(xp.log(xp.clip(past.noise, 0.03, 1) / 0.15), mean_weights)
    shrinkage = average(xp.clip(past.shrinkage, -1.5, 0), mean_weights)
    return {
        "constant": backend.array(1),
        "vector": shapes.is_vector,
        "table": shapes.is_table,
        "sparsity": -xp.log(xp.clip(density, 0.02, 1)) / 2,
        "own_size": xp.clip(xp.log(own_size) - 0.5, -2.5, 2.5) / 1.5,
        "fan": shapes.is_layer * xp.clip(xp.log(shapes.fan / 48), -1.5, 1.5),
        "horizon": xp.clip(xp.log(now.horizon / constants.TYPICAL_HORIZON), -2.5, 4) / 1.5,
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
