"""A camera that is plugged into this machine. OpenCV finds one by its number on every system, as PyAV cannot."""

import time
from collections.abc import Iterator

import cv2

from trtyolo.core.types import Array
from trtyolo.errors import Disconnected


class Webcam:
    """Read as a `Video` is."""

    live, damaged = True, False

    def __init__(self, number: int, name: str) -> None:
        self.name = name
        self._capture = cv2.VideoCapture(number) if 0 <= number < 100 else cv2.VideoCapture()  # Hundreds are backends.
        if not self._capture.isOpened():
            raise Disconnected(
                f"Cannot open {name}. Check that it is connected, that no other program has it, "
                "and that you may read it."
            )
        fps = self._capture.get(cv2.CAP_PROP_FPS)
        self.fps: float = fps if 0 < fps <= 1000 else 30.0

    def close(self) -> None:
        self._capture.release()

    def __iter__(self) -> Iterator[tuple[Array, float]]:
        try:
            first = None
            while (read := self._capture.read())[0]:
                now = time.perf_counter()
                first = first or now
                yield read[1], round(now - first, 6)
        finally:
            self.close()
