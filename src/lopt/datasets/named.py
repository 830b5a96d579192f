"""The data sets that are known by name."""

import functools
from pathlib import Path
from typing import Literal, get_args

import jax
import numpy as np

from lopt._internal.checks import check_choice, check_count
from lopt.datasets.arrays import split_sizes
from lopt.datasets.bundled import digits, python_docs, table, two_moons
from lopt.datasets.dataset import Dataset
from lopt.datasets.images import CIFAR_BATCHES, read_cifar, read_mnist, to_pixels
from lopt.datasets.prepared import Arrays, cached
from lopt.datasets.sources import Source, find

Name = Literal[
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


def _idx_source(name: str, url: str, *checksums: str) -> Source:
    kinds = ("images-idx3", "labels-idx1")
    files = tuple(f"{part}-{kind}-ubyte" for part in ("train", "t10k") for kind in kinds)
    return Source(name, url, {f"{f}.gz": c for f, c in zip(files, checksums, strict=True)}, files)


# The addresses and checksums are those that TensorFlow Datasets records.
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
    "cifar10": Source(
        "cifar10",
        "https://www.cs.toronto.edu/~kriz/",
        {
            "cifar-10-binary.tar.gz": (
                "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
            )
        },
        CIFAR_BATCHES,
    ),
}
_CLASSES = {
    "fashion-mnist": "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot",
    "mnist": "0,1,2,3,4,5,6,7,8,9",
    "cifar10": "airplane,automobile,bird,cat,deer,dog,frog,horse,ship,truck",
}


def load(name: Name, size: int | None = None, *, folder: str | Path | None = None) -> Dataset:
    """Loads a data set by name. Images are `(channels, height, width)`, float32 in [0, 1].

    `"fashion-mnist"`, `"mnist"` and `"cifar10"` are looked for in a folder of that name under
    `LOPT_DATA_DIR`, then under `/usr/share/datasets`, then in the cache, and are otherwise
    downloaded and checked. The others need no files: they come with Python or scikit-learn.

    **Arguments:**

    - `name`: Which data set.
    - `size`: Resizes images to `size` by `size`, by averaging over areas.
    - `folder`: The one place to look for the files, instead of those above.
    """
    check_choice("name", name, get_args(Name))
    if size is not None:
        check_count("size", size)
    if name in SOURCES:
        return _published(name, size, None if folder is None else Path(folder).expanduser())
    if folder is not None:
        raise ValueError(f"{name} is not read from a folder, so `folder` cannot be given.")
    if name == "digits":
        return digits(size)
    if size is not None:
        raise ValueError(f"`size` resizes images, and {name} has none.")
    if name == "python-docs":
        return python_docs()
    return two_moons() if name == "two-moons" else table(name)


def _published(name: str, size: int | None, folder: Path | None) -> Dataset:
    files = find(SOURCES[name], folder)
    prepare = functools.partial(_prepare, name, files, size)
    # Larger images take up more room than their source, and are hardly faster to read back.
    is_small = size is not None and size <= 16
    arrays = cached(f"{name}-{size}", files, prepare) if is_small else prepare()
    x, y = jax.device_put((arrays["x"], arrays["y"]))
    return Dataset(x, y, tuple(arrays["sizes"].tolist()), tuple(_CLASSES[name].split(",")))


def _prepare(name: str, files: list[Path], size: int | None) -> Arrays:
    """Keeps the published test set, and holds out the last tenth of the rest for validation."""
    parts = read_cifar(files) if name == "cifar10" else read_mnist(files)
    images, labels = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    num_test = len(parts[-1][1])
    num_train, num_valid, _ = split_sizes(len(labels) - num_test, 0.1, 0.0)
    sizes = np.array([num_train, num_valid, num_test])
    return {"x": to_pixels(images, 255, size), "y": labels.astype(np.int32), "sizes": sizes}
