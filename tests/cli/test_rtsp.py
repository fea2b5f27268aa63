"""Eight cameras on a real RTSP server."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from pathlib import Path

import cv2
import numpy as np
import pytest

import trtyolo
from tests.conftest import ROOT
from tests.rtsp import Server, until
from tests.videos import PASSWORD, encode, frame_times, picture
from trtyolo.cli import run
from trtyolo.demo import MODEL
from trtyolo.media import cameras

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals and /proc")
CAMERAS = range(8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rtsp")
    trtyolo.convert(MODEL, folder / "model.onnx", size=96, batch="1:4:8", top_k=32)
    images = [cv2.resize(picture(index // 4), (640, 360)) for index in range(20)]
    encode(folder / "clip.mp4", images, "-c:v libx264 -pix_fmt yuv420p -g 4 -bf 0", fps=20)
    return folder


@pytest.fixture
def server(folder):
    with Server(folder) as server:
        yield server


@contextmanager
def predicting(folder, out, urls):
    command = [sys.executable, "-m", "trtyolo", "predict", folder / "model.onnx", *urls, "--device", "cpu"]
    command += ["--json", out / "o.jsonl", "--save", out]
    with (out / "said").open("w") as said, subprocess.Popen(command, cwd=ROOT, stdout=said, stderr=said) as process:
        try:
            yield process
        finally:
            process.kill()


def results(out):
    """By camera, as far as they have been written."""
    found = defaultdict(list)
    with suppress(FileNotFoundError):
        for line in map(json.loads, (out / "o.jsonl").read_text().split("\n")[:-1]):
            found[int(line["source"][-1])].append(line)
    return found


def until_more_come(out, which, count=3):
    before = results(out)
    until(lambda: all(len(now[one]) >= len(before[one]) + count for now in [results(out)] for one in which))


def test_one_is_killed_and_comes_back_one_freezes_and_sigterm_keeps_everything(folder, server, tmp_path):
    def warned(camera, what):
        return re.search(rf"warning: rtsp://\*\*\*@\S+/{camera} stopped {what}", (tmp_path / "said").read_text())

    killed, frozen, *_ = server.publish(folder / "clip.mp4", *CAMERAS)
    with predicting(folder, tmp_path, map(server.url, CAMERAS)) as process:
        until_more_come(tmp_path, CAMERAS)
        frozen.send_signal(signal.SIGSTOP)
        killed.kill()
        until(lambda: warned(0, ""))
        until_more_come(tmp_path, CAMERAS[2:], count=10)
        server.publish(folder / "clip.mp4", 0)
        until_more_come(tmp_path, [0])
        until(lambda: warned(1, "sending for 10 s"))
        process.terminate()
        assert process.wait(60) == 0
    found = results(tmp_path)
    assert PASSWORD not in (tmp_path / "said").read_text() + (tmp_path / "o.jsonl").read_text()
    for camera in CAMERAS:
        times = [line["time"] for line in found[camera]]
        assert (np.diff(times) > 0).all() and (np.diff([line["frame"] for line in found[camera]]) > 0).all()
        assert frame_times(tmp_path / f"stream-{camera + 1}.mp4") == pytest.approx([0, *times[1:]], abs=1e-3)
        assert any(line["xyxy"] for line in found[camera]) and (camera < 2 or not warned(camera, ""))
    assert np.diff([line["time"] for line in found[0]]).max() > cameras.FIRST_WAIT_SECONDS
    assert max(np.diff([line["time"] for line in found[camera]]).max() for camera in CAMERAS[2:]) < 5
    counts = [len(found[camera]) for camera in CAMERAS[2:]]
    assert min(counts) > 0.8 * max(counts)


def test_a_kill_leaves_all_the_lines_and_all_but_the_last_second_of_video(folder, server, tmp_path):
    server.publish(folder / "clip.mp4", 0)
    with predicting(folder, tmp_path, [server.url(0)]):
        until(lambda: (lines := results(tmp_path)[0]) and lines[-1]["time"] - lines[0]["time"] > 2.5)
    times = [line["time"] for line in results(tmp_path)[0]]
    saved = frame_times(tmp_path / "stream-1.mp4")
    assert saved == pytest.approx([0, *times[1 : len(saved)]], abs=1e-3)
    assert times[-2] - times[len(saved) - 1] < 2


def test_without_reconnecting_a_drop_is_an_error_and_so_is_a_wrong_password(folder, server, capfd, monkeypatch):
    (camera,) = server.publish(folder / "clip.mp4", 0)
    monkeypatch.setattr("trtyolo.cli.predict.tally", lambda found: camera.kill())
    assert run(["predict", str(folder / "model.onnx"), server.url(0).replace(PASSWORD, "wrong1")]) == 2
    assert run(["predict", str(folder / "model.onnx"), server.url(0), "--no-reconnect"]) == 2
    errors = capfd.readouterr().err
    assert re.search(r"error: Cannot open .*401 Unauthorized.*\n(.*\n)*error: rtsp://.* stopped", errors)
    assert PASSWORD not in errors and "wrong1" not in errors


def hang_up(port):
    """Cuts this process's connections to the server."""
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                with socket.fromfd(int(name), socket.AF_INET, socket.SOCK_STREAM) as link:
                    if link.getpeername() == ("127.0.0.1", port):
                        link.shutdown(socket.SHUT_RDWR)


def measure_memory(model, port, *urls):
    """Prints the megabytes and open files after a run, ten times that, 16 reconnections, and 104 more."""
    cameras.FIRST_WAIT_SECONDS, drops = 0.01, []

    def watch(count):
        seen = Counter()
        while len(seen) < len(urls) or min(seen.values()) < count:
            frame, _ = next(pairs)
            assert frame.image.shape == (360, 640, 3)
            seen[frame.source] += 1

    def note():
        megabytes = int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
        print(megabytes, len(os.listdir("/proc/self/fd")), len(drops))

    with trtyolo.Detector(model, "cpu") as detect:
        pairs = detect.stream(urls, on_error=drops.append).with_frames()
        for count in 15, 135:
            watch(count)
            note()
        for rounds in 2, 13:
            for _ in range(rounds):
                wanted = len(drops) + len(urls)
                hang_up(int(port))
                while len(drops) < wanted:
                    next(pairs)
                watch(1)
            note()


def test_memory_is_flat_over_ten_times_the_run_and_over_a_hundred_reconnections(folder, server):
    server.publish(folder / "clip.mp4", *CAMERAS)
    program = f"import sys, {__name__} as test; test.measure_memory(*sys.argv[1:])"
    command = [sys.executable, "-c", program, folder / "model.onnx", str(server.port), *map(server.url, CAMERAS)]
    short, long, few, many = np.loadtxt(subprocess.check_output(command, cwd=ROOT, timeout=240).splitlines())
    print(short, long, few, many)
    # Keeping each frame would cost 370 MB, and keeping each connection's decoder about 200.
    assert long[0] - short[0] < 25 and many[0] - few[0] < 25
    assert many[1] <= short[1] and many[2] - few[2] >= 100
