"""Reads the user's own files: tables and arrays with `from_file`, and text with `from_text`.

A file's contents decide its format, and never its name. NumPy's npy and npz files are parsed here,
without unpickling anything. A CSV file goes to `csv_layout.py`, which finds its table, and to
`csv_values.py`, which reads the cells. Text becomes a data set of characters.
"""

import io
import unicodedata
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import jax
import numpy as np

from lopt._internal.checks import check_choice, check_count
from lopt.datasets.arrays import (
    TargetKind,
    check_counts_from_zero,
    check_options,
    check_shares,
    from_arrays,
    look_like_classes,
    split_sizes,
)
from lopt.datasets.csv_layout import find_table
from lopt.datasets.csv_values import ColumnKey, choose_columns, find_name
from lopt.datasets.dataset import Dataset
from lopt.datasets.file_contents import (
    MAX_BYTES,
    check_memory,
    check_size,
    decode,
    naming_file,
    read_bytes,
)


def from_file(
    path: str | Path,
    *,
    target: str | int | None = None,
    target_file: str | Path | None = None,
    inputs: str | None = None,
    ignore: Sequence[str | int] = (),
    kind: TargetKind = "auto",
    valid: float | int = 0.1,
    test: float | int = 0.1,
    shuffle: bool = True,
    seed: int = 0,
    standardise: bool = False,
    delimiter: str | None = None,
    decimal: Literal[".", ","] | None = None,
    header: bool | None = None,
    skip_lines: int = 0,
    encoding: str | None = None,
    max_bytes: int = MAX_BYTES,
) -> Dataset:
    """Reads a CSV, npy or npz file, which may be gzipped. Its contents decide which it is.

    A CSV file or a lone matrix is a table, with an example in each row. A lone array of any other
    rank is all inputs. An npz file with several arrays holds the inputs and the targets apart.

    ```python
    data = lopt.datasets.from_file("flowers.csv", target="species", ignore=["id"])
    ```

    These forms of CSV file need no option:

    - Commas, semicolons, tabs, pipes or spaces; quoted cells; Excel's `sep=` line.
    - Decimal commas, and grouped digits such as `1.200,25`.
    - UTF-8, Windows-1252, and UTF-16 or UTF-32 with a byte-order mark. Any other code page needs
      `encoding`.
    - A header or none; a title or `#` comments above it; blank rows; a repeated header; a header in
      a comment, as `np.savetxt` writes it; a trailing delimiter.
    - The row names that pandas and R write, which are never inputs. They count in a column's
      number, except for pandas' unnamed index.

    Names match whatever their case and padding. Every input must be a number: an empty cell, a
    category, a date or an amount such as `$12` is refused, by its line and column. A file that
    could be read in two ways is refused too, with the option that settles it:

    | Doubt | Option |
    |---|---|
    | `1,234`, where no other number shows the decimal mark | `decimal` |
    | A first line of numbers that counts up, or has whole numbers above fractions | `header` |
    | A title or a `#` line that could be a header or a row | `skip_lines`, or `header=False` |
    | A short header over row names without quotes | `skip_lines=1, ignore=[0]` |
    | Labels that look like slips (`cat` beside `Cat`, `NA`) or amounts | `kind="classes"` |

    Any other header of numbers is read as data unless `header` is true. A last row that is named
    `Total` is refused, unless that is its label and `kind` says so. Nothing is unpickled, so an
    array of Python objects is refused as well.

    **Arguments:**

    - `path`: The file.
    - `target`: A table's target column, by name or by index from 0; by default the last. In an npz
        file, the array of targets; by default `"y"`.
    - `target_file`: An npy file that holds the targets instead.
    - `inputs`: In an npz file, the array of inputs; by default `"x"`.
    - `ignore`: Columns of a table to leave out, by name or index. Row names always are.
    - `kind`: As in `from_arrays`. A table's numbers have no type, so they count as integers if they
        have two whole values, or count up from 0 or 1 with repeats and no gap.
    - `valid`, `test`, `shuffle`, `seed`, `standardise`: As in `from_arrays`.
    - `delimiter`, `decimal`, `header`, `encoding`: How a CSV file is written. Each is worked out
        from the file unless it is given.
    - `skip_lines`: Lines to pass over at the top of a CSV file. Plain titles need none.
    - `max_bytes`: A file that is larger, or unpacks to more, is refused.

    **Returns:**

    A `Dataset`, shuffled and split as by `from_arrays`.
    """
    check_options(kind, valid, test, seed)
    check_count("skip_lines", skip_lines, minimum=0)
    check_count("max_bytes", max_bytes)
    check_choice("decimal", "." if decimal is None else decimal, ".,")
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n\0'):
        raise ValueError(f"`delimiter` must be one character, such as ';', got {delimiter!r}.")
    if target is not None and (target_file is not None or kind == "none"):
        raise ValueError('`target` cannot be given with `target_file` or `kind="none"`.')
    ignore = [ignore] if isinstance(ignore, str) else ignore
    has_target = target_file is None and kind != "none"
    path = Path(path).expanduser()
    y = target_column = None
    if target_file is not None:
        target_file = Path(target_file).expanduser()
        with naming_file(target_file):
            y = parse_npy(read_bytes(target_file, max_bytes))

    with naming_file(path):
        content = read_bytes(path, max_bytes)
        arrays = arrays_in(content, max_bytes)
        has_named_arrays = any(name != "" for name in arrays)
        if inputs is not None and not has_named_arrays:
            raise ValueError("`inputs` names an array of an npz file. For columns, use `ignore`.")
        if arrays:
            _refuse_csv_options(delimiter=delimiter, decimal=decimal, header=header)
            _refuse_csv_options(skip_lines=skip_lines or None, encoding=encoding)
            has_several_arrays = len(arrays) > 1
            x = _pick_array(arrays, "inputs", inputs or ("x" if has_several_arrays else 0))
            if has_several_arrays and has_target:
                y = _pick_array(arrays, "target", "y" if target is None else target)
                target, has_target = None, False
            if x.ndim == 2:
                columns, index = choose_columns([""] * x.shape[1], target, ignore, has_target)
                target_column = None if index is None else x[:, index]
                x = x[:, columns]
            elif ignore or target is not None:
                raise ValueError(f"Its array has shape {x.shape}, so it has no columns.")
        else:
            text = decode(content, encoding, "cp1252")
            table = find_table(text, delimiter, header, skip_lines)
            columns, index = choose_columns([*table.names.values()], target, ignore, has_target)
            x, target_column = table.read(columns, index, decimal, kind)
        if target_column is not None:
            y = target_column
            if kind in ("auto", "guess") and y.dtype.kind in "iuf":
                may_be_classes = look_like_classes(y)
                if may_be_classes and kind == "auto":
                    check_counts_from_zero(np.unique(y))
                kind = "classes" if may_be_classes else "values"
        options = {"valid": valid, "test": test, "seed": seed, "standardise": standardise}
        return from_arrays(x, y, kind=kind, shuffle=shuffle, **options)


def _refuse_csv_options(**options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"It holds NumPy's arrays, and `{name}` is only for CSV files.")


def from_text(
    path: str | Path,
    *,
    valid: float | int = 0.1,
    test: float | int = 0.1,
    encoding: str | None = None,
    max_bytes: int = MAX_BYTES,
) -> Dataset:
    """Reads a text file. Each row is a character, and its target is the next one.

    The splits are consecutive stretches of the text. Draw passages with `sample(..., length=n)`.
    Line ends become `"\\n"`, and accents are composed with their letters (NFC).

    ```python
    data = lopt.datasets.from_text("book.txt")
    characters, next_characters = data.sample(jax.random.key(0), 16, length=64)
    ```

    **Arguments:**

    - `path`: The file, which may be gzipped.
    - `valid`, `test`: The share of the text in each of those splits.
    - `encoding`: By default UTF-8, or what the file's byte-order mark says.
    - `max_bytes`: A larger file is refused.

    **Returns:**

    A `Dataset` whose `classes` are the distinct characters, and whose rows are indices into them.
    """
    check_shares(valid, test)
    check_count("max_bytes", max_bytes)
    path = Path(path).expanduser()
    with naming_file(path):
        return from_string(decode(read_bytes(path, max_bytes), encoding), valid, test)


def from_string(text: str, valid: float | int = 0.1, test: float | int = 0.1) -> Dataset:
    """As `from_text`, for text that is already in memory."""
    if not text or text.isspace():
        raise ValueError("It has no text.")
    check_memory(8 * len(text), "Use a shorter text.")
    text = unicodedata.normalize("NFC", text)
    sizes = split_sizes(len(text) - 1, valid, test)
    characters = sorted(set(text))
    index_of = np.zeros(ord(characters[-1]) + 1, np.int32)
    index_of[[ord(character) for character in characters]] = np.arange(len(characters))
    tokens = index_of[np.frombuffer(text.encode("utf-32-le"), "<u4")]
    x, y = jax.device_put((tokens[:-1], tokens[1:]))
    return Dataset(x, y, sizes, tuple(characters))


def parse_npy(content: bytes) -> np.ndarray:
    """The array of an npy file, which must have rows of real numbers or of strings."""
    stream = io.BytesIO(content)
    try:
        array = np.lib.format.read_array(stream, allow_pickle=False)
    except Exception as error:  # The header is parsed as Python, which can raise almost anything.
        raise ValueError(
            f"It is not a readable npy array ({error}). It may be damaged, or hold pickled Python "
            "objects, which are never loaded. Save those as strings, as in `labels.astype(str)`."
        ) from None
    if stream.read(1):
        raise ValueError("It has more bytes after its array. Save several arrays with `np.savez`.")
    dtype = array.dtype
    if dtype.kind not in "biufSU":
        raise ValueError(f"Its array must hold real numbers or strings, got {dtype}.")
    if not array.shape or not array.nbytes:
        raise ValueError(f"Its array must have a row for each example, got shape {array.shape}.")
    if dtype.kind == "U" and array.ravel().view(dtype.byteorder + "u4").max() > 0x10FFFF:
        raise ValueError("It is damaged: its strings are not Unicode.")
    return array


def arrays_in(content: bytes, max_bytes: int) -> dict[str, bytes]:
    """Splits a file's contents into the npy bytes of each of its arrays, by name.

    An npy file gives one array, named `""`. A file that is neither npy nor npz gives none.
    """
    if not content.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return {"": content} if content.startswith(np.lib.format.MAGIC_PREFIX) else {}
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            entries = [info for info in archive.infolist() if info.filename.endswith(".npy")]
            size = sum(info.file_size for info in entries)
            # An archive that is too large is not unpacked. `check_size` refuses it below.
            files = {
                info.filename.removesuffix(".npy"): archive.open(info).read(info.file_size)
                for info in (entries if size <= max_bytes else ())
            }
    except Exception as error:  # Each of zip's compression methods has errors of its own.
        raise ValueError(f"It is not a readable npz archive ({error}).") from None
    check_size(size, max_bytes)
    if not files:
        raise ValueError("It is a zip archive with no arrays. If it is a workbook, save it as CSV.")
    return files


def _pick_array(arrays: dict[str, bytes], argument: str, wanted: ColumnKey) -> np.ndarray:
    """Parses the array whose name or index is `wanted`. Errors call that option `argument`."""
    names = list(arrays)
    return parse_npy(arrays[names[find_name(argument, wanted, names)]])
