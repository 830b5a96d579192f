"""Data comes back as it went in, or is refused with what to write."""

import jax.random as jr
import numpy as np
import pytest

from lopt.datasets import from_arrays, from_file, from_source, from_tokens

TIMES = np.arange(100, dtype=np.float32)


def as_csv(folder, x, y, **options):
    np.savetxt(file := folder / "table.csv", np.c_[x, y], "%.12g", ",")
    return from_file(file, header=False, **options)


@pytest.mark.parametrize(
    "y", [np.arange(100) % 3 + 1, np.arange(100) % 2 * 2 - 1], ids=["1-3", "±1"]
)
@pytest.mark.parametrize("is_table", [False, True])
def test_whole_numbers_are_renumbered_only_on_request(y, is_table, tmp_path):
    def read(**options):
        options |= {"shuffle": False}
        return (
            as_csv(tmp_path, TIMES, y, **options) if is_table else from_arrays(TIMES, y, **options)
        )

    with pytest.raises(ValueError, match=r'`kind="values"`.*`kind="classes"`'):
        read()
    assert read(kind="values").y.tolist() == y.tolist()
    for kind in "classes", "guess":
        data = read(kind=kind)
        assert [int(data.classes[index]) for index in data.y] == y.tolist()


def test_prices_never_become_ranks(tmp_path):
    prices = 200_000 + 37 * np.arange(100)
    with pytest.raises(ValueError, match="100 distinct whole numbers, from 200000"):
        from_arrays(TIMES, prices)
    assert as_csv(tmp_path, TIMES, prices, shuffle=False).y.tolist() == prices.tolist()


SECONDS = 1.7e9 + np.arange(100.0)


@pytest.mark.parametrize(
    "read",
    [
        lambda: from_arrays(SECONDS[:, None]),
        lambda: from_arrays(TIMES, SECONDS),
        lambda: from_arrays(np.r_[0, SECONDS][:, None]),
        lambda: from_arrays(np.r_[0, SECONDS][:, None], standardise=True),
        lambda: from_source(SECONDS[:, None]),
        lambda: from_source([{"time": int(t), "size": 0.5} for t in SECONDS]),
    ],
)
def test_timestamps_are_never_rounded_together(read):
    with pytest.raises(ValueError, match=r"float32 would lose (its|their|the) differences"):
        read()


@pytest.mark.parametrize("how", ["arrays", "file", "source"])
def test_consecutive_rows_are_consecutive_or_refused(how, tmp_path):
    def read(**options):
        if how == "source":
            return from_source(TIMES[:, None], target=TIMES + 0.5, **options)
        if how == "file":
            return as_csv(tmp_path, TIMES, TIMES + 0.5, **options)
        return from_arrays(TIMES[:, None], TIMES + 0.5, **options)

    with pytest.raises(ValueError, match="`shuffle=False`"):
        read().sample(jr.key(0), 4, length=5)
    x, _ = read(shuffle=False).sample(jr.key(0), 4, "test", length=5)
    assert (np.diff(x[..., 0]) == 1).all() and x.min() >= 90


def test_pandas_is_read_by_position():
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"u": TIMES, "note": "text", "label": np.arange(100) % 7})
    table = table.sample(frac=1, random_state=0)
    for data in (
        from_source(table["u"].to_numpy(), target=table["label"]),
        from_source(table, inputs="u"),
    ):
        x, y = map(np.asarray, data.split("train"))
        assert (x % 7 == y).all() and data.y.reader.fingerprint()


def test_masked_rows_are_refused_however_they_come():
    rows = list(np.ma.masked_equal(np.arange(200.0).reshape(100, 2), 77))
    with pytest.raises(ValueError, match="masked entries"):
        from_arrays(rows)
    with pytest.raises(ValueError, match=r"Row 38 .* has masked entries"):
        from_source(rows, shuffle=False).split("train")


@pytest.mark.parametrize(("count", "cause"), [(60, "was cut short"), (140, "has been added to")])
def test_a_token_file_has_as_many_tokens_as_its_header_says(count, cause, tmp_path):
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, 100
    (file := tmp_path / "train.bin").write_bytes(header.tobytes() + b"\x05\x01" * count)
    with pytest.raises(ValueError, match=f"100 tokens, but it has {count}, so it {cause}"):
        from_tokens(file)


def test_the_options_of_a_csv_file_are_refused_for_an_array(tmp_path):
    np.save(file := tmp_path / "table.npy", np.c_[TIMES, TIMES])
    with pytest.raises(ValueError, match="`skip_lines` is only for CSV files"):
        from_file(file, skip_lines=1)
