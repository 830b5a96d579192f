"""NumPy's npy and npz files. Nothing is unpickled."""

import io
import zipfile

import numpy as np

from lopt.datasets.reading import check_size


def parse_npy(content: bytes) -> np.ndarray:
    try:
        array = np.lib.format.read_array(stream := io.BytesIO(content), allow_pickle=False)
    except Exception as error:  # A header is Python source, and fails in every way that can.
        raise ValueError(
            f"It is not a readable npy array ({error}). It may be damaged, or hold pickled Python "
            "objects, which are never loaded. Save those as strings, as in `labels.astype(str)`."
        ) from None
    if stream.read(1):
        raise ValueError("It has more bytes after its array. Save several arrays with `np.savez`.")
    if (dtype := array.dtype).kind not in "biufSU":
        raise ValueError(f"Its array must hold real numbers or strings, got {dtype}.")
    if not array.shape or not array.nbytes:
        raise ValueError(f"Its array must have a row for each example, got shape {array.shape}.")
    if dtype.kind == "U" and array.ravel().view(dtype.byteorder + "u4").max() > 0x10FFFF:
        raise ValueError("It is damaged: its strings are not Unicode.")
    return array


def arrays_in(content: bytes, max_bytes: int) -> dict[str, bytes]:
    """The npy file of each array, by name. A lone one is named `""`, and other files have none."""
    if not content.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return {"": content} if content.startswith(np.lib.format.MAGIC_PREFIX) else {}
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = [info for info in archive.infolist() if info.filename.endswith(".npy")]
            size = sum(info.file_size for info in members)
            files = {
                info.filename.removesuffix(".npy"): archive.open(info).read(info.file_size)
                for info in (members if size <= max_bytes else ())
            }
    except Exception as error:  # Each of zip's compression methods has errors of its own.
        raise ValueError(f"It is not a readable npz archive ({error}).") from None
    check_size(size, max_bytes)
    if not files:
        raise ValueError("It is a zip archive with no arrays. If it is a workbook, save it as CSV.")
    return files
