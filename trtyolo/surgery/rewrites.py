"""The rewrites that turn a stock export into a converted FP32 model, in order."""

from collections.abc import Callable
from typing import TypeAlias

from trtyolo.surgery.cut import cut_head, set_opset
from trtyolo.surgery.efficient_nms import append_nms
from trtyolo.surgery.fold_dfl import fold_dfl
from trtyolo.surgery.image_input import replace_input
from trtyolo.surgery.resize import resize
from trtyolo.surgery.sampling_mode import unname_sampling_mode
from trtyolo.surgery.select import flatten_head, select_top_k
from trtyolo.surgery.state import Surgery
from trtyolo.surgery.top_classes import append_top_classes

Rewrite: TypeAlias = Callable[[Surgery], None]


def expose_raw_head(job: Surgery) -> None:
    """The host finishes a flagged image from these outputs."""
    for name, value in job.logits._asdict().items():
        if value:
            job.ops.output(f"raw_{name}", value)
    if job.protos is not None:
        job.ops.output("protos", job.ops[job.protos])


def declare_shapes(job: Surgery) -> None:
    """The rewrites before this one track shapes for a single batch and size."""
    batch, sides = job.description.batch, ["height", "width"]
    open_axes = {"images": [3, *sides] if job.description.classic else [*sides, 3]}
    for tensor in *job.graph.inputs, *job.graph.outputs:
        rest = tensor.shape[1:]
        if job.open_hw:
            open_axes["protos"] = [rest[0], "proto_height", "proto_width"]
            rest = [rest[0], "anchors"] if tensor.name.startswith("raw_") else open_axes.get(tensor.name, rest)
        tensor.shape = [batch.largest if batch.is_fixed else "batch", *rest]


REWRITES: list[Rewrite] = [
    cut_head,
    set_opset,
    unname_sampling_mode,
    resize,
    replace_input,
    flatten_head,
    select_top_k,
    fold_dfl,
    append_nms,
    expose_raw_head,
    declare_shapes,
]
CLASSIFIER_REWRITES: list[Rewrite] = [*REWRITES[: REWRITES.index(flatten_head)], append_top_classes, declare_shapes]


def run_rewrites(job: Surgery, first: Rewrite = cut_head, last: Rewrite = declare_shapes) -> Surgery:
    rewrites = CLASSIFIER_REWRITES if job.description.is_classifier else REWRITES
    for rewrite in rewrites[rewrites.index(first) : rewrites.index(last) + 1]:
        rewrite(job)
    return job
