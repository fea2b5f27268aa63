"""Count the kernels that decoding and NMS cost, from TensorRT-RTX's build log. Needs no GPU.

python scripts/count_kernels.py yolov8n.onnx
"""

import math
import re
import sys

import onnx
import tensorrt_rtx as trt

from trtyolo.conversion import prepare
from trtyolo.model.onnx_file import load_model
from trtyolo.model.options import Options


class Transcript(trt.ILogger):
    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self.text = ""

    def log(self, severity: object, message: str) -> None:
        self.text += message + "\n"


if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
    sys.exit(__doc__)
model, _ = prepare(load_model(sys.argv[1]), sys.argv[1], "fp16", Options())
builder = trt.Builder(log := Transcript())
network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
parser = trt.OnnxParser(network, log)
config = builder.create_builder_config()
config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
config.num_compute_capabilities = 1
config.set_compute_capability(trt.ComputeCapability.SM89, 0)
if not (parser.parse(model.SerializeToString()) and builder.build_serialized_network(network, config)):
    sys.exit(log.text)

layers = re.findall(r"^Name: (.*?), LayerType: (?!signal|wait)(\w+)", log.text, re.MULTILINE)
convolutions = [index for index, (name, kind) in enumerate(layers) if kind == "correlation" or "Corr" in name]
download = sum(
    math.prod(dim.dim_value for dim in output.type.tensor_type.shape.dim[1:])
    * onnx.helper.tensor_dtype_to_np_dtype(output.type.tensor_type.elem_type).itemsize
    for output in model.graph.output
    if output.name.startswith(("num_dets", "det_"))
)
print(f"{len(layers)} kernels for sm89, {len(layers) - 1 - convolutions[-1]} of them after the last convolution")
print(f"{download} bytes of outputs to download a frame")
