"""The ways a deployment goes wrong, planted in a stock-shaped export or in a converted graph."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtyolo.surgery.graph import reroute


class Editor:
    def __init__(self, path):
        self.model = onnx.load(path)
        self.graph = gs.import_onnx(self.model)

    def __call__(self, op, *inputs, **attrs):
        inputs = [np.array(x, np.float32) if isinstance(x, float) else x for x in inputs]
        return self.graph.layer(op=op, inputs=inputs, outputs=["planted"], attrs=attrs)[0]

    def change_output(self, name, change):
        index = [tensor.name for tensor in self.graph.outputs].index(name)
        old = self.graph.outputs[index]
        old.name += "/before"
        new = self.graph.outputs[index] = change(old)
        new.name, new.dtype, new.shape = name, old.dtype, old.shape

    def swap_colours(self):
        old = self.graph.inputs[0]
        new = self.graph.inputs[0] = gs.Variable(old.name, old.dtype, old.shape)
        old.name += "/unused"
        reroute(old, self("Gather", new, np.array([2, 1, 0]), axis=old.shape.index(3)))

    def lower_by_a_logit(self, score):
        return self("Div", score, self("Add", score, self("Mul", self("Sub", 1.0, score), np.e)))

    def save(self, path):
        model = gs.export_onnx(self.graph.cleanup().toposort())
        model.ir_version = self.model.ir_version
        onnx.helper.set_model_props(model, {entry.key: entry.value for entry in self.model.metadata_props})
        onnx.save(model, path)
        return path


IN_STOCK = ("low scores", "blind", "shifted classes", "colours", "large boxes", "stride 8", "stride 16", "stride 32")
IN_CONVERTED = ("low scores", "blind", "shifted classes", "colours", "large boxes")


def plant_in_stock(source, fault, path):
    g = Editor(source)
    (_, channels, anchors), side = g.graph.outputs[0].shape, g.graph.inputs[0].shape[2]
    stride = np.concatenate([np.full((side // step) ** 2, step) for step in (8, 16, 32)])

    def change(output):
        boxes, scores = (g("Gather", output, rows, axis=1) for rows in np.split(np.arange(channels), [4]))
        if fault == "low scores":
            scores = g.lower_by_a_logit(scores)
        elif fault == "blind":
            scores = g("Mul", scores, 0.0)
        elif fault == "shifted classes":
            scores = g("Gather", scores, np.roll(np.arange(channels - 4), 1), axis=1)
        elif fault == "large boxes":
            boxes = g("Mul", boxes, np.float32([[1], [1], [1.03], [1.03]]))
        elif fault.startswith("stride"):
            boxes = g("Mul", boxes, np.where(stride == int(fault.split()[1]), 0.5, 1).astype(np.float32))
        return g("Concat", boxes, scores, axis=1)

    assert anchors == len(stride)
    g.change_output("output0", change)
    if fault == "colours":
        g.swap_colours()
    return g.save(path)


def plant_in_converted(source, fault, path):
    g = Editor(source)
    if fault == "low scores":
        g.change_output("det_scores", g.lower_by_a_logit)
    elif fault == "blind":
        g.change_output("num_dets", lambda count: g("Sub", count, count))
    elif fault == "shifted classes":
        g.change_output("det_classes", lambda ids: g("Add", ids, np.int32([1])))
    elif fault == "large boxes":
        grow = np.eye(4) + 0.015 * (np.eye(4) - np.roll(np.eye(4), 2, axis=0))
        g.change_output("det_boxes", lambda boxes: g("MatMul", boxes, grow.astype(np.float32)))
    else:
        g.swap_colours()
    return g.save(path)


def plant_overflow(source, path):
    """The same function in FP32, by way of numbers that FP16 cannot hold. Returns the layer that makes them."""
    g = Editor(source)
    convolution = [node for node in g.graph.nodes if node.op == "Conv"][3]
    result, large = convolution.outputs[0], gs.Variable("large", np.float32)
    convolution.outputs[0] = large
    gain = 2.0**15 / 2 ** np.ceil(np.log2(max(np.abs(tensor.values).max() for tensor in convolution.inputs[1:])))
    for index, tensor in enumerate(convolution.inputs[1:], 1):
        convolution.inputs[index] = gs.Constant(f"large{index}", tensor.values * np.float32(gain))
    g.graph.layer(op="Div", inputs=[large, np.float32([gain])], outputs=[result])
    g.save(path)
    return convolution.name
