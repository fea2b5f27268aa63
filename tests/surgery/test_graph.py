"""What the converted graph is made of."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import trtyolo
from tests import exports
from tests.conftest import ROOT
from tests.support import assert_same, corpus_model, run_stock
from trtyolo import Detector, TrtyoloError
from trtyolo.demo import MODEL
from trtyolo.demo.scenes import scene
from trtyolo.golden import decode_yolo_output

# The types that the ONNX parser of TensorRT 10.3 lists for each operator. So does that of 10.16.
FLOATS = {"FLOAT", "FLOAT16"}
NUMBERS = FLOATS | {"INT32", "INT64"}
PARSER_TAKES = {
    op: types
    for ops, types in {
        "AveragePool Conv ConvTranspose Cos Exp LeakyRelu MatMul MaxPool Resize Sigmoid Sin Softmax Sqrt Tanh": FLOATS,
        "Relu": FLOATS,  # Listed for integers too, but its importer refuses INT32.
        "Abs Add Div Equal Greater Less LessOrEqual Max Min Mul ReduceMax ReduceSum Sub TopK Pad": NUMBERS,
        "Concat Expand Gather GatherElements Reshape Slice Split Transpose Unsqueeze Where": NUMBERS | {"BOOL"},
        "And Not Or": {"BOOL"},
        "QuantizeLinear": FLOATS,
        "DequantizeLinear": {"INT8"},
        "Cast": NUMBERS | {"BOOL", "UINT8"},
    }.items()
    for op in ops.split()
}
# Axes that the importers need as initializers, and sizes that would otherwise make a shape depend on data.
CONSTANT_INPUT = dict.fromkeys(["Expand", "Pad", "ReduceMax", "ReduceSum", "Reshape", "TopK", "Unsqueeze"], 1)
CONSTANT_INPUT["Slice"] = 3


def converted(tmp_path, stock=MODEL, **options):
    trtyolo.convert(stock, tmp_path / "out.onnx", **options)
    return onnx.load(tmp_path / "out.onnx")


def signature(values):
    return {
        value.name: (
            onnx.TensorProto.DataType.Name(value.type.tensor_type.elem_type),
            *(dim.dim_value or dim.dim_param for dim in value.type.tensor_type.shape.dim),
        )
        for value in values
    }


def check_operators(model):
    onnx.checker.check_model(model, full_check=True)
    assert [(opset.domain, 9 <= opset.version <= 20) for opset in model.opset_import] == [("", True)]
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {name: kind[0] for name, kind in signature([*graph.input, *graph.value_info, *graph.output]).items()}
    types |= {tensor.name: onnx.TensorProto.DataType.Name(tensor.data_type) for tensor in graph.initializer}
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    # A constant layer takes neither, and before 10.8 a boolean one can crash TensorRT.
    assert not any(values.dtype in (np.uint8, np.bool_) for values in constants.values())
    for node in graph.node:
        assert types[node.input[1 if node.op_type == "Where" else 0]] in PARSER_TAKES[node.op_type], node
        if node.op_type in CONSTANT_INPUT and node.input[CONSTANT_INPUT[node.op_type] :]:
            assert node.input[CONSTANT_INPUT[node.op_type]] in constants, node
        if node.op_type == "TopK":
            assert constants[node.input[1]].item() <= 3840
        if node.op_type == "Cast" and types[node.input[0]] == "UINT8":
            assert types[node.output[0]] in FLOATS
        if node.op_type == "Conv" and node.input[1] not in constants:  # Only from 10.4 is it inferred.
            assert any(attribute.name == "kernel_shape" for attribute in node.attribute), node
        if node.op_type.endswith("uantizeLinear"):
            scale, zero = (constants[name] for name in node.input[1:])
            assert (scale > 0).all() and zero.dtype == np.int8 and zero.size == scale.size and not zero.any(), node
            assert scale.size == 1 or node.input[0] in constants, "only weights may have a scale for each channel"


@pytest.mark.parametrize("options", [{}, {"precision": "fp16", "batch": "1:2:4"}, {"classic": True, "top_k": 50}])
def test_the_graph_holds_only_fixed_shape_operators_that_tensorrt_10_parses(tmp_path, options):
    check_operators(converted(tmp_path, **options))


@pytest.mark.parametrize(
    "name", ["yolov5n", "yolo26n-seg", "v26_pose_end2end", "v10_end2end", "v8_obb", "v8_embedded_nms"]
)
def test_so_does_that_of_every_family_and_task(corpus, tmp_path, name):
    check_operators(converted(tmp_path, corpus_model(corpus, name), precision="fp16"))


def test_so_does_an_int8_graph(tmp_path):
    stock = exports.anchor_based(tmp_path / "stock.onnx")
    model = converted(tmp_path, stock, precision="int8", batch="1:2:4", calibrate=[scene(1).image])
    assert any(node.op_type == "QuantizeLinear" for node in model.graph.node)
    check_operators(model)


def test_the_documented_inputs_and_outputs(tmp_path):
    graph = converted(tmp_path, precision="fp16", batch="1:2:4", size="160x256", max_det=50).graph
    assert signature(graph.input) == {
        "images": ("UINT8", "batch", 160, 256, 3),
        "conf": ("FLOAT", "batch", 1),
        "iou": ("FLOAT", "batch", 1),
        "agnostic": ("FLOAT", "batch", 1),
        "classes": ("FLOAT", "batch", 6),
    }
    assert list(signature(graph.output).items()) == [
        ("num_dets", ("INT32", "batch", 1)),
        ("det_boxes", ("FLOAT", "batch", 50, 4)),
        ("det_scores", ("FLOAT", "batch", 50)),
        ("det_classes", ("INT32", "batch", 50)),
        ("det_exact", ("INT32", "batch", 1)),
        ("raw_boxes", ("FLOAT16", "batch", 64, 840)),
        ("raw_scores", ("FLOAT16", "batch", 6, 840)),
    ]


def test_the_plugin_lowering_holds_exactly_one_plugin_node(tmp_path):
    model = converted(tmp_path, nms="plugin", conf=0.4, precision="fp16")
    (node,) = (node for node in model.graph.node if node.op_type not in PARSER_TAKES)
    assert (node.op_type, node.output) == ("EfficientNMS_TRT", ["num_dets", "det_boxes", "det_scores", "det_classes"])
    assert onnx.helper.get_node_attr_value(node, "score_threshold") == pytest.approx(0.4)
    with pytest.raises(TrtyoloError, match="--nms standard"):
        Detector(tmp_path / "out.onnx", "cpu")


def test_a_classic_model_has_one_float_input_and_keeps_its_thresholds(tmp_path):
    assert signature(converted(tmp_path, classic=True, conf=0.9).graph.input) == {"images": ("FLOAT", 1, 3, 320, 320)}
    detector, image = Detector(tmp_path / "out.onnx", "cpu"), scene(1).image
    assert_same(detector(image, conf=0.9), decode_yolo_output(run_stock(MODEL, image), image.shape, 0.9))
    for other in {"conf": 0.5}, {"iou": 0.5}, {"classes": [1]}, {"agnostic": True}:
        with pytest.raises(TrtyoloError, match=r"conf 0\.9.*baked in"):
            detector(image, **other)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 4000}, "from 1 to 3840"),
        ({"max_det": 0}, "from 1 to 3840"),
        ({"batch": "4:2:1"}, "MIN:OPT:MAX"),
        ({"batch": 0}, "MIN:OPT:MAX"),
        ({"size": "wide"}, "HxW"),
        ({"size": (100, 200)}, "multiples of 32. Try 96x192"),
        ({"conf": 0.5}, "--classic"),
        ({"classic": True, "iou": 7}, "from 0 to 1"),
        ({"nms": "plugin", "conf": 0.001}, "miscounts"),
        ({"precision": "fp8"}, "fp32, fp16"),
        ({"topk": 5}, "no option 'topk'"),
        ({"outputs": ["boxes"]}, "Choose from: output0"),
    ],
)
def test_a_bad_option_is_refused_with_what_would_do(tmp_path, options, message):
    with pytest.raises(TrtyoloError, match=message):
        converted(tmp_path, **options)


def test_the_plugin_is_refused_for_masks(tmp_path):
    with pytest.raises(TrtyoloError, match="which anchors were kept"):
        converted(tmp_path, exports.anchor_based(tmp_path / "m.onnx", masks=4), nms="plugin")


@pytest.fixture
def script(tmp_path):
    def run(name, source, *rest):
        target = tmp_path / f"{name}.onnx"
        subprocess.run([sys.executable, ROOT / "graph" / f"{name}.py", source, target, *rest], check=True)
        return target

    return run


def test_the_folding_script_suits_tensorrt_10_where_selection_reads_agnostic(corpus, script):
    check_operators(onnx.load(script("02_fold_dfl", corpus_model(corpus, "v10_end2end"))))


def test_the_graph_scripts_run(script):
    image = scene(2).image
    wanted = decode_yolo_output(run_stock(MODEL, image), image.shape)
    assert sorted(output.shape[1] for output in run_stock(script("01_cut_head", MODEL), image)) == [6] * 3 + [64] * 3
    _, score, _, valid = run_stock(script("02_fold_dfl", MODEL), image)
    best = np.sort(run_stock(MODEL, image)[0][0, 4:].max(axis=0))[::-1]
    np.testing.assert_allclose(score[valid], best[best > 0.25], atol=1e-5)
    detector = script("03_append_efficient_nms", MODEL, "standard")
    assert_same(Detector(detector, "cpu")(image), wanted)
    assert_same(Detector(script("04_fp16", detector), "cpu")(image), wanted, px=1, score=0.01)


def test_the_plugin_gets_the_attributes_and_ranges_that_its_creator_checks(tmp_path):
    node = next(node for node in converted(tmp_path, nms="plugin", iou=0).graph.node if node.domain)
    given = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    assert {name: type(value) for name, value in given.items()} == {
        "plugin_version": bytes,
        **dict.fromkeys(["score_threshold", "iou_threshold"], float),
        **dict.fromkeys(["max_output_boxes", "background_class", "score_activation", "box_coding"], int),
        "class_agnostic": int,
    }
    assert 0 < given["iou_threshold"] < 1e-30
