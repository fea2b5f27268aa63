"""Open a stock export and find out what it is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from math import ceil, prod

import onnx
import onnx_graphsurgeon as gs

from trtyolo.core.letterbox import USUAL_SIZE, refuse_crop
from trtyolo.core.types import Array, Size
from trtyolo.errors import TrtyoloError, UnsettledInputError
from trtyolo.families import classifier, family_of, rtdetr
from trtyolo.families.head_layout import HeadLayout, Values
from trtyolo.families.read_head import class_origins, read_head
from trtyolo.families.read_input import ImageInput, custom_of, read_input
from trtyolo.families.trace import Trace, trace_head
from trtyolo.model.canvas import canvases_for, enclosing
from trtyolo.model.description import Description
from trtyolo.model.head import Head, Queries
from trtyolo.model.onnx_file import class_names, cpu_session, describe, exported_size, holds_classifier, metadata
from trtyolo.model.options import MAX_BATCH, MAX_SIDE, MAX_TOP_K, Batch, ExportOptions, GraphOptions
from trtyolo.model.preprocess import Preprocess
from trtyolo.model.thresholds import MAX_DET
from trtyolo.surgery.graph import Graph, Node, UnknownGraph, constant, has_deformable_attention, subgraph, to_model
from trtyolo.surgery.normalize import normalize
from trtyolo.surgery.rewrites import run_rewrites
from trtyolo.surgery.state import Surgery

_CANDIDATES_AN_OBJECT = 10
CPU_TOP_K = 128
"""On a CPU the K x K matrix is the cost, and finishing a crowded image on the host is cheap."""
_KEPT_METADATA = ("author", "license", "description")


@dataclass(frozen=True)
class Export:
    model: onnx.ModelProto
    """As the user gave it."""
    label: str
    entry: ImageInput
    trace: Trace
    """Its graph is normalized. Rewrites work on copies."""
    layout: HeadLayout
    preprocess: Preprocess
    class_names: tuple[str, ...]
    size_hw: Size
    evidence: dict[str, str]
    """How the family, task, input, size, strides and classes were determined."""

    @property
    def head(self) -> Head:
        return self.layout.head

    @property
    def batch(self) -> int:
        """Its own or, if that is dynamic, the one that it was read at."""
        return int(self.trace.graph.inputs[0].shape[0])

    @property
    def has_queries(self) -> bool:
        return isinstance(self.head.boxes, Queries)

    @property
    def protos(self) -> str | None:
        return None if self.trace.protos is None else str(self.trace.protos.name)

    def untouched(self, names: Sequence[str]) -> onnx.ModelProto:
        """The user's own nodes, from the export's input to these tensors."""
        return to_model(subgraph(gs.import_onnx(self.model), list(dict.fromkeys(names))))

    def plan(self, options: GraphOptions, for_cpu: bool = False) -> Description:
        """What converting with these options will give. Any source in `fit` has been measured.

        `for_cpu` says that the model is only to be run on a CPU, which other defaults suit.
        """
        size_hw, head = options.size_hw or self.size_hw, self.head
        if self.has_queries and options.fits:
            raise TrtyoloError(rtdetr.NO_FIT)
        canvases = canvases_for(options.fits, max(size_hw), head.step, self.preprocess) if options.fits else ()
        unfitted = largest = size_hw
        if canvases:
            unfitted, size_hw, largest = (max(size_hw), max(size_hw)), enclosing(canvases), canvases[-1]
        max_det = int(
            options.max_det or (rtdetr.max_det(self.trace) if self.has_queries else default_max_det(unfitted))
        )
        usual_k = max(max_det, MAX_DET) if head.nms_free else default_top_k(unfitted, prod(largest) / prod(unfitted))
        if options.baked and not head.nms_free:  # Such an engine is for a host that cannot finish a flagged image.
            usual_k = min(max(usual_k, ceil(max_det * _CANDIDATES_AN_OBJECT / 128) * 128), MAX_TOP_K)
        batch = self.batch
        if for_cpu and not self.has_queries:
            usual_k, batch = CPU_TOP_K, 1
        description = Description(
            head=head,
            class_names=self.class_names,
            size_hw=size_hw,
            batch=options.batch_range or Batch.fixed(batch),
            precision="fp32",
            nms=options.nms or "standard",
            top_k=int(min(options.top_k or usual_k, head.anchor_count(largest))),
            max_det=max_det,
            classic=bool(options.classic),
            baked=options.baked and options.baked.updated(max_det=max_det),
            preprocess=self.preprocess,
            canvases=canvases,
        )
        if description.is_classifier:
            return classifier.plan(description, options, self.trace, self.layout, self.label)
        return description

    def surgery(self, description: Description) -> Surgery:
        layout, family = self.layout, family_of(self.head)
        job = Surgery(self.trace.graph, description, family, layout.ends, layout.join, self.protos, self.label)
        if self.has_queries and not (self.entry.batch or description.batch.is_fixed):
            job.smaller = gs.import_onnx(self.model)
            job.smaller.inputs[0].shape[0] = self.batch - 1
            normalize(job.smaller, self.size_hw, self.label)
        return job

    def convert(self, description: Description) -> onnx.ModelProto:
        """The converted model, in FP32."""
        model = to_model(run_rewrites(self.surgery(description)).graph)
        model.producer_name, model.producer_version = "trtyolo", version("trtyolo")
        # The weights' credit and licence travel with them. The rest would describe the stock outputs.
        onnx.helper.set_model_props(model, {k: v for k, v in metadata(self.model).items() if k in _KEPT_METADATA})
        describe(model, description)
        return model


def default_top_k(size_hw: Size, share: float) -> int:
    """1024 at 640x640, growing with the area to 3072. A canvas that is a share of that area gets that share of it."""
    return min(max(ceil(_usual_areas(size_hw) * share * 8), 4) * 128, 3072)


def default_max_det(size_hw: Size) -> int:
    """300 at 640x640, growing with the area to 3000."""
    return min(_usual_areas(size_hw), 10) * MAX_DET


def _usual_areas(size_hw: Size) -> int:
    return max(round(prod(size_hw) / prod(USUAL_SIZE)), 1)


def read_export(
    model: onnx.ModelProto, label: str, options: ExportOptions, size_hw: Size | None = None, batch: int = 1
) -> Export:
    """An export with a dynamic size is read at `size_hw`, if that is given, and one with a dynamic batch at `batch`."""
    graph, facts = import_valid(model, label), metadata(model)
    entry = refuse_unsupported(model, graph, label)
    if options.outputs:
        _keep_outputs(graph, list(options.outputs), label)
    graph.inputs[0].shape[0] = entry.batch or batch
    classifies, is_detr = holds_classifier(model, label, options.outputs), rtdetr.is_detr(graph)
    size_hw, size_evidence = _input_size(entry, facts, size_hw, classifier.SIZE if classifies else USUAL_SIZE)
    paddle = "paddle" in f"{model.producer_name} {model.graph.name}".lower()

    @cache
    def network() -> Callable[[Array], Values]:
        """Only a head that hides its anchors or its need of NMS is run whole, and those all have the usual custom."""
        preprocess, _ = read_input(graph, entry, (Preprocess(), "most"), options, label)
        names = [tensor.name for tensor in trace.sources]
        session, image_input = cpu_session(to_model(subgraph(graph, names)), label), graph.inputs[0]
        return lambda image: dict(
            zip(
                names,
                session.run(
                    names, {image_input.name: preprocess.normalize(image[None]).repeat(image_input.shape[0], 0)}
                ),
                strict=True,
            )
        )

    layout: HeadLayout
    custom: tuple[Preprocess, str] | None
    try:
        normalize(graph, size_hw, label)
        trace = trace_head(graph)
        if classifies:
            layout, custom = classifier.read(trace, options, label), classifier.custom(facts, options, label)
        elif has_deformable_attention(graph):
            layout, custom = rtdetr.read(trace, options, label), rtdetr.CUSTOM
        else:
            layout = read_head(trace, facts, options, lambda image: network()(image), label, is_half(model))
            custom = custom_of(layout, trace, facts)
        if paddle and options.input_range is None:
            raise UnsettledInputError(
                f"{label} comes from PaddlePaddle, some of whose detectors take a mean and a deviation that the file "
                "does not hold. Give --input-range, with any --mean, --std and --resize of its own project's."
            )
        preprocess, input_evidence = read_input(graph, entry, custom, options, label)
    except UnknownGraph as found:
        if classifies:
            raise TrtyoloError(f"{label} gives one row an image, as a classifier does, but {found}.") from None
        if is_detr:
            raise rtdetr.other_detr(
                label, f"it ends in {[one.shape for one in graph.outputs]} in its own way"
            ) from None
        raise TrtyoloError(f"{label} has no YOLO head that trtyolo knows: {found}. {SUPPORTED}") from None
    if not classifies:
        refuse_crop(preprocess.resize)
    if preprocess.resize == "stretch" and layout.head.task == "obb":
        raise TrtyoloError("A rotated box is no rectangle once it is stretched back. Choose another --resize.")
    names, name_evidence = _class_names(facts, layout, trace, label)
    evidence = _evidence(layout, name_evidence) | {"size": size_evidence, "input": input_evidence}
    return Export(model, label, entry, trace, layout, preprocess, names, size_hw, evidence)


def is_half(model: onnx.ModelProto) -> bool:
    graph = model.graph
    types = [tensor.data_type for tensor in graph.initializer] + [one.type.tensor_type.elem_type for one in graph.input]
    return onnx.TensorProto.FLOAT16 in types


def _class_names(facts: Mapping[str, str], layout: HeadLayout, trace: Trace, label: str) -> tuple[tuple[str, ...], str]:
    """Metadata may have been written before a step picked or reordered the classes."""
    names, count = class_names(facts) or (), layout.head.classes
    if layout.levels and (origins := class_origins(layout, trace, len(names), label)):
        return tuple(names[origin] for origin in origins), "names from metadata, as the export picks them"
    if len(names) == count:
        return names, "names from metadata"
    return tuple(map(str, range(count))), "metadata does not name them"


def _keep_outputs(graph: Graph, names: list[str], label: str) -> None:
    outputs = {tensor.name: tensor for tensor in graph.outputs}
    if unknown := [name for name in names if name not in outputs]:
        raise TrtyoloError(f"{label} has no output {unknown[0]!r}. Choose from: {', '.join(outputs)}")
    graph.outputs = [outputs[name] for name in dict.fromkeys(names)]
    graph.cleanup()


def _input_size(entry: ImageInput, facts: Mapping[str, str], wanted: Size | None, usual: Size) -> tuple[Size, str]:
    if entry.fixed_hw:
        return entry.fixed_hw, "the input's shape"
    if size_hw := wanted or exported_size(facts):
        return size_hw, "metadata; the input is dynamic"
    return usual, "the usual size; the input is dynamic and has no metadata, so --size decides"


def _evidence(layout: HeadLayout, names: str) -> dict[str, str]:
    tasks = {
        "detect": "box and class channels only",
        "segment": "a prototype output, and as many coefficients",
        "pose": "further channels that are points",
        "obb": "a third branch of one channel that turns the box",
        "classify": "one row of scores an image",
    }
    counted = "the channels that feed the scores" if layout.table else "the channels beside the boxes"
    if not layout.levels:
        return {"family": layout.evidence, "task": tasks[layout.head.task], "classes": f"the logits; {names}"}
    return {
        "family": layout.evidence,
        "task": tasks[layout.head.task],
        "strides": "the grids of the last convolutions",
        "classes": f"{counted}; {names}",
    }


SUPPORTED = "trtyolo converts YOLO exports for boxes, masks, poses, rotated boxes and classification, and RT-DETR."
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


def refuse_unsupported(model: onnx.ModelProto, graph: Graph, label: str) -> ImageInput:
    operators = {node.op for node in graph.nodes}
    found = sorted(operators & _RUNTIME_QUANTIZED)
    if found or any(map(_is_asymmetric, graph.nodes)):
        raise TrtyoloError(
            f"{label} is already quantized for ONNX Runtime ({', '.join(found) or 'Q/DQ with zero points'}), "
            "which TensorRT cannot build. Start from the float export."
        )
    if len(graph.inputs) > 1 and rtdetr.is_detr(graph):
        raise rtdetr.other_detr(label, f"it takes more than an image ({', '.join(one.name for one in graph.inputs)})")
    entry = ImageInput.of(model, label)
    if entry.batch > MAX_BATCH or max(entry.size_hw) > MAX_SIDE:
        raise TrtyoloError(
            f"{label} takes {graph.inputs[0].shape}. Export it with a batch up to {MAX_BATCH} "
            f"and sides up to {MAX_SIDE}."
        )
    if graph.opset < 11:
        raise TrtyoloError(f"{label} uses ONNX opset {graph.opset}. Export it again with opset 12 to 20.")
    return entry


def _is_asymmetric(node: Node) -> bool:
    if node.op != "QuantizeLinear":
        return False
    zero = constant(node.inputs[2]) if len(node.inputs) > 2 else None
    return zero is not None and (zero.dtype.kind == "u" or bool(zero.any()))
