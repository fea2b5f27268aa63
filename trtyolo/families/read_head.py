"""Read an export's head: by a family's formula where that is shown to be the export's own, or else as it decodes."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from trtyolo.core.types import Array, Size
from trtyolo.errors import TrtyoloError
from trtyolo.families import FAMILIES, family_of
from trtyolo.families.ending import read_selection
from trtyolo.families.head_layout import Branch, Branches, HeadLayout, Values
from trtyolo.families.raw_outputs import read_raw_outputs
from trtyolo.families.read_input import stem_of
from trtyolo.families.table import StockDecoding, read_table
from trtyolo.families.trace import Trace, is_channelwise
from trtyolo.media.generated import probe_images
from trtyolo.model.description import Description
from trtyolo.model.head import Decoded, Head
from trtyolo.model.onnx_file import class_names, cpu_session
from trtyolo.model.options import Batch, ExportOptions
from trtyolo.model.thresholds import Thresholds
from trtyolo.surgery.fold_dfl import decode_extras, fold_dfl
from trtyolo.surgery.graph import (
    OPSET,
    TRANSPARENT,
    Tensor,
    UnknownGraph,
    producer,
    subgraph,
    to_model,
    variable_inputs,
)
from trtyolo.surgery.rewrites import run_rewrites
from trtyolo.surgery.select import columns, flatten_head
from trtyolo.surgery.state import Surgery

_SMOOTH = (
    TRANSPARENT
    | {"Add", "Sub", "Mul", "Div", "Neg", "Pow", "Exp", "Sigmoid", "Softmax", "Sin", "Cos"}
    | {"Conv", "MatMul", "Einsum", "ReduceSum", "BatchNormalization", "Concat", "Split", "Slice", "Gather"}
    | {"ScatterND", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"}
)
"""A formula made of these that agrees with ours on random logits agrees on all. One with a threshold need not."""


def read_head(
    trace: Trace,
    metadata: Mapping[str, str],
    options: ExportOptions,
    respond: Callable[[Array], Values],
    label: str,
    rounded: bool,
) -> HeadLayout:
    """`respond` gives the logits for an image. `rounded` says that the export's constants were stored in FP16."""
    if not trace.levels:
        raise UnknownGraph(f"its outputs {[tensor.shape for tensor in trace.outputs]} do not come from grids of logits")
    decoding = read_table(trace, len(class_names(metadata) or ()) or None, label)
    if decoding is None:
        return _undecoded(trace, metadata, options, respond, label)
    if options.anchors is not None or options.family:
        raise TrtyoloError(
            "This export decodes its own boxes, so it takes no anchors. Leave out --anchors and --family."
        )

    table, size_hw = decoding.table, trace.size_hw
    levels = _in_the_tables_order(trace, decoding)
    found = Branches(
        trace,
        [[Branch(t.name, t.shape[1]) for t in level] for level in levels],
        trace.strides(levels),
        metadata,
        decoding,
    )
    kept = Head(len(table.classes), found.strides, Decoded(table.rows), table.kind)
    layout = HeadLayout(kept, found.levels, table, "steps that equal no known formula, and so are kept")
    with suppress(UnknownGraph):
        smooth = all(trace.lineage[name].operators <= _SMOOTH for name in table.tensors)
        if smooth and _is_the_exports_formula(known := _recognise(found, options), decoding, size_hw, rounded):
            layout = replace(known, table=table)

    def predict() -> dict[str, Array]:
        return decoding({name: values[0] for name, values in respond(probe_images(size_hw)[0]).items()})

    selection, ending = read_selection(trace, table, metadata, predict, label)
    return replace(
        layout,
        head=replace(layout.head, selection=selection),
        evidence=f"{layout.evidence}; the export ends with {ending}",
    )


def _undecoded(
    trace: Trace, metadata: Mapping[str, str], options: ExportOptions, respond: Callable[[Array], Values], label: str
) -> HeadLayout:
    levels, sigmoid = read_raw_outputs(trace, label)
    if len(levels) < 2 or not all(levels):
        raise UnknownGraph(
            f"its outputs {[t.shape for t in trace.outputs]} do not come from convolutions at two or more strides"
        )
    if any(node.op == "Resize" for node in stem_of(trace.graph).nodes):
        raise UnknownGraph("it resizes its input, and does not show in which pixels its logits count")
    found = Branches(trace, levels, trace.strides(trace.levels), metadata, sigmoid=sigmoid, respond=respond)
    layout = _recognise(found, options)
    return replace(layout, evidence=f"{layout.evidence}; the export stops at its logits")


def _recognise(found: Branches, options: ExportOptions) -> HeadLayout:
    widths = [[branch.width for branch in level] for level in found.levels]
    if any(level != widths[0] for level in widths):
        raise UnknownGraph(f"its last convolutions differ from stride to stride, with {widths} channels")
    for family in FAMILIES:
        if layout := family.recognise(found, options):
            return layout
    raise UnknownGraph(f"its head has branches of {found.widths} channels, whose meaning it does not show")


def _in_the_tables_order(trace: Trace, decoding: StockDecoding) -> list[list[Tensor]]:
    """Strides by their first row, and each one's branches by what they feed: boxes, objectness, classes, extras."""
    table, first_row, role = decoding.table, {}, {}
    roles = [table.extras, table.classes, [table.objectness]]
    for name, noise in decoding.decoder.noise(1).items():
        changed = decoding.changed_by({name: noise})
        columns = set(np.flatnonzero(changed.any(axis=1)).tolist())
        if not columns:
            continue
        fed = [not columns.isdisjoint(part) for part in roles]
        # Objectness that has been multiplied in feeds the classes too, and is the narrower branch.
        first_row[name], role[name] = changed.any(axis=0).argmax(), (*fed, len(noise))
    levels = [sorted((t for t in level if t.name in role), key=lambda t: role[t.name]) for level in trace.levels]
    return sorted(filter(None, levels), key=lambda level: first_row[level[0].name])


def _is_the_exports_formula(layout: HeadLayout, decoding: StockDecoding, size_hw: Size, rounded: bool) -> bool:
    """Compares every anchor and class on random logits, which reach what no one image does."""
    head, logits = layout.head, decoding.decoder.noise(2)
    if (head.anchor_count(size_hw), head.classes, head.task) != (
        decoding.table.rows,
        len(decoding.table.classes),
        decoding.table.kind.task,
    ):
        return False
    if not head.anchors and head.task != "detect" and layout.levels[0][-1].width != len(decoding.table.extras):
        return False
    anchor, xyxy, score, classes, *extras = (found[0] for found in _decode_all(layout, logits, size_hw))
    ours = {"raw_boxes": xyxy.T, "raw_scores": classes.T * (score / classes.max(axis=1))}
    if extras:
        ours["raw_extras"] = extras[0].reshape(len(anchor), -1).T
    theirs = {name: values[:, anchor] for name, values in decoding(logits).items()}
    # An FP16 export has rounded its constants. Even so, a wrong formula is far further off.
    pixels, relative = (0.5, 1e-3) if rounded else (0.01, 2e-5)
    margins = {"raw_boxes": pixels, "raw_scores": 1e-5, "raw_extras": pixels if head.task == "pose" else 2e-3}
    return all(
        name in ours
        and ours[name].shape == wanted.shape
        and np.allclose(
            ours[name], wanted, relative, margins[name] + relative * (name == "raw_boxes") * np.abs(wanted).max(axis=0)
        )
        for name, wanted in theirs.items()
    )


def _decode_all(layout: HeadLayout, logits: dict[str, Array], size_hw: Size) -> list[Array]:
    """The graph's own decoding, as it will be written."""
    graph = gs.Graph(inputs=[gs.Variable(name, x.dtype, (1, *x.shape)) for name, x in logits.items()], opset=OPSET)
    head, one_class_each = layout.head, Thresholds(conf=0.0, agnostic=True)
    count = head.anchor_count(size_hw)
    wanted = Description(head, (), size_hw, Batch.fixed(1), "fp32", "standard", count, count, False, one_class_each)
    job = run_rewrites(Surgery(graph, wanted, family_of(head), layout.ends, layout.join), flatten_head, fold_dfl)
    found = job.candidates
    classes = job.decoding.class_scores(job.ops, columns(job.logits.scores, found.anchor))
    values = [found.anchor, found.xyxy, found.score, classes, found.angle or decode_extras(job, found.anchor)]
    graph.outputs = [value.tensor for value in values if value]
    return cpu_session(to_model(graph), optimize=False, threads=1).run(
        None, {name: x[None] for name, x in logits.items()}
    )


def class_origins(layout: HeadLayout, trace: Trace, named: int, label: str) -> list[int] | None:
    """Where the export picks or reorders `named` classes of its network's: which of them each of its own is."""
    head, level = layout.head, layout.levels[0]
    picking = any(node.op in {"Gather", "Slice", "Split"} for node in trace.graph.nodes)
    if not (named and picking):
        return None
    tensors, convolutions = trace.graph.tensors(), {}
    for branch in level:
        tensor = tensors[branch.name]
        while (node := producer(tensor)) and is_channelwise(node):
            tensor = variable_inputs(node)[0]
        convolutions[tensor.name] = tensor.shape
    if not layout.keeps_decoding and all(
        one == Branch(one.name, one.width) and one.name in convolutions for one in level
    ):
        return None
    # Each channel of the convolutions is raised in turn by a binary digit of its number, and the classes show which.
    others = {branch.name: tensors[branch.name].shape for rest in layout.levels[1:] for branch in rest}
    part = subgraph(trace.graph, layout.ends, [*convolutions, *others])
    session, names = cpu_session(to_model(part), label, optimize=False, threads=1), layout.ends

    def scores(logits: dict[str, Array]) -> Array:
        feed = {
            name: np.full(shape, logits.get(name, 0), np.float32) for name, shape in (convolutions | others).items()
        }
        return layout.raw_head(dict(zip(names, session.run(names, feed), strict=True)))["raw_scores"][:, 0]

    per_cell = head.anchor_count(trace.size_hw) // trace.cells
    first, base = 5 * (per_cell > 1), scores({})
    for name, shape in convolutions.items():
        if shape[1] // per_cell - first >= named and (per_cell > 1 or shape[1] == named):
            number = np.arange(shape[1]) - first + 1
            number[(number < 1) | (number > named)] = 0
            digits = [scores({name: (number >> bit & 1)[:, None, None]}) != base for bit in range(named.bit_length())]
            origins = np.array(digits).T @ 2 ** np.arange(len(digits)) - 1
            if head.classes == named:  # A class that has been zeroed stays where it was.
                origins = np.where(origins < 0, np.arange(named), origins)
            if ((origins >= 0) & (origins < named)).all():
                return origins.tolist()
    return None
