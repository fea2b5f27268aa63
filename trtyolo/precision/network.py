"""Running a network on a CPU: without its decoding and NMS, and with FP16 as a GPU computes it.

ONNX Runtime computes an FP16 graph in FP32, which hides both rounding and overflow. A `Simulation` makes it FP32
outright, and each result that was FP16 is cast there and back. A sum of FP16 numbers cannot overflow FP32, so a
result's sum is finite exactly when all its elements are: one number a layer tells where an overflow began.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import TensorProto, helper

from trtyolo.core.types import Array
from trtyolo.errors import TrtyoloError
from trtyolo.model.onnx_file import cpu_session
from trtyolo.surgery.graph import OPSET, Graph, subgraph, to_model, widen

Values: TypeAlias = dict[str, Array]


def runner(graph: Graph, inner: Iterable[str] = ()) -> Callable[[Array], Values]:
    """A function from an image to the graph's outputs and the named tensors inside it."""
    names = list(dict.fromkeys([*(tensor.name for tensor in graph.outputs), *inner]))
    session = cpu_session(to_model(subgraph(graph, names)), low_memory=True)
    return lambda image: dict(zip(names, session.run(names, {"images": image}), strict=True))


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` for FP32 arrays, by ONNX Runtime.

    The threads of NumPy's BLAS spin while they wait for each other. On a busy machine, or in a container with fewer
    cores than it sees, that makes calibration's many small products several times slower.
    """
    return _matmul_session().run(None, {"a": np.ascontiguousarray(a), "b": np.ascontiguousarray(b)})[0]


@cache
def _matmul_session() -> Any:
    a, b, product = (gs.Variable(name, np.float32) for name in ("a", "b", "product"))
    graph = gs.Graph([gs.Node("MatMul", inputs=[a, b], outputs=[product])], [a, b], [product], opset=OPSET)
    return cpu_session(to_model(graph))


_SUMS = "simulated/sums"
_EXACT = frozenset(
    {"Concat", "Constant", "ConstantOfShape", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity"}
    | {"MaxPool", "Pad", "ReduceMax", "Relu", "Reshape", "Slice", "Split", "Squeeze", "Tile", "TopK", "Transpose"}
    | {"Unsqueeze", "Where"}
)
"""Operators that only pick and move numbers."""


class Simulation:
    """Runs a model in ONNX Runtime. With `round_fp16`, the model is changed in place."""

    def __init__(self, model: onnx.ModelProto, label: str, round_fp16: bool) -> None:
        if plugin := next((node.op_type for node in model.graph.node if node.op_type.endswith("_TRT")), None):
            raise TrtyoloError(
                f"{label} holds {plugin}, which only TensorRT on a GPU can run. Verify the engine that "
                "`trtyolo build` makes, or a model without the plugin (--nms standard)."
            )
        self.name = "simulated" if round_fp16 else "ONNX Runtime"
        self._layers = _round_trip(model) if round_fp16 else []
        self._outputs = [output.name for output in model.graph.output]
        self._session = cpu_session(model, label, low_memory=True)
        self.overflow: str | None = None
        """The first layer to overflow, in the first run in which any did."""

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        results = dict(zip(self._outputs, self._session.run(self._outputs, feed), strict=True))
        if self._layers and not (finite := np.isfinite(results.pop(_SUMS))).all():
            self.overflow = self.overflow or self._layers[finite.argmin()]
        return results


def _round_trip(model: onnx.ModelProto) -> list[str]:
    """Returns the rounded layers in the order in which they run, which is that of their sums."""
    graph, typed = model.graph, onnx.shape_inference.infer_shapes(model).graph
    values = (*typed.value_info, *typed.output)
    half = {value.name for value in values if value.type.tensor_type.elem_type == TensorProto.FLOAT16}
    widen(graph)

    nodes, layers, sums = [], [], []
    for node in graph.node:
        nodes.append(node)
        for index, name in enumerate(node.output):
            if name in half and node.op_type not in _EXACT:
                wide, narrow, total, row = (f"{name}/simulated/{part}" for part in ("wide", "narrow", "sum", "row"))
                node.output[index] = wide
                nodes += [
                    helper.make_node("Cast", [wide], [narrow], to=TensorProto.FLOAT16),
                    helper.make_node("Cast", [narrow], [name], to=TensorProto.FLOAT),
                    helper.make_node("ReduceSum", [name], [total]),
                    helper.make_node("Flatten", [total], [row], axis=0),
                ]
                layers.append(f"{node.name or name} ({node.op_type})")
                sums.append(row)
    if sums:
        nodes.append(helper.make_node("Concat", sums, [_SUMS], axis=1))
        graph.output.append(helper.make_tensor_value_info(_SUMS, TensorProto.FLOAT, [1, len(sums)]))
    del graph.node[:]
    graph.node.extend(nodes)
    return layers
