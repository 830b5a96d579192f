"""Where the pretrained weights are. Nothing here imports JAX."""

from pathlib import Path


def shipped_optimizers() -> dict[str, Path]:
    """Each pretrained optimizer's file, by name."""
    files = sorted((Path(__file__).parent / "weights").glob("*.eqx"))
    return {file.stem: file for file in files}


def resolve_weights(given: Path) -> Path:
    """`given`, unless it is the word `pretrained` and nothing of that name exists."""
    is_word = str(given) == "pretrained" and not given.exists()
    return shipped_optimizers()["default"] if is_word else given
