import gzip
import os
import zipfile

import numpy as np
import pytest

from lopt.datasets import from_arrays, from_file, from_text
from tests.datasets.helpers import assert_same, npy, npz

X = np.random.default_rng(0).normal(size=(12, 3))
Y = np.arange(12) % 3
TABLE = np.column_stack([X, Y])
IMAGES = np.arange(12 * 4, dtype=np.uint8).reshape(12, 2, 2)


@pytest.mark.parametrize(
    ("content", "options", "arrays"),
    [
        (npy(TABLE), {}, (X, Y)),
        (npy(np.asfortranarray(TABLE).astype(">f8")), {}, (X, Y)),
        (npy(TABLE), {"target": 0, "ignore": [-1]}, (X[:, 1:], X[:, 0])),
        (npy(X), {"kind": "none"}, (X,)),
        (npy(IMAGES), {}, (IMAGES,)),
        (npz(table=TABLE), {}, (X, Y)),
        (npz(y=Y, X=X), {}, (X, Y)),
        (npz(x=X, y=Y.astype(str), notes=np.array([{}])), {}, (X, Y)),
        (npz(x=X, y=Y), {"ignore": [0]}, (X[:, 1:], Y)),
        (npz(np.savez_compressed, a=IMAGES, b=X), {"inputs": "a", "target": "b"}, (IMAGES, X)),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_numpy_files_give_their_arrays(read, content, options, arrays):
    assert_same(read(content, **options), from_arrays(*arrays))


def test_targets_may_be_in_a_file_of_their_own(read, tmp_path):
    np.save(tmp_path / "y.npy", Y)
    options = {"valid": 0.25, "test": 0.0, "seed": 3, "standardise": True}
    data = read(npy(X), target_file=tmp_path / "y.npy", **options)
    assert_same(data, from_arrays(X, Y, **options))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (npy(TABLE)[:-1], {}, "not a readable npy .* damaged"),
        (npy(TABLE) + npy(Y), {}, "more bytes after its array"),
        (npy(TABLE).replace(b"(12, 4), }" + b" " * 9, b"(12000000000, 4), }"), {}, "damaged"),
        (npy(TABLE)[:20], {}, "not a readable npy"),
        (npy(np.zeros(3, "f4,f4")), {}, "real numbers or strings"),
        (npy(np.zeros((0, 3))), {}, "a row for each example"),
        (npy(IMAGES), {"target": 0}, "no columns"),
        (npz(x=X, y=Y)[:-30], {}, "not a readable npz"),
        (npz(images=X, labels=Y), {}, "`inputs` 'x' is not in the file. .* images, labels"),
        (npz(x=X, y=Y[1:]), {}, "12 rows, but `y` has 11"),
        (npz(x=X, y=Y), {"target": "y", "kind": "none"}, "`target` cannot be given"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_bad_numpy_file_is_refused(read, content, options, message):
    with pytest.raises(ValueError, match=message):
        read(content, **options)


def test_nothing_is_unpickled(read, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    objects = np.array([MakesAFolder()])
    for content in (npy(objects), npz(x=X, y=objects)):
        with pytest.raises(ValueError, match="pickled"):
            read(content)
    assert not (tmp_path / "ran").exists()


def test_a_workbook_is_named_as_such(tmp_path):
    with zipfile.ZipFile(tmp_path / "book.xlsx", "w") as archive:
        archive.writestr("xl/workbook.xml", "")
    with pytest.raises(ValueError, match="save it as CSV"):
        from_file(tmp_path / "book.xlsx")


@pytest.mark.parametrize("reader", [from_file, from_text])
def test_what_is_no_file_or_too_large_is_refused_unread(reader, tmp_path):
    with (tmp_path / "table.csv").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(ValueError, match="the limit is 1,073,741,824"):
        reader(tmp_path / "table.csv")
    with pytest.raises(FileNotFoundError, match=r"Did you mean 'table\.csv'"):
        reader(tmp_path / "tabel.csv")
    with pytest.raises(IsADirectoryError):
        reader(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="a pipe"):
        reader(tmp_path / "pipe")


def test_the_limit_holds_after_unpacking(read):
    for content in (gzip.compress(b"0,1\n" * 9999), npz(np.savez_compressed, x=np.zeros(9999))):
        assert len(content) < 1000
        with pytest.raises(ValueError, match="the limit is 1,000"):
            read(content, max_bytes=1000)


TEXT = "Un café, s'il vous plaît.\nMerci 🙂\n" * 3


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (TEXT, None),
        (TEXT.replace("\n", "\r\n").encode("utf-8-sig"), None),
        (TEXT.replace("é", "e\u0301").encode("utf-16"), None),
        (TEXT.encode("gb18030"), "gb18030"),
    ],
    ids=range(4),
)
def test_each_character_is_followed_by_its_target(read, content, encoding):
    data = read(content, from_text, encoding=encoding)
    assert data.classes == tuple(sorted(set(TEXT))) and data.sizes == (81, 10, 10)
    assert "".join(data.classes[index] for index in data.x.tolist()) == TEXT[:-1]
    assert "".join(data.classes[index] for index in data.y.tolist()) == TEXT[1:]


@pytest.mark.parametrize("encoding", ["latin-1", "shift_jis", "utf-16-be"])
def test_other_encodings_are_refused_until_they_are_named(read, encoding):
    text = "3 \u00d7 4 \u00b0C" * 3
    with pytest.raises(ValueError, match="pass the `encoding`"):
        read(text.encode(encoding), from_text)
    assert read(text.encode(encoding), from_text, encoding=encoding).classes == (*sorted({*text}),)


@pytest.mark.parametrize(
    ("content", "message"),
    [(" \n", "no text"), ("ab", "Too few"), (b"ok\ncaf\xe9 noir", "not text in UTF-8")],
)
def test_bad_text_is_refused(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content, from_text)
