"""What a model predicts: a distribution over the targets, which gives a loss and its curvature."""

import abc
import math
from numbers import Real
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import optax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree, Shaped

from lopt._internal.checks import check_positive

# A mean, and then a variance if that is learned.
_Moments = tuple[Float[Array, " batch *shape"], ...]


class AbstractLikelihood(eqx.Module):
    """A distribution over a batch's targets, given a model's outputs z.

    Gradients and noise have the structure and shapes of `outputs()`. They belong to each example's
    own loss, so they carry no 1/B.
    """

    @abc.abstractmethod
    def outputs(self) -> PyTree[Float[Array, "batch ..."]]:
        """The arrays z that depend on the model. The leading axis of each is the batch."""

    @abc.abstractmethod
    def losses(self, outputs: PyTree[Array]) -> Float[Array, " batch"]:
        """Each example's negative log-likelihood, with `outputs` in place of z."""

    @abc.abstractmethod
    def fisher_root(self, noise: PyTree[Array]) -> PyTree[Array]:
        """Multiplies `noise` by a matrix S for which S Sᵀ is the Fisher information in z."""

    def ggn_root(self, noise: PyTree[Array]) -> PyTree[Array]:
        """The same for the loss's Hessian in z. By default that is the Fisher information."""
        return self.fisher_root(noise)

    def sample_gradient(self, key: PRNGKeyArray) -> PyTree[Array]:
        """The gradient in z at sampled targets. By default, normal noise of the same covariance."""
        return self.fisher_root(optax.tree.random_like(key, self.outputs()))

    def weights_of_outputs(self) -> PyTree[Array]:
        """The weight of each output's term in the loss, shaped like `outputs()`. By default, ones.

        K-FAC reads only where it is zero, to leave padding out of its factors. The losses, roots
        and gradients must apply the weight themselves.
        """
        return jax.tree.map(jnp.ones_like, self.outputs())

    def loss(self) -> Float[Array, ""]:
        """The negative log-likelihood, summed within an example and averaged over the batch.

        An example of weight zero adds nothing to the sum, but counts in the size of the batch.
        """
        return jnp.mean(self.losses(self.outputs()))


@final
class Categorical(AbstractLikelihood):
    """One of several classes: softmax cross-entropy.

    **Arguments:**

    - `logits`: Of shape `(batch, ..., classes)`.
    - `labels`: Integers of shape `(batch, ...)`, or probabilities shaped like `logits`. An integer
        that is no class makes the loss NaN, unless its weight is zero.
    - `weight`: Multiplies each label's loss: a number, or an array such as a padding mask.
    """

    logits: Float[Array, "batch *positions classes"]
    labels: Shaped[Array, "batch ..."] | None
    weight: Float[Array, " batch *positions"]

    def __init__(
        self, logits: ArrayLike, labels: ArrayLike | None = None, *, weight: ArrayLike = 1.0
    ):
        self.logits = _as_output("logits", logits, ("batch", "classes"))
        self.labels = None if labels is None else _as_real("labels", labels)
        shape = self.logits.shape
        self.weight = _as_factor("weight", weight, shape[:-1], self.logits, or_zero=True)
        if self.labels is not None and self.labels.shape != shape:
            floating = jnp.issubdtype(self.labels.dtype, jnp.inexact)
            if floating or self.labels.shape != shape[:-1]:
                raise ValueError(
                    f"For logits of shape {shape}, `labels` must be integers of shape {shape[:-1]} "
                    f"or probabilities of shape {shape}, got {self.labels.dtype} of shape "
                    f"{self.labels.shape}. Classes go on the last axis of the logits."
                )

    def outputs(self) -> Float[Array, "batch *positions classes"]:
        return self.logits

    def weights_of_outputs(self) -> Float[Array, "batch *positions classes"]:
        return jnp.broadcast_to(self.weight[..., None], self.logits.shape)

    def losses(self, outputs: Float[Array, "batch *positions classes"]) -> Float[Array, " batch"]:
        labels, weight = _given("labels", self.labels), self.weight[..., None]
        log_p = jax.nn.log_softmax(_fill_absent(outputs, weight))
        if labels.shape == outputs.shape:
            labels = _fill_absent(labels, weight)
            # A class that is ruled out by a logit of -inf costs nothing unless it has a share.
            terms = -jnp.sum(labels.astype(log_p.dtype) * jnp.where(labels == 0, 0, log_p), -1)
        else:
            labels = labels.astype(jnp.int32)
            terms = -jnp.take_along_axis(log_p, labels[..., None], -1, mode="clip")[..., 0]
            terms = jnp.where((labels >= 0) & (labels < log_p.shape[-1]), terms, jnp.nan)
        return _sum_within_examples(terms, self.weight)

    def fisher_root(
        self, noise: Float[Array, "batch *positions classes"]
    ) -> Float[Array, "batch *positions classes"]:
        weight = self.weight[..., None]
        # The exponential keeps a finite derivative where p underflows; a square root would not.
        root_p = jnp.exp(jax.nn.log_softmax(_fill_absent(self.logits, weight)) / 2)
        scaled = root_p * noise
        centred = scaled - root_p**2 * jnp.sum(scaled, -1, keepdims=True)
        return _times_root(centred, weight)

    def sample_gradient(self, key: PRNGKeyArray) -> Float[Array, "batch *positions classes"]:
        weight = self.weight[..., None]
        p = jax.nn.softmax(_fill_absent(self.logits, weight))
        drawn = jax.nn.one_hot(jr.categorical(key, self.logits), p.shape[-1], dtype=p.dtype)
        return _times_root(p - drawn, weight)


@final
class Bernoulli(AbstractLikelihood):
    """Independent yes-or-no targets: sigmoid cross-entropy.

    **Arguments:**

    - `logits`: Of shape `(batch, ...)`.
    - `targets`: Between 0 and 1, shaped like `logits`.
    - `weight`: Multiplies each target's loss: a number, or an array such as a padding mask.
    """

    logits: Float[Array, " batch *shape"]
    targets: Float[Array, " batch *shape"] | None
    weight: Float[Array, " batch *shape"]

    def __init__(
        self, logits: ArrayLike, targets: ArrayLike | None = None, *, weight: ArrayLike = 1.0
    ):
        self.logits = _as_output("logits", logits, ("batch",))
        self.targets = _as_targets(targets, "logits", self.logits)
        self.weight = _as_factor("weight", weight, self.logits.shape, self.logits, or_zero=True)

    def outputs(self) -> Float[Array, " batch *shape"]:
        return self.logits

    def weights_of_outputs(self) -> Float[Array, " batch *shape"]:
        return self.weight

    def losses(self, outputs: Float[Array, " batch *shape"]) -> Float[Array, " batch"]:
        logits = _fill_absent(outputs, self.weight)
        targets = _fill_absent(_given("targets", self.targets), self.weight)
        return _sum_within_examples(jax.nn.softplus(logits) - targets * logits, self.weight)

    def fisher_root(self, noise: Float[Array, " batch *shape"]) -> Float[Array, " batch *shape"]:
        # This is √(p(1 - p)), with a finite derivative where p rounds to 0 or 1.
        half = jnp.exp(-jnp.abs(_fill_absent(self.logits, self.weight)) / 2)
        return _times_root(half / (1 + half**2) * noise, self.weight)

    def sample_gradient(self, key: PRNGKeyArray) -> Float[Array, " batch *shape"]:
        p = jax.nn.sigmoid(_fill_absent(self.logits, self.weight))
        return _times_root(p - jr.bernoulli(key, p).astype(p.dtype), self.weight)


@final
class Normal(AbstractLikelihood):
    """Independent real targets: (y - mean)² / (2 variance) + log(2π variance) / 2.

    With a learned variance the loss is not convex in the mean and variance, so the `ggn` modes take
    its Hessian in mean/√variance and 1/√variance, where it is. Averaged over the targets that the
    model predicts, that is the Fisher information.

    **Arguments:**

    - `mean`: Of shape `(batch, ...)`.
    - `targets`: Shaped like `mean`.
    - `variance`: A number, or an array that broadcasts to `mean` and may be learned. At the default
        the loss is the squared error plus a constant.
    - `weight`: Multiplies each target's loss: a number, or an array such as a padding mask.
    """

    mean: Float[Array, " batch *shape"]
    targets: Float[Array, " batch *shape"] | None
    variance: Float[Array, " batch *shape"]
    weight: Float[Array, " batch *shape"]
    learned_variance: bool = eqx.field(static=True)

    def __init__(
        self,
        mean: ArrayLike,
        targets: ArrayLike | None = None,
        variance: ArrayLike = 0.5,
        *,
        weight: ArrayLike = 1.0,
    ):
        self.mean = _as_output("mean", mean, ("batch",))
        self.targets = _as_targets(targets, "mean", self.mean)
        self.variance = _as_factor("variance", variance, self.mean.shape, self.mean)
        self.weight = _as_factor("weight", weight, self.mean.shape, self.mean, or_zero=True)
        self.learned_variance = isinstance(variance, jax.Array)

    def outputs(self) -> _Moments:
        return self._pack(self.mean, self.variance)

    def weights_of_outputs(self) -> _Moments:
        return self._pack(self.weight, self.weight)

    def losses(self, outputs: _Moments) -> Float[Array, " batch"]:
        mean, variance = outputs if self.learned_variance else (*outputs, self.variance)
        variance = _fill_absent(variance, self.weight)
        terms = (self._error(mean) ** 2 / variance + jnp.log(2 * math.pi * variance)) / 2
        return _sum_within_examples(terms, self.weight)

    def fisher_root(self, noise: _Moments) -> _Moments:
        return self._from_standard(noise[0], noise[-1] * math.sqrt(2))

    def ggn_root(self, noise: _Moments) -> _Moments:
        if not self.learned_variance:
            return self.fisher_root(noise)
        residual = self._error(self.mean) / jnp.sqrt(_fill_absent(self.variance, self.weight))
        return self._from_standard(noise[0], residual * noise[0] + noise[1])

    def sample_gradient(self, key: PRNGKeyArray) -> _Moments:
        residual = jr.normal(key, self.mean.shape, self.mean.dtype)
        return self._from_standard(-residual, 1 - residual**2)

    def _error(self, mean: Array) -> Array:
        return _fill_absent(_given("targets", self.targets) - mean, self.weight)

    def _from_standard(self, mean: Array, log_scale: Array) -> _Moments:
        """Converts a cotangent on the mean, in standard deviations, and on log √variance."""
        variance = _fill_absent(self.variance, self.weight)
        return self._pack(
            _times_root(mean / jnp.sqrt(variance), self.weight),
            _times_root(log_scale / (2 * variance), self.weight),
        )

    def _pack(self, mean: Array, variance: Array) -> _Moments:
        return (mean, variance) if self.learned_variance else (mean,)


def _as_real(name: str, value: ArrayLike) -> Shaped[Array, "..."]:
    array = jnp.asarray(value)
    if jnp.iscomplexobj(array):
        raise ValueError(
            f"`{name}` must be real, got {array.dtype}. For a squared error between complex "
            "numbers, give `Normal` both the mean and the targets as "
            "`jnp.stack([z.real, z.imag], -1)`."
        )
    return array


def _as_output(name: str, value: ArrayLike, axes: tuple[str, ...]) -> Float[Array, "..."]:
    """A model's output, in float32 or wider."""
    array = _as_real(name, value)
    if array.ndim < len(axes) or not jnp.issubdtype(array.dtype, jnp.floating):
        raise ValueError(
            f"`{name}` must be floating-point, with at least the axes ({', '.join(axes)}), got "
            f"{array.dtype} of shape {array.shape}. Apply the model with `jax.vmap(model)(x)`."
        )
    return array.astype(jnp.float32) if array.dtype.itemsize < 4 else array


def _as_targets(value: ArrayLike | None, name: str, output: Array) -> Float[Array, "..."] | None:
    if value is None:
        return None
    if jnp.shape(value) != output.shape:
        raise ValueError(
            f"`targets` must have the shape of `{name}`, {output.shape}, got {jnp.shape(value)}. "
            "Reshape one of them: they are not broadcast."
        )
    return _as_real("targets", value).astype(output.dtype)


def _as_factor(
    name: str, value: ArrayLike, shape: tuple[int, ...], output: Array, *, or_zero: bool = False
) -> Float[Array, "..."]:
    if isinstance(value, Real):
        check_positive(name, value, or_zero=or_zero)
    array = _as_real(name, value).astype(output.dtype)
    try:
        return jnp.broadcast_to(array, shape)
    except ValueError:
        raise ValueError(
            f"`{name}` must broadcast to shape {shape}, got shape {jnp.shape(value)}."
        ) from None


def _given(name: str, value: Array | None) -> Shaped[Array, "..."]:
    if value is None:
        raise ValueError(f"This needs the likelihood's `{name}`, but it was made without them.")
    return value


def _fill_absent(array: Array, weight: Array) -> Array:
    """Puts ones where the weight is zero.

    Masking a result is not enough: a NaN or an infinity that went into it would reach the gradient.
    """
    return jnp.where(weight == 0, jnp.ones((), array.dtype), array)


def _times_root(array: Array, weight: Array) -> Array:
    """√weight times the array: zero, with a finite derivative, wherever the weight is zero."""
    return jnp.where(weight == 0, 0, jnp.sqrt(_fill_absent(weight, weight)) * array)


def _sum_within_examples(terms: Array, weight: Array) -> Float[Array, " batch"]:
    return jnp.sum(jnp.where(weight == 0, 0, weight * terms), tuple(range(1, terms.ndim)))
