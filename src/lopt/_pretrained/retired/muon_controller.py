"""Muon's kind of update, with hyperparameters set by a learned controller: the architecture of v1.

Each tensor is read as a stack of matrices or vectors, and each of those is updated in three stages.

1. `_controller_inputs` gathers twelve facts about it and about the run.
2. A linear map, whose weights are all that is learned, turns those into six `Hyperparameters`.
3. `_preconditioned_direction` applies a hand-written rule under those. For a matrix it whitens the
   gradient, takes it into the momentum, and orthogonalises that. For a vector it follows Adam.

The direction always has an RMS (root mean square) of 1, and the length of the step is set apart
from it, so nothing depends on the scale of the loss. The functions at the end orthogonalise and
whiten by matrix products alone, with no decomposition or inverse.
"""

import math
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from lopt import features
from lopt.features.axes import as_matrices
from lopt.features.matrix_stacks import on_automatic_axes
from lopt.features.tensors import real_shapes
from lopt.optimizers.optimizer import (
    AbstractOptimizer,
    ScalarSetting,
    array_settings,
    read_setting,
    require_num_steps,
    static_setting,
)

Matrix = Float[Array, "rows columns"]
WhiteningFactors = tuple[Float[Array, "..."], Float[Array, "..."]]
"""What multiplies a matrix on the left and on the right: a square array, or only its diagonal."""

# The quintic of Jordan et al. 2024, which takes singular values to about 1 in five steps.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
_NEWTON_SCHULZ_STEPS = 5

# The controller's inputs, in the order of its columns. Each is held to the range that meta-training
# covers, so that a larger model or a longer run meets no setting that was never tried.
_INPUT_RANGES = {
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


class Hyperparameters(NamedTuple):
    """Corrections to the starting rule, which is what zeros give.

    - `rate`: The log of a factor on the step.
    - `momentum`, `memory`: Added to the logits of the first and the second moments' decays.
    - `mix`: How much more of the current gradient joins the momentum.
    - `dense`, `diagonal`: How strongly each kind of factor whitens a matrix.
    """

    rate: Float[Array, ""]
    momentum: Float[Array, ""]
    memory: Float[Array, ""]
    mix: Float[Array, ""]
    dense: Float[Array, ""]
    diagonal: Float[Array, ""]


class RuleState(NamedTuple):
    """What is kept of the gradients, all in units of `peak`, the largest RMS that they have had.

    `second` is a matrix's whitening factors, or a vector's mean squares. `readings` are running
    means of the gradient's cosine with the momentum, of its RMS, and of its concentration.
    """

    momentum: Matrix
    second: WhiteningFactors | Matrix
    peak: Float[Array, ""]
    readings: Float[Array, "3"]


class MuonControllerState(eqx.Module):
    """The updates made and planned, and each tensor's state."""

    step: Int[Array, ""]
    num_steps: Float[Array, ""]
    tensors: list[RuleState]


@final
class MuonController(AbstractOptimizer):
    """Orthogonalised momentum whose rate, momentum and whitening are learned, tensor by tensor.

    This is the architecture of `lopt.pretrained("v1")`. As constructed, its weights are zero and it
    follows a hand-written rule. A matrix moves along its orthogonalised momentum (Jordan et al.
    2024) and any other tensor along Adam's direction, by an RMS of 0.02 √(0.1 (RMS(p) + 0.01)),
    with five steps of warm-up and a linear decay. The weights correct that rule: they map twelve
    facts about a tensor and the run to six hyperparameters.

    `init` needs `num_steps`. Past it, the steps stay as small as the last one. Multiplying the loss
    by a constant changes nothing, and a tensor whose gradient is zero stays where it is.

    ```python
    optimizer = lopt.MuonController()
    params = grads = {"weight": jnp.ones((3, 4))}
    state = optimizer.init(params, num_steps=1000)
    updates, state = optimizer.update(grads, state, params)
    ```

    **Arguments:**

    - `step_scale`: Multiplies every update.
    - `weight_decay`: Decoupled, as in AdamW: each step also subtracts `weight_decay * rate * p`
        from a tensor p, where `rate` is that tensor's own.
    """

    weights: Float[Array, "6 12"]
    step_scale: float | None = eqx.field(static=True)
    weight_decay: float | None = eqx.field(static=True)
    array_settings: dict[str, Float[Array, ""]]

    def __init__(self, *, step_scale: ScalarSetting = 1.0, weight_decay: ScalarSetting = 0.0):
        self.weights = jnp.zeros((len(Hyperparameters._fields), len(_INPUT_RANGES)), jnp.float32)
        self.step_scale = static_setting("step_scale", step_scale)
        self.weight_decay = static_setting("weight_decay", weight_decay, or_zero=True)
        self.array_settings = array_settings(step_scale=step_scale, weight_decay=weight_decay)

    def init(self, params: PyTree, *, num_steps: Any = None) -> MuonControllerState:
        num_steps = require_num_steps(self, num_steps).astype(jnp.float32)

        def init_tensor(param: Array) -> RuleState:
            return features.map_stacks(_init_rule, [param.reshape(as_matrices(param.shape))])[0]

        # Only the shapes matter, and tensors that are sharded differently could not be stacked.
        shapes = jax.tree.map(lambda x: jnp.zeros(x.shape), real_shapes(params)[1])
        tensors = features.init_tensors(init_tensor, shapes)
        return MuonControllerState(jnp.zeros((), jnp.int32), num_steps, tensors)

    @on_automatic_axes
    def update(
        self, grads: PyTree, state: MuonControllerState, params: PyTree
    ) -> tuple[PyTree, MuonControllerState]:
        step = state.step.astype(jnp.float32)
        remaining = jnp.maximum(state.num_steps - step, 1) / state.num_steps
        schedule = read_setting(self, "step_scale") * jnp.minimum((step + 1) / 5, 1) * remaining

        def update_matrix(grad: Matrix, past: RuleState, param: Matrix) -> tuple[Matrix, RuleState]:
            scale = rms(param) + 0.01
            inputs = _controller_inputs(param.shape, scale, past, 1 - remaining, state.num_steps)
            hyperparameters = self._choose_hyperparameters(inputs)
            direction, past = _preconditioned_direction(grad, past, hyperparameters)
            if self.weight_decay != 0:
                direction += read_setting(self, "weight_decay") * param
            rate = 0.02 * jnp.sqrt(0.1 * scale) * schedule * jnp.exp(hyperparameters.rate)
            # The direction never shrinks by itself, so a tensor with no gradient has to be stopped.
            return jnp.where(jnp.max(jnp.abs(grad)) == 0, 0, -rate) * direction, past

        def update_tensor(grad: Array, past: RuleState, param: Array) -> tuple[Array, RuleState]:
            shape = as_matrices(param.shape)
            stacks = [grad.reshape(shape)], [past], [param.reshape(shape)]
            update, past = features.map_stacks(update_matrix, *stacks)[0]
            return update.reshape(param.shape), past

        # An accelerator rounds a product's inputs by default. Newton-Schulz steps and the whitening
        # factors feed each product into the next, so those errors would grow.
        with jax.default_matmul_precision("highest"):
            updates, tensors = features.update_tensors(update_tensor, grads, state.tensors, params)
        return updates, MuonControllerState(state.step + 1, state.num_steps, tensors)

    def _choose_hyperparameters(self, inputs: Float[Array, "12"]) -> Hyperparameters:
        """Applies the weights to the inputs, clipped to the ranges that meta-training covers."""
        low, high = jnp.asarray(list(_INPUT_RANGES.values()), jnp.float32).T
        chosen = Hyperparameters(*jnp.sum(self.weights * jnp.clip(inputs, low, high)[None], 1))
        # Longer runs want lower rates still. On validation, half the learned slope was safest.
        horizon = list(_INPUT_RANGES).index("horizon")
        beyond = jnp.maximum(inputs[horizon] - high[horizon], 0)
        return chosen._replace(rate=chosen.rate + self.weights[0, horizon] * beyond / 2)


def _controller_inputs(
    shape: tuple[int, ...],
    scale: Float[Array, ""],
    state: RuleState,
    progress: Float[Array, ""],
    num_steps: Float[Array, ""],
) -> Float[Array, "12"]:
    """The inputs for one matrix or vector: of order one, and centred on a typical training task.

    `scale` is the RMS of the parameters plus 0.01, and `progress` the fraction of the run that has
    passed.
    """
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
    return jnp.stack([jnp.asarray(inputs[name], jnp.float32) for name in _INPUT_RANGES])


def _init_rule(param: Matrix) -> RuleState:
    """The state before any gradient."""
    zeros = jnp.zeros_like(param)
    second = init_factors(*param.shape) if min(param.shape) > 1 else jnp.zeros_like(param)
    return RuleState(zeros, second, jnp.zeros((), param.dtype), jnp.array([0, 1, 0.7], param.dtype))


def _preconditioned_direction(
    grad: Matrix, state: RuleState, hyperparameters: Hyperparameters
) -> tuple[Matrix, RuleState]:
    """One matrix's or vector's preconditioned gradient, with an RMS of 1, and its next state.

    The state is kept in units of the largest RMS that the gradient has had, so that its squares
    stay within float32 at any scale of the loss. When that peak rises, the old averages are
    rescaled. A matrix's momentum is kept and orthogonalised in whitened coordinates, and the
    transposed factors map the result back to those of the parameters.
    """
    # Dividing before squaring keeps this from depending on the scale of the loss.
    largest = jnp.max(jnp.abs(grad))
    size = largest * rms(_safe_divide(grad, largest))
    peak = jnp.maximum(state.peak, size)
    grad, rescale = _safe_divide(grad, peak), _safe_divide(state.peak, peak)
    is_matrix = isinstance(state.second, tuple)
    if isinstance(state.second, tuple):
        grad = whiten(state.second, grad)

    decay = jax.nn.sigmoid(math.log(9) + hyperparameters.momentum)
    forget = jax.nn.sigmoid(-math.log(99) - hyperparameters.memory)
    momentum = decay * rescale * state.momentum + (1 - decay) * grad
    unit = normalise(grad)
    mixed = normalise(momentum) + (0.2 * is_matrix + 0.25 * hyperparameters.mix) * unit

    if isinstance(state.second, tuple):
        left, right = state.second
        direction = whiten((left.T, right.T), orthogonalise(mixed))
        dense = jnp.expm1(jnp.clip(hyperparameters.dense, 0, 4))
        diagonal = jnp.expm1(jnp.clip(hyperparameters.diagonal, 0, 4))
        # Whitening can make the step nearly orthogonal to the gradient, which then stops changing.
        # So it fades while each gradient nearly repeats the last, which noisy gradients never do.
        trust = jnp.clip((0.5 - state.readings[0]) / 0.2, 0, 1)
        second = update_factors(state.second, unit, 3 * forget, trust * dense, trust * diagonal)
        concentration = _spectral_concentration(unit)
    else:
        second = (1 - forget) * rescale**2 * state.second + forget * jnp.square(grad)
        direction = mixed / jnp.sqrt(second + 1e-30)
        concentration = state.readings[2]

    cosine = jnp.mean(unit * state.momentum) / rms(state.momentum)
    latest = jnp.stack([cosine, _safe_divide(size, peak), concentration])
    readings = 0.95 * state.readings + 0.05 * latest
    return normalise(direction), RuleState(momentum, second, peak, readings)


def _safe_divide(x: Array, divisor: Float[Array, ""]) -> Array:
    """`x / divisor`, or `x` itself if the divisor is zero, as it is before any gradient."""
    return x / jnp.where(divisor == 0, 1, divisor)


def rms(x: Float[Array, "..."]) -> Float[Array, ""]:
    """The root mean square. It is never zero, so it is safe to divide by."""
    return jnp.sqrt(jnp.mean(jnp.square(x)) + 1e-35)


@jax.custom_jvp
def normalise(x: Matrix) -> Matrix:
    """`x` over its RMS. At zero its derivative is taken as zero: a chain of them would overflow."""
    return x / rms(x)


@normalise.defjvp
def _normalise_jvp(primals: tuple[Matrix], tangents: tuple[Matrix]) -> tuple[Matrix, Matrix]:
    (x,), (tangent,) = primals, tangents
    unit, gain = normalise(x), jnp.where(jnp.any(x != 0), 1 / rms(x), 0)
    return unit, gain * (tangent - unit * jnp.mean(unit * tangent))


def orthogonalise(matrix: Matrix) -> Matrix:
    """Newton-Schulz steps towards the nearest matrix whose singular values are all 1."""
    rows, columns = matrix.shape
    if rows > columns:
        return orthogonalise(matrix.T).T
    matrix = matrix / (rms(matrix) * matrix.size**0.5)
    identity = jnp.eye(rows, dtype=matrix.dtype)

    def quintic(gram: Array) -> Array:
        return _LINEAR * identity + _CUBIC * gram + _QUINTIC * (gram @ gram)

    if columns < 2 * rows:
        return lax.fori_loop(0, _NEWTON_SCHULZ_STEPS, lambda _, x: quintic(x @ x.T) @ x, matrix)

    # The same steps, taken on the small Gram matrix, touch a long matrix twice and not ten times.
    def step(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        product, gram = carry
        factor = quintic(gram)
        return factor @ product, factor @ gram @ factor

    product, _ = lax.fori_loop(0, _NEWTON_SCHULZ_STEPS, step, (identity, matrix @ matrix.T))
    return product @ matrix


def _spectral_concentration(unit: Matrix) -> Float[Array, ""]:
    """From 0 if all the singular values are equal, to 1 at rank one. `unit` has an RMS of 1."""
    unit = unit if unit.shape[0] <= unit.shape[1] else unit.T
    short, long = unit.shape
    return jnp.log(jnp.maximum(short * (rms(unit @ unit.T) / long) ** 2, 1)) / math.log(short)


def init_factors(rows: int, columns: int) -> WhiteningFactors:
    """The factors before any gradient, which are identities.

    The longer side keeps only a diagonal if a square factor would take the whole state beyond four
    numbers for each parameter.
    """
    both_fit = rows**2 + columns**2 + 4 <= 3 * rows * columns

    def identity(size: int) -> Array:
        dense = both_fit or size == min(rows, columns)
        return jnp.eye(size, dtype=jnp.float32) if dense else jnp.ones(size, jnp.float32)

    return identity(rows), identity(columns)


def whiten(factors: WhiteningFactors, matrix: Matrix) -> Matrix:
    """L X Rᵀ, for the factors L and R."""
    left, right = factors
    matrix = left @ matrix if left.ndim == 2 else left[:, None] * matrix
    return matrix @ right.T if right.ndim == 2 else matrix * right[None, :]


def update_factors(
    factors: WhiteningFactors,
    whitened: Matrix,
    rate: Float[Array, ""],
    dense_strength: Float[Array, ""],
    diagonal_strength: Float[Array, ""],
) -> WhiteningFactors:
    """Moves each factor Q towards (I + k C)⁻¹, by at most `rate` in a typical direction.

    `whitened` is the whitened gradient, with an RMS of 1. C is its covariance on Q's side, and k is
    the strength. At 0 a factor stays the identity. As k grows, it tends to a multiple of the
    inverse cube root of the raw gradient's covariance.
    """

    def update(factor: Array, samples: Array) -> Array:
        strength = dense_strength if factor.ndim == 2 else diagonal_strength
        step = rate / (1 + strength)
        if factor.ndim == 1:
            return (factor + step) / (1 + step * (1 + strength * jnp.mean(jnp.square(samples), 1)))
        pull = strength / samples.shape[1] * (samples @ samples.T)
        # Bounding the step by the norm keeps a gradient of low rank from overshooting.
        step = step / (1 + step * (1 + len(samples) * rms(pull)))
        return factor + step * (jnp.eye(len(samples), dtype=samples.dtype) - factor - pull @ factor)

    return update(factors[0], whitened), update(factors[1], whitened.T)
