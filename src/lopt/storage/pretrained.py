"""The optimizers that come with lopt, ready to use."""

import equinox as eqx

from lopt._internal.checks import check_choice
from lopt.optimizers.muon_controller import MuonController
from lopt.optimizers.optimizer import ScalarSetting
from lopt.storage.modules import load
from lopt.storage.shipped import shipped_optimizers


def pretrained(
    name: str = "default", *, step_scale: ScalarSetting = 1.0, weight_decay: ScalarSetting = 0.0
) -> MuonController:
    """A meta-trained optimizer that needs no tuning. Its weights are part of the package.

    ```python
    optimizer = lopt.to_optax(lopt.pretrained(), num_steps=10_000)
    ```

    **Arguments:**

    - `name`: The name of the weights. There is only `"default"`.
    - `step_scale`, `weight_decay`: As for `MuonController`.

    **Returns:**

    A `MuonController` with the meta-trained weights.
    """
    files = shipped_optimizers()
    check_choice("name", name, files)
    blank = MuonController(step_scale=step_scale, weight_decay=weight_decay)
    return eqx.tree_at(lambda optimizer: optimizer.weights, blank, load(files[name]).weights)
