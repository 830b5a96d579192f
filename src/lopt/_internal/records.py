"""Records: JSON objects that name their format and version, and end with a checksum.

The checksum is of the values and not of the text, so a record may be reformatted but not altered. A
saved module's manifest is a record, and so are the files that identify a run and a sweep.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lopt._internal.checks import DamagedFile, UserError

MODULE_FORMAT = "lopt.module", 3
"""The name and version of a saved module's manifest, which is read with and without JAX."""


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
    stored_checksum = record.pop("checksum", None)
    is_intact = stored_checksum == _record_checksum(record)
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
