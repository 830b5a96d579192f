"""The user's own tables and arrays, read from files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from lopt._internal.checks import check_choice, check_count
from lopt.datasets.arrays import Kind, check_options, from_arrays, look_like_classes
from lopt.datasets.dataset import Dataset
from lopt.datasets.layout import find_layout
from lopt.datasets.numpy_files import arrays_in, parse_npy
from lopt.datasets.reading import MAX_BYTES, blaming, decode, read_bytes
from lopt.datasets.tables import Table, choose_columns, find_name


def from_file(
    path: str | Path,
    *,
    target: str | int | None = None,
    target_file: str | Path | None = None,
    inputs: str | None = None,
    ignore: Sequence[str | int] = (),
    kind: Kind = "auto",
    valid: float | int = 0.1,
    test: float | int = 0.1,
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

    **Arguments:**

    - `path`: The file.
    - `target`: A table's target column, by name or by index from 0; by default the last. In an npz
        file, the array of targets; by default `"y"`.
    - `target_file`: An npy file that holds the targets instead.
    - `inputs`: In an npz file, the array of inputs; by default `"x"`.
    - `ignore`: Columns of a table to leave out, by name or index. Row names always are.
    - `kind`: As in `from_arrays`. With `"auto"`, a table's target is a class if it is text, has two
        whole values, or counts up from 0 or 1 with repeats and no gap.
    - `valid`, `test`, `seed`, `standardise`: As in `from_arrays`.
    - `delimiter`, `decimal`, `header`, `encoding`: How a CSV file is written. Each is worked out
        from the file unless it is given.
    - `skip_lines`: Lines to pass over at the top of a CSV file. Plain titles need none.
    - `max_bytes`: A file that is larger, or unpacks to more, is refused.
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
    given = None if target_file is None else _read_npy(Path(target_file).expanduser(), max_bytes)

    with blaming(path):
        content = read_bytes(path, max_bytes)
        arrays = arrays_in(content, max_bytes)
        if inputs is not None and not any(arrays):
            raise ValueError("`inputs` names an array of an npz file. For columns, use `ignore`.")
        if not arrays:
            text = decode(content, encoding, "cp1252")
            layout = find_layout(text, delimiter, header, skip_lines)
            columns = choose_columns([*layout.names.values()], target, ignore, has_target)
            x, y = Table(text, layout).read(*columns, decimal, kind)
        else:
            only = next(iter(arrays)) if len(arrays) == 1 else "x"
            x = _pick(arrays, "inputs", only if inputs is None else inputs)
            x, y = _split_matrix(x, target, ignore, has_target, apart=len(arrays) > 1)
            if len(arrays) > 1 and has_target:
                given = _pick(arrays, "target", "y" if target is None else target)
        if y is not None and kind == "auto" and y.dtype.kind in "iuf":
            kind = "classes" if look_like_classes(y) else "values"
        y = y if given is None else given
        return from_arrays(
            x, y, kind=kind, valid=valid, test=test, seed=seed, standardise=standardise
        )


def _read_npy(path: Path, max_bytes: int) -> np.ndarray:
    with blaming(path):
        return parse_npy(read_bytes(path, max_bytes))


def _pick(arrays: dict[str, bytes], argument: str, name: str | int) -> np.ndarray:
    return parse_npy(list(arrays.values())[find_name(argument, name, list(arrays))])


def _split_matrix(
    x: np.ndarray,
    target: str | int | None,
    ignore: Sequence[str | int],
    has_target: bool,
    *,
    apart: bool,
) -> tuple[np.ndarray, np.ndarray | None]:
    """The input columns and the target column, unless the targets are in an array `apart`."""
    if x.ndim != 2:
        if ignore or (target is not None and not apart):
            raise ValueError(f"Its array has shape {x.shape}, so it has no columns to choose from.")
        return x, None
    inputs, column = choose_columns([""] * x.shape[1], target, ignore, has_target and not apart)
    return x[:, inputs], None if column is None else x[:, column]
