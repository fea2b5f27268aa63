"""Troubles that people have reported with other YOLO deployments, each as a small input."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest

import trtyolo
from tests import exports
from tests.support import assert_same, run_stock
from trtyolo import Detector, TrtyoloError
from trtyolo.engine.files import Engine
from trtyolo.golden import decode_yolo_output
from trtyolo.model.onnx_file import cpu_session

IMAGE, OTHER = np.random.default_rng(3).integers(0, 256, (2, *exports.SIZE, 3), np.uint8)


@pytest.fixture
def stock(tmp_path):
    return exports.anchor_free(tmp_path / "m.onnx")


def reference(path, image=IMAGE):
    found = decode_yolo_output(run_stock(path, image), image.shape, input_shape=image.shape[:2])
    assert len(found)
    return found


def edit(path, change=None, **metadata):
    model = onnx.load(path)
    onnx.helper.set_model_props(model, metadata)
    if change:
        change(model)
    onnx.save(model, path)
    return path


def pose(path, classes, points, values):
    """A detector with a keypoint branch, decoded as YOLOv8 does it."""
    model = onnx.load(exports.anchor_free(path, classes))
    g = exports.Sketch()
    g.graph = gs.import_onnx(model)
    features = [node.outputs[0] for node in g.graph.nodes if node.op == "Tanh"]
    features.sort(key=lambda tensor: -tensor.shape[2])
    raw = g("Concat", *(g("Reshape", g.conv(x, 8, points * values), [1, points, values, -1]) for x in features), axis=3)
    grids = [np.indices(x.shape[2:])[::-1].reshape(2, -1) for x in features]
    strides = np.repeat(exports.STRIDES, [grid.shape[1] for grid in grids])
    xy = g("Mul", g("Add", g("Mul", g.columns(raw, 0, 2, 2), 2.0), np.hstack(grids) * 1.0), strides * 1.0)
    if values == 3:
        xy = g("Concat", xy, g("Sigmoid", g.columns(raw, 2, 3, 2)), axis=2)
    (boxes,) = g.graph.outputs
    boxes.name = "boxes"
    return g.save(path, [g("Concat", boxes, g("Reshape", xy, [1, points * values, -1]), axis=1)])


@pytest.mark.parametrize(("classes", "points", "values"), [(4, 5, 2), (2, 4, 3), (1, 1, 3), (1, 3, 2), (1, 2, 3)])
def test_any_keypoint_shape_is_read_from_a_graph_without_metadata(tmp_path, classes, points, values):
    stock = pose(tmp_path / "m.onnx", classes, points, values)
    found = Detector(stock, "cpu", top_k=252)(IMAGE, max_det=1)
    table = run_stock(stock, IMAGE)[0][0]
    best = table[:, table[4 : 4 + classes].max(axis=0).argmax()]
    wanted = best[4 + classes :].reshape(points, values)
    wanted[:, :2] = wanted[:, :2].clip(0, exports.SIZE[::-1])
    assert found.class_id.tolist() == [best[4 : 4 + classes].argmax()]
    np.testing.assert_allclose(found.keypoints[0, :, :values], wanted, atol=1e-3)


def test_a_segmenter_with_one_class_keeps_its_mask_coefficients_apart_from_its_scores(tmp_path):
    stock = exports.anchor_based(tmp_path / "m.onnx", classes=1, masks=32)
    found = Detector(stock, "cpu")(IMAGE)
    table = run_stock(stock, IMAGE)[0][0]
    assert set(found.class_id) == {0} and found.mask.shape == (len(found), *exports.SIZE)
    assert found.confidence[0] == pytest.approx((table[:, 4] * table[:, 5]).max(), abs=1e-5)


def test_an_input_with_fewer_anchors_than_detections_runs_and_builds(rtx, tmp_path, monkeypatch):
    large = exports.anchor_free(tmp_path / "large.onnx")
    monkeypatch.setattr(exports, "SIZE", (32, 32))
    small, image = exports.anchor_free(tmp_path / "small.onnx"), IMAGE[:32, :32]
    assert run_stock(small, image)[0].shape[2] == 21
    assert_same(Detector(small, "cpu")(image), reference(small, image))
    assert_same(Detector(large, "cpu", size=32)(image), reference(small, image))
    (built,) = trtyolo.build(small, tmp_path / "m.engine", backend="rtx", target="sm89")
    assert (built.manifest.model.top_k, built.manifest.model.max_det) == (21, 300)


def test_the_class_filter_comes_before_the_limit_on_detections(stock):
    everything = reference(stock)
    rare = next(class_id for class_id in everything.class_id if class_id != everything.class_id[0])
    wanted = everything[everything.class_id == rare][:1]
    for top_k in 252, 1:
        assert_same(Detector(stock, "cpu", max_det=1, top_k=top_k)(IMAGE, classes=[rare], max_det=1), wanted)


def test_every_image_of_a_batch_gets_its_boxes_from_an_export_whose_batch_is_stuck_at_one(stock, tmp_path):
    def free_the_sides(model):
        *_, height, width = model.graph.input[0].type.tensor_type.shape.dim
        height.dim_param, width.dim_param = "height", "width"
        del model.graph.value_info[:]

    wanted = [reference(stock, image) for image in (IMAGE, OTHER, IMAGE)]
    edit(stock, free_the_sides, imgsz=str(list(exports.SIZE)))
    trtyolo.convert(stock, tmp_path / "out.onnx", batch="1:2:4", classic=True)
    blob = np.stack([IMAGE, OTHER, IMAGE])[..., ::-1].transpose(0, 3, 1, 2) / np.float32(255)
    counts, scores = cpu_session(onnx.load(tmp_path / "out.onnx")).run(["num_dets", "det_scores"], {"images": blob})
    for (count,), row, one in zip(counts, scores, wanted, strict=True):
        np.testing.assert_allclose(row[:count], one.confidence, atol=1e-5)
        assert not row[count:].any()


@pytest.mark.parametrize("shape", [(23, 32738), (10000, 1), (1, 1)])
def test_an_image_whose_short_side_would_scale_to_nothing_gives_boxes_inside_it(stock, shape):
    found = Detector(stock, "cpu")(np.full((*shape, 3), 200, np.uint8), conf=0.01)
    assert len(found) and (found.xyxy >= 0).all() and (found.xyxy <= shape[::-1] * 2).all()


def test_an_engine_keeps_the_class_names_of_its_export(rtx, stock, tmp_path):
    names = ("安全帽", 'driver\'s "seat"', "Fußgänger")
    edit(stock, names=repr(dict(enumerate(names))))
    trtyolo.build(stock, tmp_path / "模型.engine", backend="rtx", target="sm89")
    assert Engine.load(tmp_path / "模型.engine").description.class_names == names


def test_a_model_of_one_channel_is_refused_with_both_shapes(stock, tmp_path):
    def grey(model):
        model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 1

    with pytest.raises(TrtyoloError, match=r"takes \[\[1, 1, 96, 128\]\], not one \[batch, 3,"):
        trtyolo.convert(edit(stock, grey), tmp_path / "out.onnx")


@pytest.mark.parametrize("plugin", ["EfficientNMS_TRT", "EfficientIdxNMS_TRT"])
def test_an_export_that_ends_in_another_tools_plugin_needs_no_plugin(stock, tmp_path, plugin):
    wanted = reference(stock)
    g = exports.Sketch()
    g.graph = gs.import_onnx(onnx.load(stock))
    g.graph.outputs[0].name = "decoded"
    rows = g("Transpose", g.graph.outputs[0], perm=[0, 2, 1])
    inputs = [g.columns(rows, 0, 4, 2), g.columns(rows, 4, 7, 2)]
    names = ["num_dets", "det_boxes", "det_scores", "det_classes"]
    kinds = [(np.int32, [1, 1]), (np.float32, [1, 100, 4]), (np.float32, [1, 100]), (np.int32, [1, 100])]
    g.graph.outputs = [gs.Variable(name, *kind) for name, kind in zip(names, kinds, strict=True)]
    g.graph.nodes.append(
        gs.Node(plugin, "nms", {"box_coding": 1, "background_class": [-1]}, inputs, g.graph.outputs, "TRT")
    )
    model = gs.export_onnx(g.graph.cleanup().toposort())
    model.opset_import.append(onnx.helper.make_opsetid("TRT", 1))
    onnx.save(model, tmp_path / "ended.onnx")
    assert_same(Detector(tmp_path / "ended.onnx", "cpu")(IMAGE), wanted)
