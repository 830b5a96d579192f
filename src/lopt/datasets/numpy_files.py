"""NumPy's npy and npz files. Nothing is unpickled, and a header's word on size is not trusted."""

import io
import math
import zipfile

import numpy as np

from lopt.datasets.reading import check_size

NPY_MAGIC = b"\x93NUMPY"
ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")


def parse_npy(content: bytes) -> np.ndarray:
    stream, formats = io.BytesIO(content), np.lib.format
    try:
        version = formats.read_magic(stream)
        read = formats.read_array_header_1_0 if version[0] == 1 else formats.read_array_header_2_0
        shape, fortran_order, dtype = read(stream)
    except Exception as error:  # A header is Python source, and fails in every way that can.
        raise ValueError(f"It is not a readable npy array ({error}).") from None
    if dtype.hasobject:
        raise ValueError(
            "It holds pickled Python objects, which are never loaded. Save numbers or strings, as "
            "in `labels.astype(str)`."
        )
    if dtype.kind not in "biufSU":
        raise ValueError(f"Its array must hold real numbers or strings, got {dtype}.")
    promised, held = math.prod(shape) * dtype.itemsize, len(content) - stream.tell()
    if promised != held:
        raise ValueError(f"It is damaged: it promises {promised:,} bytes and holds {held:,}.")
    if not shape or not held:
        raise ValueError(f"Its array must have a row for each example, got shape {shape}.")
    flat = np.frombuffer(content, dtype, offset=stream.tell())
    if dtype.kind == "U" and flat.view(dtype.byteorder + "u4").max() > 0x10FFFF:
        raise ValueError("It is damaged: its strings are not Unicode.")
    return flat.reshape(shape, order="F" if fortran_order else "C")


def unzip_npz(content: bytes, max_bytes: int) -> dict[str, bytes]:
    """The npy file of each array, by name."""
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
