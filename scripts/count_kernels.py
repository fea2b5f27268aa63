"""Count the work in a model's FP16 plan, from TensorRT-RTX's build log for sm89. Needs no GPU, and times nothing.

python scripts/count_kernels.py yolov8n.onnx [RATIO]

kernels   launches
chain     the most of them that must run one after another
MB        what they read and write, added up
strided   convolutions with a fused Add that read a strided view, which TensorRT 11.2 can get wrong
"""

import math
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import onnx
import tensorrt_rtx as trt
from onnxruntime.transformers.float16 import convert_float_to_float16

from trtyolo.conversion import prepare
from trtyolo.core.reporting import as_text
from trtyolo.engine.backend import full_log, logger_of
from trtyolo.model.onnx_file import load_model
from trtyolo.model.options import Options

ITEM_BYTES = {"Int64": 8, "Int32": 4, "Float": 4, "Half": 2}


def planned_layers(model):
    """The log's line for each launch, signal and wait."""
    with tempfile.TemporaryDirectory() as folder:
        with full_log(trt, path := Path(folder, "log")):
            builder = trt.Builder(logger_of(trt))
            network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
            parser, config = trt.OnnxParser(network, logger_of(trt)), builder.create_builder_config()
            config.profiling_verbosity, config.num_compute_capabilities = trt.ProfilingVerbosity.DETAILED, 1
            config.set_compute_capability(trt.ComputeCapability.SM89, 0)
            if not (parser.parse(model.SerializeToString()) and builder.build_serialized_network(network, config)):
                sys.exit(logger_of(trt).explain())
        return re.findall(r"^Name: .*LayerType: .*StreamId: .*", path.read_text(), re.MULTILINE)


def tensors_in(text):
    for shape, steps, kind in re.findall(r"Dimensions: (\[.*?\]), Strides: (\[.*?\]).*?Datatype: (\w+)", text):
        yield [int(n) for n in re.findall(r"-?\d+", shape)], [int(n) for n in re.findall(r"-?\d+", steps)], kind


def count_work(model):
    work, reached = Counter(strided=0), Counter()
    for line in planned_layers(model):
        kind, stream = re.search(r"LayerType: (\w+)", line)[1], re.search(r"StreamId: \d+", line)[0]
        if kind in ("signal", "wait"):
            event = re.search(r"EventId: \d+", line)[0]
            source, target = (stream, event) if kind == "signal" else (event, stream)
            reached[target] = reached[source] if kind == "signal" else max(reached[source], reached[target])
            continue
        reached[stream] += 1
        work["kernels"] += 1
        work["MB"] += sum(math.prod(shape) * ITEM_BYTES.get(kind, 1) for shape, _, kind in tensors_in(line)) / 1e6
        if re.search(r"Corr\w*Add", line.partition(",")[0]):
            grids = [one for one in tensors_in(line.partition("Constants:")[0]) if len(one[0]) == 4]
            work["strided"] += any(steps[1] == 1 and steps[3] != shape[1] for shape, steps, _ in grids)
    return {
        "kernels": work["kernels"],
        "chain": max(reached.values()),
        "MB": round(work["MB"]),
        "strided": work["strided"],
    }


def main(path, ratio="16:9"):
    ways = {"--no-lighten": {"lighten": False}, "converted": {}, f"--fit {ratio}": {"fit": ratio}}
    models = {"the stock network, with no NMS": convert_float_to_float16(onnx.load(path), keep_io_types=False)}
    models |= {name: prepare(load_model(path), path, "fp16", Options.of(given)).model for name, given in ways.items()}
    rows = [[name, *map(str, count_work(model).values())] for name, model in models.items()]
    print(as_text([["", "kernels", "chain", "MB", "strided"], *rows]))


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3) or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    main(*sys.argv[1:])
