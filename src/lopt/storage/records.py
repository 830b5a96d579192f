"""JSON files that say what they are, and show when they have been altered."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lopt.errors import UserError


class DamagedFile(UserError):
    """A file is not as it was written."""


def checksum(data: bytes) -> str:
    """The SHA-256 digest, in hexadecimal."""
    return hashlib.sha256(data).hexdigest()


def encode_record(kind: str, version: int, fields: Mapping[str, Any]) -> bytes:
    """The fields as JSON, one to a line, between the format's name and a checksum of them all."""
    record = {"format": kind, "version": version, **fields}
    record["checksum"] = _seal(record)
    lines = [f"  {json.dumps(name)}: {_spread(value)}" for name, value in record.items()]
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def read_record(path: Path, kind: str, version: int, types: Mapping[str, Any]) -> dict[str, Any]:
    """Reads a record of at most `version`, whose fields have the given types."""
    try:
        record = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DamagedFile(f"{path} is damaged: it is not valid JSON ({error}).") from error
    if not isinstance(record, dict) or record.get("format") != kind:
        raise DamagedFile(f"{path} is damaged, or not lopt's: its `format` is not {kind!r}.")
    found = record.get("version")
    if type(found) is not int or found < 1:
        raise DamagedFile(f"{path} is damaged: it has no valid format version.")
    sealed = record.pop("checksum", None) == _seal(record)
    if found > version:
        newer = f"{path} has format version {found}, newer than this lopt's {version}"
        if sealed:
            raise UserError(f"{newer}. Upgrade lopt to read it.")
        raise DamagedFile(f"{newer}, or else it was altered: its checksum does not match.")
    if not sealed:
        raise DamagedFile(f"{path} was altered after it was written: its checksum does not match.")
    for name, expected in types.items():
        if name not in record or not isinstance(record[name], expected):
            raise DamagedFile(f"{path} is damaged: `{name}` is missing or of the wrong kind.")
    return record


def _seal(record: Mapping[str, Any]) -> str:
    return checksum(json.dumps(record, sort_keys=True, separators=(",", ":")).encode())


def _spread(value: Any) -> str:
    if isinstance(value, list) and value:
        return "[\n" + ",\n".join(f"    {json.dumps(item)}" for item in value) + "\n  ]"
    return json.dumps(value, indent=2).replace("\n", "\n  ")
