"""The optimizers that come with lopt, ready to use."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx

from lopt._internal.checks import check_choice
from lopt.optimizers.kfac.controller import KFACController
from lopt.optimizers.muon_controller import MuonController
from lopt.optimizers.optimizer import ScalarSetting
from lopt.optimizers.soap.controller import SoapController
from lopt.storage.modules import load
from lopt.storage.shipped import NEWEST, shipped_optimizers


def pretrained(
    name: str = NEWEST,
    *,
    step_scale: ScalarSetting = 1.0,
    weight_decay: ScalarSetting = 0.0,
    mask: Any = None,
    fine_tune: bool = False,
    axes: Mapping[str, str] | None = None,
    **kfac_settings: Any,
) -> Any:
    """A meta-trained optimizer that needs no tuning. Its weights are part of the package.

    ```python
    optimizer = lopt.to_optax(lopt.pretrained(), num_steps=10_000)
    ```

    **Arguments:**

    - `name`: By default the newest version, which is `"v2"`. Name it if you store its state, which
        fits that version alone. `"v1"` is the first. `"kfac"` is K-FAC with meta-learned settings.
    - `step_scale`, `weight_decay`: As for `SoapController`, or for v1 as for `MuonController`.
    - `mask`, `fine_tune`, `axes`: As for `SoapController`. Only v2 has them.
    - `**kfac_settings`: For `"kfac"`, the other arguments of `KFACController`, such as `strict`.

    **Returns:**

    A `SoapController`, `MuonController` or `KFACController`, with the meta-trained weights.
    """
    files = shipped_optimizers()
    check_choice("name", name, files)
    trained = load(files[name])
    settings = {"step_scale": step_scale, "weight_decay": weight_decay}
    if "num_steps" in kfac_settings:
        raise TypeError("`pretrained` takes no `num_steps`. Give it to `lopt.to_optax`, or `init`.")
    if kfac_settings and not isinstance(trained, KFACController):
        raise TypeError(f"`pretrained({name!r})` takes no `{next(iter(kfac_settings))}`.")
    if isinstance(trained, SoapController):
        blank = SoapController(**settings, mask=mask, fine_tune=fine_tune, axes=axes)
    elif mask is not None or fine_tune or axes is not None:
        raise ValueError('Only `pretrained("v2")` takes `mask`, `fine_tune` and `axes`.')
    elif isinstance(trained, KFACController):
        if weight_decay:
            raise ValueError(
                "K-FAC has no `weight_decay`. Add a penalty to the loss, and pass `l2`."
            )
        blank = KFACController(step_scale=float(step_scale), **kfac_settings)
    else:
        blank = MuonController(**settings)
    return eqx.tree_at(lambda optimizer: optimizer.weights, blank, trained.weights)
