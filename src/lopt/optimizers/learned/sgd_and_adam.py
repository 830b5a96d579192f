"""SGD, momentum and Adam, with hyperparameters that meta-training can change.

These are the smallest learned optimizers. At their initial values they give optax's updates. Each
stores a positive hyperparameter as a logarithm and a decay as a logit, so that any value of its
weights is valid, and has a property that reads the hyperparameter back. The update rules at the end
are shared with the controllers, which set the hyperparameters anew at each step.
"""

from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from lopt import features
from lopt.optimizers.optimizer import AbstractOptimizer, InitialValue, as_log, as_logit


@final
class LearnableSGD(AbstractOptimizer):
    """SGD with a meta-learned rate and weight decay. The update is -rate * g - weight_decay * p.

    **Arguments:**

    - `rate`: The initial learning rate.
    - `weight_decay`: Its initial value, which is not multiplied by the rate. `None` leaves it out.
    """

    log_rate: Float[Array, ""]
    log_weight_decay: Float[Array, ""] | None

    def __init__(self, rate: InitialValue = 0.01, weight_decay: InitialValue | None = None):
        self.log_rate = as_log("rate", rate)
        self.log_weight_decay = (
            None if weight_decay is None else as_log("weight_decay", weight_decay)
        )

    @property
    def rate(self) -> Float[Array, "*batch"]:
        """The learning rate."""
        return jnp.exp(self.log_rate)

    @property
    def weight_decay(self) -> Float[Array, "*batch"] | None:
        """The weight decay, if there is one."""
        return None if self.log_weight_decay is None else jnp.exp(self.log_weight_decay)

    def init(self, params: PyTree) -> None:
        return None

    def update(self, grads: PyTree, state: None, params: PyTree) -> tuple[PyTree, None]:
        return sgd_updates(grads, params, self.rate, self.weight_decay), None


@final
class LearnableMomentum(AbstractOptimizer):
    """Heavy-ball momentum, as in `optax.sgd`: m <- momentum * m + g, and the update is -rate * m.

    **Arguments:**

    - `rate`: The initial learning rate.
    - `momentum`: The initial decay, between 0 and 1.
    """

    log_rate: Float[Array, ""]
    logit_momentum: Float[Array, ""]

    def __init__(self, rate: InitialValue = 0.01, momentum: InitialValue = 0.9):
        self.log_rate = as_log("rate", rate)
        self.logit_momentum = as_logit("momentum", momentum)

    @property
    def rate(self) -> Float[Array, "*batch"]:
        """The learning rate."""
        return jnp.exp(self.log_rate)

    @property
    def momentum(self) -> Float[Array, "*batch"]:
        """The velocity's decay."""
        return jax.nn.sigmoid(self.logit_momentum)

    def init(self, params: PyTree) -> list[Array]:
        return features.init_tensors(jnp.zeros_like, params)

    def update(
        self, grads: PyTree, state: list[Array], params: PyTree
    ) -> tuple[PyTree, list[Array]]:
        rate, momentum = self.rate, self.momentum

        def rule(grad: Array, velocity: Array, param: Array) -> tuple[Array, Array]:
            velocity = momentum * velocity + grad
            return -rate * velocity, velocity

        return features.update_tensors(rule, grads, state, params)

    def state_by_path(self, state: list[Array], params: PyTree) -> dict[str, PyTree]:
        return features.by_path(state, params)


class AdamMoments(eqx.Module):
    """One tensor's averages of g and g^2, both debiased.

    `masses` are the same two averages of the constant 1. They take the place of Adam's 1 - b^t,
    which holds only while the decays stay fixed.
    """

    first: Array
    second: Array
    masses: Array

    def root(self) -> Array:
        """The root of the second moment, with a finite derivative at zero."""
        return jnp.sqrt(self.second + 1e-30)


@final
class LearnableAdam(AbstractOptimizer):
    """Adam, as in `optax.adam`. See Kingma and Ba 2015.

    ```python
    adam = lopt.LearnableAdam(rate=3e-4)
    params = grads = jnp.ones(3)
    updates, state = adam.update(grads, adam.init(params), params)
    ```

    **Arguments:**

    - `rate`: The initial learning rate.
    - `b1`, `b2`: The initial decays of the first and second moments, between 0 and 1.
    - `eps`: The initial value of what is added to the root of the second moment.
    """

    log_rate: Float[Array, ""]
    logit_b1: Float[Array, ""]
    logit_b2: Float[Array, ""]
    log_eps: Float[Array, ""]

    def __init__(
        self,
        rate: InitialValue = 1e-3,
        b1: InitialValue = 0.9,
        b2: InitialValue = 0.999,
        eps: InitialValue = 1e-8,
    ):
        self.log_rate, self.log_eps = as_log("rate", rate), as_log("eps", eps)
        self.logit_b1, self.logit_b2 = as_logit("b1", b1), as_logit("b2", b2)

    @property
    def rate(self) -> Float[Array, "*batch"]:
        """The learning rate."""
        return jnp.exp(self.log_rate)

    @property
    def b1(self) -> Float[Array, "*batch"]:
        """The first moment's decay."""
        return jax.nn.sigmoid(self.logit_b1)

    @property
    def b2(self) -> Float[Array, "*batch"]:
        """The second moment's decay."""
        return jax.nn.sigmoid(self.logit_b2)

    @property
    def eps(self) -> Float[Array, "*batch"]:
        """What is added to the root of the second moment."""
        return jnp.exp(self.log_eps)

    def init(self, params: PyTree) -> list[AdamMoments]:
        return features.init_tensors(init_moments, params)

    def update(
        self, grads: PyTree, state: list[AdamMoments], params: PyTree
    ) -> tuple[PyTree, list[AdamMoments]]:
        def rule(grad: Array, moments_and_magnitude: tuple, _: Array) -> tuple[Array, AdamMoments]:
            moments, magnitude = moments_and_magnitude
            return adam_update(self, grad, moments, magnitude)

        # The rule sees only real arrays, so a complex gradient's magnitude is found here, and is
        # passed in beside the moments.
        stacks = features.stack(jax.tree.map(_magnitude, grads), params)
        # The state of a stack of one tensor has no stack axis, so its magnitude must have none.
        magnitudes = [stack if len(stack) > 1 else jnp.squeeze(stack, 0) for stack in stacks]
        states = list(zip(state, magnitudes, strict=True))
        return features.update_tensors(rule, grads, states, params)

    def state_by_path(self, state: list[AdamMoments], params: PyTree) -> dict[str, PyTree]:
        return features.by_path(state, params)


def sgd_updates(
    grads: PyTree, params: PyTree, rate: Array, weight_decay: Array | None = None
) -> PyTree:
    """-rate * g - weight_decay * p for every tensor."""
    stacks = [-rate * grad for grad in features.stack(grads, params)]
    if weight_decay is not None:
        pairs = zip(stacks, features.stack(params, params), strict=True)
        stacks = [update - weight_decay * param for update, param in pairs]
    return features.unstack(stacks, grads, params)


def _magnitude(grad: Any) -> Any:
    """The value whose square goes into Adam's second moment.

    That is the gradient itself if it is real. A complex one gets |g| as both its real and its
    imaginary part, so that the two share one second moment, as in optax.
    """
    is_complex = eqx.is_array_like(grad) and jnp.iscomplexobj(grad)
    return jax.lax.complex(jnp.abs(grad), jnp.abs(grad)) if is_complex else grad


def init_moments(param: Array) -> AdamMoments:
    """The moments before any gradient."""
    return AdamMoments(jnp.zeros_like(param), jnp.zeros_like(param), jnp.zeros(2, param.dtype))


def adam_update(
    adam: LearnableAdam, grad: Array, moments: AdamMoments, magnitude: Array
) -> tuple[Array, AdamMoments]:
    """Adam's update of one tensor, and its next moments.

    The second moment averages the square of `magnitude`, which for a real tensor is `grad`. The
    moments are kept debiased, so the decays of `adam` may differ from one step to the next.
    """
    # 1 - b, without the cancellation that would cost a decay near 1 most of its digits.
    weights = jax.nn.sigmoid(-jnp.stack([adam.logit_b1, adam.logit_b2]))
    masses = moments.masses + weights * (1 - moments.masses)
    debiased_weights = weights / masses
    moments = AdamMoments(
        moments.first + debiased_weights[0] * (grad - moments.first),
        moments.second + debiased_weights[1] * (jnp.square(magnitude) - moments.second),
        masses,
    )
    return -adam.rate * moments.first / (moments.root() + adam.eps), moments
