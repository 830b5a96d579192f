"""`metrics.jsonl`: one line for each step."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from lopt.atomic import naming
from lopt.storage.records import DamagedFile

Row = dict[str, float | int]

_STEP = re.compile(rb'\{"step": (\d+)[,}]')


def read_metrics(path: str | Path) -> list[Row]:
    """The rows, with NaN for `null`. A last line that is still being written is left out."""
    rows = []
    with Path(path).open("rb") as file:
        for number, line in enumerate(file, start=1):
            if line.endswith(b"\n") and line.strip():
                rows.append(_decode(line, f"Line {number} of {path}"))
    return rows


class MetricsLog:
    """Appends rows to the file, after dropping those that came after `step`.

    **Attributes:**

    - `found_step`: The last step kept. It is `step` unless the file has been cut or removed.
    """

    def __init__(self, path: Path, step: int):
        self.path = path
        self._size, self.found_step = _measure(path, step)
        self._file = path.open("ab", buffering=0)
        self._file.truncate(self._size)

    def append(self, rows: Sequence[Mapping[str, float | int]]) -> None:
        """Writes whole lines, or nothing."""
        data = "".join(map(_encode, rows)).encode()
        try:
            with naming(self.path):
                written = 0
                while written < len(data):
                    written += self._file.write(data[written:])
        except OSError:
            with suppress(OSError):
                self._file.truncate(self._size)
            raise
        self._size += len(data)

    def sync(self) -> None:
        """Waits until every row is on the disk."""
        with naming(self.path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def _measure(path: Path, step: int) -> tuple[int, int]:
    """The size of the whole lines up to `step`, and the step of the last of them."""
    size = last = 0
    with suppress(FileNotFoundError), path.open("rb") as file:
        position = 0
        for line in file:
            position += len(line)
            if (found := _STEP.match(line)) and line.endswith(b"\n"):
                if int(found[1]) > step:
                    break
                size, last = position, int(found[1])
    return size, last


def _encode(row: Mapping[str, float | int]) -> str:
    # JSON has no NaN or infinity.
    return json.dumps({k: v if math.isfinite(v) else None for k, v in row.items()}) + "\n"


def _decode(line: bytes, where: str) -> Row:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise DamagedFile(f"{where} is not valid JSON.") from error
    if not isinstance(row, dict) or not isinstance(row.get("step"), int):
        raise DamagedFile(f"{where} has no `step`.")
    if not all(isinstance(value, int | float | None) for value in row.values()):
        raise DamagedFile(f"{where} holds something other than numbers.")
    return {name: math.nan if value is None else value for name, value in row.items()}
