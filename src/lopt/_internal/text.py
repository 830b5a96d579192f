"""Turns a user's file into text."""

from charset_normalizer import from_bytes


def decode_text(content: bytes, encodings: list[str]) -> str | None:
    """The text in the first of `encodings` that fits, with LF line ends; or `None` if none fits."""
    # With no sample to judge the language by, the library makes no guess between those that fit.
    match = from_bytes(content, cp_isolation=encodings, steps=1, chunk_size=0).best()
    return None if match is None else tidy_text(str(match))


def tidy_text(text: str) -> str:
    """Removes any byte-order mark, and makes each line end in LF."""
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
