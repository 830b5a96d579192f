"""The files of a sweep's folder: `sweep.json`, which says what its runs are, and their outcomes.

A run's folder is named by its values and its seed, so a sweep can gain values and seeds without any
run changing its place. docs/formats.md says what each file holds.
"""

import hashlib
import itertools
import re
import time
import tomllib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from lopt._internal.atomic import write_atomically
from lopt._internal.records import encode_record, read_record

FORMAT, VERSION = "lopt.sweep", 2
OUTCOME_FORMAT = "lopt.sweep.outcome", 1

SWEEP = "sweep.json"
OUTCOMES = "outcomes"

# A file's name may have 255 bytes, and an outcome's temporary file adds to the run's.
_LONGEST_NAME = 200


@dataclass(frozen=True)
class SweepRun:
    """One point of a grid, with one seed.

    **Attributes:**

    - `name`: The name of the run's folder.
    - `point`: The value of each of the grid's keys, as TOML text.
    """

    name: str
    point: tuple[str, ...]
    seed: int


@dataclass(frozen=True)
class SweepRecord:
    """What a sweep is.

    **Attributes:**

    - `recipe`: The recipe as TOML text, before the grid's values are put in.
    - `grid`: The values of each key, as TOML text.
    - `version`: That of the format in which it was begun, which decides what the recipe's defaults
        are.
    """

    name: str
    recipe: str
    grid: dict[str, list[str]]
    seeds: list[int]
    version: int = VERSION

    def labels(self) -> list[str]:
        """For each key, the fewest last parts that tell it from the others. An index is no name."""

        def shortest(key: str) -> str:
            parts = key.split(".")
            starts = [i for i, part in enumerate(parts) if not re.fullmatch(r"\d+|\*", part)]
            for ending in (".".join(parts[start:]) for start in reversed(starts)):
                if sum(f".{other}".endswith(f".{ending}") for other in self.grid) == 1:
                    return ending
            return key

        return list(map(shortest, self.grid))

    def runs(self) -> list[SweepRun]:
        """Every run: all the points with the first seed, and then with the next."""
        labels = list(map(_for_file_name, self.labels()))

        def name(point: tuple[str, ...], seed: int) -> str:
            values = (_for_file_name(show_value(text)) for text in point)
            pairs = "".join(f"{label}={x}_" for label, x in zip(labels, values, strict=True))
            return f"{pairs if len(pairs) < _LONGEST_NAME else _digest(pairs) + '_'}seed={seed}"

        points = list(itertools.product(*self.grid.values()))
        return [SweepRun(name(point, seed), point, seed) for seed in self.seeds for point in points]

    def includes(self, other: "SweepRecord") -> bool:
        """Whether every run of `other` is one of this sweep's."""
        return set(other.runs()) <= set(self.runs()) and list(other.grid) == list(self.grid)

    def write(self, folder: Path) -> None:
        """Writes `sweep.json`. The grid goes as pairs, since the order of its keys matters."""
        fields = asdict(self) | {"grid": [list(pair) for pair in self.grid.items()]}
        del fields["version"]
        write_atomically(folder / SWEEP, encode_record(FORMAT, self.version, fields))

    @staticmethod
    def read(folder: Path) -> "SweepRecord":
        """Reads what `write` wrote."""
        types = {"name": str, "recipe": str, "grid": list, "seeds": list}
        record = read_record(folder / SWEEP, FORMAT, VERSION, types)
        grid, seeds = dict(record["grid"]), record["seeds"]
        return SweepRecord(record["name"], record["recipe"], grid, seeds, record["version"])


@dataclass(frozen=True)
class RunOutcome:
    """How a run of a sweep ended.

    **Attributes:**

    - `status`: `"finished"`, `"diverged"` or `"failed"`.
    - `steps`: The step at which it was to end.
    - `time`: When it ended, which tells one attempt from the next.
    """

    status: str
    message: str
    steps: int
    time: float = field(default_factory=time.time)

    def write(self, folder: Path, run: SweepRun) -> None:
        """Records this in the sweep's folder, in place of any earlier outcome of `run`."""
        data = encode_record(*OUTCOME_FORMAT, asdict(self))
        write_atomically(folder / OUTCOMES / f"{run.name}.json", data)

    @staticmethod
    def read(folder: Path, run: SweepRun) -> "RunOutcome | None":
        """The outcome of `run`, or `None` if it has not ended."""
        if not (path := folder / OUTCOMES / f"{run.name}.json").exists():
            return None
        types = {"status": str, "message": str, "steps": int, "time": float}
        record = read_record(path, *OUTCOME_FORMAT, types)
        return RunOutcome(**{name: record[name] for name in types})


def parse_value(text: str) -> Any:
    """One of a grid's values, from its TOML text."""
    return tomllib.loads(f"value = {text}")["value"]


def show_value(text: str) -> str:
    """One of a grid's values as a user would type it: text needs no quotes."""
    return value if isinstance(value := parse_value(text), str) else text


def _for_file_name(text: str) -> str:
    """`text` if any file system and shell take it as it is, and otherwise a digest of it."""
    return text if re.fullmatch(r"\w[\w.+-]{0,39}|-[\d.e+-]+", text, re.ASCII) else _digest(text)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:10]
