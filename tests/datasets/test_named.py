import errno
import functools
import gzip
import hashlib
import http.server
import importlib.util
import io
import tarfile
import threading
from unittest import mock

import numpy as np
import pytest

from lopt.datasets import from_arrays, load, named
from lopt.datasets.images import to_pixels
from tests.datasets import fashion
from tests.datasets.helpers import assert_same, idx, unchecked

IMAGES = np.random.default_rng(0).integers(0, 256, (13, 28, 28), np.uint8)
LABELS = np.arange(13) % 10


def write_mnist(folder, labels=LABELS, suffix=".gz"):
    folder.mkdir(parents=True, exist_ok=True)
    pack = gzip.compress if suffix else bytes
    for part, rows in [("train", slice(10)), ("t10k", slice(10, None))]:
        (folder / f"{part}-images-idx3-ubyte{suffix}").write_bytes(pack(idx(IMAGES[rows])))
        (folder / f"{part}-labels-idx1-ubyte{suffix}").write_bytes(pack(idx(labels[rows])))
    return folder


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """An empty machine, and a server on loopback that publishes a tiny MNIST.

    Yields the list of the paths that have been requested.
    """
    served, requests = write_mnist(tmp_path / "served" / "mnist"), []
    source = named.SOURCES["mnist"]
    sums = {n: hashlib.sha256((served / n).read_bytes()).hexdigest() for n in source.checksums}
    monkeypatch.setitem(named.SOURCES, "mnist", source._replace(checksums=sums))

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    handler = functools.partial(Handler, directory=served.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        monkeypatch.setenv("LOPT_DATA_MIRROR", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("LOPT_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.setenv("LOPT_DATA_DIR", str(tmp_path / "own"))
        monkeypatch.setattr(named, "SYSTEM_DIR", tmp_path / "system")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield requests
        server.shutdown()


def test_a_download_is_made_once_and_again_if_the_cache_is_damaged(mirror, tmp_path):
    data = load("mnist")
    assert data.sizes == (9, 1, 3) and data.y.tolist() == LABELS.tolist() and len(mirror) == 4
    np.testing.assert_allclose(data.x, IMAGES[:, None] / 255, atol=1e-7)
    assert_same(load("mnist"), data)
    assert len(mirror) == 4
    (tmp_path / "cache/datasets/mnist/t10k-labels-idx1-ubyte.gz").write_bytes(b"torn")
    assert_same(load("mnist"), data)
    assert mirror[4:] == ["/mnist/t10k-labels-idx1-ubyte.gz"]


def test_a_download_with_the_wrong_checksum_is_not_kept(mirror, tmp_path):
    (tmp_path / "served/mnist/train-images-idx3-ubyte.gz").write_bytes(idx(IMAGES[1:11]))
    with pytest.raises(OSError, match="does not match"):
        load("mnist")
    assert not list((tmp_path / "cache/datasets/mnist").iterdir())


def test_missing_data_is_never_replaced_by_files_of_the_same_name(mirror, tmp_path):
    write_mnist(tmp_path / "own")
    write_mnist(tmp_path / "own" / "mnist")
    with pytest.raises(OSError, match=r"(?s)fashion-mnist is not on this .*404.*LOPT_DATA_DIR"):
        load("fashion-mnist")


def test_places_are_searched_in_order(mirror, tmp_path):
    write_mnist(tmp_path / "system" / "mnist", np.full(13, 1))
    assert set(load("mnist").y.tolist()) == {1}
    write_mnist(tmp_path / "own" / "mnist", np.full(13, 2), suffix="")
    assert set(load("mnist").y.tolist()) == {2}
    folder = write_mnist(tmp_path / "given", np.full(13, 3))
    assert set(load("mnist", folder=folder).y.tolist()) == {3}
    with pytest.raises(FileNotFoundError, match="does not hold mnist"):
        load("mnist", folder=tmp_path / "elsewhere")
    (tmp_path / "own/mnist/t10k-images-idx3-ubyte").unlink()
    with pytest.raises(FileNotFoundError, match="it lacks t10k-images"):
        load("mnist")
    assert mirror == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<html>", "not an IDX file of labels"),
        (idx(LABELS[:10])[:-1], "promises 10 bytes and holds 9"),
        (idx(LABELS[:9]), "9 labels for 10 images"),
        (idx(LABELS[:10] + 5), "the label 14"),
    ],
    ids=range(4),
)
def test_a_damaged_file_is_named(tmp_path, content, message):
    (write_mnist(tmp_path) / "train-labels-idx1-ubyte.gz").write_bytes(content)
    with pytest.raises(ValueError, match=f"train-labels-idx1-ubyte.gz: .*{message}"):
        load("mnist", folder=tmp_path)


def test_cifar_is_read_from_its_archive_or_its_batches(tmp_path):
    # A record is a label, then the red, green and blue planes, each row by row.
    images = np.random.default_rng(0).integers(0, 256, (12, 3, 32, 32), np.uint8)
    records = [bytes([n % 10]) + image.tobytes() for n, image in enumerate(images)]
    names = [f"data_batch_{n}.bin" for n in range(1, 6)] + ["test_batch.bin"]
    batches = tmp_path / "cifar-10-batches-bin"
    batches.mkdir()
    for n, name in enumerate(names):
        (batches / name).write_bytes(b"".join(records[2 * n : 2 * n + 2]))
    data = load("cifar10", folder=tmp_path)
    assert data.sizes == (9, 1, 2) and data.y.tolist() == [*range(10), 0, 1]
    np.testing.assert_allclose(data.x, images / 255, atol=1e-7)
    assert_same(load("cifar10", folder=batches), data)

    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        archive.add(batches, batches.name)
    (tmp_path / "cifar-10-binary.tar.gz").write_bytes(packed.getvalue())
    (batches / names[0]).write_bytes(records[0][:-1])
    assert_same(load("cifar10", folder=tmp_path), data)
    with pytest.raises(ValueError, match="not made of whole 3,073-byte records"):
        load("cifar10", folder=batches)
    (tmp_path / "cifar-10-binary.tar.gz").write_bytes(gzip.compress(b"<html>"))
    with pytest.raises(ValueError, match="not CIFAR-10's binary archive"):
        load("cifar10", folder=tmp_path)


@pytest.fixture
def small_mnist(tmp_path, monkeypatch):
    """Loads a tiny MNIST through an empty cache. Gives the data, and whether it was parsed."""
    folder = write_mnist(tmp_path / "mnist")
    monkeypatch.setenv("LOPT_CACHE_DIR", str(tmp_path / "cache"))

    def small_mnist(size=2):
        with mock.patch.object(named, "read_mnist", wraps=named.read_mnist) as parser:
            return load("mnist", size, folder=folder), parser.called

    return small_mnist


def test_small_images_are_prepared_once_for_each_size_and_source(small_mnist, tmp_path):
    (first, cold), (second, warm) = small_mnist(), small_mnist()
    assert (cold, warm) == (True, False)
    assert_same(second, first)
    assert small_mnist(3)[0].input_shape == (1, 3, 3) and not small_mnist()[1]
    write_mnist(tmp_path / "mnist", np.full(13, 7))
    assert set(small_mnist()[0].y.tolist()) == {7}
    assert len(list((tmp_path / "cache/prepared").iterdir())) == 2


def test_a_damaged_cache_never_changes_the_data(small_mnist, tmp_path):
    expected, path = small_mnist()[0], tmp_path / "cache/prepared/mnist-2.npz"
    whole = path.read_bytes()
    for at in range(0, len(whole), 61):
        for content in (whole[:at], whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :]):
            path.write_bytes(content)
            assert_same(small_mnist()[0], expected)
    assert not small_mnist()[1]


def test_a_cache_that_cannot_be_written_is_done_without(small_mnist, tmp_path):
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left")):
        assert small_mnist()[0].sizes == (9, 1, 3)
    (tmp_path / "cache/prepared").rmdir()  # This fails if a draft was left behind.
    (tmp_path / "cache/prepared").touch()
    assert small_mnist()[0].sizes == (9, 1, 3)


@pytest.mark.parametrize("size", [1, 8, 14, 32])
def test_resizing_averages_over_areas(size):
    fine = IMAGES[:2].repeat(size, 1).repeat(size, 2)
    expected = fine.reshape(2, 1, size, 28, size, 28).mean((3, 5)) / 255
    np.testing.assert_allclose(to_pixels(IMAGES[:2, None], 255, size), expected, atol=1e-6)


def test_the_real_fashion_mnist_loads():
    data = fashion.fashion_mnist(8)
    x, y = np.asarray(data.x), np.asarray(data.y)
    assert (x.shape, x.dtype, data.sizes) == ((70_000, 1, 8, 8), np.float32, (54_000, 6000, 10_000))
    assert np.bincount(y[:60_000]).tolist() == [6000] * 10
    assert np.bincount(y[60_000:]).tolist() == [1000] * 10
    assert data.classes[y[0]] == "Ankle boot"
    assert 0 <= x.min() < x.max() <= 1
    assert x[:60_000].mean(dtype=float) == pytest.approx(0.2860, abs=1e-4)


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip), ("true", pytest.fail)])
def test_missing_fashion_mnist_fails_only_in_ci(ci, outcome, tmp_path, monkeypatch):
    monkeypatch.setattr(fashion, "SYSTEM_DIR", tmp_path)
    monkeypatch.delenv("LOPT_DATA_DIR", raising=False)
    monkeypatch.setenv("CI", ci)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception)) as raised:
        fashion.fashion_mnist_folder()
    assert raised.type is outcome.Exception


def test_digits_are_scikit_learns():
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    data = load("digits")
    assert (data.input_shape, data.sizes) == ((1, 8, 8), (1437, 180, 180))
    assert_same(data, from_arrays(x.reshape(-1, 1, 8, 8) / 16, y))


@pytest.mark.parametrize(
    ("name", "shape", "num_classes"),
    [
        ("digits", (1797, 1, 8, 8), 10),
        ("breast-cancer", (569, 30), 2),
        ("wine", (178, 13), 3),
        ("diabetes", (442, 10), 0),
    ],
)
def test_the_bundled_tables_are_scikit_learns(name, shape, num_classes):
    load_theirs = getattr(
        importlib.import_module("sklearn.datasets"), f"load_{name.replace('-', '_')}"
    )
    theirs = load_theirs(return_X_y=True, **({"scaled": False} if name == "diabetes" else {}))
    data = load(name)
    assert (data.x.shape, data.num_classes) == (shape, num_classes)
    if name != "digits":
        np.testing.assert_allclose(np.asarray(data.x)[: data.sizes[0]].std(0), 1, atol=1e-4)
        kind = "classes" if num_classes else "values"
        assert_same(data, from_arrays(*theirs, kind=kind, standardise=True))


def test_two_moons_are_distributed_as_scikit_learns():
    from sklearn.datasets import make_moons

    ours = load("two-moons")
    theirs = from_arrays(*make_moons(2000, noise=0.1, random_state=0), standardise=True)
    for label in (0, 1):
        a, b = (np.asarray(data.x)[np.asarray(data.y) == label] for data in (ours, theirs))
        assert len(a) == 1000
        np.testing.assert_allclose(a.mean(0), b.mean(0), atol=0.05)
        np.testing.assert_allclose(np.cov(a.T), np.cov(b.T), atol=0.03)


def test_the_default_text_is_english():
    data = load("python-docs")
    text = "".join(data.classes[index] for index in data.x.tolist())
    assert len(text) > 200_000 and text.count(" the ") > 1000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "digit"}, "Did you mean 'digits'"),
        ({"name": "digits", "size": 0}, "`size`"),
        ({"name": "digits", "size": 10**6}, "GiB. Pass a smaller `size`"),
        ({"name": "wine", "size": 8}, "wine has none"),
        ({"name": "digits", "folder": "."}, "`folder` cannot be given"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        unchecked(load)(**arguments)
