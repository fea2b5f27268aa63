"""Measures a model as its callers meet it: pictures in host memory to boxes in their own pixels, or to classes."""

import os
import platform
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from trtyolo.classifier import Classifier, open_model
from trtyolo.core.gpu import choose_device, describe_device
from trtyolo.core.reporting import Progress, seconds, silent
from trtyolo.core.types import Array, PathLike
from trtyolo.demo.scenes import scene
from trtyolo.detector import Detector
from trtyolo.errors import TrtyoloError
from trtyolo.media.frames import read_frames
from trtyolo.media.images import load_image
from trtyolo.model.fit_advice import fit_advice

SIZES_WH = ((640, 480), (1920, 1080), (3840, 2160))
CROP_SIZES_WH = ((96, 128), (640, 480), (1920, 1080))
"""For a classifier, whose pictures are most often crops."""
_PICTURES = 4
"""Several take turns, since one alone would stay in the CPU's cache as no camera's frame does."""
_FEWEST_RUNS, _MOST_STAGE_RUNS = 3, 100


@dataclass(frozen=True)
class Latency:
    p50_ms: float
    p99_ms: float
    runs: int

    @staticmethod
    def of(durations: Sequence[float]) -> "Latency":
        p50, p99 = 1000 * np.percentile(durations, [50, 99])
        return Latency(float(p50), float(p99), len(durations))


@dataclass(frozen=True)
class Case:
    frame: str
    batch: int
    boxes: float
    """A frame, on average."""
    back_to_back: Latency
    paced: Latency
    stages_ms: dict[str, float]
    frames_per_second: float
    """Through `stream` for the full batch. For less, one call after another."""


@dataclass(frozen=True)
class Benchmark:
    model: str
    hardware: str
    executor: str
    precision: str
    paced_fps: float
    load_ms: float
    first_result_ms: float
    cases: list[Case]
    fit_advice: str | None
    """For the source's own frames, or else for 1080p."""


def bench(
    model: PathLike,
    source: Any = None,
    *,
    device: str = "auto",
    duration: float = 2.0,
    fps: float = 30.0,
    progress: Progress = silent,
    **options: Any,
) -> Benchmark:
    """Each measurement lasts `duration` seconds. `options` are those of `Detector`."""
    for name, value in ("seconds", duration), ("fps", fps):
        if not 0 < value < float("inf"):
            raise TrtyoloError(f"{name} is {value}. Give a number above 0.")
    pictures = sample_pictures(source)
    start = time.perf_counter()
    with open_model(model, device, progress=progress, **options) as detect:
        load = time.perf_counter() - start
        first = seconds(partial(detect, pictures[0]))
        batches = sorted({1, detect.description.batch.largest})
        cases: list[Case] = []
        for size in CROP_SIZES_WH if detect.description.is_classifier else SIZES_WH:
            frames = [cv2.resize(picture, size) for picture in pictures]
            for batch in batches:
                progress("Measuring", len(cases), len(SIZES_WH) * len(batches))
                cases.append(_case(detect, frames, batch, duration, fps))
        about = (
            hardware(detect.device),
            f"{detect.executor.name} {detect.executor.version}",
            detect.description.precision,
        )
        shapes = [SIZES_WH[1][::-1]] if source is None else [picture.shape[:2] for picture in pictures]
        advice = fit_advice(detect.description, Counter(shapes))
        return Benchmark(str(model), *about, fps, 1000 * load, 1000 * first, cases, advice)


def sample_pictures(source: Any) -> list[Array]:
    """The first few of `source`, or the demo's scenes."""
    if source is None:
        return [scene(seed).image for seed in range(_PICTURES)]
    pictures = []
    with closing(read_frames(source, load_image)) as frames:
        for read in islice(frames, _PICTURES):
            if isinstance(read, TrtyoloError):
                raise read
            pictures.append(read[0].image)
    return pictures


def hardware(device: str) -> str:
    cpu = platform.processor() or platform.machine()
    with suppress(OSError):
        if named := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            cpu = named[1]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    host = f"{cpu}, {cores} cores"
    return host if (gpu := choose_device(device)) is None else f"{describe_device(gpu)[0]}; {host}"


def turns(duration: float) -> Iterator[int]:
    """Counts for `duration` seconds, and at least a few times."""
    count, end = 0, time.perf_counter() + duration
    while count < _FEWEST_RUNS or time.perf_counter() < end:
        yield count
        count += 1


def throughput(detect: Detector | Classifier, frames: Sequence[Array], duration: float) -> float:
    """Frames a second through `stream`."""
    batch, supply = detect.description.batch.largest, cycle(frames)
    feed = (frame for _ in turns(duration) for frame in islice(supply, batch))
    start = time.perf_counter()
    return sum(1 for _ in detect.stream(feed, reuses_buffers=False)) / (time.perf_counter() - start)


def _case(detect: Detector | Classifier, frames: Sequence[Array], batch: int, duration: float, fps: float) -> Case:
    supply = cycle(frames)

    def call() -> object:
        return detect(next(supply) if batch == 1 else list(islice(supply, batch)))

    boxes = float(np.mean([len(found) for found in detect(list(frames))])) if isinstance(detect, Detector) else 0.0
    call()
    durations = [seconds(call) for _ in turns(duration)]
    paced = _paced(call, duration, fps)
    repeats = min(len(durations), _MOST_STAGE_RUNS)
    stages = detect.executor.time_stages(list(islice(supply, batch)), detect.settings(), repeats)
    full = batch == detect.description.batch.largest
    rate = throughput(detect, frames, duration) if full else batch * len(durations) / sum(durations)
    stages_ms = {name: 1000 * taken for name, taken in stages.items()}
    return Case("{1}x{0}".format(*frames[0].shape), batch, boxes, Latency.of(durations), paced, stages_ms, rate)


def _paced(call: Callable[[], object], duration: float, fps: float) -> Latency:
    """Between a camera's frames, clocks drop and caches go cold."""
    start, durations = time.perf_counter(), []
    for turn in turns(duration):
        time.sleep(max(start + (turn + 1) / fps - time.perf_counter(), 0))
        durations.append(seconds(call))
    return Latency.of(durations)
