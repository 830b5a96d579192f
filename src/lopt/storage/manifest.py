"""The manifest: a JSON file that says what is in the file of leaves beside it.

It is one kind of *record*: a JSON object that names its format and version, and ends with a
checksum of all its fields. The checksum is of the values and not of the text, so a record may be
reformatted but not altered. Other files of a run are records too.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lopt._internal.checks import DamagedFile, UserError
from lopt.storage.leaves import StoredLeaf

FORMAT, VERSION = "lopt.module", 2
_FIELD_TYPES = {
    "class": str,
    "arguments": dict | None,
    "settings": dict,
    "leaves": list,
    "size": int,
    "sha256": str,
    "notes": dict,
}


def checksum(data: bytes) -> str:
    """The SHA-256 digest, in hexadecimal."""
    return hashlib.sha256(data).hexdigest()


def encode_record(kind: str, version: int, fields: Mapping[str, Any]) -> bytes:
    """The fields as JSON, one to a line, between the format's name and a checksum of them all."""
    record = {"format": kind, "version": version, **fields}
    record["checksum"] = _record_checksum(record)
    lines = [f"  {json.dumps(name)}: {_format_field(value)}" for name, value in record.items()]
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def read_record(path: Path, kind: str, version: int, types: Mapping[str, Any]) -> dict[str, Any]:
    """Reads a record of at most `version`, whose fields have the given types."""
    try:
        record = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DamagedFile(f"{path} is damaged: it is not valid JSON ({error}).") from error
    if not isinstance(record, dict) or record.get("format") != kind:
        raise DamagedFile(f"{path} is damaged, or not lopt's: its `format` is not {kind!r}.")
    file_version = record.get("version")
    if type(file_version) is not int or file_version < 1:
        raise DamagedFile(f"{path} is damaged: it has no valid format version.")
    is_intact = record.pop("checksum", None) == _record_checksum(record)
    if file_version > version:
        newer = f"{path} has format version {file_version}, newer than this lopt's {version}"
        if is_intact:
            raise UserError(f"{newer}. Upgrade lopt to read it.")
        raise DamagedFile(f"{newer}, or else it was altered: its checksum does not match.")
    if not is_intact:
        raise DamagedFile(f"{path} was altered after it was written: its checksum does not match.")
    for name, expected in types.items():
        if name not in record or not isinstance(record[name], expected):
            raise DamagedFile(f"{path} is damaged: `{name}` is missing or of the wrong kind.")
    return record


def _record_checksum(record: Mapping[str, Any]) -> str:
    return checksum(json.dumps(record, sort_keys=True, separators=(",", ":")).encode())


def _format_field(value: Any) -> str:
    """A field's JSON, indented, with each item of a list on a line of its own."""
    if isinstance(value, list) and value:
        return "[\n" + ",\n".join(f"    {json.dumps(item)}" for item in value) + "\n  ]"
    return json.dumps(value, indent=2).replace("\n", "\n  ")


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
        fields: list[Any] = [leaves if name == "leaves" else record[name] for name in _FIELD_TYPES]
        return Manifest(*fields, version=record["version"])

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
