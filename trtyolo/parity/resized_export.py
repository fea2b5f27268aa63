"""A static export at sizes that it was not exported for, as the reference for a fitted or resized model.

Its own decoding holds the grids of one size, so its network is cut at the last convolutions, and the golden decoder
reads those. That network is the export's own nodes and weights. All that it shares with conversion is the shapes that
its Reshape and Resize nodes are given, and only attention has any Reshape there.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from trtyolo.core.letterbox import Letterbox
from trtyolo.core.types import Array, Size
from trtyolo.detections import Detections
from trtyolo.families.export import Export
from trtyolo.families.table import Table
from trtyolo.golden import classifier
from trtyolo.golden.logits import decode_raw_head
from trtyolo.golden.nms import for_head, select
from trtyolo.golden.restore import restore
from trtyolo.model.canvas import Canvases
from trtyolo.model.head import Decoded
from trtyolo.model.options import GraphOptions
from trtyolo.model.thresholds import Thresholds
from trtyolo.precision.network import Simulation
from trtyolo.surgery.graph import to_model
from trtyolo.surgery.resize import resize
from trtyolo.surgery.rewrites import run_rewrites


class ResizedExport:
    def __init__(self, export: Export, size_hw: Size, canvases: Canvases) -> None:
        self._export = export
        wanted = replace(export.plan(GraphOptions(batch=1)), size_hw=size_hw, canvases=canvases)
        graph = run_rewrites(export.surgery(wanted), last=resize).graph
        for tensor in *graph.inputs, *graph.outputs:
            tensor.shape = None
        self._input = graph.inputs[0].name
        self._session = Simulation(to_model(graph), export.label, round_fp16=False)

    def run(self, frame: Array, letterbox: Letterbox) -> Callable[[Thresholds], Detections]:
        export = self._export
        values = self._session.run({self._input: export.preprocess.normalize(letterbox.apply(frame)[None])})
        if export.head.task == "classify":
            return partial(decode_classes, classifier.softmax(values[export.layout.ends[0]][0]), letterbox.image_hw)
        return partial(decode_export, export, None, values, letterbox)


def decode_classes(output: Array, image_hw: Size, thresholds: Thresholds) -> Detections:
    """From one image's row of a classifier's own output."""
    return classifier.as_detections(classifier.probabilities(output), np.arange(len(output)), image_hw, thresholds)


def decode_export(
    export: Export, table: Table | None, values: dict[str, Array], letterbox: Letterbox, thresholds: Thresholds
) -> Detections:
    """From the export's own boxes and scores if there is a `table` of them, and otherwise from its logits."""
    head = export.head
    if table:
        head = replace(head, boxes=Decoded(table.rows), extras=table.kind)
    raw = table.raw_head(values) if table else export.layout.raw_head(values)
    kept = select(decode_raw_head(raw, head, letterbox.input_hw, thresholds.conf), head, for_head(thresholds, head))
    protos = values[export.protos][0].astype(np.float32) if export.protos else None
    return restore(kept, head, letterbox, export.class_names, protos)
