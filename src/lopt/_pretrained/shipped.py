"""Where the pretrained weights are. Nothing here imports JAX."""

from pathlib import Path

NEWEST = "v3"
"""The version that `lopt.pretrained()` gives."""


def shipped_optimizers() -> dict[str, Path]:
    """Each pretrained optimizer's file, by name."""
    return {file.stem: file for file in sorted((Path(__file__).parent / "weights").glob("*.eqx"))}


def resolve_weights(given: Path) -> Path:
    """`given`, unless it names pretrained weights and no file or folder has that name.

    The names are those that `lopt.pretrained` takes, and `pretrained` for the newest.
    """
    if given.exists():
        return given
    return shipped_optimizers().get(NEWEST if str(given) == "pretrained" else str(given), given)
