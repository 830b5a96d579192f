"""What a run needs of the thing that it steps: a `Trainer` meta-trains, and a `Fitter` fits."""

import abc

import equinox as eqx
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray, PyTree

from lopt._internal.pickling import AbstractPicklable
from lopt.estimators.estimator import AbstractEstimator


class AbstractTrainer(AbstractPicklable):
    """A pure step on a state, which one host loop compiles, logs, checkpoints and resumes.

    A state has the attributes `meta`, `step`, and `weights`, which are what the steps train.

    **Attributes:**

    - `mesh`: The devices that it runs on.
    - `section`: The section of a recipe that describes it.
    """

    mesh: eqx.AbstractVar[Mesh]
    section: eqx.AbstractClassVar[str]

    @abc.abstractmethod
    def init(self, meta: PyTree, key: PRNGKeyArray) -> PyTree:
        """Makes the state that precedes the first step."""

    @abc.abstractmethod
    def step(self, state: PyTree) -> tuple[PyTree, dict[str, Array]]:
        """Takes one step, and returns the next state and scalar metrics.

        These include `loss`, and a `weight` that is 0 if everything diverged.
        """

    def named_estimators(self) -> dict[str, AbstractEstimator]:
        """Its estimators of the meta-gradient, by name. There are none if `meta` is not trained."""
        return {}

    def model(self, state: PyTree) -> PyTree:
        """The model that it has trained with `meta`, or `None` if it keeps none."""
        return None

    @property
    def planned_steps(self) -> int | None:
        """The length that its optimizer is told to plan for, or `None` if that is told none."""
        return None

    def with_planned_steps(self, num_steps: int) -> "AbstractTrainer":
        """The same trainer, planning for another length."""
        return self
