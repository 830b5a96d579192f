import struct
import sys

import pytest
from tensorboardX.proto.event_pb2 import Event

import lopt


def read_events(folder):
    """Each record is a length, its checksum, an event, and that one's checksum."""
    events = []
    for file in sorted(folder.glob("*tfevents*")):
        data = file.read_bytes()
        while data:
            (size,) = struct.unpack("<Q", data[:8])
            events.append(Event.FromString(data[12 : 12 + size]))
            data = data[16 + size :]
    return events


def scalars(folder):
    return [(e.step, v.tag, v.simple_value) for e in read_events(folder) for v in e.summary.value]


def write(callback, folder, start, rows):
    callback.start(folder, start)
    for step, row in enumerate(rows, start + 1):
        callback.log(step, row)
    callback.close()


def test_a_resumed_run_adds_to_the_events_and_marks_where_it_restarted(tmp_path):
    write(lopt.TensorBoard(), tmp_path, 0, [{"loss": 4.0}, {"loss": 3.0}])
    write(lopt.TensorBoard(), tmp_path, 1, [{"loss": 2.0}])
    events = tmp_path / "tensorboard"
    assert scalars(events) == [(1, "loss", 4), (2, "loss", 3), (2, "loss", 2)]
    assert [event.step for event in read_events(events) if event.HasField("session_log")] == [2]


def test_thinning_drops_no_rare_metric(tmp_path):
    rows = [{"loss": 1.0}, {"loss": 2.0, "validation/loss": 5.0}, {"loss": 3.0}]
    write(lopt.TensorBoard(tmp_path / "elsewhere", every=2), tmp_path, 0, rows)
    found = scalars(tmp_path / "elsewhere")
    assert found == [(1, "loss", 1), (2, "validation/loss", 5), (3, "loss", 3)]


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(ValueError, match="pip install tensorboardX"):
        lopt.TensorBoard()
