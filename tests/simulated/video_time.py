"""What video, photos and cameras cost the host, on the simulated driver. Says nothing of a GPU or of TensorRT.

    python -m tests.simulated.video_time STOCK.onnx PHOTO_FOLDER [EARLIER_CHECKOUT]

The driver's calls return at once. It needs `mediamtx` and `ffmpeg`.
"""

import itertools
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from fractions import Fraction
from functools import partial
from pathlib import Path
from unittest import mock

import av
import cv2
import numpy as np

import trtyolo
from tests.conftest import ROOT
from tests.rtsp import Server
from tests.simulated.driver import simulated_worker
from tests.videos import encode
from trtyolo.media.video import Video
from trtyolo.workflows.bench import hardware

ROUNDS, FRAMES, FPS, WATCHED_SECONDS = 15, 250, 25, 10
BITS, BAR = 8, 16
"""Each frame shows its number in its top left corner."""

PHOTO_READER = """
import sys, tempfile, time, pathlib, trtyolo
from tests.simulated.driver import simulated_worker
with tempfile.TemporaryDirectory() as name:
    folder = pathlib.Path(name)
    rig = simulated_worker(folder)._start()
    trtyolo.convert(sys.argv[1], folder / "model.onnx")
    rig.engine(folder / "model.onnx").save(folder / "model.engine")
    with trtyolo.Detector(folder / "model.engine", "cuda:0") as detect:
        detect(sorted(pathlib.Path(sys.argv[2]).glob("*.jpg"))[:4])
        rig.driver.sim_discard_work(1)
        for _ in sys.stdin:
            start = time.perf_counter()
            count = sum(1 for _ in detect.stream(sys.argv[2]))
            print(count / (time.perf_counter() - start), flush=True)
"""


def write_clip(photo, path):
    """A slow pan with grain, at 4 Mbit/s, with no B-frames and a key frame each second, as cameras send."""
    scene, random = cv2.resize(cv2.imread(str(photo)), (1920 + 2 * FRAMES, 1080 + FRAMES)), np.random.default_rng(0)
    grain = random.integers(0, 6, (1080 + 64, 1920, 3), np.uint8)
    images = [cv2.add(scene[n:][:1080, 2 * n :][:, :1920], grain[random.integers(64) :][:1080]) for n in range(FRAMES)]
    for number, image in enumerate(images):
        image[:BAR, : BITS * BAR] = (number >> np.arange(BITS) & 1).repeat(BAR)[:, None] * 255
    return encode(path, images, f"-c:v libx264 -preset veryfast -pix_fmt yuv420p -b:v 4M -bf 0 -g {FPS}", FPS)


def number_of(frame):
    return int(
        (np.frombuffer(frame.pixels.planes[0], np.uint8)[BAR // 2 : BITS * BAR : BAR] > 128) @ (1 << np.arange(BITS))
    )


def decode_bare(clip):
    with av.open(str(clip)) as container:
        container.streams.video[0].codec_context.thread_type = "AUTO"  # As ours.
        for _ in container.decode(video=0):
            pass


def decode_in_opencv(clip):
    capture = cv2.VideoCapture(str(clip))
    while capture.read()[0]:
        pass


def cpu_ms(work):
    start = time.process_time()
    work()
    return 1000 * (time.process_time() - start) / FRAMES


def publish(clip, urls, sent, over):
    """Notes when each frame leaves. The cameras' frames are spread evenly in time."""
    with ExitStack() as stack:
        source = stack.enter_context(av.open(str(clip)))
        packets = [(bytes(packet), packet.is_keyframe) for packet in source.demux(video=0) if packet.size]
        outputs = [stack.enter_context(av.open(url, "w", "rtsp", {"rtsp_transport": "tcp"})) for url in urls]
        streams = [output.add_stream_from_template(source.streams.video[0]) for output in outputs]
        start = time.perf_counter()
        for step in itertools.count():
            if over.wait(start + step / FPS / len(urls) - time.perf_counter()):
                return
            number, camera = divmod(step, len(urls))
            packet = av.Packet(packets[number % FRAMES][0])
            packet.is_keyframe, packet.stream = packets[number % FRAMES][1], streams[camera]
            packet.pts = packet.dts = number
            packet.time_base = Fraction(1, FPS)
            sent[camera, number % FRAMES] = time.perf_counter()
            outputs[camera].mux(packet)


def camera_delays(detect, clip, count, folder):
    """To a result from its frame's arrival, which is when FFmpeg hands it over whole, and from its sending."""
    sent, arrived, over, delays, first, packets_of = {}, {}, threading.Event(), [], {}, Video._packets

    def noting(video):
        for packet in packets_of(video):
            arrived[video.name, packet.pts] = time.perf_counter()
            yield packet

    with Server(folder) as server, mock.patch.object(Video, "_packets", noting):
        urls = [server.url(camera) for camera in range(count)]
        (publisher := threading.Thread(target=publish, args=[clip, urls, sent, over])).start()
        time.sleep(1)
        start = time.perf_counter()
        with detect.stream(urls) as stream:
            for frame, _ in stream.with_frames():
                now = time.perf_counter()
                first.setdefault(frame.source, now - start)
                if now - start < 4:
                    dropped = stream.dropped
                elif now - start > 4 + WATCHED_SECONDS:
                    break
                else:
                    times = (
                        arrived[frame.source, frame.pixels.decoded.pts],
                        sent[int(frame.source[-1]), number_of(frame)],
                    )
                    delays.append(1000 * (now - np.array(times)))
        over.set()
        publisher.join()
    (arrival, sending), (arrival_99, sending_99) = np.percentile(delays, [50, 99], axis=0)
    return (
        f"{count} x 1080p at {FPS} fps: from arrival {arrival:.1f} ms (p99 {arrival_99:.1f}), from sending "
        f"{sending:.1f} ms (p99 {sending_99:.1f}); {stream.dropped - dropped} dropped and {len(delays)} kept; "
        f"all running after {max(first.values()):.1f} s"
    )


def measure(rig, stock, clip, folder):
    trtyolo.convert(stock, folder / "model.onnx")
    rig.engine(folder / "model.onnx").save(folder / "model.engine")
    with trtyolo.Detector(folder / "model.engine", "cuda:0") as detect:
        # From here on each slot gives its last result again, so there are real boxes to work on.
        boxes = len(list(itertools.islice(detect.stream(clip), 6))[-1])
        rig.driver.sim_discard_work(1)
        ways = [partial(decode_bare, clip), lambda: sum(map(len, detect.stream(clip))), partial(decode_in_opencv, clip)]
        rounds = np.array([list(map(cpu_ms, ways)) for _ in range(ROUNDS)])
        bare, ours, opencv = np.median(rounds, axis=0)
        lines = [
            f"CPU a frame of 1080p H.264: bare decoding {bare:.2f} ms, to {boxes} boxes {ours:.2f} ms "
            f"({np.median(rounds[:, 1] / rounds[:, 0]):.2f} times), OpenCV's decoding alone {opencv:.2f} ms"
        ]
        return [*lines, *(camera_delays(detect, clip, count, folder) for count in (1, 8))]


def photo_rates(stock, photos, checkouts):
    """Each checkout runs in a process of its own, and they take turns."""
    command = [sys.executable, "-c", PHOTO_READER, stock, photos]
    with ExitStack() as stack:
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        readers = [stack.enter_context(subprocess.Popen(command, cwd=one, **options)) for one in checkouts]
        rounds = [[one.stdin.write(b"\n") and float(one.stdout.readline()) for one in readers] for _ in range(ROUNDS)]
    return [statistics.median(rates) for rates in zip(*rounds, strict=True)]


def main(stock, photos, earlier=None):
    stock, photos = Path(stock).resolve(), Path(photos).resolve()
    print(
        f"{stock.name} on {hardware('cpu')}, Python {sys.version.split()[0]}, PyAV {av.__version__}; simulated driver"
    )
    ours, *theirs = photo_rates(stock, photos, [ROOT, *filter(None, [earlier])])
    print(
        f"Photos a second: {ours:.0f}", *(f"against {one:.0f} in {earlier} ({ours / one:.2f} times)" for one in theirs)
    )
    with tempfile.TemporaryDirectory() as name, simulated_worker(Path(name)) as worker:
        clip = write_clip(min(photos.glob("*.jpg")), Path(name, "clip.mp4"))
        print(*worker.call(measure, stock=stock, clip=clip, folder=Path(name)), sep="\n")


if __name__ == "__main__":
    from tests.simulated import video_time  # So that the worker can import what it is sent.

    sys.exit(video_time.main(*sys.argv[1:]) if 3 <= len(sys.argv) <= 4 else __doc__)
