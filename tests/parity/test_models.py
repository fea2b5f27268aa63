"""Every kind of stock export and of candidate that `verify` takes."""

from functools import partial

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
from onnx import TensorProto, helper

import trtyolo
from tests import exports
from tests.parity.faults import Editor
from trtyolo import TrtyoloError
from trtyolo.demo import MODEL
from trtyolo.precision.network import Simulation
from trtyolo.surgery.graph import reroute

SKETCHES = {
    **{end: partial(exports.anchor_free, ending=end) for end in ("transposed", "apart", "logits", "branches")},
    "branches of 64 and 60": partial(exports.anchor_free, ending="branches", classes=60),
    "normalized": partial(exports.anchor_free, ending="normalized"),
    **{f"v5 {end}": partial(exports.anchor_based, ending=end) for end in ("decoded", "grids")},
    "v5 masks": partial(exports.anchor_based, masks=4),
}


def assert_all_same(result):
    assert result
    assert all(one.objects["same"] > 0.95 * one.stock_boxes > 0 for one in result.verdicts)


@pytest.mark.parametrize("kind", SKETCHES)
def test_each_shape_of_output(kind, frames, tmp_path):
    stock = SKETCHES[kind](tmp_path / "stock.onnx")
    hints = {"anchors": exports.ANCHORS} if "grids" in kind else {}
    trtyolo.convert(stock, tmp_path / "out.onnx", **hints)
    assert_all_same(trtyolo.verify(stock, tmp_path / "out.onnx", frames[:3], **hints))


@pytest.mark.parametrize(
    ("name", "options", "check"),
    [
        ("v8_seg", {}, "mask drift"),
        ("v26_pose_end2end", {}, "keypoint drift"),
        ("v8_obb", {}, "box drift"),
        ("v8_embedded_nms", {}, "box drift"),
        ("v8_half", {}, "box drift"),
        ("v8_batch4_192x320", {"batch": "1:3:3"}, "box drift"),
        ("v8_dynamic", {"size": "192x256"}, "box drift"),
    ],
)
def test_each_family_and_task(name, options, check, corpus, tmp_path):
    stock, photos = corpus / "untrained" / f"{name}.onnx", sorted((corpus / "coco" / "val").iterdir())[2:9]
    trtyolo.convert(stock, tmp_path / "out.onnx", **options)
    (verdict,) = trtyolo.verify(stock, tmp_path / "out.onnx", photos).verdicts
    assert verdict.failures == []
    assert verdict.checks[check].value < 0.01


def test_a_static_stock_export_is_compared_at_another_size(converted, frames):
    assert_all_same(trtyolo.verify(MODEL, converted(size="256x320"), frames))


def test_baked_thresholds_are_those_compared_at(converted, frames):
    classic = converted(classic=True, conf=0.5, iou=0.45)
    result = trtyolo.verify(MODEL, classic, frames[:4])
    assert_all_same(result)
    assert (result.verdicts[0].conf, result.verdicts[0].iou) == (0.5, 0.45)
    with pytest.raises(TrtyoloError, match=r"conf 0\.5, iou 0\.45"):
        trtyolo.verify(MODEL, classic, frames, conf=0.25)


def test_another_tool_s_four_outputs_in_any_order(converted, dataset, tmp_path):
    g = Editor(converted(classic=True))
    outputs = {tensor.name: tensor for tensor in g.graph.outputs}
    g.graph.outputs = [outputs[name] for name in ("det_classes", "det_boxes", "num_dets", "det_scores")]
    for index, tensor in enumerate(g.graph.outputs):
        tensor.name = f"out{index}"
    del g.model.metadata_props[:]
    result = trtyolo.verify(MODEL, g.save(tmp_path / "theirs.onnx"), dataset / "images", labels=dataset / "labels")
    assert_all_same(result)
    (verdict,) = result.verdicts
    assert verdict.precision == "fp32"
    assert (verdict.accuracy.conf, verdict.accuracy.change) == (0.25, pytest.approx(0))


def test_another_tool_s_fp16_is_simulated(frames, tmp_path):
    g = Editor(MODEL)
    convolution = next(node for node in g.graph.nodes if node.op == "Conv")
    image, *weights = convolution.inputs
    narrow = g("Cast", image, to=TensorProto.FLOAT16)
    convolution.inputs = [narrow, *(gs.Constant(one.name, one.values.astype(np.float16)) for one in weights)]
    result, convolution.outputs[0] = convolution.outputs[0], gs.Variable("half")
    reroute(result, g("Cast", convolution.outputs[0], to=TensorProto.FLOAT))
    (verdict,) = trtyolo.verify(MODEL, g.save(tmp_path / "half.onnx"), frames[:4]).verdicts
    assert (verdict.passed, verdict.precision, verdict.ran_on) == (True, "fp16", "simulated")


def test_simulation_rounds_each_step_as_numpy_does_and_sees_a_hidden_overflow():
    steps = [("Mul", ["x", "x"], "square"), ("Add", ["square", "x"], "sum"), ("Tanh", ["sum"], "bounded")]
    x, *outputs = (helper.make_tensor_value_info(name, TensorProto.FLOAT16, [50]) for name in ("x", "sum", "bounded"))
    graph = helper.make_graph([helper.make_node(op, ins, [out], out) for op, ins, out in steps], "g", [x], outputs)
    session = Simulation(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9), "m", True)
    values = np.random.default_rng(0).normal(0, 9, 50).astype(np.float16)
    np.testing.assert_array_equal(session.run({"x": values.astype(np.float32)})["sum"], values * values + values)
    assert session.overflow is None
    assert (session.run({"x": np.full(50, 256, np.float32)})["bounded"] == 1).all()
    assert session.overflow == "square (Mul)"


def test_what_cannot_run_here_says_what_can(converted, frames):
    with pytest.raises(TrtyoloError, match=r"EfficientNMS_TRT.*Verify the engine"):
        trtyolo.verify(MODEL, converted(nms="plugin"), frames)
    with pytest.raises(TrtyoloError, match="Give the stock export first"):
        trtyolo.verify(converted(), MODEL, frames)


def test_a_model_that_is_no_detector_is_refused(frames, tmp_path):
    model = onnx.load(MODEL)
    model.graph.node.append(helper.make_node("Flatten", ["output0"], ["flat"]))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("flat", TensorProto.FLOAT, None))
    onnx.save(model, tmp_path / "flat.onnx")
    with pytest.raises(TrtyoloError, match=r"flat\.onnx gives \[1, 21000\], which is not a YOLO output"):
        trtyolo.verify(MODEL, tmp_path / "flat.onnx", frames)
