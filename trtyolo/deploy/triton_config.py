"""config.pbtxt for Triton's Python backend, which takes encoded images, and for its TensorRT backend."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from trtyolo.model.description import TASK_OUTPUTS, Description

MAX_IMAGES = 64
"""The most that Triton hands over at once. `Detector` splits them into the model's own batches."""


class Tensor(NamedTuple):
    """Without a type and dimensions, the TensorRT backend reads them from the plan."""

    name: str
    data_type: str = ""
    dims: tuple[int, ...] = ()
    optional: bool = False


def python_config(name: str, description: Description) -> str:
    head = description.head
    inputs = [Tensor("image", "STRING", (1,)), *(Tensor(rule, "FP32", (1,), optional=True) for rule in ("conf", "iou"))]
    outputs = [
        Tensor("count", "INT32", (1,)),
        Tensor("xyxy", "FP32", (-1, 4)),
        Tensor("confidence", "FP32", (-1,)),
        Tensor("class_id", "INT32", (-1,)),
        Tensor("class_name", "STRING", (-1,)),
        Tensor("host_finished", "BOOL", (1,)),
    ]
    if head.keypoint_shape:
        outputs.append(Tensor("keypoints", "FP32", (-1, head.keypoint_shape[0], 3)))
    if head.task == "obb":
        outputs.append(Tensor("xywhr", "FP32", (-1, 5)))
    if head.task == "segment":
        outputs.append(Tensor("mask_rle", "STRING", (-1,)))
    return _config(name, "python", max(MAX_IMAGES, description.batch.largest), inputs, outputs)


def plan_config(name: str, description: Description) -> str:
    inputs, outputs = _plan_inputs(description), _plan_outputs(description)
    smallest, _, largest = description.batch
    # Triton batches only a plan that takes every size from 1 up. For any other, the batch is one more dimension.
    batched = smallest == 1 < largest
    if not batched:
        batch = largest if smallest == largest else -1
        inputs, outputs = (
            [tensor._replace(dims=(batch, *tensor.dims)) if tensor.dims else tensor for tensor in tensors]
            for tensors in (inputs, outputs)
        )
    names = _quoted(json.dumps(description.class_names))
    return (
        _config(name, "tensorrt", largest if batched else 0, inputs, outputs)
        + f'parameters {{ key: "class_names" value {{ string_value: {names} }} }}\n'
    )


def _plan_inputs(description: Description) -> list[Tensor]:
    size = description.size_hw
    images = Tensor("images", "FP32", (3, *size)) if description.classic else Tensor("images", "UINT8", (*size, 3))
    rules = {"conf": 1, "iou": 1, "agnostic": 1, "classes": description.head.classes}
    return [images, *(Tensor(name, "FP32", (width,)) for name, width in rules.items() if not description.baked)]


def _plan_outputs(description: Description) -> list[Tensor]:
    """The backend refuses a configuration that leaves any output out, so the raw head is listed too."""
    rows, task = description.max_det, description.head.task
    others = ["raw_boxes", "raw_scores"]
    if task != "detect":
        others += [TASK_OUTPUTS[task], "raw_extras"]
    if task == "segment":
        others.append("protos")
    return [
        Tensor("num_dets", "INT32", (1,)),
        Tensor("det_boxes", "FP32", (rows, 4)),
        Tensor("det_scores", "FP32", (rows,)),
        Tensor("det_classes", "INT32", (rows,)),
        Tensor("det_exact", "INT32", (1,)),
        *map(Tensor, others),
    ]


def _config(name: str, backend: str, max_batch: int, inputs: Iterable[Tensor], outputs: Iterable[Tensor]) -> str:
    lines = [f"name: {_quoted(name)}", f'backend: "{backend}"', f"max_batch_size: {max_batch}"]
    if max_batch:
        lines.append("dynamic_batching { }")
    lines += [f"input {{ {_fields(tensor)} }}" for tensor in inputs]
    lines += [f"output {{ {_fields(tensor)} }}" for tensor in outputs]
    return "\n".join(lines) + "\n"


def _fields(tensor: Tensor) -> str:
    layout = f" data_type: TYPE_{tensor.data_type} dims: {list(tensor.dims)}" if tensor.dims else ""
    return f'name: "{tensor.name}"{layout}' + " optional: true" * tensor.optional


def _quoted(text: str) -> str:
    """Printable ASCII as a string of protobuf's text format, whose escapes for it are JSON's."""
    return json.dumps(text)
