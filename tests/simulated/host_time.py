"""What can be measured of the runtime with no GPU. Says nothing of a GPU or of TensorRT.

    python -m tests.simulated.host_time [STOCK.onnx IMAGE]

Host time a frame on the pycuda path, with driver calls that return at once, against the recipes of
scripts/benchmark_recipes.py; the staging copy against copying the frame; and peak memory on a long video.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from itertools import cycle
from pathlib import Path
from unittest import mock

import cv2
import numpy as np

from scripts.benchmark_recipes import DEVICE, HOST, OURS, contenders, require_same_boxes
from tests.simulated.driver import simulated_worker
from trtyolo.core.reporting import as_text, seconds
from trtyolo.demo import MODEL
from trtyolo.demo.scenes import scene
from trtyolo.media.images import load_image
from trtyolo.media.recording import Recording
from trtyolo.runtime.cuda import staging
from trtyolo.workflows.bench import SIZES_WH, hardware

ROUNDS, RUNS, COPIES_OF_THE_FRAME = 10, 30, 4
VIDEO_FRAMES = 30, 300

SLOW_CONSUMER = """
import sys, time, trtyolo
with trtyolo.Detector(sys.argv[1], "cpu") as detect:
    for frame, found in detect.stream(sys.argv[2]).with_frames():
        time.sleep(0.05)
# Not getrusage, whose peak starts at the parent's.
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def measure(rig, stock, image):
    rows = []
    with contenders(stock, "fp32", rig.engine) as (detect, ways, _):
        for size in SIZES_WH:
            frame = cv2.resize(image, size)
            # From here on each way reads this result again, so it has real boxes to work on.
            require_same_boxes(ways, frame)
            boxes = len(detect(frame))
            rig.driver.sim_discard_work(1)
            rows.append(("{}x{}".format(*size), boxes, medians(ways, frame)))
            rig.driver.sim_discard_work(0)
    return rows


def medians(ways, frame):
    """The ways take turns in short runs, since a program would use one alone and the machine's load drifts."""
    frames, copies = cycle([frame.copy() for _ in range(COPIES_OF_THE_FRAME)]), []
    ways = {**ways, "whole": partial(np.copyto, frame.copy())}
    durations = {name: [] for name in ways}

    def timed_copy(frame, rows, out, copy=staging._copy_rows, clock=time.perf_counter):
        start = clock()
        copy(frame, rows, out)
        copies.append(clock() - start)

    with mock.patch.object(staging, "_copy_rows", timed_copy):
        for _ in range(ROUNDS):
            for name, way in ways.items():
                durations[name] += [seconds(partial(way, next(frames))) for _ in range(RUNS)]
    durations |= {"staging": copies, "beyond": np.subtract(durations[OURS], copies)}
    return {name: 1000 * float(np.median(taken)) for name, taken in durations.items()}


def peak_megabytes(image, frames, folder):
    """With the demo model, which is small enough to hide no growth."""
    picture, path = cv2.resize(image, (1920, 1080)), folder / f"{frames}.mp4"
    with closing(Recording(path, 30)) as recording:
        for index in range(frames):
            recording.write(np.roll(picture, index, axis=1), index / 30)
    return int(subprocess.check_output([sys.executable, "-c", SLOW_CONSUMER, MODEL, path])) / 1024


def main():
    stock, image = (Path(sys.argv[1]), load_image(sys.argv[2])) if sys.argv[1:] else (MODEL, scene(0).image)
    with tempfile.TemporaryDirectory() as name:
        with simulated_worker(Path(name)) as worker:
            measured = worker.call(measure, stock=stock, image=image)
        print(f"{stock.name} on {hardware('cpu')}, Python {sys.version.split()[0]}")
        print("Host time on the simulated driver, median milliseconds a frame")
        rows = [["frame", "boxes", "beyond staging", "staging", "in all", "(a)", "(b)", "all / (a)"]]
        rows[0] += ["whole copy", "staging / whole"]
        for frame, boxes, ms in measured:
            figures = [ms["beyond"], ms["staging"], ms[OURS], ms[HOST], ms[DEVICE], ms[OURS] / ms[HOST]]
            figures += [ms["whole"], ms["staging"] / ms["whole"]]
            rows.append([frame, str(boxes), *(f"{figure:.3f}" for figure in figures)])
        print(as_text(rows))
        short, long = (peak_megabytes(image, frames, Path(name)) for frames in VIDEO_FRAMES)
    print(
        f"Peak memory, demo model, 1080p video, slow consumer: {short:.0f} MB for {VIDEO_FRAMES[0]} frames, "
        f"{long:.0f} MB for {VIDEO_FRAMES[1]} ({long / short - 1:+.1%})"
    )


if __name__ == "__main__":
    from tests.simulated import host_time  # So that the worker can import what it is sent.

    host_time.main()
