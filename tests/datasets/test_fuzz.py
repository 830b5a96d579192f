"""Sound files read exactly, and any other gives a sound data set or a message that names it."""

import csv
import gzip
import io
import re
import unicodedata
from collections import Counter
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lopt.datasets import from_arrays, from_file, from_text
from lopt.datasets.file_contents import decode
from lopt.datasets.images import read_cifar, read_mnist
from tests.datasets.helpers import advised, assert_same, idx, npy, npz

TABLE = np.arange(15.0).reshape(5, 3)
CSV = b'a,b,label\n1.5,2,cat\n3,"4",dog\n5,6e1,cat\n7,8,dog\n'
READ = ([[1.5, 2], [3, 4], [5, 60], [7, 8]], ["cat", "dog"] * 2)
SAMPLES = [
    (CSV, READ),
    (gzip.compress(CSV, mtime=0), READ),
    (CSV.decode().encode("utf-16"), READ),
    (npy(TABLE), (TABLE[:, :2], TABLE[:, 2])),
    (npz(x=TABLE, y=np.array(list("ababa"))), (TABLE, list("ababa"))),
    (npz(np.savez_compressed, x=TABLE), (TABLE[:, :2], TABLE[:, 2])),
]
CELLS = ["1", "2", "0", "-3.5", "1,5", "1.234", "1e99", "", " ", "a", "A", "NA", "#", "# a", '"']
PLAIN = ["0", "1", "007", "-3.5", "+2", ".5", "5.", "1.234", "1e-3", "2E+2"]


@st.composite
def jumbles(draw):
    """A small table of numbers, with up to three of its cells or rows replaced by anything."""
    row = st.lists(st.sampled_from(CELLS[:4]), min_size=3, max_size=3)
    rows = draw(st.lists(row, min_size=4, max_size=7))
    for _ in range(draw(st.integers(0, 3))):
        start, new = draw(st.integers(0, 2)), draw(st.lists(st.sampled_from(CELLS), max_size=4))
        draw(st.sampled_from(rows))[start : start + draw(st.sampled_from([len(new), 3]))] = new
    return "\n".join(map(draw(st.sampled_from(",;\t ")).join, rows)).encode()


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
def damaged(draw, original):
    content = bytearray(original)
    for _ in range(draw(st.integers(0, 3))):
        start, new = draw(st.integers(0, len(content))), draw(st.binary(max_size=3))
        content[start : start + draw(st.sampled_from([len(new), 0, 1, len(content)]))] = new
    return bytes(content)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "file"


def sound_or_refused(path, content, **options):
    """The file's data set, or `None` if it is refused with a message."""
    path.write_bytes(content)
    try:
        data = from_file(path, **options)
    except ValueError as error:
        # Every message of ours is a sentence; one that leaked from a library is not.
        assert str(error).startswith(f"{path}: ") and str(error).endswith((".", "?"))
        return None
    x, y = np.asarray(data.x), np.asarray(data.y)
    assert data.sizes[0] > 0 and x.size and np.isfinite(x).all() and np.isfinite(y).all()
    assert not data.classes or 0 <= y.min() <= y.max() < data.num_classes
    return data


@pytest.mark.heavy
def test_a_jumble_of_cells_gives_only_numbers_that_it_holds(path):
    was_read = Counter()

    @settings(max_examples=200)
    @given(jumbles(), options)
    def check(content, options):
        data = sound_or_refused(path, content, **options)
        was_read[data is not None] += 1
        if data is not None and not options.get("standardise"):
            digits = re.sub(rb"\D", b"", content).decode()
            assert all(re.sub(r"\D", "", f"{n:g}").strip("0") in digits for n in np.ravel(data.x))

    check()
    assert min(was_read[True], was_read[False]) >= 20


@settings(max_examples=200)
@given(st.data(), st.sampled_from(SAMPLES))
def test_a_file_is_refused_only_if_it_is_damaged(path, draws, sample):
    original, expected = sample
    content = draws.draw(damaged(original) | st.binary())
    data = sound_or_refused(path, content)
    has_checksum = content[:2] == original[:2] and original[:2] in (b"\x1f\x8b", b"PK")
    if content == original or (has_checksum and data is not None):
        assert_same(data, from_arrays(*expected))


@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")),
    st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", "unmarked"]),
)
def test_unicode_is_never_taken_for_a_code_page(text, encoding):
    content = text.encode() if encoding == "unmarked" else f"\ufeffa{text}".encode(encoding)
    assert decode(content, None, "cp1252") == (text if encoding == "unmarked" else f"a{text}")


@given(st.text(st.sampled_from(bytes(range(160, 256)).decode("cp1252") + "€, 1\n")))
def test_what_is_no_utf_8_is_taken_for_the_windows_code_page(text):
    assert decode(f"é {text}".encode("cp1252"), None, "cp1252") == f"é {text}"


@given(st.text(st.characters(codec="utf-8", exclude_characters="\r")))
def test_any_text_without_a_zero_reads_back(path, text):
    path.write_bytes(f"Text: {text}".encode())
    if "\0" in text:
        with pytest.raises(ValueError, match="zero bytes"):
            from_text(path)
        return
    data = from_text(path)
    read = "".join(data.classes[index] for index in data.y.tolist())
    assert read == unicodedata.normalize("NFC", f"ext: {text}")


@given(st.data(), st.sampled_from(range(3)))
def test_images_are_refused_only_if_their_structure_is_damaged(path, draws, index):
    originals = [idx(np.ones((2, 28, 28))), idx(np.ones(2)), bytes(3073)]
    files = [path.with_name(name) for name in ("images", "labels", "batch")]
    content, original = draws.draw(damaged(originals[index])), originals[index]
    for file, written in zip(files, originals, strict=True):
        file.write_bytes(content if file is files[index] else written)
    start, labels = [(16, b""), (8, content[8:]), (0, content[:1])][index]
    is_whole = len(content) == len(original) and content[:start] == original[:start]
    reader, names = (read_cifar, files[2:] * 2) if index == 2 else (read_mnist, files[:2])
    if is_whole and max(labels, default=0) < 10:
        x, y = reader(names)[0]
        assert [x.tobytes(), y.tobytes(), y.tobytes() + x.tobytes()][index] == content[start:]
    else:
        with pytest.raises(ValueError, match=f"^{re.escape(str(path.parent))}"):
            reader(names)


@pytest.mark.heavy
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
        assert {"decimal": decimal} in advised(error)
        data = from_file(path, decimal=decimal)
    assert_same(data, from_arrays([row[:2] for row in rows], [row[2] for row in rows]))


@pytest.mark.heavy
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
            data = from_file(path, kind="values", decimal=".", header=head not in ("", "Title"))
        except ValueError as error:
            return str(error)
        return data.x.tolist(), data.y.tolist()

    with mock.patch.object(np, "loadtxt", side_effect=ValueError):
        slow = outcome()
    assert outcome() == slow
    if not odd and head != ",b":
        table = np.array(rows, float)
        expected = from_arrays(table[:, :1], table[:, 1])
        assert slow == (expected.x.tolist(), expected.y.tolist())


@settings(max_examples=200)
@given(
    st.text("0123456789.eE+-_nai", min_size=1, max_size=5) | st.sampled_from(PLAIN),
    st.sampled_from(".,"),
)
def test_a_cell_is_a_number_only_if_python_agrees(path, cell, decimal):
    path.write_text(f"x;y\n1;a\n1;b\n{cell.replace('.', decimal)};a\n")
    try:
        number = float(cell.replace("_", "?"))
    except ValueError:
        number = np.nan
    if abs(number) < 3.4e38:
        assert_same(from_file(path, decimal=decimal), from_arrays([[1], [1], [number]], [*"aba"]))
    else:
        with pytest.raises(ValueError, match="Line 4, column 1"):
            from_file(path, decimal=decimal)
