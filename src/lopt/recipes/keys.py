"""Places within a recipe, and the `KEY=VALUE` overrides that change them."""

import copy
import re
import tomllib
from collections.abc import Iterator
from typing import Any

from lopt.errors import UserError

Key = tuple[str | int, ...]


def show_key(key: Key) -> str:
    """A key as `--set` takes it, such as `trainer.estimators.0.window`."""
    return ".".join(map(str, key))


def put(table: Any, key: Key, value: Any) -> None:
    """Replaces the value at a key that exists."""
    for part in key[:-1]:
        table = table[part]
    table[key[-1]] = value


def apply_override(table: dict[str, Any], override: str) -> list[Key]:
    """Changes `table` as `KEY=VALUE` says, and returns the keys that were set.

    A `*` in the key stands for every entry of a list or table. The value is TOML, or else text.
    """
    name, equals, text = override.partition("=")
    parts = [part.strip() for part in re.sub(r"\[([^][]*)\]", r".\1", name).split(".")]
    try:
        if not equals or not all(parts):
            raise ValueError("Write it as KEY=VALUE, such as meta.width=8.")
        return list(_set(table, (), parts, _parse_value(text.strip())))
    except ValueError as error:
        raise UserError(f"--set {override}: {error}") from error
    except RecursionError as error:
        raise UserError(f"--set {override[:40]}...: It is nested too deeply.") from error


def _parse_value(text: str) -> Any:
    try:
        parsed = tomllib.loads(f"value = {text}")
    except tomllib.TOMLDecodeError as error:
        if text.startswith(("[", "{", '"', "'")):
            raise ValueError("The value is not valid TOML. Text inside it needs quotes.") from error
        return text
    return parsed["value"] if len(parsed) == 1 else text


def _set(node: Any, key: Key, parts: list[str], value: Any) -> Iterator[Key]:
    for entry in _entries(node, key, parts[0]):
        if len(parts) == 1:
            node[entry] = copy.deepcopy(value)
            yield (*key, entry)
        else:
            child = node.setdefault(entry, {}) if isinstance(node, dict) else node[entry]
            yield from _set(child, (*key, entry), parts[1:], value)


def _entries(node: Any, key: Key, part: str) -> list[Any]:
    if not isinstance(node, dict | list):
        raise ValueError(f"{show_key(key)} is {node!r}, which has no keys.")
    if isinstance(node, dict) and "ref" in node and part != "ref":
        raise ValueError(f"{show_key(key)} is a reference. Set define.{node['ref']} instead.")
    entries = list(node if isinstance(node, dict) else range(len(node)))
    if part == "*" and entries:
        return entries
    if isinstance(node, dict):
        return [part]
    if part not in map(str, entries):
        raise ValueError(f"{show_key(key)} is a list of {len(node)}, numbered from 0.")
    return [int(part)]
