"""What every task and family of tasks is."""

import abc
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, Shaped

from lopt.tasks.models import for_inference


class AbstractTaskFamily(eqx.Module):
    """A distribution over tasks."""

    @abc.abstractmethod
    def sample(self, key: PRNGKeyArray) -> "AbstractTask":
        """Draws a task.

        This runs inside the compiled step, so draws may differ in the values of their arrays but
        not in shapes or structure. A `Dataset` that is passed along to the task stays shared.
        """


class AbstractTask(AbstractTaskFamily):
    """A model and a loss to train it on. It is also the family whose only member is itself.

    Only `init` and `loss` are required. Every method is pure and runs inside the compiled step.
    Arrays in a task are data, never meta-parameters.
    """

    @abc.abstractmethod
    def init(self, key: PRNGKeyArray) -> PyTree:
        """Draws a model: any pytree. Only its floating-point arrays are trained.

        Of a Flax NNX module only the `nnx.Param`s are, and what a training step changes in its
        other variables is kept for the next.
        """

    @abc.abstractmethod
    def loss(self, model: PyTree, batch: PyTree, key: PRNGKeyArray) -> Float[Array, ""]:
        """The loss of `model` on `batch`."""

    def batch(self, key: PRNGKeyArray, split: str) -> PyTree:
        """Draws a batch from `"train"`, `"valid"` or `"test"`. By default there is no data."""
        return None

    def normalise(self, loss: Float[Array, ""]) -> Float[Array, ""]:
        """Maps a loss to a scale that tasks share. A non-finite loss stays non-finite."""
        return loss

    def init_state(self, model: PyTree) -> PyTree:
        """Makes the model's untrained state, such as `eqx.nn.State(model)` for BatchNorm."""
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

        - `state`: What `init_state` or the last training step returned.
        - `step`: The number of updates made so far.
        - `inference`: True when the model is being scored and not trained.

        **Returns:**

        The loss, the next state, and scalar metrics by name, such as `"accuracy"`.
        """
        return self.loss(for_inference(model) if inference else model, batch, key), state, {}

    def predict(self, model: PyTree, batch: PyTree, key: PRNGKeyArray) -> Any:
        """The likelihood of the batch's targets, or a tuple of them. Only K-FAC needs it."""
        raise NotImplementedError(f"{type(self).__name__} does not define `predict`.")

    def sample(self, key: PRNGKeyArray) -> "AbstractTask":
        return self

    def has_predict(self) -> bool:
        """Whether `predict` is defined. A task that wraps another asks that one."""
        return type(self).predict is not AbstractTask.predict


def find_l2(task: AbstractTask) -> Any:
    """The η of a term (η/2)‖θ‖² in a task's loss, or `None` if it has none.

    That is the task's `l2`. A task that has none, and wraps one other, has that one's.
    """
    l2 = getattr(task, "l2", None)
    if isinstance(l2, int | float) or (eqx.is_array(l2) and l2.ndim == 0):  # pyright: ignore[reportOptionalMemberAccess]
        return l2
    parts = jax.tree.leaves(task, lambda node: node is not task and isinstance(node, AbstractTask))
    wrapped = [part for part in parts if isinstance(part, AbstractTask)]
    return find_l2(wrapped[0]) if len(wrapped) == 1 else None
