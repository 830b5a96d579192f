"""Finding the files of a named data set, and downloading them if they are nowhere else."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from lopt._internal.cache import cache_dir
from lopt.datasets.reading import checksum

SYSTEM_DIR = Path("/usr/share/datasets")


class Source(NamedTuple):
    """Where a data set is published.

    - `name`: Its name in `load`, and that of its folder.
    - `url`: What precedes each file's name in its address.
    - `checksums`: The SHA-256 of each file, by name.
    - `unpacked`: The same data as it is after unpacking, which a local folder may hold instead.
    """

    name: str
    url: str
    checksums: Mapping[str, str]
    unpacked: tuple[str, ...]


def find(source: Source, folder: Path | None) -> list[Path]:
    """The data set's files, in the order of `source.checksums` or of `source.unpacked`."""
    if folder is not None:
        if files := _look_in(folder / source.name, source) or _look_in(folder, source):
            return files
        raise FileNotFoundError(
            f"{folder} does not hold {source.name}, which needs {', '.join(source.checksums)}."
        )
    # MNIST and Fashion-MNIST have the same file names, so only a folder's name tells them apart.
    own = os.environ.get("LOPT_DATA_DIR")
    for root in (Path(own).expanduser(), SYSTEM_DIR) if own else (SYSTEM_DIR,):
        if files := _look_in(root / source.name, source):
            return files
    return [_fetch(source, name) for name in source.checksums]


def _look_in(folder: Path, source: Source) -> list[Path]:
    """The files in `folder`, or none. A part of the set is an error, not a reason to move on."""
    unpacked = [folder / name for name in source.unpacked]
    layouts = [
        [folder / name for name in source.checksums],
        unpacked,
        [folder / path.name for path in unpacked],
    ]
    for files in layouts:
        if all(path.is_file() for path in files):
            return files
    for files in layouts:
        missing = [path.name for path in files if not path.is_file()]
        if len(missing) < len(files):
            raise FileNotFoundError(
                f"{folder} holds only a part of {source.name}: it lacks {', '.join(missing)}."
            )
    return []


def _fetch(source: Source, name: str) -> Path:
    """A file in the cache, downloaded first if it is absent or does not match its checksum."""
    folder, expected = cache_dir() / "datasets" / source.name, source.checksums[name]
    if (folder / name).is_file() and checksum(folder / name) == expected:
        return folder / name
    import pooch

    mirror = os.environ.get("LOPT_DATA_MIRROR")
    url = f"{mirror.rstrip('/')}/{source.name}/{name}" if mirror else source.url + name
    try:
        return Path(str(pooch.retrieve(url, f"sha256:{expected}", name, folder)))
    except (OSError, ValueError) as error:
        raise OSError(
            f"{source.name} is not on this machine, and downloading {url} failed: {error}\n"
            f"Put {', '.join(source.checksums)} in a folder named {source.name}, and set "
            "LOPT_DATA_DIR to the folder above it."
        ) from None
