"""Muon's kind of update, with its knobs set by a learned controller."""

import math
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from lopt import features
from lopt.optimizers.base import AbstractOptimizer, require_num_steps
from lopt.optimizers.learned.hyperparameters import Scalar, array_settings, setting, static_setting
from lopt.optimizers.muon import rule
from lopt.optimizers.muon.algebra import Matrix, rms
from lopt.optimizers.muon.rule import Knobs, RuleState
from lopt.optimizers.muon.shapes import as_matrices

# The controller's inputs, in the order of its columns. Each is held to the range that meta-training
# covers, so that a larger model or a longer run meets no setting that was never tried.
INPUTS = {
    "constant": (2.0, 2.0),
    "vector": (0.0, 1.5),
    "progress": (-1.0, 1.0),
    "start": (0.0, 2.0),
    "end": (0.0, 2.0),
    "horizon": (math.log(100 / 500), math.log(3000 / 500)),
    "short side": (math.log(4 / 24), math.log(64 / 24)),
    "long side": (math.log(8 / 48), math.log(128 / 48)),
    "scale": (-2.0, 2.5),
    "agreement": (-1.5, 1.5),
    "shrinkage": (-2.0, 1.0),
    "concentration": (-1.5, 1.5),
}


class MuonControllerState(eqx.Module):
    """The updates made and planned, and each tensor's state."""

    step: Int[Array, ""]
    num_steps: Float[Array, ""]
    tensors: list[RuleState]


@final
class MuonController(AbstractOptimizer):
    """Orthogonalised momentum whose rate, momentum and whitening are learned, tensor by tensor.

    This is the architecture of `lopt.pretrained()`. As constructed, its weights are zero and it
    follows a hand-written rule. A matrix moves along its orthogonalised momentum (Jordan et al.
    2024) and any other tensor along Adam's direction, by an RMS of 0.02 √(0.1 (RMS(p) + 0.01)),
    with five steps of warm-up and a linear decay. The weights correct that rule: they map twelve
    facts about a tensor and the run to six knobs.

    `init` needs `num_steps`. Past it, the steps stay as small as the last one. Multiplying the loss
    by a constant changes nothing.

    **Arguments:**

    - `step_scale`: Multiplies every update.
    - `weight_decay`: Decoupled, as in AdamW: each step also takes this times the tensor's rate
        times the tensor off it.
    """

    weights: Float[Array, "6 12"]
    step_scale: float | None = eqx.field(static=True)
    weight_decay: float | None = eqx.field(static=True)
    array_settings: dict[str, Float[Array, ""]]

    def __init__(self, *, step_scale: Scalar = 1.0, weight_decay: Scalar = 0.0):
        self.weights = jnp.zeros((len(Knobs._fields), len(INPUTS)), jnp.float32)
        self.step_scale = static_setting("step_scale", step_scale)
        self.weight_decay = static_setting("weight_decay", weight_decay, or_zero=True)
        self.array_settings = array_settings(step_scale=step_scale, weight_decay=weight_decay)

    def init(self, params: PyTree, **extra: Any) -> MuonControllerState:
        num_steps = require_num_steps(self, extra).astype(jnp.float32)

        def init_tensor(param: Array) -> RuleState:
            return features.map_stacks(rule.init, [param.reshape(as_matrices(param.shape))])[0]

        tensors = features.init_tensors(init_tensor, params)
        return MuonControllerState(jnp.zeros((), jnp.int32), num_steps, tensors)

    def update(
        self, grads: PyTree, state: MuonControllerState, params: PyTree, **extra: Any
    ) -> tuple[PyTree, MuonControllerState]:
        step = state.step.astype(jnp.float32)
        left = jnp.maximum(state.num_steps - step, 1) / state.num_steps
        schedule = setting(self, "step_scale") * jnp.minimum((step + 1) / 5, 1) * left

        def update_matrix(grad: Matrix, kept: RuleState, param: Matrix) -> tuple[Matrix, RuleState]:
            scale = rms(param) + 0.01
            knobs = self._knobs(_inputs(param.shape, scale, kept, 1 - left, state.num_steps))
            uphill, kept = rule.direction(grad, kept, knobs)
            if self.weight_decay != 0:
                uphill += setting(self, "weight_decay") * param
            return -0.02 * jnp.sqrt(0.1 * scale) * schedule * jnp.exp(knobs.rate) * uphill, kept

        def update_tensor(grad: Array, kept: RuleState, param: Array) -> tuple[Array, RuleState]:
            view = as_matrices(param.shape)
            stacks = [grad.reshape(view)], [kept], [param.reshape(view)]
            update, kept = features.map_stacks(update_matrix, *stacks)[0]
            return update.reshape(param.shape), kept

        # An accelerator rounds a product's inputs by default. Newton-Schulz steps and the whitening
        # factors feed each product into the next, so those errors would grow.
        with jax.default_matmul_precision("highest"):
            updates, tensors = features.update_tensors(update_tensor, grads, state.tensors, params)
        return updates, MuonControllerState(state.step + 1, state.num_steps, tensors)

    def _knobs(self, inputs: Float[Array, "12"]) -> Knobs:
        low, high = jnp.asarray(list(INPUTS.values()), jnp.float32).T
        knobs = Knobs(*jnp.sum(self.weights * jnp.clip(inputs, low, high)[None], 1))
        # Longer runs want lower rates still. On validation, half the learned slope was safest.
        horizon = list(INPUTS).index("horizon")
        beyond = jnp.maximum(inputs[horizon] - high[horizon], 0)
        return knobs._replace(rate=knobs.rate + self.weights[0, horizon] * beyond / 2)


def _inputs(
    shape: tuple[int, ...],
    scale: Float[Array, ""],
    state: RuleState,
    progress: Float[Array, ""],
    num_steps: Float[Array, ""],
) -> Float[Array, "12"]:
    """Numbers of order one, centred on a typical task of meta-training."""
    short, long = sorted(shape)
    cosine, size, concentration = state.readings
    inputs = {
        "constant": 2.0,
        "vector": 0.0 if short > 1 else 1.5,
        "progress": 2 * progress - 1,
        "start": 2 * jnp.exp(-20 * progress),
        "end": 2 * progress**6,
        "horizon": jnp.log(num_steps / 500),
        "short side": math.log(short / 24) if short > 1 else 0.0,
        "long side": math.log(long / 48),
        "scale": jnp.log(scale / 0.15),
        "agreement": 8 * cosine,
        "shrinkage": 0.7 * jnp.log(size + 1e-3) + 0.7,
        "concentration": 6 * (concentration - 0.7),
    }
    return jnp.stack([jnp.asarray(inputs[name], jnp.float32) for name in INPUTS])
