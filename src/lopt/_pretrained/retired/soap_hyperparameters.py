"""How the learned weights set the `Hyperparameters` of one matrix or vector, at each step.

Sixteen facts about it and about the run go through a linear map. Three limits then keep the rule
convergent, whatever the weights are:

1. Each hyperparameter is squashed into a range.
2. While each gradient nearly repeats the last, they all return to the starting rule's, and the
   rate may rise.
3. They change slowly. Quick changes of the momentum could otherwise drive an oscillation.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from lopt._pretrained.retired.soap_rule import Hyperparameters, Measurements, RuleState
from lopt._pretrained.retired.soap_schedule import RateSchedule
from lopt.features.tensor_layout import TensorLayout
from lopt.optimizers.soap.eigenbases import Scalar

# The weight of the newest value in the hyperparameters, and in the short averages.
_FORGET = 0.05

# The controller's inputs, in the order of its columns. Each is held to the range that meta-training
# covers, so that a larger model or a longer run meets no setting that was never tried.
INPUT_RANGES = {
    "constant": (2.0, 2.0),
    "vector": (0.0, 1.5),
    "table": (0.0, 2.0),
    "short side": (math.log(4 / 24), math.log(160 / 24)),
    "long side": (math.log(8 / 48), math.log(256 / 48)),
    "progress": (-1.0, 1.0),
    "start": (0.0, 2.0),
    "end": (0.0, 2.0),
    "horizon": (math.log(100 / 500), math.log(3000 / 500)),
    "scale": (-2.0, 2.5),
    "shrinkage": (-2.0, 1.0),
    "agreement": (-2.0, 2.0),
    "long agreement": (-2.0, 2.0),
    "sparsity": (0.0, 6.0),
    "evenness": (-2.0, 2.0),
    "past rate": (-1.5, 1.5),
}

# The least and the greatest value of each hyperparameter.
HYPERPARAMETER_RANGES = {
    "rate": (-1.5, 2.0),
    "momentum": (-2.5, 1.0),
    "memory": (-1.5, 4.5),
    "mix": (-3.0, 3.0),
    "power": (-2.0, 2.0),
    "damping": (-3.0, 3.0),
}


class Averages(NamedTuple):
    """Running means of the `Measurements` and of the correction to the rate.

    `long_agreement` and `past_rate` are over a fifteenth of the run, and the rest over 20 steps.
    """

    agreement: Scalar
    repetition: Scalar
    density: Scalar
    evenness: Scalar
    long_agreement: Scalar
    past_rate: Scalar


class History(NamedTuple):
    """The last `Hyperparameters`, which stored states call `knobs`, and the `Averages`.

    Each is one array, so that it takes one operation to update.
    """

    knobs: Float[Array, "*stack 6"]
    averages: Float[Array, "*stack 6"]


def init_history() -> History:
    """The history before any gradient, with typical values for the averages."""
    return History(jnp.zeros(6, jnp.float32), jnp.array([0, 0, 1, 0.7, 0, 0], jnp.float32))


def choose_hyperparameters(
    weights: Float[Array, "6 16"],
    layout: TensorLayout,
    scale: Scalar,
    rule: RuleState,
    history: History,
    schedule: RateSchedule,
) -> Hyperparameters:
    """The hyperparameters for the next step. `scale` is the RMS of the parameters, plus 0.01."""
    inputs = _gather_inputs(layout, scale, rule.recent, history, schedule)
    wanted = jnp.sum(weights * inputs[None], 1)
    low, high = np.array(list(HYPERPARAMETER_RANGES.values()), np.float32).T
    bound = jnp.where(wanted < 0, low, high)
    squashed = Hyperparameters(*(bound * jnp.tanh(wanted / bound)))
    latest = jnp.stack(_prevent_stalling(squashed, Averages(*history.averages)))
    forget = jnp.maximum(1 / (rule.num_used.astype(jnp.float32) + 1), _FORGET)
    return Hyperparameters(*(history.knobs + forget * (latest - history.knobs)))


def extend_history(
    history: History,
    hyperparameters: Hyperparameters,
    measurements: Measurements,
    schedule: RateSchedule,
) -> History:
    """The history after a step with these hyperparameters."""
    latest = jnp.stack(Averages(*measurements, measurements.agreement, hyperparameters.rate))
    is_long = np.isin(Averages._fields, ["long_agreement", "past_rate"])
    forget = jnp.where(is_long, jnp.minimum(15 / schedule.horizon, _FORGET), _FORGET)
    return History(
        jnp.stack(hyperparameters), history.averages + forget * (latest - history.averages)
    )


def _gather_inputs(
    layout: TensorLayout, scale: Scalar, recent: Scalar, history: History, schedule: RateSchedule
) -> Float[Array, "16"]:
    """The inputs for one matrix or vector: of order one, and centred on a typical training task.

    Nothing here tells rows from columns, so a layer is trained alike in any library's layout.
    """
    short, long = sorted(layout.stack_shape[1:])
    progress = 1 - schedule.remaining()
    averages = Averages(*history.averages)
    inputs = {
        "constant": 2.0,
        "vector": 0.0 if short > 1 else 1.5,
        "table": 2.0 if layout.is_table else 0.0,
        "short side": math.log(short / 24) if short > 1 else 0.0,
        "long side": math.log(long / 48),
        "progress": 2 * progress - 1,
        "start": 2 * jnp.exp(-20 * progress),
        "end": 2 * progress**6,
        "horizon": jnp.log(schedule.horizon / 500),
        "scale": jnp.log(scale / 0.15),
        "shrinkage": 0.35 * jnp.log(recent + 1e-6) + 0.7,
        "agreement": _compress(averages.agreement),
        "long agreement": _compress(averages.long_agreement),
        "sparsity": -1.5 * jnp.log(averages.density + 1e-6),
        "evenness": 5 * (averages.evenness - 0.7) if short > 1 else 0.0,
        "past rate": 0.5 * averages.past_rate,
    }
    low, high = np.array(list(INPUT_RANGES.values()), np.float32).T
    return jnp.clip(
        jnp.stack([jnp.asarray(inputs[x], jnp.float32) for x in INPUT_RANGES]), low, high
    )


def _prevent_stalling(hyperparameters: Hyperparameters, averages: Averages) -> Hyperparameters:
    """Falls back to the starting rule while each gradient nearly repeats the last.

    The steps are then too short, and there is no noise to average. Only a higher rate is kept. The
    agreement is 0.5 if the gradients are all the same, and below 0.1 in most training on batches.

    A gradient of low rank can repeat while its many empty directions, once whitened, disagree. It
    then also gets the highest rate, since a step is spread over all the directions alike.
    """
    stuck = jnp.clip((averages.repetition - 0.35) / 0.1, 0, 1)
    trust = jnp.clip((0.3 - averages.agreement) / 0.15, 0, 1 - stuck)
    faded = Hyperparameters(*(trust * value for value in hyperparameters))
    rate = jnp.maximum(hyperparameters.rate, faded.rate)
    return faded._replace(rate=rate + stuck * (HYPERPARAMETER_RANGES["rate"][1] - rate))


def _compress(agreement: Scalar) -> Scalar:
    """Spreads out the small agreements that noisy gradients have, and draws in the large ones."""
    return 2 * agreement / (jnp.abs(agreement) + 0.04)
