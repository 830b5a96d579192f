"""Ctrl-C and SIGTERM, turned into a request that a run answers between steps."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Stopped(BaseException):
    """A signal ended the run."""

    def __init__(self, number: int):
        self.signal = signal.Signals(number)


class StopRequest:
    """Handles the two signals while it is entered. They raise `Stopped` unless `deferred`.

    **Attributes:**

    - `number`: The first signal that arrived, or 0.
    """

    def __init__(self) -> None:
        self.number, self._arrived, self._deferring = 0, 0.0, False

    def __enter__(self) -> "StopRequest":
        numbers = (signal.SIGINT, signal.SIGTERM)
        self._previous = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Within this, a signal only sets `number`. A second Ctrl-C still stops at once."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False

    @contextmanager
    def fatal(self) -> Iterator[None]:
        """Within this, a signal kills: for a wait during which Python's handlers cannot run."""
        for number in self._previous:
            signal.signal(number, signal.SIG_DFL)
        try:
            yield
        finally:
            for number in self._previous:
                signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self.number:
            self.number, self._arrived = number, time.monotonic()
            if not self._deferring:
                raise Stopped(number)
        # A launcher that forwards signals delivers each one twice, within a moment.
        elif time.monotonic() - self._arrived > 1 and (
            number == signal.SIGINT or not self._deferring
        ):
            raise Stopped(number)
