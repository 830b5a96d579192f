"""A save that is cut off anywhere leaves the old module or the new one."""

import errno
import itertools
import os
import shutil
from unittest import mock

import numpy as np
import pytest

import lopt
from lopt._internal.atomic import write_atomically
from lopt.storage.pairs import finish_interrupted_writes, read_pair


def save(folder, number):
    lopt.save(folder / "a.eqx", np.array(number), notes={"number": number})


def load(folder):
    number = int(lopt.load(folder / "a.eqx", like=np.array(0)))
    assert read_pair(folder / "a.eqx")[1].notes == {"number": number}
    return number


def snapshots(folder, number):
    """Copies of the folder as a kill would leave it, after each write and each rename."""
    copies = []

    def fsync(descriptor):
        copies.append(shutil.copytree(folder, f"{folder}-{len(copies)}"))

    with mock.patch("os.fsync", fsync):
        save(folder, number)
    return [type(folder)(copy) for copy in copies]


def test_two_kills_in_a_row_leave_a_module_that_loads(tmp_path):
    save(tmp_path / "run", 1)
    first = snapshots(tmp_path / "run", 2)
    assert [load(folder) for folder in first] == [1, 1, 1, 2, 2]
    for folder in first:
        before = load(folder)
        for again in snapshots(folder, 3):
            number = load(again)
            finish_interrupted_writes(again)
            assert load(again) == number in (before, 3)
            assert {file.name for file in again.iterdir()} == {"a.eqx", "a.json"}


@pytest.mark.parametrize("failing", [0, 1])
def test_a_full_disk_leaves_the_old_files_and_no_others(tmp_path, failing):
    save(tmp_path, 1)
    calls = itertools.count()

    def fsync(descriptor):
        if next(calls) == failing:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with (
        mock.patch("os.fsync", fsync),
        pytest.raises(OSError, match=r"No space left.*a\.(eqx|json)"),
    ):
        save(tmp_path, 2)
    assert load(tmp_path) == 1
    assert {file.name for file in tmp_path.iterdir()} == {"a.eqx", "a.json"}


def test_an_atomic_write_has_the_usual_permissions(tmp_path):
    (tmp_path / "plain").write_bytes(b"")
    write_atomically(tmp_path / "atomic", b"data")
    assert (tmp_path / "atomic").read_bytes() == b"data"
    assert (tmp_path / "atomic").stat().st_mode == (tmp_path / "plain").stat().st_mode
