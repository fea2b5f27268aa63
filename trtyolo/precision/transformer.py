"""Which of RT-DETR's steps stay in FP32 when its network runs in FP16.

Convolutions, matrix products and attention hold nearly all the work, and run in FP16. These do not:

- layer normalization, whose squares overflow from 256 on, and the residual sums between one and the next;
- the choice of queries, where rounded scores would tie;
- boxes and sampling places: FP16 steps by a third of a pixel at 640, and unused anchors are infinite;
- the sampling itself, since GridSample takes its values and its places in one type.
"""

import numpy as np

from trtyolo.surgery.graph import Graph, Node, Tensor, constant, variable_inputs
from trtyolo.surgery.ops import Ops, Value

_PRODUCTS = {"Conv", "Gemm", "MatMul"}
_NORMALIZING = {"LayerNormalization", "ReduceMean"}
"""Before opset 17 it is spelled out, and all the rest follows from its mean."""
_CHOOSING = {"GridSample", "ReduceMax", "Sigmoid", "TopK"}


def keep_fragile_steps_wide(graph: Graph, half: set[str]) -> None:
    """Casts around those steps. `half` holds the image, and gains each tensor that is cast back to FP16.

    FP32 spreads forward from each such step, as far as the next product.
    """
    ops, encoder = Ops(graph, "trtyolo/fp16"), _before_a_convolution(graph)
    narrow, wide, casts = set(half), set[str](), dict[str, Tensor]()

    def cast(node: Node, names: set[str], dtype: type) -> None:
        for index, tensor in enumerate(node.inputs):
            if tensor.name in names:
                if tensor.name not in casts:
                    casts[tensor.name] = Value(ops, tensor).cast(dtype).tensor
                node.inputs[index] = casts[tensor.name]

    for node in list(graph.nodes):
        names = {tensor.name for tensor in variable_inputs(node)}
        if node.op in {"Cast", "Shape"} or not names & (narrow | wide):
            continue
        results = {tensor.name for tensor in node.outputs}
        if node.op in _PRODUCTS:
            cast(node, wide, np.float16)
            half.update(casts[name].name for name in names & wide)
            narrow |= results
        elif names - narrow or node.op in _NORMALIZING or (not results & encoder and _is_fragile(node)):
            cast(node, narrow, np.float32)
            wide |= results
        else:
            narrow |= results
    graph.toposort()


def _is_fragile(node: Node) -> bool:
    """In the decoder. A constant table that is added there holds the anchors."""
    tables = (values for tensor in node.inputs if (values := constant(tensor)) is not None and values.ndim > 1)
    return node.op in _CHOOSING or (node.op == "Add" and any(values.shape[-1] == 4 for values in tables))


def _before_a_convolution(graph: Graph) -> set[str]:
    names: set[str] = set()
    for node in reversed(graph.nodes):
        if node.op == "Conv" or any(tensor.name in names for tensor in node.outputs):
            names.update(tensor.name for tensor in node.inputs)
    return names
