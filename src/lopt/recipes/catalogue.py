"""The recipes that come with lopt."""

from pathlib import Path


def bundled_recipes() -> dict[str, Path]:
    """Each bundled recipe's file, by name."""
    here = Path(__file__).resolve().parent
    # A wheel has them inside the package. An editable install leaves them in the checkout.
    folder = here / "bundled" if (here / "bundled").is_dir() else here.parents[2] / "recipes"
    return {file.stem: file for file in sorted(folder.glob("*.toml"), key=lambda file: file.stem)}
