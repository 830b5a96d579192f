"""Two files that change as one: the leaves, and their manifest.

Only one file can be renamed at a time. So the new manifest first goes under a hidden name, then the
leaves move into place, and then the manifest does. A writer killed between those two moves leaves
the new leaves with the hidden manifest, and readers look for that.
"""

import json
from contextlib import suppress
from pathlib import Path

from numpy.lib.format import MAGIC_PREFIX

from lopt._internal.atomic import PARTIAL_FILE_PATTERN, move, staged, write_atomically
from lopt._internal.checks import DamagedFile, UserError
from lopt.storage.manifest import FORMAT, Manifest

_MANIFEST_START = f'{{\n  "format": "{FORMAT}"'.encode()


def leaves_path(path: str | Path) -> Path:
    """`path`, with the suffix `.eqx` if it has none, as in Equinox."""
    path = Path(path)
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file, such as {path / 'optimizer.eqx'}.")
    return path if path.suffix else path.with_suffix(".eqx")


def manifest_path(path: Path) -> Path:
    """`a.json` for `a.eqx`, and `a.other.json` for `a.other`."""
    return path.with_name(f"{path.name.removesuffix('.eqx')}.json")


def write_pair(path: Path, data: bytes, manifest: Manifest) -> None:
    """Replaces both files, or neither."""
    _check_manifest_is_ours(manifest_path(path))
    _finish_or_undo_write(path)
    with staged(path, data) as temporary:
        write_atomically(_pending_path(path), manifest.encode())
        move(temporary, path)
    move(_pending_path(path), manifest_path(path))


def finish_interrupted_writes(folder: Path) -> None:
    """Finishes or undoes the writes of a killed process. Nobody else may be writing `folder`."""
    for partial in folder.glob(PARTIAL_FILE_PATTERN):
        partial.unlink(missing_ok=True)
    for pending in folder.glob(".*.json.next"):
        stem = pending.name.removeprefix(".").removesuffix(".json.next")
        _finish_or_undo_write(folder / f"{stem}.eqx")


def read_pair(path: Path) -> tuple[bytes, Manifest | None]:
    """The leaves, checked against their manifest if they have one."""
    try:
        return _read_pair(path)
    except UserError:
        # A run may have saved again between the reading of the two files.
        return _read_pair(path)


def remove_pair(path: Path) -> None:
    """Removes both files."""
    for file in (path, manifest_path(path), _pending_path(path)):
        file.unlink(missing_ok=True)


def _read_pair(path: Path) -> tuple[bytes, Manifest | None]:
    data = path.read_bytes()
    if manifest := _pending_manifest(path, data):
        return data, manifest
    if not manifest_path(path).exists():
        # A file that is cut short within NumPy's prefix is reported later, as a truncated one.
        if not MAGIC_PREFIX.startswith(data[: len(MAGIC_PREFIX)]):
            raise DamagedFile(
                f"{path} is damaged, or was not written by `lopt.save` or Equinox. If it is a "
                "checkpoint of Celo2, Celo or VeLO, read it with `lopt.load_published`, and then "
                "write it with `lopt.save`."
            )
        return data, None
    manifest = Manifest.read(manifest_path(path))
    manifest.verify(path, data)
    return data, manifest


def _finish_or_undo_write(path: Path) -> None:
    """Moves a hidden manifest into place if its leaves arrived, and otherwise removes it."""
    pending = _pending_path(path)
    if pending.exists() and path.exists() and _pending_manifest(path, path.read_bytes()):
        move(pending, manifest_path(path))
    pending.unlink(missing_ok=True)


def _check_manifest_is_ours(path: Path) -> None:
    """Refuses to replace a user's own `model.json`, which may well lie beside `model.eqx`."""
    content = path.read_bytes() if path.exists() else b""
    try:
        found = json.loads(content)
        is_ours = isinstance(found, dict) and found.get("format") == FORMAT
    except (ValueError, RecursionError):
        # A manifest that was damaged still begins as one, and an empty file holds nothing to lose.
        is_ours = _MANIFEST_START.startswith(content[: len(_MANIFEST_START)])
    if not is_ours:
        raise UserError(f"{path} is not lopt's, and saving would replace it. Choose another name.")


def _pending_path(path: Path) -> Path:
    """The hidden name that a new manifest has until its leaves are in place."""
    return path.with_name(f".{manifest_path(path).name}.next")


def _pending_manifest(path: Path, data: bytes) -> Manifest | None:
    """The hidden manifest of an unfinished write, if there is one and it describes `data`."""
    with suppress(FileNotFoundError, UserError):
        manifest = Manifest.read(_pending_path(path))
        manifest.verify(path, data)
        return manifest
    return None
