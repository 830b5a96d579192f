"""`save` and `load`: Equinox's file of leaves, with the checks that Equinox does not make.

Equinox matches leaves by position and stores no settings, so a wrong template can load without
complaint. The manifest beside the file is compared with the template first, and for a built-in
optimizer it is enough to build the template.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from warnings import warn

from jaxtyping import PyTree

from lopt._internal.checks import UserError
from lopt._internal.records import checksum
from lopt.storage.built_ins import find_arguments, rebuild
from lopt.storage.earlier.kfac_states import without_curvature
from lopt.storage.earlier.migration import migrate
from lopt.storage.leaves import (
    decode_leaves,
    encode_leaves,
    leaf_difference,
    list_leaves,
    list_settings,
    setting_difference,
)
from lopt.storage.manifest import Manifest
from lopt.storage.pairs import leaves_path, manifest_path, read_pair, write_pair


def save(path: str | Path, module: PyTree, *, notes: Mapping[str, Any] | None = None) -> None:
    """Saves a module, or any pytree, so that `load` can check it and give it back.

    The file is exactly what `eqx.tree_serialise_leaves` writes. Beside it goes a JSON manifest with
    the class, its settings, each leaf's path, shape and dtype, and a checksum. Whatever interrupts
    the call, `load` finds the old module or the new one.

    ```python
    lopt.save("optimizer.eqx", optimizer, notes={"trained on": "digits"})
    ```

    It refuses to replace a JSON file that is not one of lopt's.

    **Arguments:**

    - `path`: Such as `"optimizer.eqx"`, whose manifest is `optimizer.json`.
    - `module`: What to save. Typed random keys are saved as their key data, and the manifest names
        their generator.
    - `notes`: JSON data to keep in the manifest.
    """
    path = leaves_path(path)
    data = encode_leaves(module)
    manifest = Manifest(
        class_name=type(module).__name__,
        arguments=find_arguments(module),
        settings=list_settings(module),
        leaves=list_leaves(module),
        size=len(data),
        sha256=checksum(data),
        notes=dict(notes or {}),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_pair(path, data, manifest)


def load(path: str | Path, like: PyTree = None) -> Any:
    """Loads what `save` or `eqx.tree_serialise_leaves` wrote. It never unpickles or imports.

    A `ValueError` names the fault if the file is truncated or altered, is in a newer format, or
    differs from `like` in its leaves, their order, its keys' generators or its settings.

    ```python
    optimizer = lopt.load("optimizer.eqx")
    model = lopt.load("model.eqx", like=untrained_model)
    ```

    **Arguments:**

    - `path`: The file of leaves, such as `"optimizer.eqx"`.
    - `like`: A module built as the saved one was, with any weights. A built-in optimizer needs
        none, unless it was modified or has lost its manifest.

    **Returns:**

    The saved module: the template, with the arrays of the file in place of its own.
    """
    if isinstance(like, type):
        raise UserError(f"`like` must be an instance, such as `{like.__name__}(...)`, not a class.")
    path = leaves_path(path)
    data, manifest = read_pair(path)
    if like is None:
        like = _build_template(path, manifest)
    elif manifest is None:
        data = migrate(path, data, None, like, lambda: like, warn) or data
    else:
        difference = setting_difference(
            without_curvature(manifest.settings), without_curvature(list_settings(like))
        )
        if not difference:
            migrated = migrate(path, data, manifest, like, lambda: like, warn)
            if migrated:
                return decode_leaves(path, migrated, like)
            difference = leaf_difference(manifest.leaves, list_leaves(like))
        if difference:
            raise UserError(f"{path} does not fit the template: {difference}.")
    return decode_leaves(path, data, like)


def _build_template(path: Path, manifest: Manifest | None) -> PyTree:
    """The built-in optimizer that a manifest describes, with shapes in place of its arrays."""
    advice = "Build one in the same way, with any weights, and pass it as `like`."
    if manifest is None:
        raise UserError(f"{path} has no {manifest_path(path).name} to say what it holds. {advice}")
    if manifest.arguments is None:
        raise UserError(
            f"{path} holds a module of class {manifest.class_name}. That is not a built-in "
            f"optimizer, or is one that was modified, so it needs a template. {advice}"
        )
    try:
        depth = manifest.arguments.get("depth")
        if isinstance(depth, int) and depth > len(manifest.leaves):
            raise ValueError(f"{len(manifest.leaves)} leaves cannot make a depth of {depth}")
        template = rebuild(manifest.class_name, manifest.arguments)
    except (TypeError, ValueError, ArithmeticError) as error:
        raise UserError(
            f"{manifest_path(path)} describes nothing lopt can build: {error}"
        ) from error
    if difference := leaf_difference(manifest.leaves, list_leaves(template)):
        raise UserError(f"{path} does not fit the {manifest.class_name} it names: {difference}.")
    return template
