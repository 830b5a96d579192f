"""The optimizers that come with lopt, ready to use."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from lopt._internal.checks import check_choice, suggest
from lopt._pretrained.auto_soap import AutoSoap
from lopt._pretrained.retired.muon_controller import MuonController
from lopt._pretrained.retired.soap_controller import SoapController
from lopt._pretrained.shipped import NEWEST, shipped_optimizers
from lopt.kfac.controller import KFACController
from lopt.optimizers.optimizer import keywords_of

# Each has one learned array, `weights`, which is all that its file holds.
_ARCHITECTURES: dict[str, Any] = {
    "kfac": KFACController,
    "v1": MuonController,
    "v2": SoapController,
    "v3": AutoSoap,
}


def pretrained(name: str = NEWEST, **settings: Any) -> Any:
    """A meta-trained optimizer that needs no tuning. Its weights are part of the package.

    ```python
    optimizer = lopt.to_optax(lopt.pretrained(), num_steps=10_000)
    ```

    An optimizer that you specialise keeps the settings that it was meta-trained with. To choose
    those in a recipe, write `meta = { type = "pretrained", weight_decay = 0.01 }`, and leave out
    `--init`.

    **Arguments:**

    - `name`: By default the newest version, which is `"v3"`. Name it if you store its state, which
        fits that version alone. `"kfac"` is K-FAC with meta-learned settings.
    - `**settings`: The arguments of `AutoSoap`, such as `weight_decay`; or for `"kfac"`, those of
        `KFACController`.

    **Returns:**

    An `AutoSoap` or a `KFACController`, with the meta-trained weights.
    """
    check_choice("name", name, _ARCHITECTURES)
    architecture = _ARCHITECTURES[name]
    allowed = (keywords_of(architecture.__init__) or [])[1:]
    for keyword in settings.keys() - set(allowed):
        advice = suggest(keyword, allowed)
        if keyword == "num_steps":
            advice = "Give it to `lopt.to_optax`, or `init`."
        elif keyword == "weight_decay":
            advice = "Add a penalty to the loss, and pass `l2`."
        raise TypeError(f"`pretrained({name!r})` takes no `{keyword}`. {advice}")
    untrained = architecture(**settings)
    weights = jnp.asarray(np.load(shipped_optimizers()[name]))
    return eqx.tree_at(lambda optimizer: optimizer.weights, untrained, weights)
