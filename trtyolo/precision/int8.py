"""Quantize a converted FP32 model: measure, choose, round, write Q/DQ, and check that it still detects."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from trtyolo.core.reporting import Progress
from trtyolo.core.types import Array, Size
from trtyolo.errors import TrtyoloError
from trtyolo.golden.boxes import Candidates, Predictions, iou
from trtyolo.golden.logits import decode_raw_head
from trtyolo.golden.nms import select
from trtyolo.media.datasets import gather_images
from trtyolo.media.images import Picture, load_image
from trtyolo.model.description import Description, Quantization
from trtyolo.model.options import Int8Options
from trtyolo.model.thresholds import CONF, Thresholds
from trtyolo.precision import cache
from trtyolo.precision.fp16 import to_fp16
from trtyolo.precision.layers import Layer, find_layers, named, quantizable, share_of_macs, sites_of
from trtyolo.precision.network import Values, runner
from trtyolo.precision.qdq import Calibration, insert_qdq
from trtyolo.precision.rounding import round_weights
from trtyolo.precision.sensitivity import SCALES, best_scales, choose_int8, measure_sensitivity
from trtyolo.surgery.graph import Graph, Tensor, producer
from trtyolo.surgery.network import cut_network

_FEWEST = 40
"""Half the images set the ranges and half the weights, unless that would leave fewer than this for each."""
_CHECKED_IMAGES = 16
_MOST_LOST = 0.25
"""This check only catches a broken model. The fine verdict is `verify`'s."""


@dataclass(frozen=True)
class _Calibrator:
    description: Description
    progress: Progress

    def images(self, pictures: Sequence[Picture], phase: str) -> Iterator[Array]:
        """Each as the graph's input, in a batch of one. Only one is in memory at a time."""
        for done, picture in enumerate(pictures):
            self.progress(phase, done, len(pictures))
            yield self.description.images_input([load_image(picture)])
        self.progress(phase, len(pictures), len(pictures))

    def calibrate(
        self, graph: Graph, layers: list[Layer], kept: list[Layer], pictures: Sequence[Picture]
    ) -> Calibration:
        half = max((len(pictures) + 1) // 2, _FEWEST)
        sites = [site for layer in quantizable(layers) for site in layer.sites]
        costs = measure_sensitivity(
            graph, self.description.head, sites, self.images(pictures[:half], "Measuring layers")
        )
        int8 = [layer for layer in choose_int8(graph, layers, costs) if layer not in kept]
        scales = {site: float(SCALES[index]) for site, index in best_scales(costs, sites_of(graph, int8)).items()}
        return Calibration(
            scales, round_weights(graph, int8, scales, self.images(pictures[-half:], "Rounding weights"))
        )

    def find_objects(self, graph: Graph, pictures: Sequence[Picture]) -> list[tuple[Picture, Candidates]]:
        """Some pictures in which the float network finds something, and what it finds."""
        run, found, phase = runner(graph), [], "Looking for objects"
        for picture, image in zip(pictures, self.images(pictures, phase), strict=True):
            boxes = select(self._decode(run(image), self._conf), self.description.head, Thresholds(self._conf))
            boxes = boxes.take(
                (boxes.xyxy[:, 2:] - boxes.xyxy[:, :2]).min(axis=1) > 0
            )  # An empty box overlaps nothing.
            if len(boxes.score):
                found.append((picture, boxes))
            if len(found) == _CHECKED_IMAGES:
                self.progress(phase, len(pictures), len(pictures))
                break
        if not found and self.description.is_classifier:
            raise TrtyoloError(
                f"The float model gives no class more than {self._conf} in any calibration image ({len(pictures)} "
                "given), so they cannot show what INT8 must preserve. Calibrate on images like those that it will see."
            )
        if not found:
            raise TrtyoloError(
                f"The float model finds nothing in any calibration image ({len(pictures)} given), so they cannot show "
                "what INT8 must preserve. Calibrate on images like those that the model will see, with its "
                "objects in them."
            )
        return found

    def check_objects(self, graph: Graph, found: list[tuple[Picture, Candidates]]) -> None:
        """A detection survives if any anchor in its place gives its class half the threshold's score."""
        run, count, lost = runner(graph), 0, 0
        images = self.images([picture for picture, _ in found], "Checking detections")
        for (_, boxes), image in zip(found, images, strict=True):
            left = self._decode(run(image), self._conf / 2)
            same = (iou(boxes.xyxy[:, None], left.xyxy) > 0.5) & (left.scores.T[boxes.class_id] > self._conf / 2)
            count, lost = count + len(same), lost + int((~same.any(axis=1)).sum())
        if lost > _MOST_LOST * count:
            what = "answers" if self.description.is_classifier else "detections"
            raise TrtyoloError(
                f"In INT8 the model loses {lost} of its {count} {what} on the calibration images, so nothing was "
                "written. Calibrate on more images, leave more layers out with --keep-float, or use --precision fp16."
            )

    @property
    def _conf(self) -> float:
        return min(CONF, (self.description.baked or Thresholds()).conf)

    def _decode(self, outputs: Values, conf: float) -> Predictions:
        image = {name: rows[0] for name, rows in outputs.items()}
        return decode_raw_head(image, self.description.head, self.description.size_hw, conf)


def to_int8(
    model: onnx.ModelProto, description: Description, options: Int8Options, progress: Progress
) -> tuple[onnx.ModelProto, int]:
    """The model with Q/DQ, still in FP32, and how many images calibrated it.

    One calibration serves every canvas: it is made on the size that encloses them.
    """
    pictures, size_hw = gather_images(options.calibrate, "train"), description.size_hw
    graph, calibrator = cut_network(model, size_hw), _Calibrator(description.at(size_hw), progress)
    layers = find_layers(graph)
    patterns = options.keep_float if options.keep_float is not None else ()
    kept = named(layers, list(map(str, patterns if isinstance(patterns, list | tuple | set) else [patterns])))
    if set(kept).issuperset(quantizable(layers)):
        raise TrtyoloError("keep-float leaves no convolution for INT8. Narrow the pattern, or use --precision fp16.")
    entry = cache.entry_for(graph, description.head, kept, calibrator.images(pictures, "Reading images"))
    if calibration := cache.load(entry):
        return insert_qdq(model, calibration), len(pictures)

    # Neighbours in a folder are often frames of one clip.
    pictures = [pictures[index] for index in np.random.default_rng(0).permutation(len(pictures))]
    found = calibrator.find_objects(graph, pictures)
    calibration = calibrator.calibrate(graph, layers, kept, pictures)
    quantized = insert_qdq(model, calibration)
    calibrator.check_objects(cut_network(to_fp16(quantized), size_hw), found)
    cache.save(entry, calibration)
    return quantized, len(pictures)


def has_qdq(model: onnx.ModelProto) -> bool:
    return any(node.op_type == "DequantizeLinear" for node in model.graph.node)


def read_quantization(model: onnx.ModelProto, size_hw: Size, images: int | None) -> Quantization:
    """What a converted model's Q/DQ, whoever wrote it, puts in INT8."""
    layers = find_layers(cut_network(model, size_hw))
    int8 = [layer for layer in layers if all(map(_is_dequantized, layer.node.inputs[:2]))]
    return Quantization(share_of_macs(int8, layers), tuple(one.name for one in layers if one not in int8), images)


def _is_dequantized(tensor: Tensor) -> bool:
    return (node := producer(tensor)) is not None and node.op == "DequantizeLinear"
