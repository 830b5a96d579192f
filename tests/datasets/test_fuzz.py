"""Any file gives a sound data set or a message that names it, and sound files read exactly."""

import csv
import gzip
import io
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lopt.datasets import from_arrays, from_file, from_text
from lopt.datasets.images import read_cifar, read_mnist
from lopt.datasets.numerals import parse, parse_all
from lopt.datasets.tables import Table
from tests.datasets.helpers import assert_same, idx, npy, npz

TABLE = np.arange(15.0).reshape(5, 3)
CSV = b'a,b,label\n1.5,2,cat\n3,"4",dog\n5,6e1,cat\n7,8,dog\n'
SAMPLES = [
    CSV,
    gzip.compress(CSV, mtime=0),
    CSV.decode().encode("utf-16"),
    npy(TABLE),
    npz(x=TABLE, y=np.array(list("ababa"))),
    npz(np.savez_compressed, x=TABLE),
]
CELLS = ["1", "2", "0", "-3.5", "1,5", "1.234", "1e99", "", " ", "a", "A", "NA", "#", "# a", '"']
PLAIN = ["0", "1", "007", "-3.5", "+2", ".5", "5.", "1.234", "1e-3", "2E+2"]

tables = st.builds(
    lambda rows, delimiter: "\n".join(map(delimiter.join, rows)).encode(),
    st.lists(st.lists(st.sampled_from(CELLS), min_size=1, max_size=4), max_size=7),
    st.sampled_from(",;\t "),
)
options = st.fixed_dictionaries(
    {},
    optional={
        "kind": st.sampled_from(["classes", "values"]),
        "target": st.sampled_from([0, -1, 5, "a", "y", ""]),
        "ignore": st.lists(st.integers(-1, 2), max_size=2),
        "header": st.booleans(),
        "decimal": st.sampled_from(".,"),
        "skip_lines": st.integers(0, 2),
        "standardise": st.booleans(),
    },
)


@st.composite
def damaged(draw, samples):
    content = bytearray(draw(st.sampled_from(samples)))
    for _ in range(draw(st.integers(0, 3))):
        start, new = draw(st.integers(0, len(content))), draw(st.binary(max_size=3))
        content[start : start + draw(st.sampled_from([len(new), 0, 1, len(content)]))] = new
    return bytes(content)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "file"


def check_sound_or_refused(reader, path, content, **options):
    path.write_bytes(content)
    try:
        data = reader(path, **options)
    except ValueError as error:
        # Every message of ours is a sentence; one that leaked from a library is not.
        assert str(error).startswith(f"{path}: ") and str(error).endswith((".", "?"))
    else:
        x, y = np.asarray(data.x), np.asarray(data.y)
        assert data.sizes[0] > 0 and x.size and np.isfinite(x).all() and np.isfinite(y).all()
        assert not data.classes or 0 <= y.min() <= y.max() < data.num_classes


@settings(max_examples=300)
@given(tables, options)
def test_any_table(path, content, options):
    check_sound_or_refused(from_file, path, content, **options)


@settings(max_examples=300)
@given(damaged(SAMPLES) | st.binary())
def test_any_damaged_file(path, content):
    check_sound_or_refused(from_file, path, content)


@given(st.text().map(str.encode) | damaged(SAMPLES[:3]))
def test_any_text(path, content):
    check_sound_or_refused(from_text, path, content)


@given(damaged([idx(np.ones((2, 28, 28)))]), damaged([idx(np.ones(2))]), damaged([bytes(3073)]))
def test_any_damaged_images(path, images, labels, batch):
    files = [path.with_name(name) for name in ("images", "labels", "batch")]
    for file, content in zip(files, (images, labels, batch), strict=True):
        file.write_bytes(content)
    for reader, names in [(read_mnist, files[:2]), (read_cifar, files[2:] * 2)]:
        try:
            x, y = reader(names)[0]
        except ValueError as error:
            assert str(error).startswith(str(path.parent)) and str(error).endswith(".")
        else:
            assert len(x) == len(y) > 0 and y.max() < 10


@given(
    rows=st.lists(
        st.tuples(
            st.floats(-1e6, 1e6, width=32),
            st.integers(-9999, 9999),
            st.sampled_from(["cat", "a, b", "c; d", 'say "hi"', "é\u4e2d"]),
        ),
        min_size=3,
    ),
    delimiter=st.sampled_from(",;\t|"),
    decimal=st.sampled_from(".,"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    title=st.sampled_from([[], ["Results"], ["Run", "7"]]),
)
def test_a_written_table_reads_back(path, rows, delimiter, decimal, quoting, encoding, title):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting)
    writer.writerows([title, ["x", "n", "label"]])
    writer.writerows((f"{x:.17g}".replace(".", decimal), n, label) for x, n, label in rows)
    path.write_bytes(text.getvalue().encode(encoding))
    try:
        data = from_file(path)
    except ValueError as error:
        assert "Pass `decimal=" in str(error)
        data = from_file(path, decimal=decimal)
    assert_same(data, from_arrays([row[:2] for row in rows], [row[2] for row in rows]))


@settings(max_examples=150)
@given(
    rows=st.lists(st.lists(st.sampled_from(PLAIN), min_size=2, max_size=2), min_size=3, max_size=6),
    odd=st.sampled_from(
        ["", "7", "7,8,9", "7,", ",7", "1e39,1", "1e999,1", "-,1", "1.2.3,1", "e,1"]
    ),
    head=st.sampled_from(["", "a,b", "Title", "0,1", ",b"]),
    delimiter=st.sampled_from(",;\t |"),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_the_fast_path_for_tables_agrees_with_the_slow_one(path, rows, odd, head, delimiter, end):
    text = end.join([head, *map(",".join, rows), odd]).replace(",", delimiter)
    path.write_bytes(text.encode())

    def outcome():
        try:
            data = from_file(path)
        except ValueError as error:
            return str(error)
        return data.x.tolist(), data.y.tolist(), data.classes

    with mock.patch.object(Table, "_read_plain", return_value=None):
        slow = outcome()
    assert outcome() == slow


@settings(max_examples=300)
@given(st.text("0123456789.,eE+-_ nai", max_size=6).map(str.strip), st.sampled_from(".,"))
def test_the_fast_path_for_numbers_agrees_with_the_slow_one(cell, decimal):
    number = parse(cell, decimal)
    assert parse_all([cell], decimal) == (None if number is None else [number])
