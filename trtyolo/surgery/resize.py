"""Free a static export from its batch and image size.

Convolutions take any size. What pins an export is the constant shape of each Reshape (attention has several)
and of some Resize nodes. To learn what each number in them stands for, shapes are followed through the graph
for an input whose batch, height and width are multiplied by three different primes. A dimension's growth
then shows which of the three it is made of.
"""

from fractions import Fraction
from math import prod

import numpy as np
import onnx_graphsurgeon as gs

from trtyolo.core.types import Size
from trtyolo.errors import TrtyoloError
from trtyolo.model.head import Decoded
from trtyolo.model.options import Batch
from trtyolo.surgery.graph import Graph, Node, UnknownGraph, constant, infer, is_static, set_constant
from trtyolo.surgery.state import Surgery

_BATCH, _HEIGHT, _WIDTH = 5, 2, 3


def resize(job: Surgery) -> None:
    """Needs a graph that is cut at its head. Leaves it alone if its batch and size are those that are wanted."""
    wanted, (batch, _, *exported_hw) = job.description, job.graph.inputs[0].shape
    step = max(32, *wanted.head.strides)
    if list(wanted.size_hw) == exported_hw:
        if wanted.batch == Batch.fixed(batch):
            return
    elif any(side % step for side in wanted.size_hw):
        nearest = "x".join(str(max(round(side / step), 1) * step) for side in wanted.size_hw)
        raise TrtyoloError(
            "size is {}x{}, ".format(*wanted.size_hw)
            + f"but this model's sides must be multiples of {step}. Try {nearest}."
        )
    try:
        kept = isinstance(wanted.head.boxes, Decoded)
        if kept and list(wanted.size_hw) != exported_hw:
            raise UnknownGraph("its own decoding is kept, and holds the grids of that size")
        _set_size(job.graph, wanted.size_hw, (1, 1) if kept else (_HEIGHT, _WIDTH))
    except UnknownGraph as found:
        raise TrtyoloError(
            f"Cannot change the batch or size of {job.label}: {found}. Export it with the batch and size that you need."
        ) from None


def _set_size(graph: Graph, size_hw: Size, primes_hw: Size) -> None:
    """Make a normalized graph take any batch at `size_hw`. Its shapes are left as for a batch of one."""
    before = {name: list(tensor.shape) for name, tensor in graph.tensors().items() if is_static(tensor)}
    image = graph.inputs[0]
    batch, _, height, width = image.shape

    image.shape = [batch * _BATCH, 3, height * primes_hw[0], width * primes_hw[1]]
    growth: dict[str, list[int]] = {}
    for node in graph.nodes:
        result = node.outputs[0].name
        if result not in before:
            raise UnknownGraph(f"the shape that its {node.op} node gives is unknown")
        if node.op == "Resize":
            _scale_instead_of_size(node, before)
        elif node.op == "Reshape":
            growth[result] = _reshape_growth(node, before, (height, width))
            set_constant(node, 1, np.multiply(before[result], growth[result]).astype(np.int64))
        _follow(node, graph.opset)
    for tensor in graph.outputs:
        grown = [_BATCH, 1, *primes_hw, 1, 1][: len(tensor.shape)]
        if tensor.shape != np.multiply(before[tensor.name], grown).tolist():
            raise UnknownGraph("its head does not grow with its input")

    image.shape = [1, 3, *size_hw]
    ratios = {_HEIGHT: Fraction(size_hw[0], height), _WIDTH: Fraction(size_hw[1], width)}
    for node in graph.nodes:
        if (result := node.outputs[0].name) in growth:
            sizes = [
                size * prod(ratio for prime, ratio in ratios.items() if grown % prime == 0)
                for size, grown in zip(before[result][1:], growth[result][1:], strict=True)
            ]
            if any(size % 1 for size in sizes):
                raise UnknownGraph("its attention cannot divide that grid into areas")
            set_constant(node, 1, np.array([-1, *map(int, sizes)], np.int64))
        _follow(node, graph.opset)


def _follow(node: Node, opset: int) -> None:
    infer(node, opset)
    if not all(map(is_static, node.outputs)):
        raise UnknownGraph(f"its {node.op} node {node.name!r} is tied to the exported size")


def _scale_instead_of_size(node: Node, before: dict[str, list[int]]) -> None:
    if len(node.inputs) > 3 and constant(node.inputs[3]) is not None:
        scales = np.divide(before[node.outputs[0].name], before[node.inputs[0].name])
        node.inputs.pop()
        node.attrs.pop("axes", None)
        set_constant(node, 2, scales.astype(np.float32))


def _reshape_growth(node: Node, before: dict[str, list[int]], size_hw: Size) -> list[int]:
    """How much each output axis grows. The first carries the batch, and one or two others the pixels."""
    source, target = before[node.inputs[0].name], before[node.outputs[0].name]
    grown = [new // old for new, old in zip(node.inputs[0].shape, source, strict=True)]
    if isinstance(node.inputs[0], gs.Constant) or grown[0] != _BATCH:
        raise UnknownGraph(f"its Reshape node {node.name!r} mixes the batch with other axes")
    growth = [_BATCH] + [1] * (len(target) - 1)
    spatial = [axis for axis in range(1, len(source)) if grown[axis] > 1]
    if not spatial:
        return growth
    # Reshape keeps the order of elements, so the pixels end where as many elements follow them as before.
    following = prod(source[spatial[-1] + 1 :])
    last = max((axis for axis in range(1, len(target)) if prod(target[axis:]) > following), default=len(target) - 1)
    rows, columns = target[last - 1], target[last]
    pixels = source[0] * prod(source[axis] for axis in spatial)
    if last > 1 and target[0] * rows * columns == pixels and rows * size_hw[1] == columns * size_hw[0]:
        growth[last - 1 : last + 1] = _HEIGHT, _WIDTH
    else:
        growth[last] = prod(grown[1:])
    return growth
