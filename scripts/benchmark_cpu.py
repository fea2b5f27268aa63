"""trtyolo against Ultralytics on a CPU, on the same ONNX file, taking turns in one run.

    python scripts/benchmark_cpu.py yolov8n.onnx IMAGE_FOLDER_OR_VIDEO [--peer PYTHON_WITH_ULTRALYTICS]
                                    [--fit 16:9 [--fitted-export yolov8n-384x640.onnx]] [--kind rtdetr|classifier]

Each runs in a process of its own, so that start-up and memory are its alone. A photo is timed from memory to its
boxes. A video is timed whole, decoding included. A classifier gets crops of the photos in one list, and a crop counts
as a frame with one box.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random
from typing import Any

STARTS, ROUNDS, IMAGES = 3, 3, 20


def crops_of(photos: list[Any]) -> list[Any]:
    """Eight views of each, with sides from 32 to 256."""
    random = Random(0)
    places = [(photo, *(random.randint(32, 256) for _ in range(4))) for photo in photos for _ in range(8)]
    return [photo[y // 2 :, x // 2 :][:height, :width] for photo, y, x, height, width in places]


def open_classifier(name: str, model: str) -> Callable[[Any], Iterator[int]]:
    if name == "trtyolo":
        from trtyolo import Classifier

        classify = Classifier(model, "cpu")
        return lambda source: (1 for _ in classify(source if isinstance(source, list) else [source]))
    from ultralytics import YOLO

    peer = YOLO(model, task="classify")
    return lambda source: (1 for found in peer.predict(source, device="cpu", verbose=False) if found.probs.top5)


def open_detector(name: str, model: str, fit: str, kind: str) -> Callable[[Any], Iterator[int]]:
    """Gives the number of boxes in each frame of a source."""
    if name == "trtyolo":
        from trtyolo import Detector

        detect = Detector(model, "cpu", fit=fit or None)
        return lambda source: map(len, detect.stream(source) if isinstance(source, str) else [detect(source)])
    from ultralytics import RTDETR, YOLO

    peer = RTDETR(model) if kind == "rtdetr" else YOLO(model)
    options = {"stream": True, "rect": False, "device": "cpu", "verbose": False}
    return lambda source: (len(found.boxes) for found in peer.predict(source, **options))


def serve(name: str, model: str, fit: str, kind: str, source: str) -> None:
    """Reports the first result, then one timed pass over the source for each line read."""
    replies, sys.stdout = sys.stdout, sys.stderr
    files = sorted(map(str, Path(source).glob("*.jpg")))[:IMAGES]
    detect = open_classifier(name, model) if kind == "classifier" else open_detector(name, model, fit, kind)
    first = detect(files[0] if files else source)
    print(next(first), file=replies, flush=True)
    del first
    import cv2

    parts = [cv2.imread(file) for file in files] or [source]
    parts = [crops_of(parts)] if kind == "classifier" else parts
    for _ in sys.stdin:
        seconds, boxes = [], 0
        for part in parts:
            start = time.perf_counter()
            counts = list(detect(part))
            seconds.append((time.perf_counter() - start) / len(counts))
            boxes += sum(counts)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(json.dumps([seconds, boxes, peak]), file=replies, flush=True)


def main(model: str, source: str, peer: str, fit: str, fitted_export: str | None, kind: str) -> None:
    sides = {"trtyolo": (sys.executable, model), "Ultralytics": (peer, model)}
    sides |= {"its fitted export": (peer, fitted_export)} if fitted_export else {}
    figures: dict[str, dict[str, list[float]]] = {name: {} for name in sides}
    offline = os.environ | {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_VERBOSE": "0"}
    offline["ORT_DISABLE_TELEMETRY"] = "1"

    def note(name: str, what: str, *values: float) -> None:
        figures[name].setdefault(what, []).extend(values)

    for _ in range(STARTS):
        workers: dict[str, Any] = {}
        for name, (python, file) in sides.items():
            start, command = time.perf_counter(), [python, __file__, "--serve", name, file, fit, kind, source]
            workers[name] = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=offline)
            if not workers[name].stdout.readline():
                sys.exit(f"{name} did not start.")
            note(name, "first result (s)", time.perf_counter() - start)
            time.sleep(0.3)
        for _ in range(ROUNDS):
            for name, worker in workers.items():
                time.sleep(0.3)  # The other's threads spin for a while after its last frame.
                os.write(worker.stdin.fileno(), b"\n")
                seconds, boxes, peak = json.loads(worker.stdout.readline())
                note(name, "a frame (ms)", *(1000 * one for one in seconds))
                note(name, "peak memory (MiB)", peak / 1024)
                note(name, "boxes", boxes)
        for worker in workers.values():
            worker.communicate()

    print(f"{'median':20}{'trtyolo':>12}", *(f"{name:>18}{'ratio':>8}" for name in list(sides)[1:]))
    for what in figures["trtyolo"]:
        ours, *others = (statistics.median(figures[name][what]) for name in sides)
        print(f"{what:20}{ours:12.2f}", *(f"{theirs:18.2f}{theirs / ours:8.2f}" for theirs in others))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        sys.exit(serve(*sys.argv[2:]))
    parser = argparse.ArgumentParser(usage=__doc__)
    for word, default in {
        "model": None,
        "source": None,
        "--peer": sys.executable,
        "--fit": "",
        "--fitted-export": None,
        "--kind": "yolo",
    }.items():
        parser.add_argument(word, default=default)
    main(**vars(parser.parse_args()))
