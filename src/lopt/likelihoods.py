"""What a model predicts: a distribution over the targets, which gives a loss and its curvature.

K-FAC needs more than the value of the loss. It needs the loss's curvature in the model's outputs,
which it carries back to the parameters. A likelihood gives that curvature as a square root S, by
which it can multiply a vector, so that the matrix itself is never formed.

A term of weight zero must add nothing to the loss, the gradient or the curvature, even if its
output or target is NaN. The helpers at the end of the file therefore replace such values before
anything is computed from them.
"""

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

_PerClass = Float[Array, "batch *positions classes"]
# A mean, and then a variance if that is learned.
_Moments = tuple[Float[Array, " batch *shape"], ...]


class MissingTargetsError(ValueError):
    """A likelihood was made without targets, so it has a curvature but no loss."""


class AbstractLikelihood(eqx.Module):
    """A distribution over a batch's targets, given a model's outputs z.

    K-FAC's `predict` returns one of these, or a tuple of them. A subclass defines `outputs`,
    `losses` and `fisher_root`. Gradients and noise have the structure and shapes of `outputs()`.
    They belong to each example's own loss, so they are not divided by the size of the batch.

    ```python
    class Poisson(lopt.AbstractLikelihood):
        log_rate: jax.Array  # (batch, features)
        counts: jax.Array

        def outputs(self):
            return self.log_rate

        def losses(self, outputs):
            return jnp.sum(jnp.exp(outputs) - self.counts * outputs, axis=1)

        def fisher_root(self, noise):
            return jnp.exp(self.log_rate / 2) * noise
    ```
    """

    @abc.abstractmethod
    def outputs(self) -> PyTree[Float[Array, "batch ..."]]:
        """Picks out the arrays z that depend on the model.

        **Returns:**

        A pytree of real arrays. The leading axis of each is the batch.
        """

    @abc.abstractmethod
    def losses(self, outputs: PyTree[Array]) -> Float[Array, " batch"]:
        """Computes each example's negative log-likelihood.

        **Arguments:**

        - `outputs`: The values to use for z, shaped like `outputs()`. K-FAC differentiates with
            respect to them, so the loss must use these and not the likelihood's own.

        **Returns:**

        One loss for each example, summed over everything within it.
        """

    @abc.abstractmethod
    def fisher_root(self, noise: PyTree[Array]) -> PyTree[Array]:
        """Multiplies by a matrix S for which S Sᵀ is each example's Fisher information in z.

        **Arguments:**

        - `noise`: The vector to multiply, shaped like `outputs()`. The result must be linear in it.

        **Returns:**

        S times `noise`, shaped like `outputs()`.
        """

    def ggn_root(self, noise: PyTree[Array]) -> PyTree[Array]:
        """Multiplies by a matrix S for which S Sᵀ is the Hessian in z of each example's loss.

        The `ggn` modes use it. By default it is `fisher_root`, which is right for an exponential
        family whose natural parameters are z.

        **Arguments:**

        - `noise`: The vector to multiply, shaped like `outputs()`. The result must be linear in it.

        **Returns:**

        S times `noise`, shaped like `outputs()`.
        """
        return self.fisher_root(noise)

    def sample_gradient(self, key: PRNGKeyArray) -> PyTree[Array]:
        """Draws targets from the distribution, and takes the gradient in z of their loss.

        By default it returns normal noise with the same covariance, the Fisher information.

        **Arguments:**

        - `key`: The random key for the draw.

        **Returns:**

        Each example's gradient, shaped like `outputs()`.
        """
        return self.fisher_root(optax.tree.random_like(key, self.outputs()))

    def weights_of_outputs(self) -> PyTree[Array]:
        """Reports the weight of each output's term in the loss.

        K-FAC reads it to leave padding out of its factors, and to tell a mean from a sum. The
        losses, roots and gradients must apply the weight themselves.

        **Returns:**

        The weights, shaped like `outputs()`. By default, ones.
        """
        return jax.tree.map(jnp.ones_like, self.outputs())

    def loss(self) -> Float[Array, ""]:
        """The negative log-likelihood, summed within an example and averaged over the batch.

        An example of weight zero adds nothing to the sum, but counts in the size of the batch.

        **Returns:**

        A scalar. K-FAC's curvature is on this scale.
        """
        return jnp.mean(self.losses(self.outputs()))


@final
class Categorical(AbstractLikelihood):
    """Each target is one of several classes. The loss is the softmax cross-entropy.

    ```python
    def predict(model, batch, key):
        x, labels = batch
        return lopt.Categorical(jax.vmap(model)(x), labels)
    ```

    **Arguments:**

    - `logits`: The model's outputs, of shape `(batch, ..., classes)`.
    - `labels`: Integers of shape `(batch, ...)`, or probabilities shaped like `logits`. An integer
        that is no class makes the loss NaN, unless its weight is zero. A row of probabilities
        counts by its sum, so one of zeros is padding. They may be left out if only the Fisher
        information is needed, and not the loss.
    - `weight`: Multiplies each label's loss: a number, or an array that broadcasts to `(batch,
        ...)`, such as a padding mask.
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
        self.weight = _as_coefficient("weight", weight, shape[:-1], self.logits, or_zero=True)
        if self.labels is not None and self.labels.shape != shape:
            floating = jnp.issubdtype(self.labels.dtype, jnp.inexact)
            if floating or self.labels.shape != shape[:-1]:
                raise ValueError(
                    f"For logits of shape {shape}, `labels` must be integers of shape {shape[:-1]} "
                    f"or probabilities of shape {shape}, got {self.labels.dtype} of shape "
                    f"{self.labels.shape}. Classes go on the last axis of the logits."
                )

    def outputs(self) -> _PerClass:
        return self.logits

    def weights_of_outputs(self) -> _PerClass:
        return jnp.broadcast_to(self._total_weight(), self.logits.shape)

    def losses(self, outputs: _PerClass) -> Float[Array, " batch"]:
        labels = _require_targets("labels", self.labels)
        weight = self.weight[..., None]
        log_p = jax.nn.log_softmax(_fill_padding(outputs, weight))
        if labels.shape == outputs.shape:
            labels = _fill_padding(labels, weight)
            # A class that is ruled out by a logit of -inf costs nothing if its label is zero.
            terms = -jnp.sum(labels.astype(log_p.dtype) * jnp.where(labels == 0, 0, log_p), -1)
        else:
            labels = labels.astype(jnp.int32)
            terms = -jnp.take_along_axis(log_p, labels[..., None], -1, mode="clip")[..., 0]
            terms = jnp.where((labels >= 0) & (labels < log_p.shape[-1]), terms, jnp.nan)
        return _sum_within_examples(terms, self.weight)

    def fisher_root(self, noise: _PerClass) -> _PerClass:
        weight = self._total_weight()
        # The exponential keeps a finite derivative where p underflows; a square root would not.
        root_p = jnp.exp(jax.nn.log_softmax(_fill_padding(self.logits, weight)) / 2)
        scaled = root_p * noise
        centred = scaled - root_p**2 * jnp.sum(scaled, -1, keepdims=True)
        return _times_root_weight(centred, weight)

    def sample_gradient(self, key: PRNGKeyArray) -> _PerClass:
        weight = self._total_weight()
        p = jax.nn.softmax(_fill_padding(self.logits, weight))
        drawn = jax.nn.one_hot(jr.categorical(key, self.logits), p.shape[-1], dtype=p.dtype)
        return _times_root_weight(p - drawn, weight)

    def _total_weight(self) -> Float[Array, "batch *positions 1"]:
        """What multiplies the curvature: the Hessian of -Σ y log p is (Σ y) (diag p - p pᵀ)."""
        weight = self.weight[..., None]
        if self.labels is None or self.labels.shape != self.logits.shape:
            return weight
        labels = _fill_padding(self.labels.astype(weight.dtype), weight)
        return weight * jnp.sum(labels, -1, keepdims=True)


@final
class Bernoulli(AbstractLikelihood):
    """Each target is an independent yes or no. The loss is the sigmoid cross-entropy.

    ```python
    def predict(autoencoder, pixels, key):
        return lopt.Bernoulli(jax.vmap(autoencoder)(pixels), pixels)
    ```

    **Arguments:**

    - `logits`: The model's outputs, of shape `(batch, ...)`.
    - `targets`: Numbers from 0 to 1, shaped like `logits`. They may be left out if only the Fisher
        information is needed, and not the loss.
    - `weight`: Multiplies each target's loss: a number, or an array that broadcasts to `logits`,
        such as a padding mask. Where it is zero the target may be anything, NaN included.
    """

    logits: Float[Array, " batch *shape"]
    targets: Float[Array, " batch *shape"] | None
    weight: Float[Array, " batch *shape"]

    def __init__(
        self, logits: ArrayLike, targets: ArrayLike | None = None, *, weight: ArrayLike = 1.0
    ):
        self.logits = _as_output("logits", logits, ("batch",))
        self.targets = _as_targets(targets, "logits", self.logits)
        self.weight = _as_coefficient(
            "weight", weight, self.logits.shape, self.logits, or_zero=True
        )

    def outputs(self) -> Float[Array, " batch *shape"]:
        return self.logits

    def weights_of_outputs(self) -> Float[Array, " batch *shape"]:
        return self.weight

    def losses(self, outputs: Float[Array, " batch *shape"]) -> Float[Array, " batch"]:
        logits = _fill_padding(outputs, self.weight)
        targets = _fill_padding(_require_targets("targets", self.targets), self.weight)
        return _sum_within_examples(jax.nn.softplus(logits) - targets * logits, self.weight)

    def fisher_root(self, noise: Float[Array, " batch *shape"]) -> Float[Array, " batch *shape"]:
        # This is √(p(1 - p)), with a finite derivative where p rounds to 0 or 1.
        half = jnp.exp(-jnp.abs(_fill_padding(self.logits, self.weight)) / 2)
        return _times_root_weight(half / (1 + half**2) * noise, self.weight)

    def sample_gradient(self, key: PRNGKeyArray) -> Float[Array, " batch *shape"]:
        p = jax.nn.sigmoid(_fill_padding(self.logits, self.weight))
        return _times_root_weight(p - jr.bernoulli(key, p).astype(p.dtype), self.weight)


@final
class Normal(AbstractLikelihood):
    """Independent real targets y, with the loss (y - mean)² / (2 variance) + log(2π variance) / 2.

    With a learned variance the loss is not convex in the mean and variance, so the `ggn` modes take
    its Hessian in mean/√variance and 1/√variance, in which it is convex. Averaged over the targets
    that the model predicts, that Hessian is the Fisher information.

    ```python
    def predict(model, batch, key):
        x, y = batch
        return lopt.Normal(jax.vmap(model)(x), y)
    ```

    **Arguments:**

    - `mean`: The model's outputs, of shape `(batch, ...)`.
    - `targets`: Real numbers, shaped like `mean`. They may be left out if only the Fisher
        information is needed, and not the loss.
    - `variance`: A number, or an array that broadcasts to `mean`. A JAX array counts as an output
        of the model, so it may be learned. At the default the loss is the squared error plus a
        constant.
    - `weight`: Multiplies each target's loss: a number, or an array that broadcasts to `mean`, such
        as a padding mask. Where it is zero the target may be anything, NaN included.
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
        self.variance = _as_coefficient("variance", variance, self.mean.shape, self.mean)
        self.weight = _as_coefficient("weight", weight, self.mean.shape, self.mean, or_zero=True)
        self.learned_variance = isinstance(variance, jax.Array)

    def outputs(self) -> _Moments:
        return self._as_moments(self.mean, self.variance)

    def weights_of_outputs(self) -> _Moments:
        return self._as_moments(self.weight, self.weight)

    def losses(self, outputs: _Moments) -> Float[Array, " batch"]:
        mean, variance = outputs if self.learned_variance else (*outputs, self.variance)
        variance = _fill_padding(variance, self.weight)
        terms = (self._error(mean) ** 2 / variance + jnp.log(2 * math.pi * variance)) / 2
        return _sum_within_examples(terms, self.weight)

    def fisher_root(self, noise: _Moments) -> _Moments:
        return self._from_standardised(noise[0], noise[-1] * math.sqrt(2))

    def ggn_root(self, noise: _Moments) -> _Moments:
        if not self.learned_variance:
            return self.fisher_root(noise)
        residual = self._error(self.mean) / jnp.sqrt(_fill_padding(self.variance, self.weight))
        return self._from_standardised(noise[0], residual * noise[0] + noise[1])

    def sample_gradient(self, key: PRNGKeyArray) -> _Moments:
        residual = jr.normal(key, self.mean.shape, self.mean.dtype)
        return self._from_standardised(-residual, 1 - residual**2)

    def _error(self, mean: Array) -> Array:
        return _fill_padding(_require_targets("targets", self.targets) - mean, self.weight)

    def _from_standardised(self, mean: Array, log_scale: Array) -> _Moments:
        """Turns standardised cotangents into cotangents on the outputs, times √weight.

        `mean` is a cotangent on the mean measured in standard deviations, and `log_scale` is one on
        log √variance.
        """
        variance = _fill_padding(self.variance, self.weight)
        return self._as_moments(
            _times_root_weight(mean / jnp.sqrt(variance), self.weight),
            _times_root_weight(log_scale / (2 * variance), self.weight),
        )

    def _as_moments(self, mean: Array, variance: Array) -> _Moments:
        """Arranges the two as `outputs()` is, which holds the variance only if it is learned."""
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
    """Checks that a model's output is real and has the named `axes`, and widens it to float32."""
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


def _as_coefficient(
    name: str, value: ArrayLike, shape: tuple[int, ...], output: Array, *, or_zero: bool = False
) -> Float[Array, "..."]:
    """Checks a weight or a variance, and gives it this `shape` and the dtype of `output`."""
    if isinstance(value, Real):
        check_positive(name, value, or_zero=or_zero)
    array = _as_real(name, value).astype(output.dtype)
    try:
        return jnp.broadcast_to(array, shape)
    except ValueError:
        raise ValueError(
            f"`{name}` must broadcast to shape {shape}, got shape {jnp.shape(value)}."
        ) from None


def _require_targets(name: str, value: Array | None) -> Shaped[Array, "..."]:
    if value is None:
        raise MissingTargetsError(f"The loss needs the likelihood's `{name}`, but none were given.")
    return value


def _fill_padding(array: Array, weight: Array) -> Array:
    """Puts ones where the weight is zero.

    Masking a result is not enough: a NaN or an infinity that went into it would reach the gradient.
    """
    return jnp.where(weight == 0, jnp.ones((), array.dtype), array)


def _times_root_weight(array: Array, weight: Array) -> Array:
    """√weight times the array: zero, with a finite derivative, wherever the weight is zero."""
    return jnp.where(weight == 0, 0, jnp.sqrt(_fill_padding(weight, weight)) * array)


def _sum_within_examples(terms: Array, weight: Array) -> Float[Array, " batch"]:
    return jnp.sum(jnp.where(weight == 0, 0, weight * terms), tuple(range(1, terms.ndim)))
