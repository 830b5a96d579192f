"""The files of a sweep's folder: `sweep.json`, which says what its runs are, and their folders.

A run's folder is named by its values and its seed, so a sweep can gain values and seeds without any
run changing its place. docs/formats.md says what each file holds.
"""

import hashlib
import itertools
import re
import tomllib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lopt._internal.atomic import write_atomically
from lopt._internal.records import encode_record, read_record
from lopt.storage.run_files import OUTCOME, RECORD, RunOutcome

FORMAT, VERSION = "lopt.sweep", 2

SWEEP = "sweep.json"

# A file's name may have 255 bytes.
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
    - `version`: The version of the format in which it was begun, which decides what the recipe's
        defaults are.
    """

    name: str
    recipe: str
    grid: dict[str, list[str]]
    seeds: list[int]
    version: int = VERSION

    def labels(self) -> list[str]:
        """For each key of the grid, its shortest ending that no other key has.

        An ending never begins with an index or with `*`.
        """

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

        def prefix(point: tuple[str, ...]) -> str:
            values = (_for_file_name(show_value(text)) for text in point)
            pairs = "".join(f"{label}={x}_" for label, x in zip(labels, values, strict=True))
            return pairs if len(pairs) < _LONGEST_NAME else _digest(pairs) + "_"

        points = [(prefix(point), point) for point in itertools.product(*self.grid.values())]
        return [
            SweepRun(f"{start}seed={seed}", point, seed)
            for seed in self.seeds
            for start, point in points
        ]

    def lengths(self) -> dict[tuple[str, ...], Any]:
        """The `steps` of each point."""
        default = tomllib.loads(self.recipe).get("steps")
        lengths = {}
        for point in itertools.product(*self.grid.values()):
            values = dict(zip(self.grid, point, strict=True))
            lengths[point] = parse_value(values["steps"]) if "steps" in values else default
        return lengths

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


def read_outcome(folder: Path) -> RunOutcome | None:
    """How the run of a sweep in `folder` ended, or `None` if it has not."""
    if outcome := RunOutcome.read(folder / OUTCOME):
        return outcome
    # A sweep of version 1 kept its outcomes in a folder of their own. The outcome of a run that has
    # since been deleted does not count.
    earlier = RunOutcome.read(folder.parent / "outcomes" / f"{folder.name}.json")
    if earlier and (earlier.status == "failed" or (folder / RECORD).exists()):
        return earlier
    return None


def parse_value(text: str) -> Any:
    """One of a grid's values, from its TOML text."""
    return tomllib.loads(f"value = {text}")["value"]


def show_value(text: str) -> str:
    """One of a grid's values as a user would type it: text needs no quotes."""
    value = parse_value(text)
    return value if isinstance(value, str) else text


def _for_file_name(text: str) -> str:
    """`text` if it is safe in every file system and shell, and otherwise a digest of it."""
    return text if re.fullmatch(r"\w[\w.+-]{0,39}|-[\d.e+-]+", text, re.ASCII) else _digest(text)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:10]
