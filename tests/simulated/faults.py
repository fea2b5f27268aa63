"""Faults of the kind that a compiler could plant in a plan. Each changes an ONNX model in place."""

import numpy as np
from onnx import helper, numpy_helper


def residual_adds(model):
    """The network's own, and not those that surgery added."""
    return [node for node in model.graph.node if node.op_type == "Add" and not node.name.startswith("trtyolo/")]


def _reverse(model, node, axis):
    span = {"fault/start": -1, "fault/end": -(10**6), "fault/axis": axis, "fault/step": -1}
    model.graph.initializer.extend(numpy_helper.from_array(np.array([value]), name) for name, value in span.items())
    reverse = helper.make_node("Slice", [node.input[0], *span], ["fault/reversed"])
    node.input[0] = "fault/reversed"
    model.graph.node.insert(list(model.graph.node).index(node), reverse)


def misread_skip(model, index=0):
    """A residual Add reads its skip with the channels in the wrong order, as it would through wrong strides."""
    _reverse(model, residual_adds(model)[index], axis=1)


def _replace(model, old, new, which):
    [node for node in model.graph.node if node.op_type == old and node.name.startswith("trtyolo/")][which].op_type = new


def suppress_nothing(model):
    """Each round of NMS ignores its matrix product."""
    products = {node.output[0] for node in model.graph.node if node.op_type == "MatMul"}
    for node in model.graph.node:
        if node.op_type == "Sub" and node.input[1] in products:
            node.op_type = "Max"
            node.input[1] = node.input[0]


def wrong_expectation(model):
    _replace(model, "Softmax", "Hardmax", 0)


def wrong_class(model):
    """No class is below the best, so the first is always taken."""
    maxima = {node.output[0] for node in model.graph.node if node.op_type == "ReduceMax"}
    next(node for node in model.graph.node if node.op_type == "Less" and node.input[1] in maxima).op_type = "Greater"


def mix_images(model):
    """Every image of a batch gets the pixels of the one at the other end, which a lone frame cannot show."""
    _reverse(model, next(node for node in model.graph.node if "images" in node.input), axis=0)
