"""A candidate for the next pretrained optimizer, in which every constant can be varied.

Its direction is v2's, within a budget of memory. Its step size has the scaling laws in its form:

    rate = constant * schedule / √horizon * unit / √fan * (the tensor's size over the model's)^power

The `unit` is 1 while the model's weights are of a usual size, and follows them beyond that. A
trained tensor takes a fraction of that step. A linear map from `INPUTS` to `KNOBS` corrects it all.
It needs `num_steps`, and is for experiments: it has none of v2's options.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import lopt
from lopt._internal.trees import replace_if
from lopt.features.tensors import as_real_tensors, as_updates
from lopt.optimizers.matrix_stacks import plan_stacks
from lopt.optimizers.soap.eigenbases import Moments
from lopt.optimizers.soap.rule import RuleState, _admit, _share
from tests.benchmarks.transfer import block_bases
from tests.benchmarks.transfer.trained_or_new import SHORTEST_SIDE, excess_moment

CONSTANTS = {
    "step_scale": 1.0,
    "power": 0.5,
    # The usual sizes of a model's weights, as RMS * √fan.
    "least_size": 0.58,
    "greatest_size": 1.0,
    "trained_scale": 0.15,
    # The logarithm of a new matrix's shrinkage over a run is half of this.
    "decay": 0.0,
    # As `decay`, but only as far as the matrix has outgrown its first norm.
    "hold_norm": 0.0,
}
KNOBS = "rate", "momentum", "memory", "mix", "decay"
INPUTS = (
    *("constant", "vector", "table", "own_size", "model_size", "fan", "horizon", "progress"),
    *("trained", "excess", "new_in_trained", "own_slope", "slope", "agreement", "shrinkage"),
    "inflation",
)
_RATE, _WARM_UP, _VECTOR_FAN = 0.079, 20, 64.0


class Signals(NamedTuple):
    """Means over the model's tensors, of running means over a fifteenth of the horizon.

    - `slope`: How steeply a fresh gradient falls along the momentum. It is about 0 in pure noise.
    - `agreement`: The same, with both whitened.
    - `shrinkage`: The logarithm of the gradient's size over its largest.
    - `inflation`: How clearly the loss would fall if the weights were larger.
    - `model_size`: The logarithm of the matrices' RMS * √fan.
    """

    slope: jax.Array
    agreement: jax.Array
    shrinkage: jax.Array
    inflation: jax.Array
    model_size: jax.Array


class MatrixState(NamedTuple):
    """`averages` has two terms each for the slope and the agreement, and then the inflation."""

    rule: RuleState
    averages: jax.Array


class CandidateState(NamedTuple):
    """`first_rms` and `is_trained` have an entry for each matrix, in the order of the stacks."""

    step: jax.Array
    num_steps: jax.Array
    stacks: list[MatrixState]
    first_rms: jax.Array
    is_trained: jax.Array
    model_is_trained: jax.Array
    excess: jax.Array
    signals: Signals


class Candidate(lopt.AbstractOptimizer):
    """Takes any of `CONSTANTS` by name, and any weight as `KNOB_INPUT`, such as `rate_table=1`."""

    constants: dict[str, jax.Array]
    weights: jax.Array

    def __init__(self, **settings):
        weights = np.zeros((len(KNOBS), len(INPUTS)), np.float32)
        for name in settings.keys() - CONSTANTS.keys():
            knob, source = name.split("_", 1)
            weights[KNOBS.index(knob), INPUTS.index(source)] = settings[name]
        self.constants = {name: jnp.float32(settings.get(name, x)) for name, x in CONSTANTS.items()}
        self.weights = jnp.asarray(weights)

    def init(self, params, *, num_steps):
        plans, stacks, rms = _read_stacks(params)
        can_judge = _for_each(plans, lambda x: min(x.stack_shape[1:]) >= SHORTEST_SIDE)
        moments = [
            jnp.stack(jax.vmap(excess_moment)(x))
            if min(x.shape[1:]) >= SHORTEST_SIDE
            else jnp.zeros((2, len(x)))
            for x in stacks
        ]
        excess, deviations = jnp.concatenate(moments, 1)
        first_rms = jnp.where(rms > 1e-17, rms, 0)
        # Single matrices can mislead, so the model is judged first.
        votes = _fans(plans) * can_judge * (first_rms > 0)
        model_is_trained = jnp.sum(votes * (deviations > 5)) > votes.sum() / 2
        is_trained = model_is_trained & ((jnp.abs(deviations) > 4) | (can_judge == 0))
        excess = jnp.sum(votes * jnp.log1p(jnp.maximum(excess, 0))) / (votes.sum() + 1e-9)
        return CandidateState(
            jnp.float32(0),
            jnp.asarray(num_steps, jnp.float32),
            [_init_stack(plan.reading, len(x)) for plan, x in zip(plans, stacks, strict=True)],
            first_rms,
            is_trained.astype(jnp.float32),
            model_is_trained.astype(jnp.float32),
            excess,
            Signals(*jnp.zeros(len(Signals._fields))),
        )

    def update(self, grads, state, params):
        plans, stacks, rms = _read_stacks(params)
        # A long run starts as a shorter one would, so that its early steps are not starved.
        horizon = jnp.minimum(state.num_steps, jnp.maximum(1000, 8 * state.step))
        steps_left = jnp.maximum(state.num_steps - state.step, 1)
        knobs, rates, decays, signals = self._control(state, plans, rms, horizon, steps_left)
        forget = jnp.clip(15 / horizon, 0.002, 0.3)

        def update_matrix(past, knobs, rate, decay, grad, param):
            direction, is_used, after = _direction(
                past, knobs, grad, param, state.step, steps_left, forget
            )
            return -is_used * (rate * direction + decay * param), after

        grad_tensors, updates, states = as_real_tensors(grads, params), {}, []
        ends = np.cumsum([len(stack) for stack in stacks])
        for plan, past, stack, end in zip(plans, state.stacks, stacks, ends, strict=True):
            own = [x[end - len(stack) : end] for x in (knobs, rates, decays)]
            update, after = jax.vmap(update_matrix)(past, *own, plan.join(grad_tensors), stack)
            updates |= plan.split(update)
            states.append(after)
        state = state._replace(step=state.step + 1, stacks=states, signals=signals)
        return as_updates(updates, grads, params), state

    def _control(self, state, plans, rms, horizon, steps_left):
        """Each matrix's knobs, rate and share of decay, and the signals that they came from."""
        constants, fans = self.constants, _fans(plans)
        is_vector = _for_each(plans, lambda x: min(x.stack_shape[1:]) == 1)
        is_table = _for_each(plans, lambda x: x.is_table)
        is_layer = (1 - is_vector) * (1 - is_table)
        root_fans = np.where(is_layer, fans, _VECTOR_FAN) ** 0.5

        was_drawn = state.first_rms > 0
        log_sizes = jnp.log(jnp.where(was_drawn, rms * root_fans, 1))
        size = jnp.exp(jnp.average(log_sizes, weights=fans * (is_layer + 1e-3) * was_drawn + 1e-9))
        unit = size / jnp.clip(size, constants["least_size"], constants["greatest_size"])
        own_size = rms * root_fans / jnp.where(is_layer, size, unit) + 0.08

        averages = jnp.concatenate([x.averages for x in state.stacks]).T
        slope, agreement = (_compress(averages[i] / (averages[i + 1] + 1e-20)) for i in (0, 2))
        recent = jnp.concatenate([x.rule.recent for x in state.stacks])
        shrinkage = jnp.clip(jnp.log(recent + 1e-6 + (state.step == 0)) / 2, -4, 0)
        pooled = (jnp.average(x, weights=fans) for x in (slope, agreement, shrinkage, averages[4]))
        signals = Signals(*pooled, jnp.log(size))

        remaining = steps_left / state.num_steps
        inputs = {
            "constant": 1.0,
            "vector": is_vector,
            "table": is_table,
            "own_size": jnp.clip(jnp.log(own_size), -2.5, 2.5),
            "model_size": jnp.clip(signals.model_size, -3, 3) / 2,
            "fan": (1 - is_vector) * np.clip(np.log(fans / 48), -1.5, 1.5),
            "horizon": jnp.clip(jnp.log(horizon / 400), -2.5, 4) / 1.5,
            "progress": 1 - 2 * remaining,
            "trained": state.is_trained,
            "excess": 2 * state.is_trained * jnp.minimum(state.excess, 2),
            "new_in_trained": state.model_is_trained - state.is_trained,
            "own_slope": slope - signals.slope,
            "slope": 2 * signals.slope,
            "agreement": 2 * signals.agreement,
            "shrinkage": signals.shrinkage + 1,
            "inflation": signals.inflation,
        }
        inputs = jnp.stack([jnp.broadcast_to(inputs[name], rms.shape) for name in INPUTS], 1)
        knobs = 4 * jnp.tanh(inputs @ self.weights.T / 4)

        warm_up = jnp.minimum((state.step + 1) / jnp.minimum(_WARM_UP, 1 + state.num_steps / 5), 1)
        schedule = constants["step_scale"] * _RATE * remaining * warm_up / jnp.sqrt(horizon / 1000)
        rates = schedule * unit / root_fans * own_size ** constants["power"] * jnp.exp(knobs[:, 0])
        rates *= jnp.where(state.is_trained > 0, constants["trained_scale"], 1)
        growth = jnp.where(was_drawn, jnp.maximum(1 - (state.first_rms / rms) ** 2, 0), 0)
        decays = constants["decay"] * jnp.exp(knobs[:, 4]) + constants["hold_norm"] * growth
        decays *= (1 - state.is_trained) * (1 - is_vector) * remaining / horizon
        return knobs, rates, jnp.minimum(decays, 0.2), signals


def _read_stacks(params):
    """The plans of the stacks, the stacks, and every matrix's root mean square."""
    plans, tensors = plan_stacks(params, {}), as_real_tensors(params, params)
    stacks = [plan.join(tensors) for plan in plans]
    return (
        plans,
        stacks,
        jnp.sqrt(jnp.concatenate([jnp.mean(x**2, (1, 2)) for x in stacks]) + 1e-35),
    )


def _for_each(plans, fact):
    """`fact(reading)` for every matrix."""
    counts = [len(plan.indices) * plan.reading.stack_shape[0] for plan in plans]
    return np.repeat(np.float32([fact(plan.reading) for plan in plans]), counts)


def _fans(plans):
    """The geometric mean of each matrix's sides, which is the same in any library's layout."""
    return _for_each(plans, lambda reading: math.prod(reading.stack_shape[1:]) ** 0.5)


def _compress(ratio):
    return jnp.clip(jnp.log(jnp.maximum(1 + ratio, 1e-3) + 0.1), -2, 3)


def _init_stack(reading, count):
    zeros = jnp.zeros(reading.stack_shape[1:])
    if min(zeros.shape) == 1:
        moments = Moments(zeros, zeros, None)
    else:
        moments = Moments(zeros, None, block_bases.init_sides(reading))
    rule = RuleState(moments, jnp.int32(0), jnp.float32(0), jnp.float32(0))
    state = MatrixState(rule, jnp.zeros(5))
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), state)


def _direction(past, knobs, grad, param, step, steps_left, forget):
    """One matrix's direction uphill, 1 if its gradient was used, and its next state."""
    mean, squares, sides = past.rule.moments
    is_used, grad, rescale, rule = _admit(grad, past.rule)
    bases = [side.basis for side in sides] if sides else [None, None]
    rotated = block_bases.change_bases(grad, *bases)

    forget_memory = jax.nn.sigmoid(-math.log(19) - knobs[2])
    forget_mean = jnp.maximum(jax.nn.sigmoid(-math.log(9) - knobs[1]), forget_memory)
    forget_mean = jnp.maximum(forget_mean, 1 / (1 + steps_left / 2))
    new_mean, add = (is_used * _share(x, rule.num_used) for x in (forget_mean, forget_memory))
    old_mean, keep = rescale * mean, (1 - add) * rescale**2
    mean = old_mean + new_mean * (rotated - old_mean)
    if sides:
        sides = block_bases.update_covariances(sides, rotated, keep, add)
        spectra = map(block_bases.eigenvalues, sides)
        whitener = jnp.outer(*(level**-0.25 / jnp.sqrt(x + 1e-6) for level, x in spectra))
    else:
        squares = keep * squares + add * rotated**2
        level = jnp.where(jnp.any(squares > 0), jnp.mean(squares) + 1e-30, 1)
        whitener = jax.lax.rsqrt(level) * jax.lax.rsqrt(squares / level + 1e-6)
    mixed = mean + jax.nn.sigmoid(knobs[3] - math.log(9)) * (rotated - mean)
    direction = block_bases.change_bases(whitener * mixed, *bases, back=True)

    # The earlier gradients are scaled so that a slope of -1 means that the steps cancel in full.
    earlier = 2 / jnp.maximum(new_mean, 1e-4) * (rule.num_used > 1) * old_mean
    whitened, usual_size = whitener * rotated, jnp.sqrt(rule.recent + 1e-30)
    inflation = -jnp.sum(grad * param) / (usual_size * jnp.sqrt(jnp.sum(param**2) + 1e-35))
    latest = [
        jnp.mean(whitened * earlier) / usual_size,
        jnp.mean(whitened * rotated) / usual_size,
        jnp.mean(whitened * whitener * earlier),
        jnp.mean(whitened**2),
        jnp.clip(inflation, -3, 3),
    ]
    share = is_used * _share(forget, rule.num_used)
    averages = past.averages + share * (jnp.stack(latest) - past.averages)

    if any(basis is not None for basis in bases):
        is_due = (step < 4) | ((step + 1) % (10 if min(grad.shape) < 256 else 20) == 0)
        old = mean, sides
        mean, sides = replace_if(is_due, lambda: block_bases.refresh(*old, step), old)
    rule = rule._replace(moments=Moments(mean, squares, sides))
    return direction, is_used, MatrixState(rule, averages)
