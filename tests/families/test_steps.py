"""Whatever stands before an export's first convolution or after its last is kept, or the export is refused."""

import numpy as np
import onnx
import pytest

import trtyolo
from tests import exports
from tests.exports import SIZE, Sketch
from tests.families.own import PICTURES, RGB, answer, corners, detect, run
from tests.support import assert_same, oracle
from trtyolo import TrtyoloError
from trtyolo.model.head import AnchorFree, Decoded

MEAN, STD = np.reshape([0.4, 0.5, 0.45], (3, 1, 1)), np.reshape([0.9, 1.1, 0.8], (3, 1, 1))
BEFORE = {
    "mean": lambda g, x: g("Div", g("Sub", x, MEAN - 0.45), STD),
    "gamma": lambda g, x: g("Pow", g("Abs", x), 0.8),
    "clip": lambda g, x: g("Clip", x, 0.1, 0.8),
    "blur": lambda g, x: g("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4),
    "invert": lambda g, x: g("Sub", 1.0, x),
    "mask": lambda g, x: g("Mul", x, np.tri(*SIZE, 60)),
    "less its mean": lambda g, x: g("Sub", x, g("Sub", g("ReduceMean", x, axes=[1, 2, 3]), 0.45)),
}
LOGITS = {
    "gain": lambda g, x: g("Mul", x, g.random.uniform(0.7, 1.3, (1, x.shape[1], 1, 1))),
    "bias": lambda g, x: g("Add", x, g.random.uniform(0, 0.5, (x.shape[1], 1, 1))),
    "by place": lambda g, x: g("Add", x, g.random.uniform(0, 0.3, x.shape[2:])),
    "cap": lambda g, x: g("Min", x, 1.0),
    "rare cap": lambda g, x: g("Clip", x, -30.0, 5.0),
    "soft": lambda g, x: g("Mul", g("Tanh", g("Div", x, 4.0)), 4.0),
    "pool": lambda g, x: g("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4),
}
# Each takes and gives boxes [1, 4, A] and class scores [1, 3, A].
AFTER = {
    "reorder": lambda g, b, s: (b, g("Gather", s, [2, 0, 1], axis=1)),
    "zero a class": lambda g, b, s: (b, g("Mul", s, np.reshape([1.0, 0, 1], (3, 1)))),
    "merge": lambda g, b, s: (b, g("Max", s, g("Mul", g.columns(s, 0, 1), 0.9))),
    "calibrate": lambda g, b, s: (b, g("Pow", s, 0.7)),
    "lower": lambda g, b, s: (b, g("Mul", s, 0.98)),
    "softmax": lambda g, b, s: (b, g("Softmax", g("Mul", s, 4.0), axis=1)),
    "threshold": lambda g, b, s: (b, g("Where", g("Greater", s, 0.4), s, 0.0)),
    "only wide": lambda g, b, s: (b, g("Mul", s, g("Cast", g("Greater", g.columns(b, 2, 3), 20.0), to=1))),
    "no specks": lambda g, b, s: (b, g("Where", g("Greater", g.columns(b, 2, 3), 2.0), s, 0.0)),
    "only left": lambda g, b, s: (b, g("Mul", s, g("Cast", g("Less", g.columns(b, 0, 1), 80.0), to=1))),
    "shift": lambda g, b, s: (g("Add", b, np.reshape([0.5, -3, 0, 0], (4, 1))), s),
    "grow": lambda g, b, s: (g("Mul", b, np.reshape([1, 1, 1.1, 1.2], (4, 1))), s),
    "least size": lambda g, b, s: (g("Max", b, np.reshape([-1e4, -1e4, 24, 24], (4, 1))), s),
    "round": lambda g, b, s: (g("Ceil", b), s),
    "halve": lambda g, b, s: (g("Mul", b, 0.5), s),
    "mirror": lambda g, b, s: (
        g("Add", g("Mul", b, np.reshape([-1.0, 1, 1, 1], (4, 1))), np.reshape([128.0, 0, 0, 0], (4, 1))),
        s,
    ),
    "backwards": lambda g, b, s: [g("Slice", x, [-1], [-(10**6)], [2], [-1]) for x in (b, s)],
    "drop rows": lambda g, b, s: [g.columns(x, 0, 200, 2) for x in (b, s)],
}


def edited(folder, anchors=False, before=(), logits=(), after=(), **feed):
    """A tiny export with these steps, which gives [1, 4 + 3, A] and is fed as `feed` says."""
    g, feed = Sketch((exports.anchor_based if anchors else exports.anchor_free)(folder / "plain.onnx")), RGB | feed
    last = [node.outputs[0] for node in g.graph.nodes if node.op == "Conv" and node.inputs[1].shape[1] == 8]
    for name in logits:
        for tensor in last if anchors else [tensor for tensor in last if tensor.shape[1] == 3]:
            g.after(tensor, lambda x, name=name: LOGITS[name](g, x))
    for name in before:
        g.before(lambda x, name=name: BEFORE[name](g, x))
    if feed["channels"] == "bgr":
        reversal = np.eye(3)[::-1].reshape(3, 3, 1, 1)
        g.before(lambda x: g("Conv", x, reversal) if anchors else g("Gather", x, [2, 1, 0], axis=1))
    if feed["white"] == 255:
        g.before(lambda x: g("Div", g("Cast", x, to=1), 255.0), feed["dtype"])
    if feed["channels_last"]:
        g.before(lambda x: g("Transpose", x, perm=[0, 3, 1, 2]), feed["dtype"], [1, *SIZE, 3])
    table = g("Transpose", g.graph.outputs[0], perm=[0, 2, 1]) if anchors else g.graph.outputs[0]
    boxes, scores = g.columns(table, 0, 4), g.columns(table, 4 + anchors, 99)
    scores = g("Mul", scores, g.columns(table, 4, 5)) if anchors else scores
    for name in after:
        boxes, scores = AFTER[name](g, boxes, scores)
    return g.save(folder / "edited.onnx", [g("Concat", boxes, scores, axis=1)])


def assert_its_own(path, found, **feed):
    for picture, one in zip(PICTURES, found, strict=True):
        table = run(path, picture, **feed)[0].T
        assert_same(one, answer(corners(table), table[:, 4:]))


def _with_the_option_that_is_asked_for(path, channels):
    try:
        return detect(path)
    except TrtyoloError as error:
        if "--channels" not in str(error):
            raise
    return detect(path, channels=channels)


def test_random_steps_give_the_exports_own_answer_or_a_refusal(tmp_path):
    kept = 0
    for seed in range(60):
        random = np.random.default_rng(seed)
        steps = {
            place: random.choice(list(names), random.integers(most + 1), replace=False).tolist()
            for place, names, most in [("before", BEFORE, 2), ("logits", LOGITS, 1), ("after", AFTER, 2)]
        }
        white, dtype = [(1, np.float32), (255, np.float32), (255, np.uint8)][random.integers(3)]
        feed = {
            "channels": random.choice(["rgb", "bgr"]),
            "white": white,
            "dtype": dtype,
            "channels_last": seed % 5 == 0,
        }
        print(seed, steps, feed)
        path = edited(tmp_path, seed % 3 == 0, **steps, **feed)
        try:
            found = _with_the_option_that_is_asked_for(path, str(feed["channels"]))
        except TrtyoloError:
            continue
        assert_its_own(path, found, **feed)
        kept += sum(map(len, found)) > 0
    assert kept >= 30


@pytest.mark.parametrize(
    "steps",
    [
        {"channels": "bgr"},
        {"channels": "bgr", "anchors": True},
        {"white": 255},
        {"white": 255, "dtype": np.uint8, "channels_last": True, "channels": "bgr"},
        {"before": ["mean"], "white": 255},
        {"logits": ["gain"], "anchors": True},
        {"logits": ["rare cap"]},
        {"after": ["reorder"]},
        {"after": ["zero a class", "calibrate"]},
        {"after": ["only wide"], "anchors": True},
    ],
    ids=str,
)
def test_common_steps_are_kept_and_verify(tmp_path, steps):
    path = edited(tmp_path, **steps)
    found = detect(path, batch=2)
    assert all(map(len, found))
    assert_its_own(path, found, **{name: value for name, value in steps.items() if name in RGB})
    trtyolo.convert(path, tmp_path / "converted.onnx")
    assert trtyolo.verify(path, tmp_path / "converted.onnx", PICTURES, min_images=1, min_boxes=1)


@pytest.mark.parametrize(("picks", "names"), [([2, 0], ("cat", "ant")), ([1, 2, 0], ("bee", "cat", "ant"))])
def test_names_follow_the_classes_that_an_export_picks(tmp_path, picks, names):
    g = Sketch(exports.anchor_free(tmp_path / "plain.onnx"))
    path = g.save(
        tmp_path / "picked.onnx", [g("Gather", g.graph.outputs[0], [0, 1, 2, 3, *(4 + i for i in picks)], axis=1)]
    )
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {"names": str({0: "ant", 1: "bee", 2: "cat"})})
    onnx.save(model, path)
    assert trtyolo.convert(path, tmp_path / "converted.onnx").class_names == names
    assert_its_own(path, detect(path))


def _top_k(folder, nms, bonus=0.0, below=None, padding=None):
    """The 100 best anchors, then perhaps ONNX's NMS, as YOLO-NAS exports them."""
    g = Sketch(exports.seventeen_bins(folder / "plain.onnx"))
    boxes, scores = g.graph.outputs
    if padding is not None:  # Ultralytics adds empty images to a dynamic batch, and empty rows for rotated boxes.
        boxes, scores = (
            g.columns(g("Concat", x, np.zeros((1, 30 if padding else 252, width)), axis=padding), 0, 1, axis=0)
            for x, width in [(boxes, 4), (scores, 3)]
        )
    best = g("ReduceMax", scores, axes=[2], keepdims=0)
    _, index = g.graph.layer(op="TopK", inputs=[best, np.array([100])], outputs=["best", "index"], attrs={"axis": 1})
    boxes, scores = (g("Gather", x, g("Reshape", index, [-1]), axis=1) for x in (boxes, scores))
    if nms:
        chosen = g("NonMaxSuppression", boxes, g("Transpose", scores, perm=[0, 2, 1]), [50], _one(0.7), _one(0.25))
        row, label = (g("Reshape", g.columns(chosen, at, at + 1), [-1]) for at in (2, 1))
        score = g("GatherND", g("Transpose", scores, perm=[0, 2, 1]), chosen)
        rest = [g("Reshape", x, [1, -1, 1]) for x in (g("Add", score, bonus), g("Cast", label, to=1))]
        rows = g("Concat", g("Gather", boxes, row, axis=1), *rest, axis=2)
        return g.save(folder / "top.onnx", [g("Compress", rows, g("Less", label, [below]), axis=1) if below else rows])
    return g.save(folder / "top.onnx", [boxes, scores])


def _one(value):
    return np.array([value], np.float32)


@pytest.mark.parametrize(("nms", "padding"), [(True, None), (False, None), (True, 0), (True, 1)])
def test_a_top_k_before_nms_does_not_make_a_head_nms_free(tmp_path, nms, padding):
    path = _top_k(tmp_path, nms, padding=padding)
    for picture, found in zip(PICTURES, detect(path), strict=True):
        assert_same(found, answer(*run(tmp_path / "plain.onnx", picture)))
    head = trtyolo.convert(path, tmp_path / "converted.onnx").head
    assert (head.nms_free, head.classes, type(head.boxes)) == (False, 3, AnchorFree)
    assert trtyolo.verify(path, tmp_path / "converted.onnx", PICTURES, min_images=1, min_boxes=1)


@pytest.mark.parametrize("anchors", [False, True])
@pytest.mark.parametrize("form", ["top left", "clipped corners"])
def test_other_forms_of_a_box_are_known(tmp_path, anchors, form):
    g = Sketch(plain := edited(tmp_path, anchors))
    centre, size, scores = (g.columns(g.graph.outputs[0], *span) for span in [(0, 2), (2, 4), (4, 7)])
    near, far = (g(op, centre, g("Div", size, 2.0)) for op in ("Sub", "Add"))
    box = [near, size] if form == "top left" else [g("Clip", corner, -20.0, 150.0) for corner in (near, far)]
    table = run(plain, PICTURES[0])[0].T
    xyxy = corners(table) if form == "top left" else corners(table).clip(-20, 150)
    path = g.save(tmp_path / "other.onnx", [g("Concat", *box, scores, axis=1)])
    assert_same(detect(path)[0], answer(xyxy, table[:, 4:]))
    trtyolo.convert(path, tmp_path / "converted.onnx")
    assert trtyolo.verify(path, tmp_path / "converted.onnx", PICTURES, min_images=1, min_boxes=1)


def test_an_input_that_had_a_mean_taken_off_needs_its_options(tmp_path):
    g = Sketch(plain := edited(tmp_path))
    g.before(lambda x: g("Add", g("Mul", x, 0.25), 0.75))
    path = g.save(tmp_path / "centred.onnx", g.graph.outputs)
    with pytest.raises(TrtyoloError, match="--mean"):
        detect(path)
    assert_its_own(plain, detect(path, input_range=1, mean=(0.75,) * 3, std=(0.25,) * 3))


def test_a_step_that_no_random_input_reaches_is_still_kept(tmp_path):
    head = trtyolo.convert(edited(tmp_path, after=["no specks"]), tmp_path / "converted.onnx").head
    assert isinstance(head.boxes, Decoded)


def test_a_step_after_the_exports_nms_is_refused(tmp_path):
    with pytest.raises(TrtyoloError, match="after it has chosen among its boxes"):
        detect(_top_k(tmp_path, nms=True, bonus=-0.05))


def test_a_filter_on_classes_after_nms_is_refused_even_if_no_planted_object_meets_it(tmp_path):
    with pytest.raises(TrtyoloError, match="filters or renumbers"):
        detect(_top_k(tmp_path, nms=True, below=79))


@pytest.mark.parametrize("multiplied", [False, True])
def test_objectness_is_found_after_the_classes_too(tmp_path, multiplied):
    g = Sketch(plain := exports.anchor_based(tmp_path / "plain.onnx"))
    boxes, objectness, scores = (g.columns(g.graph.outputs[0], *span, axis=2) for span in [(0, 4), (4, 5), (5, 8)])
    scores = g("Mul", scores, objectness) if multiplied else scores
    path = g.save(tmp_path / "last.onnx", [g("Concat", boxes, scores, objectness, axis=2)])
    (table,) = run(plain, PICTURES[0])
    wanted = answer(corners(table), table[:, 4:5] * table[:, 5:])
    assert len(wanted["xyxy"])
    assert_same(detect(path)[0], wanted)


def test_some_of_a_models_keypoints_are_kept_and_angles_in_degrees_are_refused(corpus, tmp_path):
    g = Sketch(corpus / "trained" / "yolov8n-pose.onnx")
    path = g.save(tmp_path / "head.onnx", [g.columns(g.graph.outputs[0], 0, 5 + 5 * 3)])
    image, record = next((image, record) for image, record in oracle(corpus, "yolov8n-pose") if record["class_id"])
    assert_same(detect(path, [image])[0], record | {"keypoints": np.array(record["keypoints"])[:, :5]})
    with pytest.raises(TrtyoloError, match="no rectangle"):
        detect(corpus / "untrained" / "v8_obb.onnx", resize="stretch")
    g = Sketch(corpus / "untrained" / "v8_obb.onnx")
    path = g.save(
        tmp_path / "degrees.onnx", [g("Mul", g.graph.outputs[0], np.reshape([1.0] * 7 + [180 / np.pi], (8, 1)))]
    )
    with pytest.raises(TrtyoloError, match="radians"):
        detect(path)


def test_a_model_that_barely_responds_is_refused_until_its_range_is_given(tmp_path):
    g = Sketch(exports.anchor_free(tmp_path / "plain.onnx"))
    for node in g.graph.nodes:
        if node.op == "Conv" and node.inputs[1].shape[1] == 3:
            node.inputs[1].values = node.inputs[1].values / 1e5
    path = g.save(tmp_path / "faint.onnx", g.graph.outputs)
    with pytest.raises(TrtyoloError, match="--input-range"):
        detect(path)
    table = run(path, PICTURES[0], white=255 * 400)[0].T
    found = detect(path, input_range=255, std=(1 / 400,) * 3)[0]
    assert len(found)
    assert_same(found, answer(corners(table), table[:, 4:]))
