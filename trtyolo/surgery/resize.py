"""Free a static export from its batch and image size.

Convolutions take any size. What pins an export is the constant shape of each Reshape (attention has several)
and of some Resize nodes. To learn what each number in them stands for, shapes are followed through the graph
for an input whose batch, height and width are multiplied by three different primes. A dimension's growth
then shows which of the three it is made of.
"""

from collections.abc import Sequence
from fractions import Fraction
from functools import cache, reduce
from itertools import chain
from math import prod
from operator import mul
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from trtyolo.core.types import Size
from trtyolo.errors import TrtyoloError
from trtyolo.model.head import Decoded, Queries
from trtyolo.model.options import Batch
from trtyolo.surgery.cut import set_opset
from trtyolo.surgery.graph import Graph, Node, Tensor, UnknownGraph, constant, infer, is_static, set_constant, subgraph
from trtyolo.surgery.open_batch import open_batch
from trtyolo.surgery.ops import Ops, Value
from trtyolo.surgery.state import Surgery

_BATCH, _HEIGHT, _WIDTH = 5, 2, 3


class _Axis(NamedTuple):
    """A length of `factor` times none, one or both of the input's sides."""

    factor: Fraction
    sides: tuple[int, ...]

    @staticmethod
    def of(length: int, growth: int, size_hw: Size) -> "_Axis":
        sides = tuple(side for side, prime in enumerate((_HEIGHT, _WIDTH)) if growth % prime == 0)
        return _Axis(Fraction(length, prod(size_hw[side] for side in sides)), sides)

    def at(self, size_hw: Size) -> Fraction:
        return self.factor * prod(size_hw[side] for side in self.sides)


def resize(job: Surgery) -> None:
    """Needs a graph that is cut at its head. Leaves it alone if its batch and size are those that are wanted.

    With several canvases it leaves `open_hw`. Shapes are then tracked for the size that encloses them.
    """
    wanted, (batch, _, *exported_hw) = job.description, job.graph.inputs[0].shape
    step, same_size = wanted.head.step, wanted.sizes == (tuple(exported_hw),)
    if same_size and wanted.batch == Batch.fixed(batch):
        return
    if isinstance(wanted.head.boxes, Queries) and not (job.smaller and same_size):
        raise TrtyoloError(
            f"Cannot change the batch or size of {job.label}: RT-DETR's decoder is tied to those of a static export. "
            f"Give --batch {batch} --size {exported_hw[0]}x{exported_hw[1]}, or export it with dynamic=True."
        )
    if not same_size and any(side % step for side in wanted.size_hw):
        nearest = "x".join(str(max(round(side / step), 1) * step) for side in wanted.size_hw)
        raise TrtyoloError(
            "size is {}x{}, ".format(*wanted.size_hw)
            + f"but this model's sides must be multiples of {step}. Try {nearest}."
        )
    try:
        if job.smaller:
            set_opset(smaller := Surgery(subgraph(job.smaller, job.ends), wanted, job.family, label=job.label))
            return open_batch(job.graph, smaller.graph)
        kept, pooled = isinstance(wanted.head.boxes, Decoded), wanted.is_classifier
        if kept and not same_size:
            raise UnknownGraph("its own decoding is kept, and holds the grids of one size")
        reshapes = _free_reshapes(job.graph, (1, 1) if kept or (same_size and pooled) else (_HEIGHT, _WIDTH), pooled)
        if any(axis.at(size_hw) % 1 for size_hw in wanted.sizes for axis in chain(*reshapes.values())):
            raise UnknownGraph("its attention cannot divide that grid into areas")
        _set_size(job.graph, reshapes, wanted.size_hw)
    except UnknownGraph as found:
        raise TrtyoloError(
            f"Cannot change the batch or size of {job.label}: {found}. Export it with the batch and size that you need."
        ) from None
    if len(wanted.sizes) > 1:
        job.open_hw = _open_size(job.graph, reshapes)


def takes_any_batch(graph: Graph) -> bool:
    """Whether `resize` can free the batch of a classifier that is cut at its logits. The graph is spoiled."""
    try:
        _free_reshapes(graph, (1, 1), pooled=True)
    except UnknownGraph:
        return False
    return True


def _free_reshapes(graph: Graph, primes_hw: Size, pooled: bool) -> dict[str, list[_Axis]]:
    """For each Reshape of a normalized graph, by its output, what the axes after the batch stand for.

    A `pooled` graph gives as many values at any size.
    """
    before = {name: list(tensor.shape) for name, tensor in graph.tensors().items() if is_static(tensor)}
    image = graph.inputs[0]
    batch, _, height, width = image.shape

    image.shape = [batch * _BATCH, 3, height * primes_hw[0], width * primes_hw[1]]
    reshapes = {}
    for node in graph.nodes:
        result = node.outputs[0].name
        if result not in before:
            raise UnknownGraph(f"the shape that its {node.op} node gives is unknown")
        if node.op == "Resize":
            scale_instead_of_size(node, before[node.inputs[0].name], before[result])
        elif node.op == "Reshape":
            growth = _reshape_growth(node, before, (height, width))
            set_constant(node, 1, np.multiply(before[result], growth).astype(np.int64))
            reshapes[result] = [_Axis.of(*one, (height, width)) for one in zip(before[result], growth, strict=True)][1:]
        _follow(node, graph.opset)
    for tensor in graph.outputs:
        grown = [_BATCH, 1, *(() if pooled else primes_hw), 1, 1][: len(tensor.shape)]
        if tensor.shape != np.multiply(before[tensor.name], grown).tolist():
            raise UnknownGraph("its head does not grow with its input")
    return reshapes


def _set_size(graph: Graph, reshapes: dict[str, list[_Axis]], size_hw: Size) -> None:
    """Make the graph take any batch at `size_hw`. Its shapes are left as for a batch of one."""
    graph.inputs[0].shape = [1, 3, *size_hw]
    for node in graph.nodes:
        if (axes := reshapes.get(node.outputs[0].name)) is not None:
            set_constant(node, 1, np.array([-1, *(int(axis.at(size_hw)) for axis in axes)], np.int64))
        _follow(node, graph.opset)


def _open_size(graph: Graph, reshapes: dict[str, list[_Axis]]) -> list[Tensor]:
    """Have each Reshape work out its shape from the input's height and width, which are returned as [1] int64."""
    ops = Ops(graph, "trtyolo/size")
    sides = ops("Shape", Value(ops, graph.inputs[0])).slice(2, 4).split(1, 1)

    @cache
    def length(axis: _Axis) -> Value:
        product = reduce(
            mul, (sides[side] for side in axis.sides), ops.constant(np.array([axis.factor.numerator], np.int64))
        )
        return product / axis.factor.denominator if axis.sides else product

    for result, axes in reshapes.items():
        if any(axis.sides for axis in axes):
            shape = ops.concat([ops.constant(np.array([-1], np.int64)), *map(length, axes)])
            ops[result].tensor.inputs[0].inputs[1] = shape.tensor
    return [side.tensor for side in sides]


def _follow(node: Node, opset: int) -> None:
    infer(node, opset)
    if not all(map(is_static, node.outputs)):
        raise UnknownGraph(f"its {node.op} node {node.name!r} is tied to the exported size")


def scale_instead_of_size(resize: Node, before: Sequence[int], after: Sequence[int]) -> None:
    """Given the shapes of its input and output."""
    if len(resize.inputs) > 3 and constant(resize.inputs[3]) is not None:
        resize.inputs.pop()
        resize.attrs.pop("axes", None)
        set_constant(resize, 2, np.divide(after, before).astype(np.float32))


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
