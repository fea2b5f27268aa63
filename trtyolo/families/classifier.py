"""A classifier: the network is pooled into one logit a class.

    probability = softmax(logits)

Ultralytics' exports end in that softmax, and take the middle of a picture in RGB from 0 to 1. Most others take a mean
and a deviation that their files do not hold.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from trtyolo.core.types import Array
from trtyolo.errors import TrtyoloError, UnsettledInputError
from trtyolo.families.head_layout import HeadLayout, RowLayout
from trtyolo.families.trace import Trace
from trtyolo.model.description import Description
from trtyolo.model.head import Head, WholeImage
from trtyolo.model.options import Batch, ExportOptions, GraphOptions, flag_of
from trtyolo.model.preprocess import Preprocess
from trtyolo.model.thresholds import MAX_DET
from trtyolo.surgery.graph import UnknownGraph, is_static, producer, subgraph, variable_inputs
from trtyolo.surgery.resize import takes_any_batch

TITLE = "a classifier"
SIZE = (224, 224)
"""Where nothing says otherwise."""
_TOP_K = 5
_BATCH = Batch(1, 16, 32)
"""Crops come many at a time, and one alone leaves a GPU idle."""
_DETECTOR_OPTIONS = ("anchors", "family", "keypoint_shape", "fit", "nms", "max_det", "conf", "iou")

_SOFTENING = 2
"""A softmax is flat where it is sure, but such an answer must not go unprotected."""


def read(trace: Trace, options: ExportOptions, label: str) -> RowLayout:
    _refuse_detector_options(options, label)
    if len(outputs := trace.graph.outputs) > 1:
        raise UnknownGraph(f"it has the outputs {', '.join(one.name for one in outputs)}. Choose one with --outputs")
    logits, ending = outputs[0], "its logits"
    while (node := producer(logits)) and node.op in {"Cast", "Identity"}:
        logits = node.inputs[0]
    if node and node.op == "Softmax" and node.attrs.get("axis", 1) in (1, -1):
        logits, ending = node.inputs[0], "a softmax"
    elif not (node and (node.op in {"Gemm", "MatMul"} or (node.op == "Add" and len(variable_inputs(node)) == 1))):
        raise UnknownGraph(f"it ends in {node.op if node else 'its input'}, and not in a softmax or a linear layer")
    if not is_static(logits) or logits.shape[:-1] != trace.graph.inputs[0].shape[:1]:
        raise UnknownGraph(f"its logits have shape {logits.shape}, which is not a row an image")
    head = Head(logits.shape[1], (), WholeImage(), selection="top_anchors")
    evidence = f"one row of scores an image; the export ends with {ending}"
    return RowLayout(head, [], evidence=evidence, tensors={"raw_scores": logits.name}, decode=_decode)


def custom(metadata: Mapping[str, str], options: ExportOptions, label: str) -> tuple[Preprocess, str]:
    """Other projects write Ultralytics' keys too, and feed their classifiers in another way."""
    own = metadata.get("author") == "Ultralytics" and metadata.get("task") == "classify"
    if not (own or (options.input_range and options.channels)):
        raise UnsettledInputError(
            f"{label} is a classifier, and its metadata does not say that it is Ultralytics'. Others take a mean and "
            "a deviation that the file does not hold. Give --channels and --input-range, with any --mean and --std. "
            "For Ultralytics': --channels rgb --input-range 1"
        )
    return Preprocess(resize="crop"), "Ultralytics"


def plan(usual: Description, options: GraphOptions, trace: Trace, layout: HeadLayout, label: str) -> Description:
    """A detector's plan, with a classifier's own defaults."""
    _refuse_detector_options(options, label)
    batch = options.batch_range or Batch.fixed(trace.graph.inputs[0].shape[0])
    if options.batch is None and batch.largest == 1 and takes_any_batch(subgraph(trace.graph, layout.ends)):
        batch = _BATCH
    top_k = int(min(options.top_k or _TOP_K, usual.head.classes))
    return replace(usual, top_k=top_k, max_det=MAX_DET, baked=None, batch=batch)


def _refuse_detector_options(options: ExportOptions, label: str) -> None:
    if given := [name for name in _DETECTOR_OPTIONS if name in options.given()]:
        raise TrtyoloError(f"{label} is a classifier, which has no boxes. Leave out {', '.join(map(flag_of, given))}.")


def seeds(logits: Array, random: np.random.Generator) -> Array:
    """For INT8: random gradients under which an error costs the variance that it adds to the likely classes' logits."""
    shares = _softmax(logits / _SOFTENING)
    noise = random.standard_normal(logits.shape) * np.sqrt(shares)
    return noise - shares * noise.sum()


def _softmax(logits: Array) -> Array:
    weights = np.exp(np.maximum(logits - logits.max(), -40))
    return weights / weights.sum()


def _decode(raw: dict[str, Array]) -> dict[str, Array]:
    return {"raw_scores": _softmax(raw["raw_scores"])}
