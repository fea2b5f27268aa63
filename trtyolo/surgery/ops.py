"""A small vocabulary for adding nodes, so that graph code reads like the formula it builds.

Shapes are tracked for a batch of one, and nothing here may depend on the first axis.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from numpy.typing import DTypeLike

from trtyolo.core.types import Array
from trtyolo.surgery.graph import Graph, Tensor, infer

Operand: TypeAlias = "Value | Array | float"


@dataclass(frozen=True, eq=False)
class Value:
    ops: "Ops"
    tensor: Tensor

    @property
    def shape(self) -> list[int]:
        return list(self.tensor.shape)

    def __add__(self, other: Operand) -> "Value":
        return self.ops.mix("Add", self, other)

    def __sub__(self, other: Operand) -> "Value":
        return self.ops.mix("Sub", self, other)

    def __rsub__(self, other: float) -> "Value":
        return self.ops.mix("Sub", other, self)

    def __mul__(self, other: Operand) -> "Value":
        return self.ops.mix("Mul", self, other)

    def __truediv__(self, other: Operand) -> "Value":
        return self.ops.mix("Div", self, other)

    def __gt__(self, other: "Value | float") -> "Value":
        return self.ops.mix("Greater", self, other)

    def __lt__(self, other: "Value | float") -> "Value":
        return self.ops.mix("Less", self, other)

    def __le__(self, other: Operand) -> "Value":
        return self.ops.mix("LessOrEqual", self, other)

    def equals(self, other: Operand) -> "Value":
        return self.ops.mix("Equal", self, other)

    def __and__(self, other: Operand) -> "Value":
        return self.ops.mix("And", self, other)

    def __or__(self, other: Operand) -> "Value":
        return self.ops.mix("Or", self, other)

    def __invert__(self) -> "Value":
        return self.ops("Not", self)

    def cast(self, dtype: DTypeLike) -> "Value":
        return self.ops("Cast", self, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, *sizes: int) -> "Value":
        """The sizes after the batch axis."""
        return self.ops("Reshape", self, _ints(0, *sizes))

    def transpose(self, *order: int) -> "Value":
        return self.ops("Transpose", self, perm=list(order))

    def unsqueeze(self, axis: int) -> "Value":
        return self.ops("Unsqueeze", self, _ints(axis))

    def slice(self, start: int, stop: int, axis: int = -1) -> "Value":
        return self.ops("Slice", self, _ints(start), _ints(stop), _ints(axis))

    def pad(self, count: int) -> "Value":
        """[B, n] with zeros after it."""
        return self.ops("Pad", self, _ints(0, 0, 0, count)) if count > 0 else self

    def split(self, *sizes: int, axis: int = -1) -> list["Value"]:
        ends = np.cumsum(sizes).tolist()
        return [self.slice(end - size, end, axis) for size, end in zip(sizes, ends, strict=True)]

    def sum(self, axis: int = -1, keepdims: bool = False) -> "Value":
        return self.ops("ReduceSum", self, _ints(axis), keepdims=int(keepdims))

    def max(self, axis: int = -1, keepdims: bool = False) -> "Value":
        return self.ops("ReduceMax", self, _ints(axis), keepdims=int(keepdims))

    def all(self) -> "Value":
        """Over the last axis. TensorRT reduces no booleans."""
        return (~self).cast(np.float32).max() < 0.5

    def top(self, k: int) -> tuple["Value", "Value"]:
        """The k largest along the last axis, in order, and their int32 positions."""
        values, positions = self.ops.node("TopK", [self, _ints(k)], outputs=2, axis=len(self.shape) - 1)
        return values, positions.cast(np.int32)

    def take(self, positions: "Value", axis: int = 1) -> "Value":
        """For each image, the entries at its own [B, n] positions along an axis."""
        if len(self.shape) > 2:
            shape = [1, *self.shape[1:]]
            shape[axis] = positions.shape[1]
            lined_up = positions.reshape(*(shape[i] if i == axis else 1 for i in range(1, len(shape))))
            positions = self.ops("Expand", lined_up, _ints(*shape))
        return self.ops("GatherElements", self, positions, axis=axis)


class Ops:
    def __init__(self, graph: Graph, scope: str = "trtyolo") -> None:
        """`scope` starts every new name. Each pass over a graph needs its own."""
        self.graph, self._scope = graph, scope
        self._tensors = graph.tensors()
        self._serial = count()

    def __getitem__(self, name: str) -> Value:
        """A tensor that the graph came with."""
        return Value(self, self._tensors[name])

    def __call__(self, op: str, *inputs: Value | Array, **attrs: Any) -> Value:
        return self.node(op, inputs, **attrs)[0]

    def node(self, op: str, inputs: Sequence[Value | Array], outputs: int = 1, **attrs: Any) -> list[Value]:
        name = self._name(op)
        given = [x.tensor if isinstance(x, Value) else self.constant(x).tensor for x in inputs]
        made = [gs.Variable(f"{name}:{index}") for index in range(outputs)]
        self.graph.nodes.append(node := gs.Node(op, name, attrs, given, made))
        infer(node, self.graph.opset)
        return [Value(self, tensor) for tensor in made]

    def constant(self, values: Array) -> Value:
        return Value(self, gs.Constant(self._name("constant"), values))

    def mix(self, op: str, *operands: Operand) -> Value:
        """An operator whose operands share one type, which numbers and arrays take from the others."""
        return self(op, *_alike(operands))

    def where(self, condition: Value, then: Operand, otherwise: Operand) -> Value:
        return self("Where", condition, *_alike([then, otherwise]))

    def concat(self, values: Sequence[Value], axis: int = -1) -> Value:
        return self("Concat", *values, axis=axis)

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int]) -> Value:
        self._vacate(name)
        self.graph.inputs.append(tensor := gs.Variable(name, np.dtype(dtype), list(shape)))
        return Value(self, tensor)

    def output(self, name: str, value: Value) -> None:
        self._vacate(name)
        value.tensor.name = name
        self.graph.outputs.append(value.tensor)

    def _name(self, kind: str) -> str:
        return f"{self._scope}/{kind}_{next(self._serial)}"

    def _vacate(self, name: str) -> None:
        if name in self._tensors:
            self._tensors[name].name = self._name(name)


def _ints(*values: int) -> Array:
    return np.array(values, np.int64)


def _alike(operands: Sequence[Operand]) -> list[Value | Array]:
    dtype = next(x.tensor.dtype for x in operands if isinstance(x, Value))
    return [x if isinstance(x, Value) else np.asarray(x, dtype) for x in operands]
