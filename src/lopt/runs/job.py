"""Everything that a run needs, built and checked."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxtyping import PyTree

from lopt.runs.callbacks import AbstractCallback
from lopt.runs.checkpoints import CheckpointPolicy
from lopt.runs.comparison import Evaluation
from lopt.runs.validation import Validation
from lopt.training.fitter import Fitter
from lopt.training.trainer import Trainer


@dataclass(frozen=True)
class Job:
    """What a recipe describes.

    **Attributes:**

    - `name`: The recipe's name.
    - `table`: The recipe as TOML data, with overrides applied and paths made absolute.
    - `trainer`: A `Trainer` meta-trains `meta`; a `Fitter` trains a model with it.
    - `meta`: As it is before the first step.
    """

    name: str
    table: dict[str, Any]
    steps: int
    seed: int
    trainer: Trainer | Fitter
    meta: PyTree
    evaluation: Evaluation | None
    validation: Validation | None
    checkpoints: CheckpointPolicy
    callbacks: Sequence[AbstractCallback]
