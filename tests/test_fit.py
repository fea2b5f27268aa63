"""`fit`: canvases, and the boxes that come of them."""

import json

import cv2
import numpy as np
import onnx
import pytest
from PIL import Image

import trtyolo
from tests import exports
from tests.support import assert_same, corpus_model, oracle, run_stock
from tests.surgery.test_corpus import resized_by_hand
from trtyolo import Detector, TrtyoloError
from trtyolo.cli import run
from trtyolo.demo import MODEL
from trtyolo.demo.scenes import scene
from trtyolo.engine.recipes import load_recipe
from trtyolo.golden import decode_yolo_output
from trtyolo.media.images import image_size, load_image
from trtyolo.model.canvas import canvases_for, every_canvas, letterbox_on
from trtyolo.model.preprocess import Preprocess

USUAL = Preprocess()


def fitted(tmp_path, stock=MODEL, name="out.onnx", **options):
    return trtyolo.convert(stock, tmp_path / name, **options)


@pytest.mark.parametrize(
    ("shapes", "side", "step", "wanted"),
    [
        (["16:9"], 640, 32, [(384, 640)]),
        (["9:16", "4:3", "1920:1080", "16:9"], 640, 32, [(384, 640), (640, 384), (480, 640)]),
        (["2.39:1", "1:1"], 640, 32, [(288, 640), (640, 640)]),
        (["16:9"], 3840, 32, [(2176, 3840)]),
        (["16:9"], 1280, 64, [(768, 1280)]),
        (["100000:1"], 320, 32, [(32, 320)]),
        (["ANY", "4:3"], 64, 32, [(32, 64), (64, 32), (64, 64)]),
    ],
)
def test_a_ratio_gives_its_canvas(shapes, side, step, wanted):
    assert list(canvases_for(shapes, side, step, USUAL)) == wanted


def test_a_frame_keeps_its_scale_and_is_padded_only_up_to_the_stride():
    canvases = every_canvas(640, 32)
    for height, width in np.random.default_rng(0).integers(20, 3000, (500, 2)).tolist():
        box = letterbox_on((height, width), (640, 640), canvases, USUAL)
        resized = [round(side * (640 / max(height, width))) for side in (height, width)]
        padding = [(640 - side) % 32 for side in resized]
        assert (list(box.resized_hw), [box.top, box.left]) == (resized, [pad // 2 for pad in padding])
        assert list(box.input_hw) == np.add(resized, padding).tolist()


@pytest.mark.parametrize(
    ("image_hw", "canvas", "resized"),
    [
        ((1080, 1920), (384, 640), (360, 640)),
        ((100, 1000), (384, 640), (64, 640)),
        ((3843, 6400), (384, 640), (384, 640)),
        ((400, 600), (480, 640), (427, 640)),
        ((1000, 500), (480, 640), (480, 240)),
    ],
)
def test_a_frame_takes_the_smallest_canvas_that_holds_it_or_else_shrinks_least(image_hw, canvas, resized):
    box = letterbox_on(image_hw, (480, 640), ((384, 640), (480, 640)), USUAL)
    assert (box.input_hw, box.resized_hw) == (canvas, resized)


def test_fitted_to_any_a_static_export_gives_the_boxes_of_its_pt_file(corpus):
    with Detector(corpus_model(corpus, "yolov8n"), "cpu", fit="any") as detect:
        for image, wanted in oracle(corpus, "yolov8n.pt", 60):
            assert_same(detect(image), wanted, px=0.1)


def test_attention_takes_every_canvas_in_one_graph(corpus, tmp_path):
    stock = corpus_model(corpus, "yolo11n")
    detect, (photo, _) = Detector(stock, "cpu", fit=["16:9", "3:4"], batch="1:2:2"), next(oracle(corpus, "yolo11n"))
    for canvas in (384, 640), (640, 480):
        image, reference = cv2.resize(photo, canvas[::-1]), resized_by_hand(stock, tmp_path / f"{canvas}.onnx", *canvas)
        wanted = decode_yolo_output(run_stock(reference, image), image.shape, input_shape=canvas)
        assert len(wanted)
        for found in detect([image, image]):
            assert_same(found, wanted, px=0.1)


def test_a_dynamic_export_gives_its_own_answer_on_each_canvas(corpus):
    stock, seen = corpus_model(corpus, "v8_dynamic"), 0
    detect = Detector(stock, "cpu", fit="any", top_k=1024)
    for (photo, _), canvas in zip(
        oracle(corpus, "v8_dynamic"), [(32, 320), (320, 96), (192, 320), (320, 320)], strict=False
    ):
        image = cv2.resize(photo, canvas[::-1])
        wanted = decode_yolo_output(run_stock(stock, image, canvas), image.shape, 0.1, input_shape=canvas)
        assert_same(detect(image, conf=0.1), wanted, px=0.1)
        seen += bool(len(wanted))
    assert seen >= 3


TOYS = {
    "anchor-free": exports.anchor_free,
    "anchors and masks": lambda path: exports.anchor_based(path, masks=4),
    "yolox": exports.yolox,
}


@pytest.mark.parametrize("options", [{}, {"top_k": 4}, {"classic": True, "batch": 2}], ids=["graph", "host", "classic"])
@pytest.mark.parametrize("toy", TOYS)
def test_one_graph_for_several_canvases_equals_a_static_one_for_each(tmp_path, toy, options):
    stock = TOYS[toy](tmp_path / "m.onnx")
    images = [scene(seed, shape).image for seed, shape in enumerate([(64, 128), (128, 32), (256, 256), (128, 256)])]
    detect = Detector(stock, "cpu", **{"fit": "any", "batch": "1:2:4", "top_k": 1024} | options)
    for image, found in zip(images, detect(images), strict=True):
        canvas = [side * 128 // max(image.shape[:2]) for side in image.shape[:2]]
        wanted = Detector(stock, "cpu", size=canvas)(image)
        assert len(wanted) > 2
        assert_same(found, wanted)


@pytest.mark.parametrize("name", ["yolo26n-seg", "yolov8n-pose", "v8_obb", "v10_end2end", "v8_p2", "yolov5n"])
def test_every_task_is_verified_from_its_static_export(corpus, tmp_path, name):
    stock, photos = (
        corpus_model(corpus, name),
        [image for image, found in oracle(corpus, name, 12) if found["class_id"]],
    )
    fitted(tmp_path, stock, fit="any", size=256)
    result = trtyolo.verify(stock, tmp_path / "out.onnx", photos[:6], conf=0.1, min_images=1, min_boxes=1)
    assert result, repr(result)
    assert result.verdicts[0].stock_resized and result.verdicts[0].objects["same"] > 0


def test_verify_finds_a_fault_in_a_fitted_model_and_says_that_it_resized_the_export(tmp_path):
    fitted(tmp_path, fit="16:9", precision="fp16")
    fitted(tmp_path, name="swapped.onnx", size="192x256", channels="bgr")
    images = [scene(seed, (360, 640)).image for seed in range(40)]
    result = trtyolo.verify(MODEL, [tmp_path / "out.onnx", tmp_path / "swapped.onnx"], images)
    assert [verdict.passed for verdict in result.verdicts] == [True, False]
    assert result.rows()["stock export"] == ["resized", "resized"]


def test_one_calibration_serves_every_canvas(tmp_path):
    phases = []
    calibrate, progress = [scene(seed).image for seed in range(6)], lambda phase, done, _: phases.append((phase, done))
    fitted(tmp_path, fit=["16:9", "9:16"], precision="int8", calibrate=calibrate, progress=progress)
    assert phases.count(("Measuring layers", 0)) == 1
    for shape in (360, 640), (640, 360):
        drawn = scene(50, shape, count=4)
        assert sorted(Detector(tmp_path / "out.onnx", "cpu")(drawn.image, conf=0.5).class_id) == sorted(drawn.class_id)


def test_one_canvas_gives_a_static_graph_and_several_leave_its_sides_open(tmp_path):
    def shape(**options):
        fitted(tmp_path, **options)
        graph = onnx.load(tmp_path / "out.onnx").graph
        return [dim.dim_value or dim.dim_param for dim in graph.input[0].type.tensor_type.shape.dim]

    assert shape(fit=["16:9", "1366:768"]) == [1, 192, 320, 3]
    assert shape(fit=["16:9", "4:3"]) == [1, "height", "width", 3]


@pytest.mark.parametrize(
    ("options", "top_k", "max_det"),
    [
        ({"size": 640}, 1024, 300),
        ({"size": 640, "fit": "16:9"}, 640, 300),
        ({"size": 1280}, 3072, 1200),
        ({"size": 1280, "classic": True}, 3840, 1200),
        ({"size": 1280, "max_det": 50}, 3072, 50),
    ],
)
def test_k_and_max_det_follow_the_input(tmp_path, options, top_k, max_det):
    description = fitted(tmp_path, exports.anchor_free(tmp_path / "m.onnx"), **options)
    assert (description.top_k, description.max_det) == (top_k, max_det)
    assert not description.baked or description.baked.max_det == max_det


def test_a_large_input_keeps_more_than_300_objects(tmp_path):
    tiles = [scene(seed, (320, 320), count=14) for seed in range(36)]
    mosaic = np.vstack([np.hstack([tile.image for tile in tiles[row::6]]) for row in range(6)])
    cv2.imwrite(str(tmp_path / "m.png"), mosaic)
    assert run(["predict", str(MODEL), str(tmp_path / "m.png"), "--size", "1920", "--json", str(tmp_path / "o")]) == 0
    assert len(json.loads((tmp_path / "o").read_text())["class_id"]) == pytest.approx(36 * 14, rel=0.1)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_pictures_header_gives_the_size_that_it_loads_at(tmp_path, suffix, orientation):
    exif, path = Image.Exif(), tmp_path / f"m.{suffix}"
    exif[0x0112] = orientation
    Image.new("RGB", (30, 20)).save(path, exif=exif)
    assert image_size(path) == load_image(path).shape[:2] == ((30, 20) if orientation > 4 else (20, 30))


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "16 9").mkdir()
    for name, shape in {"a.jpg": (360, 640), "b.png": (720, 1280), "c.jpg": (400, 300)}.items():
        cv2.imwrite(str(folder / name), scene(0, shape).image)
    return folder


def test_a_source_is_measured(tmp_path, folder):
    (folder / "broken.jpg").write_bytes(b"no")
    (folder / "list.txt").write_text("c.jpg\n")
    writer = cv2.VideoWriter(str(tmp_path / "v.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 10, (200, 100))
    writer.write(np.zeros((100, 200, 3), np.uint8))
    writer.release()
    assert fitted(tmp_path, fit=folder).canvases == ((192, 320), (320, 256))
    assert fitted(tmp_path, fit=[str(folder / "*.png"), "1:1"]).canvases == ((192, 320), (320, 320))
    assert fitted(tmp_path, fit=[folder / "list.txt", tmp_path / "v.avi"]).canvases == ((160, 320), (320, 256))
    assert fitted(tmp_path, fit=np.zeros((90, 160, 3), np.uint8)).canvases == ((192, 320),)


def test_a_recipes_source_is_relative_to_it_and_a_server_gets_ratios(tmp_path, folder):
    (tmp_path / "r.toml").write_text('fit = ["16 9", "1:1"]')
    assert load_recipe(tmp_path / "r.toml") == {"fit": [folder, "1:1"]}
    assert run(["triton", str(MODEL), "-o", str(tmp_path / "models"), "--name", "m", "--fit", str(folder)]) == 0
    options = json.loads((tmp_path / "models" / "m" / "1" / "detector.json").read_text())
    assert Detector(MODEL, "cpu", fit=options["fit"]).description.canvases == ((192, 320), (320, 256))
    assert options["fit"] == ["5:3", "4:5"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fit": "16x9"}, "fit is '16x9'. Give width:height"),
        ({"fit": "0:9"}, "both above 0"),
        ({"fit": 1.78}, "fit is 1.78. Give width:height"),
        ({"fit": (16, 9)}, r"fit is \(16, 9\). Give width:height"),
        ({"fit": True}, "fit is True. Give width:height"),
        ({"fit": []}, "fit is empty"),
        ({"fit": "16:9", "size": 1080}, "multiples of 32. Try 1088"),
        ({"fit": "16:9", "resize": "stretch"}, "stretched"),
    ],
)
def test_what_cannot_be_fitted_is_refused_with_the_cure(tmp_path, options, message):
    with pytest.raises(TrtyoloError, match=message):
        fitted(tmp_path, **options)


def test_a_converted_model_takes_only_the_fit_that_it_has(tmp_path):
    fitted(tmp_path, fit="16:9")
    assert Detector(tmp_path / "out.onnx", "cpu", fit="1920:1080").description.canvases == ((192, 320),)
    with pytest.raises(TrtyoloError, match="its fit is fixed"):
        Detector(tmp_path / "out.onnx", "cpu", fit="4:3")


def test_bench_says_once_what_a_fit_would_save(capsys):
    for flags, times in ([], 1), (["--fit", "16:9"], 0):
        assert run(["bench", str(MODEL), "--seconds", "0.01", "--fps", "1000", *flags]) == 0
        assert capsys.readouterr().out.count("--fit 16:9, and the network does 40% less") == times
