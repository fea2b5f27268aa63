"""The host's time for a list of crops, with driver calls that return at once. Says nothing of a GPU or of TensorRT.

    python -m tests.simulated.crop_time CLASSIFIER.onnx

No size comes twice, as with a detector's boxes. It is set against resizing the same crops on the host, with Pillow.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from tests.runtime.cuda.models import Model
from tests.simulated.driver import simulated_worker
from trtyolo import Classifier
from trtyolo.core.reporting import seconds
from trtyolo.demo.scenes import scene
from trtyolo.workflows.bench import hardware

ROUNDS, CROPS = 30, 64


def measure(rig, stock, folder):
    model, frame = Model(stock, folder / "m.onnx", top_k=5), scene(0, (1080, 1920)).image
    rig.engine(model.path).save(folder / "m.engine")
    random, taken = np.random.default_rng(0), []
    with Classifier(folder / "m.engine", "cuda:0") as classify:
        classify([frame[:64, :64]] * CROPS)  # From here on each slot reads these results again.
        rig.driver.sim_discard_work(1)
        for _ in range(ROUNDS):
            crops = [frame[3 * y :, 6 * x :][:h, :w] for y, x, h, w in random.integers(32, 257, (CROPS, 4))]
            taken.append([seconds(partial(way, crops)) for way in (classify, model.description.images_input)])
        rig.driver.sim_discard_work(0)
    return 1e6 * np.median(taken, axis=0) / CROPS


def main():
    with tempfile.TemporaryDirectory() as name, simulated_worker(Path(name)) as worker:
        ours, pillow = worker.call(measure, stock=Path(sys.argv[1]).resolve(), folder=Path(name))
    print(f"On {hardware('cpu')}, with the simulated driver. Median microseconds a crop:")
    print(f"{ours:.0f} from the call to its result, and {pillow:.0f} for Pillow's resize alone")


if __name__ == "__main__":
    from tests.simulated import crop_time  # So that the worker can import what it is sent.

    crop_time.main()
