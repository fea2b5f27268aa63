"""Live sources side by side, with stand-ins for cameras and real HTTP on loopback."""

import itertools
import queue
import threading
from contextlib import ExitStack

import pytest

from tests.rtsp import until
from tests.videos import PASSWORD, picture, serving, write_video
from trtyolo import Detector, TrtyoloError
from trtyolo.demo import MODEL
from trtyolo.errors import Disconnected
from trtyolo.media import cameras, frames
from trtyolo.runtime.cpu import CpuSlot


@pytest.fixture(scope="module")
def detect():
    with Detector(MODEL, "cpu", batch="1:2:4", size=96, slots=1) as detector:
        yield detector


class Cameras:
    """Camera n does what is put in `script[n]`: "up" or "down" when it is opened, then "frame" or "drop"."""

    def __init__(self):
        self.script, self.sent, self.over = [queue.Queue() for _ in range(8)], [0] * 8, threading.Event()

    def say(self, number, words):
        for word in words.split():
            self.script[number].put(word)

    def hear(self, number):
        while not self.over.is_set():
            try:
                return self.script[number].get(timeout=0.02)
            except queue.Empty:
                continue

    def __call__(self, number, name):
        if self.hear(number) != "up":
            raise Disconnected(f"Cannot open {name}.")
        return Connection(self, number, name)


class Connection:
    live, fps = True, 10

    def __init__(self, cameras, number, name):
        self._cameras, self._number, self.name = cameras, number, name

    def __iter__(self):
        for count in itertools.count():
            if self._cameras.hear(self._number) != "frame":
                return
            yield picture(0), count / 10
            self._cameras.sent[self._number] += 1

    def close(self):
        pass


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setattr(frames, "Webcam", site := Cameras())
    monkeypatch.setattr(cameras, "FIRST_WAIT_SECONDS", 0.01)
    monkeypatch.setattr(cameras, "LONGEST_WAIT_SECONDS", 0.04)
    yield site
    site.over.set()


def test_cameras_share_batches_in_turn_with_their_newest_frames_while_one_hangs(detect, site, monkeypatch):
    batches, start = [], CpuSlot.start
    monkeypatch.setattr(CpuSlot, "start", lambda slot, *given: batches.append(len(given[0])) or start(slot, *given))
    stream = detect.stream(list(range(7)))  # Camera 0 never answers.
    pairs = stream.with_frames()
    site.say(1, "up frame")
    next(pairs)
    for number in range(2, 7):
        site.say(number, "up frame")
        until(lambda: site.sent[number])  # noqa: B023
    site.say(2, "frame " * 50)
    until(lambda: site.sent[2] == 51)
    first = next(pairs)[0]
    site.say(2, "frame " * 9)
    until(lambda: site.sent[2] == 60)
    seen = [first, *(frame for frame, _ in itertools.islice(pairs, 5))]
    assert [(int(frame.source[-1]), frame.index) for frame in seen] == [
        (2, 50),
        (3, 0),
        (4, 0),
        (5, 0),
        (6, 0),
        (2, 59),
    ]
    assert batches == [1, 4, 2] and stream.dropped == 58
    site.over.set()


def test_a_camera_that_drops_is_reported_and_tried_ever_less_often_and_its_time_goes_on(detect, site):
    site.say(0, "up frame frame drop down down down up frame drop up frame")
    errors = []
    pairs = detect.stream(0, live=False, on_error=errors.append).with_frames()
    seen = [frame for frame, _ in itertools.islice(pairs, 4)]
    assert [frame.index for frame in seen] == [0, 1, 2, 3] and [frame.time for frame in seen[:2]] == [0, 0.1]
    assert seen[2].time >= 0.1 + 0.11 and seen[3].time >= seen[2].time + 0.01
    assert [(type(error), str(error).split()[-2]) for error in errors] == [
        (Disconnected, wait) for wait in ("0.01", "0.02", "0.04", "0.04", "0.01")
    ]
    site.over.set()


def test_with_nobody_to_tell_a_drop_is_logged(detect, site, caplog):
    site.say(0, "up frame drop up frame")
    stream = detect.stream(0)
    assert len(list(itertools.islice(stream, 2))) == 2
    assert "camera 0 stopped after 1 frame" in caplog.text
    site.over.set()
    stream.close()


def test_one_that_is_down_at_the_start_is_waited_for_only_if_another_is_up(detect, site):
    for number in 0, 1:
        site.say(number, "down")
    errors = []
    assert list(detect.stream([0, 1], on_error=errors.append)) == []
    assert [(type(error), str(error)) for error in errors] == [(TrtyoloError, f"Cannot open camera {n}.") for n in "01"]
    site.say(0, "down down up frame")
    site.say(1, "up")
    pairs = detect.stream([0, 1]).with_frames()
    assert next(pairs)[0].source == "camera 0"
    site.over.set()


def test_without_reconnecting_the_others_go_on_and_the_stream_ends_with_the_last(detect, site):
    site.say(0, "up drop")
    site.say(1, "up")
    errors = []

    def report(error):
        errors.append(error)
        site.say(1, "frame drop")

    assert len(list(detect.stream([0, 1], reconnect=False, on_error=report))) == 1
    assert [type(error) for error in errors] == [TrtyoloError] * 2


def test_files_keep_their_order_and_every_frame_beside_a_camera_also_over_http(detect, site, tmp_path, monkeypatch):
    monkeypatch.setattr(cameras, "_HTTP_AHEAD", 2)
    clip, errors = write_video(tmp_path / "v.ts", 20), []
    site.say(0, "up frame")
    with ExitStack() as stack:
        urls = [stack.enter_context(serving(clip.read_bytes(), "v.ts")) for _ in range(4)]
        stream = detect.stream([urls[0], clip, *urls[1:], 0], on_error=errors.append)
        seen = [frame for frame, _ in itertools.islice(stream.with_frames(), 101)]
        site.over.set()
    names = [url.replace(f"admin:{PASSWORD}", "***") for url in urls]
    order = list(itertools.product([names[0], str(clip), *names[1:]], range(20)))
    assert [(frame.source, frame.index) for frame in seen if not frame.live] == order
    assert [frame.live for frame in seen].index(True) < 80 and not stream.dropped


def test_an_http_stream_of_no_length_is_a_camera_unless_it_is_said_not_to_be_live(detect, site, tmp_path):
    content, errors = write_video(tmp_path / "v.ts", 150).read_bytes(), []
    with serving(content, "v.ts", length=False) as url:
        assert len(list(detect.stream(url, live=False))) == 150
        with detect.stream(url, on_error=errors.append) as stream:
            next(frame for frame, _ in stream.with_frames() if frame.index >= 150)
    assert isinstance(errors[0], Disconnected) and PASSWORD not in str(errors[0])


def test_feeds_that_differ_only_in_a_secret_are_told_apart(detect, tmp_path):
    with serving(write_video(tmp_path / "v.ts", 1).read_bytes(), "v.ts") as url:
        pairs = detect.stream([url, url.replace(PASSWORD, "other")]).with_frames()
        name = url.replace(f"admin:{PASSWORD}", "***")
        assert [frame.source for frame, _ in pairs] == [name, f"{name} (2)"]
