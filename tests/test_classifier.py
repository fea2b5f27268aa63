"""`Classifier`, against its export run as it is on what Pillow makes of each picture."""

from unittest import mock

import cv2
import numpy as np
import onnx
import onnxruntime
import PIL
import pytest
from PIL import Image

import trtyolo
from tests import exports
from trtyolo import Classification, Classifier, Detector, TrtyoloError
from trtyolo.core.letterbox import Letterbox
from trtyolo.demo import MODEL
from trtyolo.media.generated import probe_images
from trtyolo.runtime.cpu import CpuSlot
from trtyolo.workflows.bench import bench


def crops(count):
    """Views of every shape, as a detector's boxes cut them."""
    random, frames = np.random.default_rng(0), probe_images((400, 600), 4)
    places = zip(random.integers(0, 200, (count, 2)), random.integers(8, 200, (count, 2)), strict=True)
    return [frames[i % 4][y : y + h, x : x + w] for i, ((y, x), (h, w)) in enumerate(places)]


def by_pillow(image, size_hw):
    """torchvision's Resize and CenterCrop, as its documentation gives them."""
    (height, width), side = image.shape[:2], size_hw[0]
    if size_hw[0] != size_hw[1]:
        height, width = size_hw
    else:
        height, width = (side, int(side * width / height)) if height < width else (int(side * height / width), side)
    picture = Image.fromarray(image.copy())
    if int(PIL.__version__.split(".")[0]) < 13 and picture.height - height > max(2 * (picture.width - width), 0):
        picture = picture.resize((picture.width, height), Image.Resampling.BILINEAR)  # As later releases do.
    resized = np.asarray(picture.resize((width, height), Image.Resampling.BILINEAR))
    return resized[round((height - side) / 2) :, round((width - size_hw[1]) / 2) :][:side, : size_hw[1]]


def assert_own_answers(results, images, size_hw, folder, top_k=5, mean=0, std=1):
    session = onnxruntime.InferenceSession(exports.classifier(folder / "reference.onnx", size=size_hw))
    for best, image in zip(results, images, strict=True):
        blob = (by_pillow(image, size_hw)[None, ..., ::-1].transpose(0, 3, 1, 2) / np.float32(255) - mean) / std
        scores = session.run(None, {"input": blob})[0][0]
        order = np.argsort(-scores)[:top_k]
        assert (best.class_name, best.image_hw) == ([f"kind{i}" for i in order], image.shape[:2])
        np.testing.assert_allclose(best.confidence, scores[order], atol=1e-4)
    assert len({best.class_id[0] for best in results}) > 1


@pytest.fixture
def stock(tmp_path):
    return exports.classifier(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("export", "options", "size_hw"),
    [
        ({}, {}, (64, 64)),
        ({"size": (48, 80), "batch": 3}, {}, (48, 80)),
        ({"size": ("h", "w"), "batch": "n"}, {"size": 50}, (50, 50)),
        ({}, {"size": 96, "classic": True, "batch": 4}, (96, 96)),
        ({"ending": None}, {"top_k": 100}, (64, 64)),
    ],
    ids=str,
)
def test_it_gives_the_exports_best_classes(tmp_path, export, options, size_hw):
    with Classifier(exports.classifier(tmp_path / "m.onnx", **export), "cpu", **options) as classify:
        images = crops(20)
        for results in (
            classify(images),
            list(classify.stream(images)),
            [classify.submit(one).result() for one in images],
        ):
            assert_own_answers(results, images, size_hw, tmp_path, options.get("top_k", 5))
    with pytest.raises(TrtyoloError, match="This Classifier is closed"):
        classify(images[0])


def test_crops_of_any_sizes_run_in_full_batches(stock):
    with (
        Classifier(stock, "cpu") as classify,
        mock.patch.object(CpuSlot, "start", autospec=True, side_effect=CpuSlot.start) as start,
    ):
        assert len(classify(crops(70))) == 70 and classify([]) == []
    assert [len(call.args[1]) for call in start.call_args_list] == [32, 32, 6]


def test_the_crop_is_pillows_at_any_size_and_a_sliver_is_within_a_level():
    random = np.random.default_rng(1)
    for size in [*random.integers(20, 300, (60, 2)).tolist(), (1, 1), (2, 300), (90, 1)]:
        image = random.integers(0, 256, (*size, 3), np.uint8)
        found = Letterbox.fit(tuple(size), (64, 64), rule="crop").apply(image)
        assert np.abs(found.astype(int) - by_pillow(image, (64, 64))).max() <= (max(size) > 16 * min(size)), size


def test_another_projects_classifier_is_fed_only_as_it_is_told(tmp_path):
    path = exports.classifier(tmp_path / "m.onnx", author="another")
    with pytest.raises(TrtyoloError, match="Give --channels and --input-range"):
        Classifier(path, "cpu")
    with Classifier(path, "cpu", channels="rgb", input_range=1, mean=(0.01,) * 3, std=(0.98,) * 3) as classify:
        assert_own_answers(classify(crops(20)), crops(20), (64, 64), tmp_path, mean=0.01, std=0.98)


def test_each_front_door_names_the_other(stock, tmp_path):
    trtyolo.convert(stock, tmp_path / "converted.onnx")
    for path in stock, tmp_path / "converted.onnx":
        with pytest.raises(TrtyoloError, match=r"trtyolo\.Classifier"):
            Detector(path, "cpu")
    with pytest.raises(TrtyoloError, match=r"trtyolo\.Detector"):
        Classifier(MODEL, "cpu")
    with pytest.raises(TrtyoloError, match=r"is a classifier, but .* is a detector"):
        trtyolo.verify(MODEL, tmp_path / "converted.onnx", crops(1))


@pytest.mark.parametrize(
    ("export", "options", "message"),
    [
        ({"ending": "Sigmoid"}, {}, "ends in Sigmoid"),
        ({}, {"fit": "16:9"}, "Leave out --fit"),
        ({}, {"nms": "plugin", "max_det": 3}, "no boxes. Leave out --nms, --max-det"),
    ],
)
def test_what_would_be_wrong_is_refused_with_its_reason(tmp_path, export, options, message):
    with pytest.raises(TrtyoloError, match=message):
        trtyolo.convert(exports.classifier(tmp_path / "m.onnx", **export), tmp_path / "out.onnx", **options)


def test_the_options_in_a_description_make_it_again(stock, tmp_path):
    description = trtyolo.convert(stock, tmp_path / "a.onnx", top_k=3, size=32, classic=True)
    assert trtyolo.convert(stock, tmp_path / "b.onnx", **description.options().given()) == description


def test_scores_that_are_not_numbers_are_an_error_and_no_answer(stock, tmp_path):
    trtyolo.convert(stock, path := tmp_path / "out.onnx")
    onnx.save(with_bias(path, np.nan), path)
    with Classifier(path, "cpu") as classify, pytest.raises(TrtyoloError, match="not numbers"):
        classify(crops(1)[0])


def with_bias(path, bias):
    model = onnx.load(path)
    name = next(node.input[2] for node in model.graph.node if node.op_type == "Gemm")
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    tensor.CopyFrom(onnx.numpy_helper.from_array(np.full(7, bias, np.float32), name))
    return model


def test_verify_passes_each_precision_and_fails_a_wrong_model(stock, tmp_path):
    """The labels are the stock model's own answers, but for every fourth."""
    with Classifier(stock, "cpu") as classify:
        for index, (image, best) in enumerate(zip(crops(40), classify(crops(40)), strict=True)):
            (folder := tmp_path / "val" / best.class_name[index % 4 == 0]).mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(folder / f"{index}.png"), image)
    paths = [tmp_path / f"{name}.onnx" for name in ("fp32", "fp16", "int8", "larger", "wrong")]
    for path in paths[:3]:
        trtyolo.convert(stock, path, precision=path.stem, calibrate=crops(80)[40:] if path.stem == "int8" else None)
    trtyolo.convert(stock, paths[3], size=96)
    onnx.save(with_bias(paths[0], [0, 3, -3, 3, -3, 3, -3]), paths[4])
    parity = trtyolo.verify(
        stock, paths, f"{tmp_path}/val/**", labels=tmp_path / "val", report=tmp_path / "report.html"
    )
    assert list(map(bool, parity.verdicts)) == [True] * 4 + [False], str(parity)
    assert parity.verdicts[0].top1.accuracy == parity.verdicts[0].top1.stock_accuracy == 75
    assert "answers differ" in parity.failures() and "box" not in parity.table()
    assert "top-1" in (tmp_path / "report.html").read_text()
    with pytest.raises(TrtyoloError, match="named for a class"):
        trtyolo.verify(stock, paths[0], f"{tmp_path}/val/**", labels=tmp_path / "elsewhere")


def test_it_builds_at_every_precision(rtx, stock, tmp_path):
    options = {"precision": ["fp32", "fp16", "int8"], "calibrate": crops(10), "backend": "rtx", "target": "sm89"}
    built = trtyolo.build(stock, tmp_path, **options)
    assert [one.path.read_bytes()[:4] for one in built] == [b"vtrt"] * 3
    with pytest.raises(TrtyoloError, match=r"trtyolo\.Classifier"):
        Detector(built[0].path, "cpu")


def test_bench_measures_crops_alone_and_in_a_batch(stock):
    cases = bench(stock, device="cpu", duration=0.01, fps=1000, batch="1:2:2").cases
    assert [(case.frame, case.batch) for case in cases[:2]] == [("96x128", 1), ("96x128", 2)]


def test_a_result_checks_its_columns():
    with pytest.raises(TrtyoloError, match="one value of each"):
        Classification(np.zeros(5), np.zeros(4), (1, 1))
