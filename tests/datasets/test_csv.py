import gzip
import io
import re
import unicodedata

import numpy as np
import pytest

from lopt.datasets import from_arrays
from tests.datasets.helpers import advised, assert_same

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


def with_index(name, labels):
    rows = [f"{label},{row}" for label, row in zip(labels, BODY.splitlines(), strict=True)]
    return "\n".join([HEADER if name is None else f"{name},{HEADER}", *rows])


SPACED = BODY.replace("café noir", '"café noir"').replace(",", " ")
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
    "index that pandas read back": with_index("Unnamed: 0", range(6)),
    "index read back twice": with_index(
        ",Unnamed: 0.1,Unnamed: 0", [f"{n},{n},{n}" for n in range(6)]
    ),
    "index that R read back": with_index("row.names", range(1, 7)),
    "row numbers of R": with_index(None, [f'"{n}"' for n in (4, 9, 1, 2, 7, 30)]),
    "row names of R": with_index(None, [f'"Car {n}"' for n in range(6)]),
    "padded quotes": CLEAN.replace("cat", '"cat" '),
    "title with quotes": '"Animals" by size\n' + CLEAN,
    "comment with many commas": "# a, b, c, d, e\n" + BODY,
    "row that is commented out": "#9,9,cat\n" + BODY,
    "numpy header and footer": f"# a b y\n{SPACED}# The end\n",
    "repeated header": CLEAN.replace("5e-3", HEADER + "\n5e-3"),
    "no header": BODY,
    "comment above numpy's header": f"# run 7 of 9\n# a b y\n{SPACED}",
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
        ("1.234;a\n2.345;b\n7;a\n", "for 1.234, .* for 1234", {"decimal": ","}, [7, 1234, 2345]),
        ("1,500\ta\n2,250\tb\n7\ta\n", "for 1500, .* for 1.5", {"decimal": ","}, [1.5, 2.25, 7]),
        ("0,1,2\n5,3,7\n6,7,8\n7,8,9\n", "could be a header", {"header": True}, [5, 6, 7]),
        ("0,1\n5,0.5\n6,1.5\n7,2.5\n", "could be a header", {"header": True}, [5, 6, 7]),
        ("2020,kind\n5,a\n6,a\n7,a\n", "could be a header", {"header": True}, [5, 6, 7]),
        ("x,2020\n5,1\n6,2\n7,3\n", "pass `header=True`", {"header": True}, [5, 6, 7]),
        ("By a, b\n5,1,2\n6,1,2\n7,1,2\n", "has 2 names", {"skip_lines": 1}, [5, 6, 7]),
        ("x,y\n5,$1\n6,$2\n7,$1\n", "no unit or symbol", {"kind": "classes"}, [5, 6, 7]),
        ("Made,2024\n5,1,2\n6,1,2\n7,1,2\n", "or a title", {"skip_lines": 1}, [5, 6, 7]),
        ("a,b\n1,5,0\n2,6,1\n3,7,0\n", "2 names", {"skip_lines": 1, "ignore": [0]}, [5, 6, 7]),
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
    with pytest.raises(ValueError, match=message) as refusal:
        read(text)
    assert remedy in advised(refusal.value)
    assert sorted(np.asarray(read(text, **remedy).x)[:, 0]) == first_column


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "It is empty"),
        (CLEAN.replace(",30,", ',"3"0,'), {}, "Line 3, column 2 .* '3\"0', which is not a number"),
        (HEADER + "\ncm,kg,\n" + BODY, {}, "Line 2, column 1 .* gives units, delete it"),
        ("4,2\n3,1e39\n5,6\n", {}, "Line 2, column 2 .* too large for a float32"),
        (HEADER, {}, "no rows of numbers"),
        (CLEAN + "1,2\n", {}, r"Line 8, column 3 \('species'\) is empty"),
        (CLEAN + "1,2,cat,4\n", {}, "Line 8, column 4 is '4', but the table has no such column"),
        (CLEAN.replace("30,cat", '30,"cat'), {}, "Line 3 has a quote that is not closed"),
        (CLEAN.replace(",cat", ',"cat'), {}, "Line 2, column 3 .* several lines"),
        (EUROPEAN.replace("0,125", "0.125"), {}, "Line 4, column 1 .* the decimal mark is ','"),
        ("a,b\n1,5,2,5\n3,5,4,5\n", {}, "Line 1 has 2 names, but the rows have 4 cells"),
        ("a,b\n1,5,0\n2,6,1\n3,7,0\n", {"header": True}, "only names the rows"),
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


FLOATS = np.random.default_rng(0).normal(size=(30, 4)).round(3)
COUNTS = np.random.default_rng(0).integers(1000, 9000, (30, 4))
LABELS = np.arange(30) % 3


def lines_of(*columns, delimiter=","):
    rows = zip(*(np.reshape(part, (len(part), -1)).tolist() for part in columns), strict=True)
    return "".join(delimiter.join(str(c) for part in row for c in part) + "\n" for row in rows)


@pytest.mark.parametrize("title", ["", "Sales\n\n", "# sales by the year\n"])
@pytest.mark.parametrize(
    ("names", "table"),
    [
        ("2019,2020,2021,2022", FLOATS),
        ("2019,2020,2021,2022", COUNTS),
        ("2020,2010", FLOATS[:, :2]),
        ("0,1", FLOATS[:, :2]),
        ("0,1", COUNTS[:, :2]),
        ("1,2,3", FLOATS[:, :3]),
        ("1043,877,2210", FLOATS[:, :3]),
        ("2000,4000,6000,8000", COUNTS),
        ("0,1,2,label", FLOATS),
    ],
    ids=lambda value: value if isinstance(value, str) else value.dtype.name,
)
def test_a_header_of_numbers_is_never_taken_for_data(read, title, names, table):
    text = f"{title}{names}\n{lines_of(table)}"
    with pytest.raises(ValueError, match="could be a header") as refusal:
        read(text)
    as_header, as_data, as_title = advised(refusal.value)
    clean = from_arrays(table[:, :-1], table[:, -1], kind="values")
    assert_same(read(text, **as_header), clean)
    assert_same(read(text, **as_title), clean)
    assert sum(read(text, kind="classes", **as_data).sizes) == 31


@pytest.mark.parametrize(
    "table",
    [
        [[0, 0, 0], *FLOATS[:, :3].tolist()],
        [[n, 2 * n + 3] for n in range(30)],
        np.arange(1, 41).reshape(10, 4).tolist(),
        [[1, 2, 3], *(COUNTS[:, :3] % 5).tolist()],
        [[1990 + n, 2020 + 7 * n] for n in range(30)],
        [[round(9 / n**2, 4), round(1 - 0.9 / n**2, 4)] for n in range(1, 30)],
    ],
    ids=["origin", "line", "grid", "ratings", "years", "learning curve"],
)
def test_a_first_row_of_data_needs_no_option(read, table):
    text = "".join(",".join(map(str, row)) + "\n" for row in table)
    assert_same(read(text, kind="none"), from_arrays(table))


@pytest.mark.parametrize("form", ["${}", "{}%", "{} €", "US$ {}.50", "{} kg", "{}ms", "CHF {}"])
def test_amounts_are_not_taken_for_classes(read, form):
    amounts = [form.format(10 + n % 7) for n in range(30)]
    with pytest.raises(ValueError, match=r"Line 2, column 5 \('y'\) .* no unit or symbol"):
        read("a,b,c,d,y\n" + lines_of(FLOATS, amounts))


@pytest.mark.parametrize(
    "names", ["c1 c2 c3 c4 c5 c6 c7", "1st 2nd 3rd", "<=50K >50K", "$0-$9 $10-$19", "C C#", "$ $$"]
)
def test_classes_may_have_digits_and_symbols(read, names):
    labels = np.resize(names.split(), 30)
    assert_same(read("a,b,c,d,y\n" + lines_of(FLOATS, labels)), from_arrays(FLOATS, labels))


@pytest.mark.parametrize("options", [{}, {"skip_lines": 1}, {"header": True}])
@pytest.mark.parametrize("ignore", [[], [0]])
def test_the_row_names_of_r_are_no_input(read, options, ignore):
    names = [f'"{n}"' for n in range(1, 31)]
    text = '"a" "b" "c" "d" "y"\n' + lines_of(names, FLOATS, LABELS, delimiter=" ")
    assert_same(read(text, ignore=ignore, **options), from_arrays(FLOATS, LABELS))
    with pytest.raises(ValueError, match="names the rows"):
        read(text, target=0, **options)


@pytest.mark.parametrize("options", [{"ignore": ["Unnamed: 0"]}, {"ignore": [0], "target": 3}])
def test_an_index_that_pandas_read_back_keeps_its_name_and_number(read, options):
    assert_same(read(SAVED["index that pandas read back"], **options), from_arrays(X, Y))


@pytest.mark.parametrize("header", [None, True])
@pytest.mark.parametrize(
    ("names", "delimiter"),
    [("y a b c d", " "), ("y a b c d", ","), ("y,a,b,c,d", ","), ("By me\ny, a, b, c, d", " ")],
)
def test_the_header_of_savetxt_names_the_columns(read, names, delimiter, header):
    table = np.column_stack([LABELS, FLOATS])
    np.savetxt(stream := io.StringIO(), table, delimiter=delimiter, header=names)
    assert_same(read(stream.getvalue(), target="y", header=header), from_arrays(FLOATS, LABELS))


@pytest.mark.parametrize("head", ["", "# Colours\n", "y,a,b,c,d\n"])
@pytest.mark.parametrize("names", ["#ff0000 red blue", "#1 #2 #3", "# a b"])
def test_a_label_may_begin_with_a_hash(read, head, names):
    labels = np.resize(names.split(), 30)
    assert_same(read(head + lines_of(labels, FLOATS), target=0), from_arrays(FLOATS, labels))


def test_a_lone_hash_may_be_a_label_or_a_comment(read):
    text = "#rare,0.5\na,1.5\na,2.5\nb,3.5\nb,4.5\n"
    with pytest.raises(ValueError, match=r"is '#rare', .* a comment") as refusal:
        read(text, target=0)
    _, as_data, as_comment = advised(refusal.value)
    assert read(text, target=0, **as_data).classes == ("#rare", "a", "b")
    assert read(text, target=0, **as_comment).classes == ("a", "b")


@pytest.mark.parametrize("form", ["2024-03-{:02}", "{}/03/2024", "{:02}.03.2024", "{} Mar 2024"])
def test_dates_are_refused_until_they_are_ignored_and_a_total_until_it_is_deleted(read, form):
    text = "Date,a,b,c,y\n" + lines_of([form.format(day) for day in range(1, 31)], FLOATS)
    with pytest.raises(ValueError, match=r"Line 2, column 1 \('Date'\) .* `ignore`"):
        read(text)
    with pytest.raises(ValueError, match=r"Line 32, .* sum up the others\. Delete it\.$"):
        read(text + "TOTAL,1,2,3,4\n", ignore=["date"])
    assert_same(read(text, ignore=["date"]), from_arrays(FLOATS[:, :3], FLOATS[:, 3]))


def test_a_repeated_header_over_one_input_is_no_data(read):
    assert_same(read("x,y\n1,a\n2,b\nx,y\n3,a\n"), from_arrays([[1], [2], [3]], [*"aba"]))


@pytest.mark.parametrize(("title", "line"), [("Sales\n", 2), ("# sales by year\n\n", 3)])
def test_a_row_of_data_under_a_title_does_not_silently_become_the_header(read, title, line):
    text = title + lines_of(FLOATS[:, :2])
    with pytest.raises(ValueError, match=f"Line {line} looks like data, .* a title") as refusal:
        read(text, header=True)
    as_header, as_data = advised(refusal.value)
    assert (as_header, as_data) == ({"skip_lines": line - 1}, {"header": False})
    assert_same(read(text, header=True, **as_header), from_arrays(FLOATS[1:, :1], FLOATS[1:, 1]))
    assert_same(read(text, **as_data), from_arrays(FLOATS[:, :1], FLOATS[:, 1]))


def test_a_row_that_equals_a_header_of_numbers_is_kept(read):
    assert sum(read("0,1,2\n5, 6, 7\n0,1,2\n7,8,9\n", header=True).sizes) == 3


def test_a_table_too_large_for_memory_is_refused_before_it_is_parsed(read, monkeypatch):
    monkeypatch.setattr("lopt.datasets.file_contents.host_memory", lambda: 10**4)
    with pytest.raises(ValueError, match="this machine has"):
        read("1,2,3\n" * 1000 + "never,read,at all\n")


def test_faults_are_found_past_the_rows_that_decide_the_layout(read):
    rows = "1;;2;3\n" * 500
    assert 1.5 in np.asarray(read(rows + "1,5;;2;3\n").x)
    with pytest.raises(ValueError, match="Line 501, column 2 is '9', but the table has no such"):
        read(rows + "1;9;2;3\n")
