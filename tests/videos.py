"""Small videos, and a server that sends them, for the tests of streams."""

import shutil
import subprocess
import threading
from contextlib import contextmanager, suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cv2
import numpy as np
import pytest

from tests.conftest import ROOT
from trtyolo.demo.scenes import scene

CODECS = {".avi": "FFV1", ".mkv": "FFV1", ".mp4": "mp4v", ".ts": "mp4v"}
PASSWORD = "hunter2"


@cache
def picture(index):
    """Scene i has i + 1 toys, up to 5, so that neighbours differ in their number of boxes."""
    return scene(index, (240, 320), count=index % 5 + 1).image


def write_video(path, count, codec=None, fps=25):
    fourcc = cv2.VideoWriter.fourcc(*(codec or CODECS[path.suffix]))
    writer = cv2.VideoWriter(str(path), cv2.CAP_FFMPEG, fourcc, fps, (320, 240))
    for index in range(count):
        writer.write(picture(index))
    writer.release()
    return path


def read_video(path):
    capture, images = cv2.VideoCapture(str(path)), []
    while (read := capture.read())[0]:
        images.append(read[1])
    return images


def program(name):
    """`ffmpeg`, `ffprobe` or `mediamtx`."""
    if not (path := shutil.which(name, path=ROOT / ".venv/media/bin") or shutil.which(name)):
        pytest.skip(f"needs {name}, which .ci/run installs from conda-forge")
    return path


def ffmpeg(*arguments, data=None):
    """Its output. Text is split into words, and paths are not."""
    words = [word for one in arguments for word in (one.split() if isinstance(one, str) else [one])]
    run = subprocess.run([program("ffmpeg"), "-v", "error", "-y", *words], input=data or b"", capture_output=True)
    assert run.returncode == 0, run.stderr.decode()
    return run.stdout


def encode(path, images, options="-c:v libx264 -pix_fmt yuv420p -crf 8", fps=25):
    height, width = images[0].shape[:2]
    source = f"-f rawvideo -pix_fmt bgr24 -s {width}x{height} -r {fps} -i -"
    ffmpeg(source, options, path, data=np.stack(images).tobytes())
    return path


def frame_times(path):
    """As ffprobe decodes them."""
    command = [program("ffprobe"), "-v", "quiet", "-show_entries", "frame=pts_time", "-of", "default=nw=1:nk=1", path]
    return [float(line) for line in subprocess.run(command, capture_output=True).stdout.split()]


@contextmanager
def serving(content, name="video.mjpeg", stall=False, length=True, sent=1):
    """A URL on loopback with a password in it. With `stall`, the connection stays open after `content`.

    Without a `length`, or with `stall`, it is a live stream. It hangs up once it has `sent` that share.
    """
    over = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.endswith(name):
                return self.send_error(404)
            self.send_response(200)
            if length and not stall:
                self.send_header("Content-Length", len(content))
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(content[: round(sent * len(content))])
            if stall:
                over.wait()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield f"http://admin:{PASSWORD}@127.0.0.1:{server.server_port}/{name}"
        finally:
            over.set()
            server.shutdown()
            thread.join()


class Camera:
    """Stands for `cv2.VideoCapture`, with a camera at index 0 that gives `frames` and is then unplugged."""

    def __init__(self, frames):
        self._frames, self._real = iter(frames), cv2.VideoCapture
        self.released = False

    def __call__(self, source, *rest):
        self._index = source
        return self if isinstance(source, int) else self._real(source, *rest)

    def isOpened(self):
        return self._index == 0

    def get(self, name):
        return -1.0

    def read(self):
        return (image := next(self._frames, None)) is not None, image

    def release(self):
        self.released = True
