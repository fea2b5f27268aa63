"""Open a stock export and find out what it is."""

from dataclasses import dataclass
from importlib.metadata import version

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtyolo.core.letterbox import USUAL_SIZE
from trtyolo.core.types import Size
from trtyolo.errors import TrtyoloError
from trtyolo.families import family_of
from trtyolo.families.head_layout import HeadLayout
from trtyolo.families.read_head import read_head
from trtyolo.families.trace import Trace, trace_head
from trtyolo.model.description import Description
from trtyolo.model.head import Head
from trtyolo.model.onnx_file import class_names, describe, exported_size, metadata
from trtyolo.model.options import MAX_BATCH, MAX_SIDE, Batch, ExportOptions, GraphOptions
from trtyolo.model.thresholds import MAX_DET
from trtyolo.surgery.graph import Graph, Node, UnknownGraph, constant, to_model
from trtyolo.surgery.normalize import normalize
from trtyolo.surgery.rewrites import run_rewrites
from trtyolo.surgery.state import Surgery

_KEPT_METADATA = ("author", "license", "description")


@dataclass(frozen=True)
class Export:
    model: onnx.ModelProto
    """As the user gave it."""
    label: str
    graph: Graph
    """Normalized. Rewrites work on copies."""
    trace: Trace
    layout: HeadLayout
    class_names: tuple[str, ...]
    size_hw: Size
    evidence: dict[str, str]
    """How the family, task, size, strides and classes were determined."""

    @property
    def head(self) -> Head:
        return self.layout.head

    @property
    def batch(self) -> int:
        return int(self.graph.inputs[0].shape[0])

    def plan(self, options: GraphOptions) -> Description:
        """What converting with these options will give."""
        size_hw, max_det = options.size_hw or self.size_hw, int(options.max_det or MAX_DET)
        usual_k = max(max_det, MAX_DET) if self.head.nms_free else default_top_k(size_hw)
        return Description(
            head=self.head,
            class_names=self.class_names,
            size_hw=size_hw,
            batch=options.batch_range or Batch.fixed(self.batch),
            precision="fp32",
            nms=options.nms or "standard",
            top_k=int(min(options.top_k or usual_k, self.head.anchor_count(size_hw))),
            max_det=max_det,
            classic=bool(options.classic),
            baked=options.baked,
            preprocess=family_of(self.head).PREPROCESS,
        )

    def surgery(self, description: Description) -> Surgery:
        protos = None if self.trace.protos is None else self.trace.protos.name
        return Surgery(self.graph, description, family_of(self.head), self.layout.branches, protos, self.label)

    def convert(self, description: Description) -> onnx.ModelProto:
        """The converted model, in FP32."""
        model = to_model(run_rewrites(self.surgery(description)).graph)
        model.producer_name, model.producer_version = "trtyolo", version("trtyolo")
        # The weights' credit and licence travel with them. The rest would describe the stock outputs.
        onnx.helper.set_model_props(model, {k: v for k, v in metadata(self.model).items() if k in _KEPT_METADATA})
        describe(model, description)
        return model


def default_top_k(size_hw: Size) -> int:
    """1024 at 640x640, growing with the area to 3072."""
    return int(np.clip(round(size_hw[0] * size_hw[1] / 640**2), 1, 3)) * 1024


def read_export(model: onnx.ModelProto, label: str, options: ExportOptions) -> Export:
    graph = import_valid(model, label)
    refuse_unsupported(graph, label)
    if options.outputs:
        _keep_outputs(graph, list(options.outputs), label)
    size_hw, size_evidence = _input_size(graph, model)
    try:
        normalize(graph, size_hw, label)
        trace = trace_head(graph)
        layout = read_head(graph, trace, size_hw, options, label)
    except UnknownGraph as found:
        raise TrtyoloError(f"{label} has no YOLO head that trtyolo knows: {found}. {SUPPORTED}") from None
    names = class_names(metadata(model), layout.head.classes)
    evidence = _evidence(trace, layout, named=names is not None) | {"size": size_evidence}
    names = names or tuple(map(str, range(layout.head.classes)))
    return Export(model, label, graph, trace, layout, names, size_hw, evidence)


def _keep_outputs(graph: Graph, names: list[str], label: str) -> None:
    outputs = {tensor.name: tensor for tensor in graph.outputs}
    if unknown := [name for name in names if name not in outputs]:
        raise TrtyoloError(f"{label} has no output {unknown[0]!r}. Choose from: {', '.join(outputs)}")
    graph.outputs = [outputs[name] for name in dict.fromkeys(names)]
    graph.cleanup()


def _input_size(graph: Graph, model: onnx.ModelProto) -> tuple[Size, str]:
    height, width = graph.inputs[0].shape[2:]
    if all(isinstance(side, int) and side > 0 for side in (height, width)):
        return (height, width), "the input's shape"
    # A dynamic export is read at its own size, so that a size it cannot take is refused like any other.
    if size_hw := exported_size(metadata(model)):
        return size_hw, "metadata; the input is dynamic"
    return USUAL_SIZE, "the usual size; the input is dynamic and has no metadata, so --size decides"


def _evidence(trace: Trace, layout: HeadLayout, named: bool) -> dict[str, str]:
    head = layout.head
    ending = "no selection"
    if head.nms_free:
        ending = "TopK and no NMS"
    elif trace.operators & {"NonZero", "NonMaxSuppression", "EfficientNMS_TRT"}:
        ending = "an NMS, which conversion replaces"
    tasks = {
        "detect": "box and class channels only",
        "segment": "a prototype output, and as many coefficients",
        "pose": "a third branch that decodes to points",
        "obb": "a third branch of one channel that turns the box",
    }
    counted = "the channels that feed the scores" if layout.decoded else "the channels beside the boxes"
    return {
        "family": f"{family_of(head).evidence(layout)}; the export ends in {ending}",
        "task": tasks[head.task],
        "strides": "the grids of the last convolutions: " + ", ".join(f"{h}x{w}" for h, w in trace.levels),
        "classes": f"{counted}; " + ("names from metadata" if named else "metadata does not name them"),
    }


SUPPORTED = "trtyolo converts YOLOv5 to YOLO26 exports for detection, segmentation, pose and rotated boxes."
_RUNTIME_QUANTIZED = {"ConvInteger", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul", "MatMulInteger"}


def import_valid(model: onnx.ModelProto, label: str) -> Graph:
    """Checked node by node: ONNX's check of a whole model refuses working exports whose nodes are out of order."""
    context = onnx.checker.C.CheckerContext()
    try:
        context.ir_version = model.ir_version
        context.opset_imports = {opset.domain: opset.version for opset in model.opset_import}
        for node in model.graph.node:
            if not all(isinstance(name, str) for name in (node.name, *node.input, *node.output)):
                raise ValueError("a name in it is not text")
            # A subgraph cannot be checked apart from the graph around it.
            if onnx.defs.has(node.op_type) and not any(attribute.HasField("g") for attribute in node.attribute):
                onnx.checker.check_node(node, context)
        return gs.import_onnx(model).toposort()
    except Exception as error:  # A malformed graph can raise any type.
        reason = str(error).partition("\n")[0]
        raise TrtyoloError(f"{label} is not a valid ONNX model ({reason}). Export it again.") from None


def refuse_unsupported(graph: Graph, label: str) -> None:
    operators = {node.op for node in graph.nodes}
    found = sorted(operators & _RUNTIME_QUANTIZED)
    if found or any(map(_is_asymmetric, graph.nodes)):
        raise TrtyoloError(
            f"{label} is already quantized for ONNX Runtime ({', '.join(found) or 'Q/DQ with zero points'}), "
            "which TensorRT cannot build. Start from the float export."
        )
    if "GridSample" in operators:
        raise TrtyoloError(f"{label} has a transformer decoder, as RT-DETR does, and no YOLO head. {SUPPORTED}")
    flat = all(tensor.shape and len(tensor.shape) == 2 for tensor in graph.outputs)
    if graph.outputs and flat and not operators & {"NonMaxSuppression", "TopK"}:
        raise TrtyoloError(f"{label} gives one row of scores an image: it is a classifier. {SUPPORTED}")
    shapes = [tensor.shape for tensor in graph.inputs]
    if len(shapes) != 1 or not shapes[0] or len(shapes[0]) != 4 or shapes[0][1] != 3:
        raise TrtyoloError(f"{label} takes {shapes}, not one [batch, 3, height, width] image. {SUPPORTED}")
    limits = zip(shapes[0], (MAX_BATCH, 3, MAX_SIDE, MAX_SIDE), strict=True)
    if any(isinstance(size, int) and size > limit for size, limit in limits):
        raise TrtyoloError(
            f"{label} takes {shapes[0]}. Export it with a batch up to {MAX_BATCH} and sides up to {MAX_SIDE}."
        )
    if graph.opset < 11:
        raise TrtyoloError(f"{label} uses ONNX opset {graph.opset}. Export it again with opset 12 to 20.")


def _is_asymmetric(node: Node) -> bool:
    if node.op != "QuantizeLinear":
        return False
    zero = constant(node.inputs[2]) if len(node.inputs) > 2 else None
    return zero is not None and (zero.dtype.kind == "u" or bool(zero.any()))
