"""Where the pretrained weights are. Nothing here imports JAX."""

from pathlib import Path

from lopt._internal.checks import UserError, suggest


def shipped_optimizers() -> dict[str, Path]:
    """Each pretrained optimizer's file, by name. The first one has two names."""
    files = sorted((Path(__file__).parent / "weights").glob("*.eqx"))
    found = {file.stem: file for file in files}
    return found | {"v1": found["default"]}


def resolve_weights(given: Path) -> Path:
    """`given`, unless it names pretrained weights and no file or folder has that name.

    The names are `pretrained`, for the first; `pretrained:v2`; and `v2` for short.
    """
    files, (prefix, colon, name) = shipped_optimizers(), str(given).partition(":")
    if given.exists():
        return given
    if prefix == "pretrained" and colon:
        if name not in files:
            raise UserError(f"No pretrained optimizer is called {name!r}. {suggest(name, files)}")
        return files[name]
    return {"pretrained": files["v1"], "v1": files["v1"], "v2": files["v2"]}.get(str(given), given)
