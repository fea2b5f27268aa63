"""EfficientNMS as NVIDIA's EfficientNMS_TRT plugin, for pipelines that expect it."""

import numpy as np

from trtyolo.errors import TrtyoloError
from trtyolo.model.head import Head
from trtyolo.model.thresholds import Thresholds
from trtyolo.surgery.ops import Ops, Value
from trtyolo.surgery.state import Candidates

_LOWEST_CONF = 0.007
"""Below this the plugin takes another path, on which it can count rows that it rejected."""
_LOWEST_IOU = float(np.finfo(np.float32).tiny)
"""The plugin refuses zero. It suppresses at this overlap or more, which is any above zero."""


def plugin_nms(ops: Ops, candidates: Candidates, head: Head, baked: Thresholds) -> dict[str, Value]:
    if head.task != "detect" or head.nms_free:
        reason = "needs no NMS" if head.nms_free else "needs to know which anchors were kept, which it does not tell"
        raise TrtyoloError(f"EfficientNMS_TRT does not suit this model, which {reason}. Use --nms standard.")
    if baked.conf < _LOWEST_CONF:
        raise TrtyoloError(
            f"EfficientNMS_TRT miscounts below conf {_LOWEST_CONF}. Raise --conf, or use --nms standard."
        )
    # The plugin takes every (anchor, class) as a candidate, so all but the best class are zeroed.
    valid = candidates.valid.unsqueeze(2)
    is_best = candidates.class_id.unsqueeze(2).equals(np.arange(head.classes))
    scores = ops.where(valid & is_best, candidates.score.unsqueeze(2), 0)
    made = ops.node(
        "EfficientNMS_TRT",
        [ops.where(valid, candidates.xyxy, 0), scores],
        outputs=4,
        plugin_version="1",
        score_threshold=baked.conf,
        iou_threshold=max(baked.iou, _LOWEST_IOU),
        max_output_boxes=baked.max_det,
        background_class=-1,
        score_activation=0,
        box_coding=0,
        class_agnostic=0,
    )
    ops.graph.nodes[-1].domain = "TRT"
    rows = baked.max_det
    kinds = {
        "num_dets": (np.int32, [1]),
        "det_boxes": (np.float32, [rows, 4]),
        "det_scores": (np.float32, [rows]),
        "det_classes": (np.int32, [rows]),
    }
    for value, (dtype, shape) in zip(made, kinds.values(), strict=True):
        value.tensor.dtype, value.tensor.shape = np.dtype(dtype), [scores.shape[0], *shape]
    exact = candidates.complete | made[0].equals(rows)
    return dict(zip(kinds, made, strict=True)) | {"det_exact": exact.cast(np.int32)}
