"""The exact rewrites of a converted model's network, in order. Each is checked wherever it is applied."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import onnx
import onnx_graphsurgeon as gs

from trtyolo.errors import TrtyoloError
from trtyolo.model.description import Description
from trtyolo.model.onnx_file import describe
from trtyolo.surgery.distribute_convolution import distribute_convolution
from trtyolo.surgery.fold_residual import fold_residual
from trtyolo.surgery.graph import Node, rewritten
from trtyolo.surgery.network import cut_network
from trtyolo.surgery.ops import Ops
from trtyolo.surgery.rejoin_parts import rejoin_parts
from trtyolo.surgery.split_convolution import split_convolution

NetworkRewrite: TypeAlias = Callable[[Ops, Node], bool]
"""It is offered every node, and says whether it rewrote that one."""

NETWORK_REWRITES: list[NetworkRewrite] = [fold_residual, rejoin_parts, split_convolution, distribute_convolution]
"""The first two take skips out of the third's way."""
_SAME_SUMS: list[NetworkRewrite] = [rejoin_parts, split_convolution]
"""These add the same numbers in the same order. Quantizing would magnify the others' different rounding."""


def lighten(model: onnx.ModelProto, description: Description) -> tuple[onnx.ModelProto, Description]:
    """`model` computes in FP32, and may hold Q/DQ."""
    ops = Ops(gs.import_onnx(model), "trtyolo/light")
    shaped, outputs = cut_network(model, description.size_hw).tensors(), {one.name for one in ops.graph.outputs}
    for name, tensor in ops.graph.tensors().items():
        if name in shaped and tensor.inputs and name not in outputs:  # The rewrites leave alone what has no shape.
            tensor.shape, tensor.dtype = shaped[name].shape, shaped[name].dtype
    rewrites = _SAME_SUMS if any(node.op == "DequantizeLinear" for node in ops.graph.nodes) else NETWORK_REWRITES
    try:
        applied = [rewrite.__name__ for rewrite in rewrites if _apply(rewrite, ops)]
    except TrtyoloError as error:
        logging.getLogger("trtyolo").warning("Keeping the export's own layers. %s", str(error))
        applied = []
    if not applied:
        return model, description
    describe(model := rewritten(ops.graph, model), description := replace(description, lightened=tuple(applied)))
    return model, description


def _apply(rewrite: NetworkRewrite, ops: Ops) -> bool:
    """A node that has been replaced has no outputs left."""
    return sum(rewrite(ops, node) for node in list(ops.graph.nodes) if node.outputs) > 0
