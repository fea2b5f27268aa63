"""The arithmetic of calibration, against ONNX Runtime and direct computation."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest

from tests.exports import SIZE, Sketch
from trtyolo.errors import TrtyoloError
from trtyolo.model.head import Head
from trtyolo.precision.gradients import backpropagate
from trtyolo.precision.layers import Site, find_layers
from trtyolo.precision.network import runner
from trtyolo.precision.rounding import round_weights
from trtyolo.precision.sensitivity import SCALES, choose_int8, cost_by_scale, measure_sensitivity
from trtyolo.surgery.graph import to_model


def finished(g, output):
    g.image.name, output.name, output.dtype = "images", "output", np.float32
    g.graph.outputs = [output]
    return gs.import_onnx(onnx.shape_inference.infer_shapes(to_model(g.graph)))


def weights(g, *shape):
    return g.random.normal(0, 0.3, shape)


def halves(g, x):
    first, second = g.graph.layer(op="Split", inputs=[x, np.array([1, 2])], outputs=["a", "b"], attrs={"axis": 1})
    return g("Concat", g("Mul", second, first), second, axis=1)


def attention(g, x):
    scores = g("MatMul", x, g("Transpose", x, perm=[0, 1, 3, 2]))
    return g("MatMul", g("Softmax", g("Div", scores, 50.0), axis=-1), x)


OPERATORS = {
    "strided convolution": lambda g, x: g("Conv", x, weights(g, 4, 3, 3, 3), strides=[2, 2], pads=[1] * 4),
    "dilated groups": lambda g, x: g("Conv", x, weights(g, 6, 1, 3, 3), group=3, dilations=[2, 1], pads=[2, 0, 1, 1]),
    "depthwise": lambda g, x: g("Conv", x, weights(g, 3, 1, 5, 5), group=3, pads=[2] * 4),
    "transposed convolution": lambda g, x: g("ConvTranspose", x, weights(g, 3, 4, 2, 2), strides=[2, 2]),
    "silu": lambda g, x: g("Mul", x, g("Sigmoid", x)),
    "rectifiers": lambda g, x: g("Add", g("Relu", x), g("LeakyRelu", x, alpha=0.3)),
    "pools of pools, which tie": lambda g, x: g(
        "MaxPool", g("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4), kernel_shape=[3, 3], pads=[1] * 4
    ),
    "average pool": lambda g, x: g("AveragePool", x, kernel_shape=[2, 2]),
    "resize": lambda g, x: g("Resize", x, gs.Variable.empty(), np.array([1.0, 1, 2, 2])),
    "slice and pad": lambda g, x: g("Pad", g("Slice", x, [1], [99], [3], [2]), [0, 0, 1, 2, 0, 0, 3, 0]),
    "split and concat": halves,
    "reshape and transpose": lambda g, x: g("Transpose", g("Reshape", x, [1, 3, 32, -1]), perm=[0, 2, 3, 1]),
    "attention": attention,
    "mish": lambda g, x: g("Mul", x, g("Tanh", g("Softplus", x))),
    "hard swish and relu6": lambda g, x: g("Sub", g("HardSwish", x), g("Clip", x, 0.0, 1.0)),
    "batch normalization": lambda g, x: g("BatchNormalization", x, *g.random.uniform(0.5, 3, (4, 3))),
    "quotient": lambda g, x: g("Div", x, g("Add", g("Exp", x), 1.0)),
    "picked channels": lambda g, x: g("Gather", x, [2, 2, 0], axis=1),
    "space to depth": lambda g, x: g("SpaceToDepth", x, blocksize=2),
    "squeeze and excite": lambda g, x: g("Mul", x, g("GlobalAveragePool", g("Mul", x, x))),
    "unit length": lambda g, x: g("Div", x, g("Add", g("ReduceL2", x, axes=[1]), 1.0)),
    "best channel": lambda g, x: g("Sub", g("ReduceMax", x, axes=[1]), g("ReduceMean", x, axes=[1])),
    "embeddings": lambda g, x: g("Einsum", x, weights(g, 1, 5, 3), equation="bchw,bkc->bkhw"),
    "product with a vector": lambda g, x: g("MatMul", x, weights(g, 128)),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_gradients_match_finite_differences(name):
    g = Sketch()
    graph = finished(g, OPERATORS[name](g, g.image))
    run = runner(graph, (tensor.name for node in graph.nodes for tensor in node.outputs))
    x, step = g.random.standard_normal((2, 1, 3, *SIZE), np.float32)
    values = run(x) | {"images": x}
    change = (run(x + step / 2000)["output"] - run(x - step / 2000)["output"]) * 1000
    # A seed along the change makes the sum large, and so a wrong rule plain.
    gradient = sum(part for site, part in backpropagate(graph, values, {"output": change}) if site.tensor == "images")
    assert np.sum(gradient * step) == pytest.approx(np.sum(change**2), rel=0.01)


def test_an_operator_with_no_rule_is_refused_by_name():
    g = Sketch()
    graph = finished(g, g("CumSum", g.image, np.array(1)))
    values = runner(graph)(x := np.ones((1, 3, *SIZE), np.float32)) | {"images": x}
    with pytest.raises(TrtyoloError, match=r"CumSum.*--precision fp16"):
        list(backpropagate(graph, values, {"output": x}))


def test_the_cost_of_rounding_is_that_of_really_rounding():
    values, gradient = np.random.default_rng(0).standard_normal((2, 100_000), np.float32)
    index = np.searchsorted(SCALES, 0.05)  # Wide enough to clip nothing.
    error = np.rint(values / SCALES[index]) * SCALES[index] - values
    assert cost_by_scale(values, gradient)[:, index].sum() == pytest.approx(np.sum((gradient * error) ** 2), rel=0.03)


@pytest.mark.parametrize("sign", [1, -1])
def test_an_outlier_is_clipped_only_if_the_detections_ignore_it(sign):
    values, gradient = np.random.default_rng(0).standard_normal((2, 10_000), np.float32)
    values[0], limits = sign * 50, []
    for gradient[0] in 0, 10:
        limits.append(127 * SCALES[cost_by_scale(values, gradient).sum(axis=0).argmin()])
    assert 2.5 < limits[0] < 5 and 45 < limits[1] < 55


def test_compensated_rounding_beats_the_nearest_on_correlated_inputs():
    g = Sketch()
    graph = finished(g, g("Conv", g.image, weights(g, 16, 3, 4, 4), np.ones(16), strides=[4, 4]))
    (layer,) = find_layers(graph)
    blocks = g.random.random((9, 1, 3, 12, 16), np.float32).repeat(8, axis=3).repeat(8, axis=4)
    *seen, unseen = blocks + g.random.random(blocks.shape, np.float32) / 20
    integers, scales, bias = round_weights(graph, [layer], {layer.input: 1 / 120}, seen)["output"]
    exact, scales = layer.weights, scales.reshape(-1, 1, 1, 1).astype(np.float32)

    def output(weights, bias):
        layer.node.inputs[1].values, layer.node.inputs[2].values = weights, bias
        return runner(graph)(unseen)["output"]

    ones = np.ones(16, np.float32)
    wanted, nearest, ours = (
        output(exact, ones),
        output(np.rint(exact / scales) * scales, ones),
        output(integers * scales, bias),
    )
    assert np.abs(ours - wanted).mean() < np.abs(nearest - wanted).mean() / 2


def test_the_most_sensitive_layer_that_fits_the_budget_stays_float():
    g = Sketch()
    x = g.conv(g.image, 3, 8)
    for channels in (8, 8), (8, 8), (8, 64), (64, 8), (8, 1):  # The last is always float.
        x = g.conv(g("Relu", x), *channels)
    graph = finished(g, x)
    layers = find_layers(graph)
    costs = [0, 1, 5, 1000, 1, 0]  # The fourth is 43% of the MACs; the second and third are 5% each.
    costs = {layer.input: np.full(len(SCALES), float(cost)) for layer, cost in zip(layers, costs, strict=True)}
    int8 = choose_int8(graph, layers, costs)
    assert [layer in int8 for layer in layers[1:]] == [True, False, True, True, False]


def test_sensitivity_is_the_weighted_error_of_the_outputs_when_a_tensor_is_really_rounded():
    """Two equal branches, of which one has four times the other's say in the scores, and a third that has none."""
    g, head = Sketch(), Head(classes=2, strides=(8,))
    stem = g.conv(g("Sub", g.image, 0.5), 3, 8, gain=4, size=8)
    sources, mixing = [g("Tanh", stem) for _ in range(3)], weights(g, 2, 8, 1, 1)
    parts = [g("Conv", x, mixing * gain) for x, gain in zip(sources, [1, 4, 0], strict=True)]
    scores = g("Reshape", g("Sub", g("Add", g("Add", *parts[:2]), parts[2]), 1.0), [1, 2, -1])
    boxes = g("Reshape", g.conv(stem, 8, 4, bias=2, gain=0), [1, 4, -1])
    g.image.name, boxes.name, scores.name, g.graph.outputs = "images", "raw_boxes", "raw_scores", [boxes, scores]
    boxes.dtype = scores.dtype = np.float32
    graph = gs.import_onnx(onnx.shape_inference.infer_shapes(to_model(g.graph)))
    sites = [Site(x.name, part.name) for x, part in zip(sources, parts, strict=True)]
    images = g.random.random((30, 1, 3, *SIZE), np.float32)

    index = np.searchsorted(SCALES, 0.02)  # Wide enough to clip nothing of a tanh.
    measured = [costs[index] for costs in measure_sensitivity(graph, head, sites, images).values()]

    run, step, expected = runner(graph, [sources[0].name]), np.float32(SCALES[index]), 0
    for values in map(run, images):
        x, score = values[sources[0].name][0].reshape(8, -1), 1 / (1 + np.exp(-values["raw_scores"][0]))
        error = mixing.reshape(2, 8) @ (np.rint(x / step) * step - x)
        expected += np.sum(score * np.maximum(1 - score, 0.25) ** 2 * error**2)
    assert measured == pytest.approx([expected, 16 * expected, 0], rel=0.1)
