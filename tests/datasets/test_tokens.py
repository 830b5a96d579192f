"""Streams of token ids: they keep their values and their order, from an array or from a file."""

import gzip
import pickle

import jax
import jax.random as jr
import numpy as np
import pytest

import lopt
from lopt.datasets import from_tokens, host_rows

# Each id says where it is, and there are gaps between them.
IDS = 7 + 3 * np.arange(1000)


def write(tmp_path, form):
    """The arguments of `from_tokens` for `IDS` in one of the forms that it takes."""
    if form in ("array", "list"):
        return {"tokens": IDS if form == "array" else IDS.tolist()}
    file = tmp_path / "tokens.bin"
    if form == "npy":
        with file.open("wb") as stream:
            np.save(stream, IDS.astype(">i8"))
    elif form == "llm.c":
        header = np.pad(np.array([20240520, 1, len(IDS)], "<i4"), (0, 253))
        file.write_bytes(header.tobytes() + IDS.astype("<u2").tobytes())
    else:
        IDS.astype(form).tofile(file)
        return {"tokens": str(file), "dtype": form}
    return {"tokens": file}


@pytest.mark.parametrize("form", ["array", "list", "npy", "uint16", "uint32", "int64", "llm.c"])
def test_every_form_gives_the_ids_as_they_are(form, tmp_path):
    data = from_tokens(**write(tmp_path, form))
    assert (data.sizes, data.num_classes, data.classes[10]) == ((799, 100, 100), IDS[-1] + 1, "10")
    x, y = np.concatenate([data.split(name) for name in ("train", "valid", "test")], axis=1)
    assert (x.tolist(), y.tolist()) == (IDS[:-1].tolist(), IDS[1:].tolist())


def test_passages_are_consecutive_and_start_anywhere_within_their_split():
    data = from_tokens(IDS)
    x, y = map(np.asarray, data.sample(jr.key(0), 9100, "valid", length=10))
    assert np.all(np.diff(x) == 3) and np.all(y == x + 3)
    starts, counts = np.unique((x[:, 0] - 7) // 3, return_counts=True)
    assert starts.tolist() == list(range(799, 890))
    assert 60 < counts.min() <= counts.max() < 140


def test_the_key_alone_chooses_a_batch_however_it_is_drawn():
    data, keys = from_tokens(IDS), jr.split(jr.key(0), 3)

    def draw(data, key):
        return data.sample(key, 4, length=5)[0]

    eager = np.stack([draw(data, key) for key in keys])
    assert len(np.unique(eager[:, :, 0])) == 12
    np.testing.assert_array_equal(jax.jit(jax.vmap(draw, (None, 0)))(data, keys), eager)


def test_another_file_can_be_the_validation_split(tmp_path):
    np.array([5000, 5001, 5002], "uint16").tofile(tmp_path / "val.bin")
    data = from_tokens(**write(tmp_path, "uint16"), valid=tmp_path / "val.bin", test=0)
    assert (data.sizes, data.num_classes) == ((999, 2, 0), 5003)
    assert data.split("valid")[1].tolist() == [5001, 5002]
    assert data.split("test")[0].shape == (0,)


def test_a_huge_file_is_neither_read_nor_pickled_and_its_far_end_is_reached(tmp_path):
    with (file := tmp_path / "huge.bin").open("wb") as stream:
        stream.seek(40 * 10**9 - 2000)
        stream.write(IDS.astype("uint16").tobytes())
    data = from_tokens(file, dtype="uint16", valid=0, test=900 / (20 * 10**9))
    assert (sum(data.sizes), data.num_classes) == (20 * 10**9 - 1, 2**16)
    pickled = pickle.dumps(data)
    assert len(pickled) < 2000
    x, y = pickle.loads(pickled).sample(jr.key(0), 8, "test", length=4)
    assert np.isin(x, IDS).all() and np.all(y == x + 3)
    before = data.y.reader.fingerprint()
    with file.open("r+b") as stream:
        stream.write(b"\1")
    with pytest.raises(ValueError, match=r"huge\.bin has changed since it was opened"):
        data.sample(jr.key(0), 1)
    assert from_tokens(file, dtype="uint16").y.reader.fingerprint() != before
    with pytest.raises(ValueError, match="Pass `vocabulary_size`"):
        from_tokens(file, dtype="uint32")
    with pytest.raises(ValueError, match="GiB of memory"):
        data.split("train")


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (bytes(101), {"dtype": "uint16"}, "101 bytes are not a whole number of uint16s"),
        (bytes(100), {}, "needs a `dtype`"),
        (bytes(100), {"dtype": "short int"}, "`dtype` must be one of NumPy's"),
        (bytes(100), {"dtype": "float16"}, "must hold integers, got float16"),
        (b"", {"dtype": "uint16"}, "no tokens"),
        (gzip.compress(bytes(100), mtime=0), {"dtype": "uint8"}, "Unpack it first"),
        (IDS.astype("uint32").tobytes(), {"dtype": "uint16"}, "`dtype` must be wider"),
        (IDS.astype("uint16").tobytes(), {"dtype": "uint32"}, "`dtype` is probably another"),
        (IDS.astype("uint16").tobytes(), {"dtype": "uint16", "vocabulary_size": 3004}, "id 3,004"),
        ((-IDS).astype("int16").tobytes(), {"dtype": "int16", "vocabulary_size": 9}, "id -3,004"),
        (b"\x93NUMPY\x01\x00", {}, "cannot be mapped as an npy array"),
    ],
)
def test_a_file_that_cannot_be_its_tokens_is_refused_by_name(content, options, message, tmp_path):
    (tmp_path / "tokens.bin").write_bytes(content)
    with pytest.raises(ValueError, match=rf"tokens\.bin.*{message}"):
        from_tokens(tmp_path / "tokens.bin", **options)


def test_an_id_beyond_the_vocabulary_is_refused_when_it_is_read(monkeypatch):
    monkeypatch.setattr(host_rows, "SMALL_BYTES", 64)
    monkeypatch.setattr(host_rows, "_STRETCH_BYTES", 8)
    data = from_tokens(np.where(IDS == 10, 9, 1), vocabulary_size=2)
    with pytest.raises(ValueError, match="has the id 9, but ids must be from 0 to 1"):
        data.sample(jr.key(0), 10_000)


def test_a_file_that_is_cut_short_while_in_use_raises_and_does_not_crash(tmp_path):
    data = from_tokens(**write(tmp_path, "int64"))
    (tmp_path / "tokens.bin").write_bytes(b"")
    with pytest.raises(ValueError, match="has changed since it was opened"):
        data.sample(jr.key(0), 100)


@pytest.mark.heavy
def test_gpt_has_one_matrix_for_its_vocabulary_and_starts_near_a_uniform_guess():
    task = lopt.tasks.GPT(from_tokens(IDS), width=8, depth=1, length=4, batch_size=4)

    @jax.jit
    def start(key):
        model, batch = task.init(key), task.batch(key, "train")
        later = batch[0].at[:, -1].set(0)
        logits = [task.logits(model, None, x, False)[0] for x in (batch[0], later)]
        sizes = [leaf.size for leaf in jax.tree.leaves(model) if hasattr(leaf, "size")]
        return task.loss(model, batch, key), logits, sum(size > 3000 for size in sizes)

    loss, (logits, with_later_changed), num_large = start(jr.key(0))
    assert num_large == 1 and loss == pytest.approx(np.log(3005), abs=0.05)
    np.testing.assert_array_equal(logits[:, :-1], with_later_changed[:, :-1])
