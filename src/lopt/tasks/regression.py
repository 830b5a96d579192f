"""Networks that predict real values: a data set's targets, or its inputs.

`RegressionMLP` predicts the targets and `Autoencoder` the inputs. Both sum their loss within an
example and average it over the batch. A squared error is the negative log-likelihood of `Normal` at
its default variance of 1/2, less a constant, so the likelihood that `predict` gives K-FAC has the
same gradient as the error.
"""

import math
from collections.abc import Sequence
from typing import Literal, final

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped

from lopt._internal.checks import check_choice, check_count, check_positive
from lopt.datasets.dataset import Dataset
from lopt.datasets.host_rows import HostColumn
from lopt.likelihoods import Bernoulli, Normal
from lopt.tasks.networks import MLP, ActivationName, check_activation
from lopt.tasks.supervised import AbstractDataTask, Batch, as_widths, check_data, clip_loss, is_text


@final
class RegressionMLP(AbstractDataTask):
    """A dense network that is scored by squared error, summed within an example.

    ```python
    task = lopt.tasks.RegressionMLP(lopt.datasets.load("diabetes"), hidden=(24, 24))
    ```

    **Arguments:**

    - `data`: A data set with real targets. Inputs and targets are flattened.
    - `hidden`: The width of each hidden layer. With none, this is linear regression.
    - `batch_size`: Examples per step.
    - `activation`: The name of a function in `jax.nn`.
    """

    data: Dataset
    hidden: tuple[int, ...] = eqx.field(static=True)
    batch_size: int = eqx.field(static=True)
    activation: ActivationName = eqx.field(static=True)

    def __init__(
        self,
        data: Dataset,
        hidden: Sequence[int] = (32,),
        batch_size: int = 128,
        *,
        activation: ActivationName = "relu",
    ):
        check_data(data)
        if data.classes:
            raise ValueError(
                f"RegressionMLP needs real targets, but `data` has {data.num_classes} classes. If "
                'they are quantities, load it with `kind="values"`.'
            )
        if data.y.size == 0:
            raise ValueError("RegressionMLP needs targets, but `data` has none.")
        check_activation("activation", activation)
        self.data = data
        self.hidden = as_widths("hidden", hidden)
        self.batch_size = batch_size
        self.activation = activation

    def init(self, key: PRNGKeyArray) -> MLP:
        sizes = (math.prod(self.data.input_shape), *self.hidden, math.prod(self.data.y.shape[1:]))
        return MLP(sizes, self.activation, key=key)

    def predict(self, model: MLP, batch: Batch, key: PRNGKeyArray) -> Normal:
        x, y = batch
        return Normal(jax.vmap(model)(x), y.reshape(len(y), -1))

    def loss(self, model: MLP, batch: Batch, key: PRNGKeyArray) -> Float[Array, ""]:
        return _squared_error(self.predict(model, batch, key).mean, batch[1])


@final
class Autoencoder(AbstractDataTask):
    """Dense layers that narrow to a linear code and widen again, to reproduce their input.

    The loss is summed over pixels, and `forward` also reports the reconstruction's
    `"squared_error"`. The deep autoencoder of the K-FAC literature is
    `Autoencoder(load("mnist"), hidden=(1000, 500, 250), code_size=30, l2=1e-5)`.

    **Arguments:**

    - `data`: Any data set. Its targets are not used.
    - `hidden`: The width of each layer before the code. The decoder has them in reverse.
    - `batch_size`: Examples per step.
    - `code_size`: The width of the code.
    - `likelihood`: `"bernoulli"` for cross-entropy, which needs inputs in [0, 1], or `"normal"` for
        squared error.
    - `l2`: Adds `l2 / 2` times the squared norm of the parameters to the loss. `predict` leaves it
        out, so give `KFAC` the same `l2`.
    - `activation`: The name of a function in `jax.nn`.
    """

    data: Dataset
    hidden: tuple[int, ...] = eqx.field(static=True)
    batch_size: int = eqx.field(static=True)
    code_size: int = eqx.field(static=True)
    likelihood: Literal["bernoulli", "normal"] = eqx.field(static=True)
    l2: float = eqx.field(static=True)
    activation: ActivationName = eqx.field(static=True)

    def __init__(
        self,
        data: Dataset,
        hidden: Sequence[int] = (32,),
        batch_size: int = 128,
        *,
        code_size: int = 8,
        likelihood: Literal["bernoulli", "normal"] = "bernoulli",
        l2: float | int = 0.0,
        activation: ActivationName = "tanh",
    ):
        check_data(data)
        check_count("code_size", code_size)
        check_choice("likelihood", likelihood, ("bernoulli", "normal"))
        check_positive("l2", l2, or_zero=True)
        check_activation("activation", activation)
        # Outside [0, 1] the cross-entropy has no minimum. Traced data cannot be checked. Data that
        # stays on the host is checked by a sample.
        if likelihood == "bernoulli" and not (is_text(data) or isinstance(data.x, jax.core.Tracer)):
            with jax.ensure_compile_time_eval():
                is_on_host = isinstance(data.x, HostColumn)
                x = np.asarray(data.sample(jax.random.key(0), 256)[0] if is_on_host else data.x)
            if x.min() < 0 or x.max() > 1:
                raise ValueError(
                    f"A Bernoulli autoencoder needs inputs in [0, 1], but those of `data` run from "
                    f'{x.min():g} to {x.max():g}. Scale them, or pass `likelihood="normal"`.'
                )
        self.data = data
        self.hidden = as_widths("hidden", hidden)
        self.batch_size = batch_size
        self.code_size = code_size
        self.likelihood = likelihood
        self.l2 = float(l2)
        self.activation = activation

    def init(self, key: PRNGKeyArray) -> MLP:
        encoder = (math.prod(self.data.input_shape), *self.hidden)
        sizes = (*encoder, self.code_size, *reversed(encoder))
        return MLP(sizes, self.activation, linear_layer=len(self.hidden), key=key)

    def predict(self, model: MLP, batch: Batch, key: PRNGKeyArray) -> Bernoulli | Normal:
        x = batch[0].reshape(len(batch[0]), -1)
        outputs = jax.vmap(model)(x)
        return Bernoulli(outputs, x) if self.likelihood == "bernoulli" else Normal(outputs, x)

    def loss(self, model: MLP, batch: Batch, key: PRNGKeyArray) -> Float[Array, ""]:
        return self.forward(model, None, batch, key, step=jnp.int32(0), inference=False)[0]

    def forward(
        self,
        model: MLP,
        state: None,
        batch: Batch,
        key: PRNGKeyArray,
        *,
        step: Int[Array, ""],
        inference: bool,
    ) -> tuple[Float[Array, ""], None, dict[str, Shaped[Array, ""]]]:
        prediction = self.predict(model, batch, key)
        if isinstance(prediction, Bernoulli):
            error = _squared_error(jax.nn.sigmoid(prediction.logits), batch[0])
            loss = prediction.loss()
        else:
            loss = error = _squared_error(prediction.mean, batch[0])
        if eqx.is_array(self.l2) or self.l2:  # In a sweep, `l2` is a traced array.
            loss += self.l2 / 2 * sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(model.layers))
        return loss, state, {"squared_error": error}

    def normalise(self, loss: Float[Array, ""]) -> Float[Array, ""]:
        loss = loss / math.prod(self.data.input_shape)
        return clip_loss(loss, 1.5 * math.log(2)) if self.likelihood == "bernoulli" else loss


def _squared_error(
    mean: Float[Array, "batch size"], targets: Float[Array, "batch ..."]
) -> Float[Array, ""]:
    """`Normal(mean, targets).loss()` without its constant, so that a perfect fit scores zero."""
    return jnp.sum((mean - targets.reshape(mean.shape)) ** 2) / len(mean)
