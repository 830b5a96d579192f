"""The data sets that `load` knows by name.

The small ones need no files of their own: they come with lopt or Python, or are generated.
MNIST, Fashion-MNIST and CIFAR-10 are published as files, which are looked for on this machine and
otherwise downloaded and checked. Shrinking their images is slow, so small sizes are kept in a
cache. That cache only ever saves time: any fault in it counts as a miss.
"""

import contextlib
import functools
import io
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import jax
import numpy as np

from lopt._internal.atomic import write_atomically
from lopt._internal.cache import cache_dir
from lopt._internal.checks import check_choice, check_count
from lopt.datasets.arrays import from_arrays, split_sizes
from lopt.datasets.dataset import Dataset
from lopt.datasets.file_contents import MAX_BYTES, file_checksum
from lopt.datasets.files import arrays_in, from_string, parse_npy
from lopt.datasets.images import CIFAR_BATCHES, read_cifar, read_mnist, to_pixels

_NamedArrays = dict[str, np.ndarray]

# Increase this whenever a change to the code makes other arrays from the same files.
_CACHE_VERSION = 1

DatasetName = Literal[
    "digits",
    "fashion-mnist",
    "mnist",
    "cifar10",
    "two-moons",
    "breast-cancer",
    "wine",
    "diabetes",
    "python-docs",
]

SYSTEM_DIR = Path("/usr/share/datasets")

_CLASSES = {
    "fashion-mnist": "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot",
    "mnist": "0,1,2,3,4,5,6,7,8,9",
    "cifar10": "airplane,automobile,bird,cat,deer,dog,frog,horse,ship,truck",
}


class _PublishedFiles(NamedTuple):
    """Where a data set is published.

    **Attributes:**

    - `name`: Its name in `load`, and that of its folder.
    - `url`: What precedes each file's name in its address.
    - `checksums`: The SHA-256 of each file, by name.
    - `unpacked`: The same data as it is after unpacking, which a local folder may hold instead.
    """

    name: str
    url: str
    checksums: Mapping[str, str]
    unpacked: tuple[str, ...]


def _idx_source(name: str, url: str, *checksums: str) -> _PublishedFiles:
    """A data set in MNIST's four files: images then labels, for training then for testing."""
    kinds = ("images-idx3", "labels-idx1")
    files = tuple(f"{part}-{kind}-ubyte" for part in ("train", "t10k") for kind in kinds)
    packed = [f"{file}.gz" for file in files]
    return _PublishedFiles(name, url, dict(zip(packed, checksums, strict=True)), files)


# The addresses and checksums are those that TensorFlow Datasets records.
_CIFAR_CHECKSUM = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
SOURCES = {
    "fashion-mnist": _idx_source(
        "fashion-mnist",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    ),
    "mnist": _idx_source(
        "mnist",
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    ),
    "cifar10": _PublishedFiles(
        "cifar10",
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-10-binary.tar.gz": _CIFAR_CHECKSUM},
        CIFAR_BATCHES,
    ),
}


def load(
    name: DatasetName, size: int | None = None, *, folder: str | Path | None = None
) -> Dataset:
    """Loads a data set by name. Images are `(channels, height, width)`, float32 in [0, 1].

    `"fashion-mnist"`, `"mnist"` and `"cifar10"` are looked for in a folder of that name under
    `LOPT_DATA_DIR`, then under `/usr/share/datasets`, then in the cache, and are otherwise
    downloaded and checked. The others need no files: they come with lopt or with Python.

    ```python
    data = lopt.datasets.load("fashion-mnist", size=8)
    task = lopt.tasks.ImageMLP(data)
    ```

    | Name | Input | Targets | Train / valid / test |
    |---|---|---|---|
    | `digits` | 1, 8, 8 | 10 classes | 1,437 / 180 / 180 |
    | `breast-cancer` | 30 | 2 classes | 455 / 57 / 57 |
    | `wine` | 13 | 3 classes | 142 / 18 / 18 |
    | `diabetes` | 10 | a value | 354 / 44 / 44 |
    | `two-moons` | 2 | 2 classes | 1,600 / 200 / 200 |
    | `python-docs` | a character | the next | 80% / 10% / 10% |
    | `fashion-mnist`, `mnist` | 1, 28, 28 | 10 classes | 54,000 / 6,000 / 10,000 |
    | `cifar10` | 3, 32, 32 | 10 classes | 45,000 / 5,000 / 10,000 |

    The three tables and `two-moons` are standardised. `python-docs` is the text of Python's
    `help()`, so it differs between versions of Python. The last three keep their published test
    set, and hold out the last tenth of the rest for validation.

    If `LOPT_DATA_MIRROR` is set, a download comes from `$LOPT_DATA_MIRROR/NAME/FILE`. In a
    `folder`, the files go under their published names, packed or not; CIFAR-10's is the binary
    version. Their format is checked, but not their checksum. Images that are resized to 16 by 16 or
    less are kept in the cache.

    **Arguments:**

    - `name`: `"fashion-mnist"`, `"mnist"`, `"cifar10"`, `"digits"`, `"two-moons"`,
        `"breast-cancer"`, `"wine"`, `"diabetes"` or `"python-docs"`.
    - `size`: Resizes images to `size` by `size`, by averaging over areas.
    - `folder`: The one place to look for the files, instead of those above.

    **Returns:**

    A `Dataset`, whose splits are the same at every call.
    """
    check_choice("name", name, get_args(DatasetName))
    if size is not None:
        check_count("size", size)
    if name in SOURCES:
        return _load_published(name, size, None if folder is None else Path(folder).expanduser())
    if folder is not None:
        raise ValueError(f"{name} is not read from a folder, so `folder` cannot be given.")
    if name == "digits":
        return _digits(size)
    if size is not None:
        raise ValueError(f"`size` resizes images, and {name} has none.")
    if name == "python-docs":
        return _python_docs()
    return _two_moons() if name == "two-moons" else _bundled_table(name)


def _load_published(name: str, size: int | None, folder: Path | None) -> Dataset:
    files = _find_files(SOURCES[name], folder)
    prepare = functools.partial(_prepare_images, name, files, size)
    # Larger images take up more room than their source, and are hardly faster to read back.
    is_small = size is not None and size <= 16
    arrays = _cached_arrays(f"{name}-{size}", files, prepare) if is_small else prepare()
    x, y = jax.device_put((arrays["x"], arrays["y"]))
    return Dataset(x, y, tuple(arrays["sizes"].tolist()), tuple(_CLASSES[name].split(",")))


def _prepare_images(name: str, files: list[Path], size: int | None) -> _NamedArrays:
    """Keeps the published test set, and holds out the last tenth of the rest for validation."""
    parts = read_cifar(files) if name == "cifar10" else read_mnist(files)
    images, labels = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    num_test = len(parts[-1][1])
    num_train, num_valid, _ = split_sizes(len(labels) - num_test, 0.1, 0.0)
    sizes = np.array([num_train, num_valid, num_test])
    return {"x": to_pixels(images, 255, size), "y": labels.astype(np.int32), "sizes": sizes}


def _cached_arrays(
    name: str, files: Sequence[Path], prepare: Callable[[], _NamedArrays]
) -> _NamedArrays:
    """Returns `prepare()`, which is cached under `name` for as long as `files` do not change.

    The cache file has one more array, `origin`, which lists the version of the cache, the checksums
    of `files` and the names of the arrays. The cache is used only if all of those match.
    """
    path = cache_dir() / "prepared" / f"{name}.npz"
    origin = [f"version {_CACHE_VERSION}", *map(file_checksum, files)]
    with contextlib.suppress(OSError, ValueError, KeyError):
        # Unzipping verifies each array's CRC.
        stored = arrays_in(path.read_bytes(), MAX_BYTES)
        arrays = {key: parse_npy(content) for key, content in stored.items()}
        if arrays.pop("origin").tolist() == [*origin, *arrays]:
            return arrays
    arrays = prepare()
    packed = io.BytesIO()
    np.savez(packed, allow_pickle=False, **arrays, origin=np.array([*origin, *arrays]))
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, packed.getvalue())
    return arrays


def _find_files(source: _PublishedFiles, folder: Path | None) -> list[Path]:
    """The data set's files, in the order of `source.checksums` or of `source.unpacked`."""
    if folder is not None:
        files = _look_in(folder / source.name, source) or _look_in(folder, source)
        if files:
            return files
        raise FileNotFoundError(
            f"{folder} does not hold {source.name}, which needs {', '.join(source.checksums)}."
        )
    # MNIST and Fashion-MNIST have the same file names, so only a folder's name tells them apart.
    user_root = os.environ.get("LOPT_DATA_DIR")
    roots = [Path(user_root).expanduser(), SYSTEM_DIR] if user_root else [SYSTEM_DIR]
    for root in roots:
        files = _look_in(root / source.name, source)
        if files:
            return files
    return [_fetch(source, name) for name in source.checksums]


def _look_in(folder: Path, source: _PublishedFiles) -> list[Path]:
    """The data set's files in `folder`, packed or unpacked, or an empty list if it has none.

    It raises if the folder has only some of them, so that the search does not go on elsewhere.
    """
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


def _fetch(source: _PublishedFiles, name: str) -> Path:
    """A file in the cache, downloaded first if it is absent or does not match its checksum."""
    folder = cache_dir() / "datasets" / source.name
    expected = source.checksums[name]
    if (folder / name).is_file() and file_checksum(folder / name) == expected:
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


def _digits(size: int | None) -> Dataset:
    """Handwritten digits, of 8 by 8 pixels from 0 to 16."""
    x, y = _read_table("digits")
    images = x.astype(np.uint8).reshape(-1, 1, 8, 8)
    return from_arrays(to_pixels(images, 16, size), y, kind="classes")


def _bundled_table(name: str) -> Dataset:
    kind = "values" if name == "diabetes" else "classes"
    return from_arrays(*_read_table(name), kind=kind, standardise=True)


def _two_moons() -> Dataset:
    """Two interlocking half circles of radius 1, blurred by normal noise of deviation 0.1."""
    angles = np.linspace(0, np.pi, 1000)
    upper = np.column_stack([np.cos(angles), np.sin(angles)])
    points = np.concatenate([upper, np.array([1, 0.5]) - upper])
    points += np.random.RandomState(0).normal(0, 0.1, points.shape)
    return from_arrays(points, np.repeat([0, 1], len(angles)), standardise=True)


def _python_docs() -> Dataset:
    """The part of the language reference that `help()` shows."""
    from pydoc_data.topics import topics

    # Topics overlap. Keeping each paragraph once keeps the held-out text out of the training text.
    paragraphs = (part for topic in sorted(topics) for part in topics[topic].split("\n\n"))
    return from_string("\n\n".join(dict.fromkeys(paragraphs)))


def _read_table(name: str) -> tuple[np.ndarray, np.ndarray]:
    """The inputs and the targets of a table that comes with lopt. Its README gives their source."""
    rows = np.loadtxt(Path(__file__).with_name("tables") / f"{name}.csv.gz", delimiter=",")
    return rows[:, :-1], rows[:, -1]
