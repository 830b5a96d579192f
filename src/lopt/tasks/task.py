"""The base classes of tasks and of families of tasks.

A task says how to draw a model and a batch, and what the loss is. A family draws tasks, so that an
optimizer can be meta-trained on many and not learn the quirks of one. Every task is also a family,
so code that trains takes either and begins by calling `sample`.
"""

import abc
import inspect
from typing import Any

import equinox as eqx
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, Shaped

from lopt._internal.attributes import DefaultVar
from lopt._internal.models import for_inference
from lopt._internal.trees import copy_containers


class AbstractTaskFamily(eqx.Module):
    """A distribution over tasks.

    ```python
    class Bowl(lopt.AbstractTask):
        curvature: jax.Array

        def init(self, key):
            return jr.normal(key, (10,))

        def loss(self, model, batch, key):
            return self.curvature * jnp.sum(model**2)


    class Bowls(lopt.AbstractTaskFamily):
        def sample(self, key):
            return Bowl(jnp.exp(jr.normal(key)))
    ```
    """

    @abc.abstractmethod
    def sample(self, key: PRNGKeyArray) -> "AbstractTask":
        """Draws a task.

        This runs inside the compiled step, so draws may differ in the values of their arrays but
        not in shapes or structure. A `Dataset` that is passed along to the task stays shared.

        **Arguments:**

        - `key`: The source of every random choice.

        **Returns:**

        The task.
        """


class AbstractTask(AbstractTaskFamily):
    """A model and a loss to train it on. It is also the family that always draws itself.

    Only `init` and `loss` are required. Every method is pure and runs inside the compiled step.
    Arrays in a task are data, never meta-parameters.

    ```python
    class FitLine(lopt.AbstractTask):
        def init(self, key):
            return eqx.nn.Linear("scalar", "scalar", key=key)

        def batch(self, key, split):
            x = jr.normal(key, (32,))
            return x, 3 * x + 1

        def loss(self, model, batch, key):
            x, y = batch
            return jnp.mean((jax.vmap(model)(x) - y) ** 2)
    ```

    Keep data in a field: an array in a global variable becomes a constant of the compiled program.
    Build a model that has state with `eqx.nn.make_with_state(Model)(...)[0]`, so that every draw
    has the same structure. If `init` returns a Flax NNX module and the task defines `forward`, that
    method must itself switch the model between training and inference.

    **Attributes:**

    - `l2`: If the loss has a term (η/2)‖θ‖², declare a field or a property `l2` that holds η. K-FAC
        then counts it in the curvature. By default it is `None`.
    """

    l2 = DefaultVar[Any](None)

    @abc.abstractmethod
    def init(self, key: PRNGKeyArray) -> PyTree:
        """Draws a model: any pytree. Only its floating-point arrays are trained.

        Of a Flax NNX module only the `nnx.Param`s are, and what a training step changes in its
        other variables is kept for the next.

        **Arguments:**

        - `key`: Draws the initial parameters.

        **Returns:**

        The untrained model.
        """

    @abc.abstractmethod
    def loss(self, model: PyTree, batch: PyTree, key: PRNGKeyArray) -> Float[Array, ""]:
        """Scores a model on one batch.

        **Arguments:**

        - `model`: What `init` returned, with the parameters as they have been trained so far.
        - `batch`: What `batch` returned.
        - `key`: For any randomness in the model, such as dropout.

        **Returns:**

        The loss, a scalar. One that is not finite means that training has diverged.
        """

    def batch(self, key: PRNGKeyArray, split: str) -> PyTree:
        """Draws a batch.

        **Arguments:**

        - `key`: Chooses the examples.
        - `split`: `"train"`, `"valid"` or `"test"`.

        **Returns:**

        Any pytree of arrays, whose shapes do not depend on `key`. By default it is `None`, for a
        task without data.
        """
        return None

    def normalise(self, loss: Float[Array, ""]) -> Float[Array, ""]:
        """Maps a loss to a scale that tasks share, so that no one task dominates meta-training.

        **Arguments:**

        - `loss`: A loss of this task.

        **Returns:**

        The loss on the shared scale; by default, unchanged. A non-finite loss must stay non-finite,
        or divergence would go unnoticed.
        """
        return loss

    def init_state(self, model: PyTree) -> PyTree:
        """Makes the part of a model that training changes without gradients.

        **Arguments:**

        - `model`: What `init` returned.

        **Returns:**

        The first `state` for `forward`, such as `eqx.nn.State(model)` for BatchNorm. By default it
        is `None`.
        """
        return None

    def forward(
        self,
        model: PyTree,
        state: PyTree,
        batch: PyTree,
        key: PRNGKeyArray,
        *,
        step: Int[Array, ""],
        inference: bool,
    ) -> tuple[Float[Array, ""], PyTree, dict[str, Shaped[Array, ""]]]:
        """The loss, for a model with state, dropout or metrics. Training calls this, not `loss`.

        By default it calls `loss`. For inference it first turns off Equinox's dropout, and puts
        Flax NNX modules in `eval` mode.

        **Arguments:**

        - `model`, `batch`, `key`: As for `loss`.
        - `state`: What `init_state` or the last training step returned.
        - `step`: The number of updates made so far.
        - `inference`: True when the model is being scored and not trained.

        **Returns:**

        The loss, the next state, and scalar metrics by name, such as `"accuracy"`.
        """
        return self.loss(for_inference(model) if inference else model, batch, key), state, {}

    def predict(self, model: PyTree, batch: PyTree, key: PRNGKeyArray) -> Any:
        """Says what distribution the model gives the batch's targets. Only K-FAC needs this.

        **Arguments:**

        - `model`, `batch`, `key`: As for `loss`.

        **Returns:**

        A likelihood, such as `lopt.Categorical(logits, labels)`, or a tuple of them.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define `predict`.")

    def predict_with_state(
        self, model: PyTree, state: PyTree, batch: PyTree, key: PRNGKeyArray
    ) -> Any:
        """What lopt calls for a likelihood. A task that wraps another should call that one's.

        By default it calls `predict`, and passes `state` on if that has a parameter `state`.

        **Arguments:**

        - `model`, `state`, `batch`, `key`: As for `forward`.

        **Returns:**

        What `predict` does.
        """
        wants_state = "state" in inspect.signature(self.predict).parameters
        keywords = {"state": copy_containers(state)} if wants_state else {}
        return self.predict(model, batch, key, **keywords)

    def sample(self, key: PRNGKeyArray) -> "AbstractTask":
        return self

    def has_predict(self) -> bool:
        """Says whether `predict` can be called. A task that wraps another should ask that one.

        **Returns:**

        By default, whether the task's class defines `predict`.
        """
        return type(self).predict is not AbstractTask.predict
