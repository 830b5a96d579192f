"""The binary formats of MNIST and CIFAR-10, and the scaling of their pixels."""

import io
import math
import struct
import tarfile
from pathlib import Path

import numpy as np
from jaxtyping import Float32, UInt8

from lopt.datasets.file_contents import check_memory, naming_file, read_bytes

_LabelledImages = tuple[UInt8[np.ndarray, "..."], UInt8[np.ndarray, "..."]]
"""Images of shape `(count, channels, side, side)`, and their labels."""

CIFAR_BATCHES = (
    *(f"cifar-10-batches-bin/data_batch_{number}.bin" for number in range(1, 6)),
    "cifar-10-batches-bin/test_batch.bin",
)
_CIFAR_RECORD_BYTES = 1 + 3 * 32 * 32


def read_mnist(files: list[Path]) -> list[_LabelledImages]:
    """Reads pairs of IDX files: images, then their labels."""
    parts = []
    for images_file, labels_file in zip(files[::2], files[1::2], strict=True):
        with naming_file(images_file):
            images = _parse_idx(read_bytes(images_file), (28, 28))
        with naming_file(labels_file):
            labels = _checked_labels(_parse_idx(read_bytes(labels_file), ()))
            if len(labels) != len(images):
                raise ValueError(f"It has {len(labels)} labels for {len(images)} images.")
        parts.append((images[:, None], labels))
    return parts


def read_cifar(files: list[Path]) -> list[_LabelledImages]:
    """Reads the batch files, or the one archive that holds them. Nothing is extracted to disk."""
    parts = []
    for path in files:
        with naming_file(path):
            content = read_bytes(path)
            batches = _untar(content) if len(files) == 1 else [content]
            parts += [_parse_cifar(batch) for batch in batches]
    return parts


def to_pixels(
    images: UInt8[np.ndarray, "count channels side side"], white: int, size: int | None
) -> Float32[np.ndarray, "count channels size size"]:
    """Scales images to [0, 1]. With `size`, each new pixel is the mean of the area it covers."""
    count, channels, side, _ = images.shape
    size = int(side) if size is None else size
    check_memory(4 * count * channels * size**2, "Pass a smaller `size`.")
    if size == side:
        return np.divide(images, white, dtype=np.float32)
    # Along one axis, `overlap[i, j]` is how much of the old pixel `j` the new pixel `i` covers.
    edges = np.linspace(0, side, size + 1)
    cells = np.arange(side)
    overlap = np.minimum(edges[1:, None], cells + 1) - np.maximum(edges[:-1, None], cells)
    weights = (overlap.clip(0) * size / side).astype(np.float32)
    pixels = np.empty((count, channels, size, size), np.float32)
    for start in range(0, count, 1024):
        block = slice(start, start + 1024)
        pixels[block] = weights @ images[block].astype(np.float32) @ weights.T / white
    return pixels.clip(0, 1, out=pixels)


def _parse_idx(content: bytes, item_shape: tuple[int, ...]) -> UInt8[np.ndarray, "count ..."]:
    """Parses an IDX file of unsigned bytes: a magic number, the size of each axis, and the data."""
    rank = 1 + len(item_shape)
    start = 4 + 4 * rank
    if len(content) < start or content[:4] != bytes([0, 0, 8, rank]):
        raise ValueError(f"It is not an IDX file of {'images' if item_shape else 'labels'}.")
    shape = struct.unpack_from(f">{rank}I", content, 4)
    if shape[1:] != item_shape or shape[0] == 0:
        raise ValueError(f"Its array has the unexpected shape {shape}.")
    if len(content) - start != math.prod(shape):
        raise ValueError(
            f"It is damaged: it promises {math.prod(shape):,} bytes and holds "
            f"{len(content) - start:,}."
        )
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)


def _untar(content: bytes) -> list[bytes]:
    try:
        with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as archive:
            files = [archive.extractfile(name) for name in CIFAR_BATCHES]
            return [file.read(len(content)) if file else b"" for file in files]
    except (tarfile.TarError, KeyError) as error:
        raise ValueError(f"It is not CIFAR-10's binary archive ({error}).") from None


def _parse_cifar(content: bytes) -> _LabelledImages:
    if not content or len(content) % _CIFAR_RECORD_BYTES:
        raise ValueError(
            f"It is damaged: a batch of {len(content):,} bytes is not made of whole "
            f"{_CIFAR_RECORD_BYTES:,}-byte records."
        )
    records = np.frombuffer(content, np.uint8).reshape(-1, _CIFAR_RECORD_BYTES)
    return records[:, 1:].reshape(-1, 3, 32, 32), _checked_labels(records[:, 0])


def _checked_labels(labels: UInt8[np.ndarray, " count"]) -> UInt8[np.ndarray, " count"]:
    if labels.max() > 9:
        raise ValueError(f"It has the label {labels.max()}, but there are only ten classes.")
    return labels
