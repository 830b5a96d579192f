"""The optimizers that come with lopt, ready to use."""

from typing import Any

import equinox as eqx

from lopt._internal.checks import check_choice, suggest
from lopt.optimizers.optimizer import keywords_of
from lopt.storage.modules import load
from lopt.storage.shipped import NEWEST, shipped_optimizers


def pretrained(name: str = NEWEST, **settings: Any) -> Any:
    """A meta-trained optimizer that needs no tuning. Its weights are part of the package.

    ```python
    optimizer = lopt.to_optax(lopt.pretrained(), num_steps=10_000)
    ```

    **Arguments:**

    - `name`: By default the newest version, which is `"v3"`. Name it if you store its state, which
        fits that version alone. `"kfac"` is K-FAC with meta-learned settings.
    - `**settings`: The arguments of `AutoSoap`, such as `weight_decay`; or for `"kfac"`, those of
        `KFACController`.

    **Returns:**

    An `AutoSoap` or a `KFACController`, with the meta-trained weights.
    """
    files = shipped_optimizers()
    check_choice("name", name, files)
    trained = load(files[name])
    allowed = (keywords_of(type(trained).__init__) or [])[1:]
    for keyword in settings.keys() - set(allowed):
        advice = suggest(keyword, allowed)
        if keyword == "num_steps":
            advice = "Give it to `lopt.to_optax`, or `init`."
        elif keyword == "weight_decay":
            advice = "Add a penalty to the loss, and pass `l2`."
        raise TypeError(f"`pretrained({name!r})` takes no `{keyword}`. {advice}")
    return eqx.tree_at(lambda x: x.weights, type(trained)(**settings), trained.weights)
