"""The quantized demo model against TensorRT's rules for Q/DQ, and against the float model."""

from math import prod

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnxruntime
import pytest

import trtyolo
from trtyolo.demo import MODEL
from trtyolo.demo.scenes import scene
from trtyolo.golden.boxes import iou
from trtyolo.model.onnx_file import cpu_session, description_of
from trtyolo.precision.network import Simulation
from trtyolo.precision.qdq import with_fp32_scales
from trtyolo.surgery.graph import to_model
from trtyolo.surgery.network import cut_network


def nodes(graph, op):
    return [node for node in graph.nodes if node.op == op]


def made_by(tensor):
    return tensor.inputs[0].op if tensor.inputs else None


def in_int8(convolution):
    return made_by(convolution.inputs[1]) == "DequantizeLinear"


def scales_wanted_of(tensor):
    """By the Q nodes that TensorRT would move up to it."""
    scales = set()
    for reader in tensor.outputs:
        if reader.op == "QuantizeLinear":
            scales.add(reader.inputs[1].values.item())
        elif reader.op in {"Concat", "MaxPool", "Split", "Resize"}:
            scales = scales.union(*map(scales_wanted_of, reader.outputs))
    return scales


def test_q_and_dq_are_symmetric_with_normal_fp16_scales(int8_graph):
    pairs = nodes(int8_graph, "QuantizeLinear") + nodes(int8_graph, "DequantizeLinear")
    assert len(pairs) > 60
    for _, scale, zero in (node.inputs for node in pairs):
        assert zero.values.dtype == np.int8 and not zero.values.any()
        assert scale.values.dtype == np.float16 and (scale.values >= 2**-14).all()


def test_weights_are_per_channel_inputs_per_tensor_and_biases_float(int8_graph):
    convolutions = list(filter(in_int8, nodes(int8_graph, "Conv")))
    assert len(convolutions) > 25
    for node in convolutions:
        source, weights = node.i(0), node.i(1)
        assert (source.op, source.i().op, source.inputs[1].values.shape) == ("DequantizeLinear", "QuantizeLinear", ())
        assert source.inputs[1].values == source.i().inputs[1].values
        integers, scales = (tensor.values for tensor in weights.inputs[:2])
        assert (integers.dtype, scales.shape, weights.attrs["axis"]) == (np.int8, integers.shape[:1], 0)
        assert node.inputs[2].values.dtype == np.float16


def test_no_tensor_is_wanted_at_two_scales(int8_graph, frames, tmp_path):
    trtyolo.convert(MODEL, tmp_path / "m.onnx", precision="int8", calibrate=frames[:2])
    from_stock = gs.import_onnx(onnx.load(tmp_path / "m.onnx"))
    joined = [tensor for node in nodes(from_stock, "Concat") for tensor in node.inputs]
    assert sum(len(tensor.outputs) > 1 and bool(scales_wanted_of(tensor)) for tensor in joined) > 5
    for graph in from_stock, int8_graph:
        assert max(len(scales_wanted_of(tensor)) for node in graph.nodes for tensor in node.outputs) == 1


def test_a_residual_between_int8_layers_has_a_quantized_skip(int8_graph):
    sums = [node for node in nodes(int8_graph, "Add") if scales_wanted_of(node.outputs[0])]
    fusable = [node for node in sums if in_int8(node.i(1).i(0))]  # x + SiLU(Conv(...))
    assert len(fusable) >= 3
    assert {(made_by(node.inputs[0]), made_by(node.inputs[1])) for node in fusable} == {("DequantizeLinear", "Mul")}


def test_the_last_convolutions_and_the_tail_are_untouched(int8_graph, fp32):
    last = [node for node in nodes(int8_graph, "Conv") if node.o().op == "Reshape"]
    assert len(last) == 6 and not any(map(in_int8, last))
    others = [node.op for node in int8_graph.nodes if not node.op.endswith("uantizeLinear")]
    assert sorted(others) == sorted(node.op_type for node in onnx.load(fp32).graph.node)
    assert {reader.op for node in nodes(int8_graph, "DequantizeLinear") for reader in node.outputs[0].outputs} == {
        "Conv",
        "Add",
    }


def test_the_description_tells_what_the_graph_holds(int8, int8_graph):
    convolutions = nodes(int8_graph, "Conv")
    macs = np.array([prod(node.inputs[1].shape) * prod(node.outputs[0].shape[2:]) for node in convolutions])
    description = description_of(onnx.load(int8), int8)
    found = description.quantization
    assert (description.precision, found.images) == ("int8", 12)
    assert 0.9 <= found.int8_share == pytest.approx(macs @ list(map(in_int8, convolutions)) / macs.sum())
    assert set(found.float_layers) == {node.name for node in convolutions if not in_int8(node)}


def test_it_finds_the_toys_of_unseen_scenes_where_the_float_model_does(int8, fp32):
    unseen = [scene(seed).image for seed in range(100, 110)]
    overlaps = []
    for found, wanted in zip(*(trtyolo.Detector(model, "cpu")(unseen) for model in (int8, fp32)), strict=True):
        overlaps += list((iou(wanted.xyxy[:, None], found.xyxy) * (wanted.class_id[:, None] == found.class_id)).max(1))
    assert len(overlaps) > 50
    assert np.mean(np.array(overlaps) > 0.5) >= 0.95 and np.median(overlaps) > 0.97


def test_the_cpu_runs_q_and_dq_as_written(int8, tmp_path):
    options = cpu_session(onnx.load(int8)).get_session_options()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(int8, options, ["CPUExecutionProvider"])
    before, after = ([n.op_type for n in onnx.load(path).graph.node] for path in (int8, tmp_path / "optimized.onnx"))
    assert not [op for op in after if op.startswith("QLinear")]
    assert after.count("QuantizeLinear") == before.count("QuantizeLinear")


def test_it_builds_and_the_engine_is_described_as_the_model_is(int8, rtx, tmp_path):
    (built,) = trtyolo.build(int8, tmp_path / "int8.engine", backend="rtx", target="sm89")
    assert built.manifest.model == description_of(onnx.load(int8), int8)


def test_fp16_is_quantized_to_the_nearest_integer_on_a_cpu():
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 19]> g (float16[4] x) => (int8[4] y) { y = QuantizeLinear(x, scale, zero) }'
    )
    given = {"scale": np.float16(0.5), "zero": np.int8(0)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.array(value), name) for name, value in given.items())
    (quantized,) = cpu_session(model).run(None, {"x": np.float16([0.4, 0.9, -0.9, 1.25])})
    assert quantized.tolist() == [1, 2, -2, 2]


def test_the_form_with_fp32_scales_has_float_weights_and_computes_the_same(int8, frames):
    model = onnx.load(int8)
    other = with_fp32_scales(model)
    onnx.checker.check_model(other, full_check=True)
    graph = gs.import_onnx(other)
    pairs = nodes(graph, "QuantizeLinear") + nodes(graph, "DequantizeLinear")
    assert len(pairs) > 90 and {node.inputs[1].values.dtype.name for node in pairs} == {"float32"}
    assert {made_by(node.inputs[0]) for node in nodes(graph, "DequantizeLinear")} == {"QuantizeLinear"}
    feed = {"images": description_of(model, int8).images_input(frames[:1])}
    before, after = (
        Simulation(to_model(cut_network(one, description_of(one, "m").size_hw)), "m", round_fp16=True).run(feed)
        for one in (model, other)
    )
    np.testing.assert_array_equal(before["raw_scores"], after["raw_scores"])


def test_a_failed_build_is_tried_once_more_in_that_form(int8, rtx, tmp_path, monkeypatch, caplog):
    scales, serialize = [], rtx.Builder.build_serialized_network

    def refusing_fp16_scales(builder, network, config):
        layers = [layer for layer in network if layer.type == rtx.LayerType.DEQUANTIZE]
        scales.append({layer.get_input(1).dtype for layer in layers})
        return None if rtx.float16 in scales[-1] else serialize(builder, network, config)

    monkeypatch.setattr(rtx.Builder, "build_serialized_network", refusing_fp16_scales)
    (built,) = trtyolo.build(int8, tmp_path / "int8.engine", backend="rtx", target="sm89")
    assert scales == [{rtx.float16}, {rtx.float32}] and "Trying once more" in caplog.text
    assert built.manifest.model == description_of(onnx.load(int8), int8) and built.path.exists()
