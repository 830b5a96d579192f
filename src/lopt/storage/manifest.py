"""The manifest: a JSON record that says what is in the file of leaves beside it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lopt._internal.checks import DamagedFile
from lopt._internal.records import MODULE_FORMAT, checksum, encode_record, read_record
from lopt.storage.leaves import StoredLeaf

FORMAT, VERSION = MODULE_FORMAT
_FIELD_TYPES = {
    "class": str,
    "arguments": dict | None,
    "settings": dict,
    "leaves": list,
    "size": int,
    "sha256": str,
    "notes": dict,
}


@dataclass(frozen=True)
class Manifest:
    """What is known of a saved module. docs/formats.md describes the fields.

    `arguments` is `None` if the module cannot be rebuilt without a template.
    """

    class_name: str
    arguments: dict[str, Any] | None
    settings: dict[str, str]
    leaves: tuple[StoredLeaf, ...]
    size: int
    sha256: str
    notes: dict[str, Any]
    version: int = VERSION

    def encode(self) -> bytes:
        """The contents of the JSON file."""
        fields = {
            "class": self.class_name,
            "arguments": self.arguments,
            "settings": self.settings,
            "leaves": [_write_leaf(leaf) for leaf in self.leaves],
            "size": self.size,
            "sha256": self.sha256,
            "notes": self.notes,
        }
        return encode_record(FORMAT, VERSION, fields)

    @staticmethod
    def read(path: Path) -> "Manifest":
        """Reads and checks a JSON file."""
        record = read_record(path, FORMAT, VERSION, _FIELD_TYPES)
        if not all(isinstance(value, str) for value in record["settings"].values()):
            raise DamagedFile(f"{path} is damaged: `settings` holds something other than text.")
        leaves = tuple(_read_leaf(path, leaf) for leaf in record["leaves"])
        return Manifest(
            class_name=record["class"],
            arguments=record["arguments"],
            settings=record["settings"],
            leaves=leaves,
            size=record["size"],
            sha256=record["sha256"],
            notes=record["notes"],
            version=record["version"],
        )

    def verify(self, path: Path, data: bytes) -> None:
        """Refuses data that is not what was saved."""
        if len(data) < self.size:
            raise DamagedFile(f"{path} is truncated: it has {len(data)} of its {self.size} bytes.")
        if checksum(data) != self.sha256:
            raise DamagedFile(f"{path} was altered after saving: its checksum does not match.")


def _write_leaf(leaf: StoredLeaf) -> dict[str, Any]:
    return {name: value for name, value in leaf._asdict().items() if value is not None}


def _read_leaf(path: Path, entry: Any) -> StoredLeaf:
    match entry:
        case {"path": str(name), "shape": list(shape), "dtype": str(dtype)}:
            generator = entry.get("generator")
            if all(type(size) is int for size in shape) and isinstance(generator, str | None):
                return StoredLeaf(name, tuple(shape), dtype, generator)
    raise DamagedFile(f"{path} is damaged: an entry of `leaves` has no valid path, shape or dtype.")
