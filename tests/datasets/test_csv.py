import gzip
import re
import types
import unicodedata

import numpy as np
import psutil
import pytest

from lopt.datasets import from_arrays
from tests.datasets.helpers import assert_same

CLEAN = """\
length,Größe,species
1.5,1200.25,cat
-2,30,cat
0.125,2500,café noir
4,-0.5,café noir
5e-3,7,dog
6,8,dog
"""
X = [[1.5, 1200.25], [-2, 30], [0.125, 2500], [4, -0.5], [0.005, 7], [6, 8]]
Y = ["cat", "cat", "café noir", "café noir", "dog", "dog"]
HEADER, BODY = CLEAN.split("\n", 1)
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def each_line(change, text=CLEAN):
    return "".join(change(line) + "\n" for line in text.splitlines())


SAVED = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows code page": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": EUROPEAN,
    "decimal commas, no header": EUROPEAN.split("\n", 1)[1],
    "quoted decimal commas": each_line(lambda s: '"' + s.replace(";", '","') + '"', EUROPEAN),
    "thousands": CLEAN.replace("1200.25", '"1,200.25"').replace("2500", '"2,500"'),
    "european thousands": EUROPEAN.replace("1200", "1.200").replace("2500", "2\u202f500"),
    "pipes": CLEAN.replace(",", " | "),
    "spaces": CLEAN.replace("café noir", '"café noir"').replace(",", "   "),
    "sep line": "sep=;\n" + EUROPEAN,
    "title": "Animals, by size\nExported:,2024\n\n" + CLEAN,
    "padded title": "Animals;;\n;;\n" + EUROPEAN,
    "title, no header": "Animals\n" + BODY,
    "comments": "# made by a, b, c\n" + CLEAN.replace("6,8", "# late\n6,8"),
    "numpy header": "# " + CLEAN,
    "blank rows": "\n" + CLEAN.replace("dog\n", "dog\n\n , ,\n"),
    "padding": each_line(lambda s: " " + s.replace(",", " ,\t") + "  "),
    "trailing delimiter": each_line(lambda s: s + ","),
    "empty first column": each_line(lambda s: "," + s),
    "pandas index": "".join(
        f"{n - 1 if n else ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())
    ),
    "repeated header": CLEAN.replace("5e-3", HEADER + "\n5e-3"),
    "no header": BODY,
    "minus sign": CLEAN.replace("-", "\u2212"),
    "one decomposed accent": CLEAN.replace("é", unicodedata.normalize("NFD", "é"), 1),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(read, name):
    assert_same(read(SAVED[name]), from_arrays(X, Y))


@pytest.mark.parametrize("target", ["length", " LENGTH ", 0, -3])
def test_any_column_can_be_the_target(read, target):
    data = read(CLEAN.replace("length", " Length"), target=target, ignore=["Species"])
    assert_same(data, from_arrays(np.array(X)[:, 1:], np.array(X)[:, 0]))


def test_a_table_may_have_no_target(read):
    assert_same(read(CLEAN, kind="none", ignore=[2]), from_arrays(X))


def test_a_column_may_be_named_like_one_of_its_labels(read):
    assert read("a,b,y\n1,2,y\n3,4,n\n5,6,y\n").classes == ("n", "y")


@pytest.mark.parametrize(
    ("targets", "classes"),
    [
        ("0 1 2 1.0", ("0", "1", "2")),
        ("1 2 3 3", ("1", "2", "3")),
        ("-1 1 1 -1", ("-1", "1")),
        ("0 1 2 3", ()),
        ("100 250 250 400", ()),
        ("0.5 1 1 0.5", ()),
    ],
)
def test_numbers_are_classes_only_if_they_count_classes(read, targets, classes):
    text = "x,y\n" + "".join(f"9,{target}\n" for target in targets.split())
    assert read(text).classes == classes
    assert read(text, kind="values").classes == ()
    assert read(text, kind="classes").num_classes == len(set(map(float, targets.split())))


@pytest.mark.parametrize("cell", ["", "n/a", "NaN", "inf", "1e999", "1e39", "1_0", "5%", "\uff13"])
@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("row", [0, 5])
def test_a_bad_cell_is_reported_with_its_line_and_column(read, cell, header, row):
    lines = BODY.splitlines()
    lines[row] = re.sub(",.*,", f",{cell},", lines[row])
    place = f"Line {row + 3}, column 2 ('Größe')" if header else f"Line {row + 2}, column 2 is"
    with pytest.raises(ValueError, match=re.escape(f"données 1.csv: {place}")):
        read("\n".join(["", *[HEADER] * header, *lines]))


@pytest.mark.parametrize(
    ("text", "message", "remedy", "first_column"),
    [
        ("1.234;a\n2.345;b\n7;a\n", "could be 1.234 or 1234", {"decimal": ","}, [7, 1234, 2345]),
        ("1,500\ta\n2,250\tb\n7\ta\n", "could be 1500 or 1.5", {"decimal": ","}, [1.5, 2.25, 7]),
        ("0,1,2\n5,6,7\n6,7,8\n7,8,9\n", "could be a header", {"header": True}, [5, 6, 7]),
        ("2020,kind\n5,a\n6,a\n7,a\n", "could be a header", {"header": True}, [5, 6, 7]),
        ("x,2020\n5,1\n6,2\n7,3\n", "pass `header=True`", {"header": True}, [5, 6, 7]),
        ("By a, b\n5,1,2\n6,1,2\n7,1,2\n", "has 2 names", {"skip_lines": 1}, [5, 6, 7]),
        ("x,y\n5,a\n6,A\n7,b\n", "an earlier line has 'a'", {"kind": "classes"}, [5, 6, 7]),
        ("x,y\n5,a\n6,a.\n7,b\n", "an earlier line has 'a'", {"kind": "classes"}, [5, 6, 7]),
        ("x,y\n5,EU\n6,NA\n7,EU\n", "marks a missing value", {"kind": "classes"}, [5, 6, 7]),
        ("x,y\n5,1\n6,2\n7,K\n", "'K', which is not a number", {"kind": "classes"}, [5, 6, 7]),
        ("x,y\n5,Q\n6,2\n7,K\n", "a number among names", {"kind": "classes"}, [5, 6, 7]),
        ("x,y\n3,a\n4,b\n7,Total\n", "sum up the others", {"kind": "classes"}, [3, 4, 7]),
    ],
)
def test_what_is_ambiguous_is_refused_until_an_option_settles_it(
    read, text, message, remedy, first_column
):
    with pytest.raises(ValueError, match=message):
        read(text)
    assert sorted(np.asarray(read(text, **remedy).x)[:, 0]) == first_column


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "It is empty"),
        (CLEAN.replace(",30,", ',"3"0,'), {}, 'Line 3 has a quote inside a number: "3"0'),
        (HEADER + "\ncm,kg,\n" + BODY, {}, "Line 2, column 1 .* gives units, delete it"),
        ("1,2\n3,1e39\n5,6\n", {}, "Line 2, column 2 .* too large for a float32"),
        (HEADER, {}, "no rows of numbers"),
        (CLEAN + "1,2\n", {}, r"Line 8, column 3 \('species'\) is empty"),
        (CLEAN + "1,2,cat,4\n", {}, "Line 8 has 4 cells, but the table has 3"),
        (CLEAN.replace("30,cat", '30,"cat'), {}, "Line 3 has a quote that is not closed"),
        (CLEAN.replace(",cat", ',"cat'), {}, "Line 2, column 3 .* several lines"),
        (EUROPEAN.replace("0,125", "0.125"), {}, "Line 4, column 1 .* the decimal mark is ','"),
        ("a,b\n1,5,2,5\n3,5,4,5\n", {}, "Line 1 has 2 names, but the rows have 4 cells"),
        ("x,y\nabc,cat\n2,cat\n3,dog\n", {}, "Line 2, column 1 .* 'abc'"),
        ("abc,cat\n2,cat\n3,dog\n4,dog\n", {}, "Line 1, column 1 is 'abc'"),
        ("x,y\n" + "".join(f"1,${n}.50\n" for n in range(9)), {}, r"Line 2, .* '\$0.50'"),
        ("1\n2\n3\n", {}, "none is left as an input"),
        (CLEAN, {"target": "specie"}, "Did you mean 'species'"),
        (CLEAN, {"target": 3}, "`target` is 3, but indices end at 2"),
        (CLEAN, {"kind": "values"}, "Line 2, column 3 .* not a number"),
        (CLEAN.replace("Größe", "Length"), {"target": "LENGTH"}, r"fits indices \[0, 1\]"),
        (BODY, {"target": "species"}, "columns have no names"),
        (CLEAN.encode("utf-16-le"), {}, "zero bytes"),
        (CLEAN, {"encoding": "utf-9"}, "`encoding` must name"),
        (CLEAN, {"delimiter": "tab"}, "`delimiter` must be one character"),
        (CLEAN, {"inputs": "length"}, "`inputs` names an array"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], {}, "gzip file is damaged"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(read, text, options, message):
    with pytest.raises(ValueError, match=message):
        read(text, **options)


def test_a_row_that_equals_a_header_of_numbers_is_kept(read):
    assert sum(read("0,1,2\n5, 6, 7\n0,1,2\n7,8,9\n", header=True).sizes) == 3


def test_a_table_too_large_for_memory_is_refused_before_it_is_parsed(read, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=10**4))
    with pytest.raises(ValueError, match="GiB is available"):
        read("1,2,3\n" * 1000 + "never,read,at all\n")


def test_faults_are_found_past_the_rows_that_decide_the_layout(read):
    rows = "1;;2;3\n" * 500
    assert 1.5 in np.asarray(read(rows + "1,5;;2;3\n").x)
    with pytest.raises(ValueError, match="Line 501, column 2 has a value"):
        read(rows + "1;9;2;3\n")
