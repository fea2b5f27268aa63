"""trtyolo against the two usual ways to run YOLO on TensorRT, taking turns on one GPU.

    python scripts/benchmark_recipes.py STOCK.onnx [IMAGES] [--weights STOCK.pt]

(a) OpenCV letterbox, float upload, the stock network, raw download, NMS on the host.
(b) Whole-frame upload, GPU letterbox, NMS in the graph, one synchronous call.

Both get what a careful author would give them: pinned buffers, a CUDA graph, nothing allocated on the device per
frame, and the fastest NumPy that we found. (b) uses trtyolo's own engine and kernel. No time is reported unless
they find the boxes that trtyolo finds. With --weights, Ultralytics' PyTorch `predict` takes its turn too.

STOCK.onnx is a YOLOv8-style detector exported at batch 1.
"""

import argparse
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path

import cv2
import numpy as np
import onnx

import trtyolo
from trtyolo.core.letterbox import PAD, Letterbox
from trtyolo.core.reporting import as_text, median, seconds
from trtyolo.engine.backend import choose_toolchain
from trtyolo.engine.builder import build_engine
from trtyolo.golden.boxes import iou
from trtyolo.model.onnx_file import describe, description_of, load_model
from trtyolo.model.options import BuilderOptions
from trtyolo.model.thresholds import CONF, IOU, MAX_DET
from trtyolo.precision.fp16 import to_fp16
from trtyolo.runtime.cuda.driver import CudaGraph, device_seconds, new_stream, on_device, pycuda
from trtyolo.runtime.cuda.kernel import LetterboxKernel, sampling, source_dtype
from trtyolo.runtime.cuda.memory import BufferLayout, HostDeviceBuffer
from trtyolo.runtime.cuda.network import Network
from trtyolo.workflows.bench import SIZES_WH, Latency, hardware, sample_pictures, throughput, turns

OURS, HOST, DEVICE = "trtyolo", "(a) host letterbox and NMS", "(b) whole frame, GPU NMS"


class Recipe:
    """An engine bound to its buffers. The device's context must be current."""

    def __init__(self, engine, cleanup, downloads):
        self.size_hw, self.stream = engine.description.size_hw, new_stream()
        self.network = network = Network(engine)
        cleanup.callback(network.close)
        cleanup.callback(vars(self).clear)
        self.cleanup = cleanup
        self.addresses, self.views = {}, {}
        wanted = {name: row for name, row in network.outputs.items() if downloads(name)}
        self.inputs, self.outputs = self.mirror(network.inputs), self.mirror(wanted)
        self.mirror({name: row for name, row in network.outputs.items() if name not in wanted})
        self.context = network.bind(
            1, self.size_hw, self.addresses, self.allocate(network.activation_bytes).address, self.stream
        )

    def allocate(self, nbytes):
        memory = HostDeviceBuffer(max(nbytes, 1))
        memory.host.fill(0)
        self.cleanup.callback(memory.free)
        return memory

    def mirror(self, rows):
        layout = BufferLayout(rows, 1)
        memory = self.allocate(layout.nbytes)
        self.addresses |= layout.addresses(memory.address)
        self.views |= layout.views(memory.host)
        return memory

    def upload(self, memory, nbytes=None):
        pycuda().memcpy_htod_async(memory.address, memory.host[:nbytes], self.stream)

    def capture(self, prepare):
        def enqueue():
            prepare()
            self.network.enqueue(self.context, self.stream)
            pycuda().memcpy_dtoh_async(self.outputs.host, self.outputs.address, self.stream)

        enqueue()
        self.stream.synchronize()
        self.graph = CudaGraph(enqueue, self.stream)
        self.cleanup.callback(self.graph.close)

    def run(self):
        self.graph.launch()
        self.stream.synchronize()


def to_image(xyxy, box):
    (height, width), (resized_height, resized_width) = box.image_hw, box.resized_hw
    offset = np.array([box.left, box.top] * 2, np.float32)
    scale = np.array([width / resized_width, height / resized_height] * 2, np.float32)
    return np.minimum(np.maximum((xyxy - offset) * scale, 0), np.array([width, height] * 2, np.float32))


class HostRecipe(Recipe):
    def __init__(self, engine, cleanup):
        super().__init__(engine, cleanup, downloads=lambda name: True)
        (self.blob,), (self.raw,) = (
            self.views[next(iter(rows))] for rows in (self.network.inputs, self.network.outputs)
        )
        self.capture(partial(self.upload, self.inputs))

    def __call__(self, frame):
        box = Letterbox.fit(frame.shape[:2], self.size_hw)
        if box.resized_hw != box.image_hw:
            frame = cv2.resize(frame, box.resized_hw[::-1], interpolation=cv2.INTER_LINEAR)
        bottom, right = self.size_hw[0] - len(frame) - box.top, self.size_hw[1] - frame.shape[1] - box.left
        padded = cv2.copyMakeBorder(frame, box.top, bottom, box.left, right, cv2.BORDER_CONSTANT, value=(PAD,) * 3)
        # Several times faster than cv2.dnn.blobFromImage.
        for plane, out in zip(cv2.split(padded)[::-1], self.blob, strict=True):
            np.multiply(plane, np.float32(1 / 255), out=out)
        self.run()
        best = self.raw[4:].max(axis=0)
        anchors = np.flatnonzero(best > CONF)
        rows, scores = self.raw[:, anchors].T, best[anchors]
        corner, size, classes = rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4], rows[:, 4:].argmax(axis=1)
        kept = list(cv2.dnn.NMSBoxesBatched(np.hstack([corner, size]), scores, classes, CONF, IOU))[:MAX_DET]
        return to_image(np.hstack([corner, corner + size])[kept], box), scores[kept], classes[kept]


class DeviceRecipe(Recipe):
    def __init__(self, engine, cleanup, settings):
        super().__init__(engine, cleanup, downloads=lambda name: name.startswith(("num_dets", "det_")))
        for name, row in settings.inputs.items():
            self.views[name][0] = row
        self.upload(self.inputs)
        self.pixels = self.allocate(max(3 * width * height for width, height in SIZES_WH))
        self.source, self.box = self.allocate(source_dtype(self.size_hw).itemsize), None
        self.upload(self.source)
        kernel = LetterboxKernel(self.size_hw, np.uint8, engine.description.preprocess, cleanup)
        self.capture(
            partial(kernel.enqueue, self.source.address, self.addresses["images"], 1, self.size_hw, self.stream)
        )

    def __call__(self, frame):
        if self.box is None or self.box.image_hw != frame.shape[:2]:
            self.box = Letterbox.fit(frame.shape[:2], self.size_hw)
            self.pinned = self.pixels.host[: frame.size].reshape(frame.shape)
            taps = sampling(self.box, every_row=True).taps
            self.source.host.view(source_dtype(self.size_hw))[0] = self.pixels.address, self.pinned.strides, 0, 0, taps
            self.upload(self.source)
        self.pinned[...] = frame
        self.upload(self.pixels, frame.size)
        self.run()
        count = self.views["num_dets"].item()
        xyxy, scores, classes = (self.views[f"det_{name}"][0, :count] for name in ("boxes", "scores", "classes"))
        return to_image(xyxy, self.box), scores.copy(), classes.copy()


def engine_seconds(engine, repeats):
    """The engine alone, replayed as a CUDA graph and timed by the device."""
    with ExitStack() as cleanup:
        recipe = Recipe(engine, cleanup, downloads=lambda name: False)
        enqueue = partial(recipe.network.enqueue, recipe.context, recipe.stream)
        recipe.upload(recipe.inputs)
        enqueue()
        recipe.stream.synchronize()
        graph = CudaGraph(enqueue, recipe.stream)
        cleanup.callback(graph.close)
        del enqueue  # TensorRT wants a context destroyed before its engine.
        return median(partial(device_seconds, graph.launch, recipe.stream), repeats)


def build_here(path):
    model = onnx.load(path)
    return build_engine(model, description_of(model, path), path.name, choose_toolchain(), BuilderOptions())


def unconverted(stock, description):
    """The stock network at the same precision, with its own float input and raw output."""
    model = load_model(stock)
    graph, (image,), output = model.graph, model.graph.input, model.graph.output[0]
    renamed = {image.name: "cast_image", output.name: "uncast_output"}
    for names in (names for node in graph.node for names in (node.input, node.output)):
        names[:] = [renamed.get(name, name) for name in names]
    cast = partial(onnx.helper.make_node, "Cast", to=onnx.TensorProto.FLOAT)
    graph.node.insert(0, cast([image.name], [renamed[image.name]]))
    graph.node.append(cast([renamed[output.name]], [output.name]))
    del graph.value_info[:]
    model = to_fp16(model) if description.precision == "fp16" else model
    describe(model, replace(description, classic=True))
    return model


@contextmanager
def contenders(stock, precision, build):
    """A `Detector`; each way as a function of a frame; and the engine that each runs."""
    with tempfile.TemporaryDirectory() as name, on_device(0), ExitStack() as cleanup:
        converted, raw, plan = (Path(name, file) for file in ("converted.onnx", "raw.onnx", "converted.engine"))
        description = trtyolo.convert(stock, converted, precision=precision)
        head = description.head
        if head.task != "detect" or head.anchors or head.nms_free or description.batch != (1, 1, 1):
            raise trtyolo.TrtyoloError(f"The recipes cannot decode {stock}. Give a YOLOv8-style detector at batch 1.")
        onnx.save(unconverted(stock, description), raw)
        engines = {OURS: build(converted), HOST: build(raw)}
        engines[DEVICE] = engines[OURS]
        engines[OURS].save(plan)
        detect = cleanup.enter_context(trtyolo.Detector(plan, "cuda:0"))
        recipes = {
            HOST: HostRecipe(engines[HOST], cleanup),
            DEVICE: DeviceRecipe(engines[DEVICE], cleanup, detect.settings()),
        }
        yield detect, {OURS: detect, **recipes}, engines


def require_same_boxes(ways, frame):
    """Each way's confident boxes must have a match in the other's; those near the threshold may differ in FP16."""
    ours = ways[OURS](frame)
    for name in HOST, DEVICE:
        xyxy, scores, classes = ways[name](frame)
        alike = (iou(ours.xyxy[:, None], xyxy) > IOU) & (ours.class_id[:, None] == classes)
        if not (alike.any(axis=1)[ours.confidence > 0.3].all() and alike.any(axis=0)[scores > 0.3].all()):
            raise trtyolo.TrtyoloError(f"Recipe {name} finds other boxes than trtyolo, so their times do not compare.")


def take_turns(calls, duration):
    """Each call's `Latency`. The order rotates, so that drift and cold caches fall on all alike."""
    durations, names = {name: [] for name in calls}, list(calls)
    for call in calls.values():
        call()
    for turn in turns(duration):
        for name in np.roll(names, turn).tolist():
            durations[name].append(seconds(calls[name]))
    return {name: Latency.of(taken) for name, taken in durations.items()}


def on_each(way, frames):
    supply = cycle(frames)
    return lambda: way(next(supply))


def ultralytics(weights, size_hw):
    try:
        import torch
        from ultralytics import YOLO
    except ImportError:
        raise trtyolo.TrtyoloError("--weights needs a current Ultralytics: pip install -U ultralytics") from None
    gpu = torch.cuda.is_available()
    options = {"device": 0, "quantize": 16} if gpu else {"device": "cpu"}
    predict = partial(YOLO(weights).predict, imgsz=size_hw, rect=False, verbose=False, **options)
    return f"Ultralytics, PyTorch {'FP16' if gpu else 'on the CPU'}", lambda frame: predict(frame)[0].boxes.data.cpu()


def as_cuda_tensors(frames):
    try:
        import torch
    except ImportError:
        return None
    return [torch.from_numpy(frame).cuda() for frame in frames] if torch.cuda.is_available() else None


def compare(stock, images=None, weights=None, precision="fp16", duration=5.0, build=build_here):
    """`build` makes an engine of an ONNX file."""
    pictures = sample_pictures(images)
    with contenders(stock, precision, build) as (detect, ways, engines):
        print(f"{stock} ({precision}, batch 1), run by {detect.executor.name} {detect.executor.version}")
        print(f"on {hardware(detect.device)}")
        repeats = max(round(20 * duration), 1)
        alone = {name: 1000 * engine_seconds(engines[name], repeats) for name in (OURS, HOST)}
        alone[DEVICE] = alone[f"{OURS}, from a torch CUDA tensor"] = alone[OURS]
        print(f"Engine alone: {alone[OURS]:.3f} ms converted, {alone[HOST]:.3f} ms stock")
        if weights:
            ways.update([ultralytics(weights, detect.description.size_hw)])
        for size in SIZES_WH:
            frames = [cv2.resize(picture, size) for picture in pictures]
            require_same_boxes(ways, frames[0])
            calls = {name: on_each(way, frames) for name, way in ways.items()}
            if tensors := as_cuda_tensors(frames):
                calls[f"{OURS}, from a torch CUDA tensor"] = on_each(detect, tensors)
            rows = [["{}x{}, ms".format(*size), "p50", "p99", "p50 less its engine", "runs"]]
            for name, took in take_turns(calls, duration).items():
                overhead = f"{took.p50_ms - alone[name]:.3f}" if name in alone else ""
                rows.append([name, f"{took.p50_ms:.3f}", f"{took.p99_ms:.3f}", overhead, str(took.runs)])
            print()
            print(as_text(rows))
            rate = throughput(detect, frames, duration)
            print(f"trtyolo pipelined: {rate:.1f} frames/s, {rate * alone[OURS] / 1000:.0%} of its engine's own")


def arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stock", type=Path)
    parser.add_argument("images", nargs="?", help="pictures or a video; by default the demo's scenes")
    parser.add_argument("--weights", help="the same model's .pt file, for Ultralytics")
    parser.add_argument("--precision", choices=["fp16", "fp32"], default="fp16")
    parser.add_argument("--seconds", dest="duration", type=float, default=5.0, help="for each frame size")
    return vars(parser.parse_args())


if __name__ == "__main__":
    try:
        compare(**arguments())
    except trtyolo.TrtyoloError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
