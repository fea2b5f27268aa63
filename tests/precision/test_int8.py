"""INT8 as users ask for it: options, refusals, the cache, and exports that come with Q/DQ."""

import subprocess
import sys
import weakref

import cv2
import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest

import trtyolo
from tests import exports
from tests.conftest import ROOT
from tests.precision import tiny
from tests.support import assert_same, corpus_model, run_stock
from trtyolo import TrtyoloError, cli
from trtyolo.demo import MODEL
from trtyolo.golden import decode_yolo_output
from trtyolo.model.onnx_file import description_of


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTYOLO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def model(tmp_path):
    return tiny.export(tmp_path / "tiny.onnx")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "images").mkdir()
    for index, image in enumerate(tiny.noise(3)):
        cv2.imwrite(str(tmp_path / "images" / f"{index}.png"), image)
    return tmp_path / "images"


def quantize(model, **options):
    """The bytes of the result, and whether it took a calibration."""
    phases, output = set(), model.with_name("int8.onnx")
    options = {"precision": "int8", "calibrate": tiny.noise(3), **options}
    trtyolo.convert(model, output, progress=lambda phase, *_: phases.add(phase), **options)
    return output.read_bytes(), "Measuring layers" in phases


def described(content):
    return description_of(onnx.load_from_string(content), "")


@pytest.mark.parametrize("options", [{"batch": 3}, {"batch": "1:2:4"}, {"classic": True}], ids=str)
def test_any_batch_and_input_gives_the_same_detections(model, options):
    frames = tiny.noise(3, seed=1)
    plain, other = (
        trtyolo.Detector(model, "cpu", precision="int8", calibrate=tiny.noise(3), **given) for given in ({}, options)
    )
    assert other.description.precision == "int8"
    for found, wanted in zip(other(frames, conf=0.25), plain(frames), strict=True):
        assert len(wanted) > 5
        assert len(found) == pytest.approx(len(wanted), rel=0.05)
        assert found.confidence[:5] == pytest.approx(wanted.confidence[:5], abs=0.02)


def test_a_plugin_model_is_quantized_though_no_cpu_can_run_it(model):
    operators = [node.op_type for node in onnx.load_from_string(quantize(model, nms="plugin")[0]).graph.node]
    assert operators.count("EfficientNMS_TRT") == 1 and "QuantizeLinear" in operators


def test_the_command_reports_the_share_and_keeps_named_layers_float(frames, tmp_path, capsys):
    cv2.imwrite(str(tmp_path / "scene.png"), frames[0])
    arguments = ["convert", MODEL, "-o", tmp_path / "out.onnx", "--precision", "int8"]
    assert cli.run([*map(str, arguments), "--calibrate", str(tmp_path), "--keep-float", "to8", "/up?/"]) == 0
    names = [node.name for node in onnx.load(MODEL).graph.node if node.op_type == "Conv"]
    wanted = {name for name in names if "to8" in name or "/up8/" in name}
    found, lines = described((tmp_path / "out.onnx").read_bytes()).quantization, capsys.readouterr().out.splitlines()
    assert len(wanted) > 8 and wanted <= set(found.float_layers) and found.int8_share < 0.8
    assert f"{found.int8_share:.1%}" in lines[1] and tuple(map(str.strip, lines[2:])) == found.float_layers


def test_a_layer_s_name_keeps_its_parts_float_in_a_lightened_model(fp32, frames, tmp_path):
    name = "/network/up8/enter/enter.0/Conv"
    parts = {node.name for node in onnx.load(fp32).graph.node if node.op_type == "Conv" and name in node.name}
    trtyolo.convert(fp32, tmp_path / "out.onnx", precision="int8", calibrate=frames[:1], keep_float=name)
    assert len(parts) > 1 and parts <= set(described((tmp_path / "out.onnx").read_bytes()).quantization.float_layers)


def test_the_graph_script_runs(model, folder, tmp_path):
    subprocess.run([sys.executable, ROOT / "graph" / "05_int8.py", model, tmp_path / "out.onnx", folder], check=True)
    assert described((tmp_path / "out.onnx").read_bytes()).quantization.images == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibrate": None}, "Add --calibrate"),
        ({"calibrate": []}, "empty"),
        ({"calibrate": "no/such/folder"}, "no/such/folder"),
        ({"precision": "fp16"}, "Add --precision int8"),
        ({"keep_float": ["node", "absent"]}, "'absent', which matches no convolution"),
        ({"keep_float": ""}, "matches no convolution"),
        ({"keep_float": "*"}, "leaves no convolution"),
    ],
)
def test_a_bad_request_is_refused_with_its_cure(model, options, message):
    with pytest.raises(TrtyoloError, match=message):
        quantize(model, **options)


def test_an_int8_model_is_not_quantized_again(int8):
    with pytest.raises(TrtyoloError, match="already quantized"):
        trtyolo.Detector(int8, "cpu", precision="int8", calibrate=tiny.noise(1))


@pytest.mark.parametrize(
    ("flaw", "message"), [({"bias": -20}, "float model finds nothing"), ({"fragile": True}, r"loses \d+ of its \d+")]
)
def test_nothing_is_written_or_cached_without_detections(tmp_path, cache, flaw, message):
    with pytest.raises(TrtyoloError, match=message):
        quantize(tiny.export(tmp_path / "flawed.onnx", **flaw))
    assert not (tmp_path / "int8.onnx").exists() and not cache.exists()


def test_images_are_not_held_and_every_phase_ends(model, folder, monkeypatch):
    loaded, alive, reports = [], [], {}

    def load(path):
        alive.append(sum(image() is not None for image in loaded))
        image = cv2.imread(str(path))
        loaded.append(weakref.ref(image))
        return image

    monkeypatch.setattr("trtyolo.precision.int8.load_image", load)
    options = {"precision": "int8", "calibrate": [folder] * 30}
    trtyolo.Detector(model, "cpu", **options)
    trtyolo.convert(model, folder / "out.onnx", progress=lambda phase, *at: reports.update({phase: at}), **options)
    assert len(loaded) > 90 and max(alive) == 0
    assert reports["Reading images"] == (90, 90) and all(done == total for done, total in reports.values())


def test_the_cache_goes_by_content(model, folder, cache):
    first, calibrated = quantize(model, calibrate=folder)
    assert calibrated and len(list(cache.rglob("*.v?"))) == 1
    assert quantize(model, calibrate=tiny.noise(3)) == (first, False)
    assert not quantize(model, calibrate=folder, max_det=10)[1]

    kept = next(node.name for node in onnx.load(model).graph.node if node.op_type == "Conv")
    assert quantize(model, calibrate=folder, keep_float=kept)[1]
    assert quantize(model, calibrate=folder, size="64x128")[1]
    changed = tiny.noise(3)[0]
    changed[0, 0, 0] ^= 1
    cv2.imwrite(str(folder / "0.png"), changed)
    assert quantize(model, calibrate=folder)[1]
    assert quantize(tiny.export(model, bias=-3.01))[1]


@pytest.mark.parametrize(
    "damage",
    [lambda old: b"", lambda old: old[:-100], lambda old: old[:999] + bytes([old[999] ^ 1]) + old[1000:]],
    ids=["empty", "cut short", "one bit"],
)
def test_a_damaged_entry_is_made_again(model, cache, damage):
    first, _ = quantize(model)
    (entry,) = cache.rglob("*.v?")
    entry.write_bytes(damage(entry.read_bytes()))
    assert [quantize(model), quantize(model)] == [(first, True), (first, False)]


def test_a_cache_that_cannot_be_written_only_warns(model, cache, caplog):
    cache.write_text("a file, where a folder should be")
    assert described(quantize(model)[0]).precision == "int8"
    assert "TRTYOLO_CACHE" in caplog.text


@pytest.fixture(scope="module")
def with_qdq(tmp_path_factory, frames):
    """The demo model with Q/DQ at max ranges, as ModelOpt places it: on the DFL and in the decoding too."""
    graph = gs.import_onnx(onnx.load(MODEL))
    dfl = [node for node in graph.nodes if node.op == "Conv"][-1]
    decoding = [node for node in graph.nodes[graph.nodes.index(dfl) :] if node.op in {"Add", "Sub", "Mul"}]
    readers = [node for node in graph.nodes if node.op == "Conv"] + decoding
    path, outputs = tmp_path_factory.mktemp("qdq") / "probe.onnx", list(graph.outputs)
    graph.outputs = list({t.name: t for node in readers for t in node.inputs if t.inputs}.values())
    onnx.save(gs.export_onnx(graph, do_type_check=False), path)
    largest = {t.name: np.abs(v).max() * 1.2 for t, v in zip(graph.outputs, run_stock(path, frames[0]), strict=True)}
    graph.outputs = outputs

    def round_trip(tensor, limit, **attrs):
        given = [np.array(limit / 127, np.float32), np.zeros(np.shape(limit), np.int8)]
        (integers,) = graph.layer(op="QuantizeLinear", inputs=[tensor, *given], outputs=["q"], attrs=attrs)
        return graph.layer(op="DequantizeLinear", inputs=[integers, *given], outputs=["dq"], attrs=attrs)[0]

    dead = readers[3].inputs[1]
    dead.values = dead.values * np.float32([1e-9] + [1] * (len(dead.values) - 1)).reshape(-1, 1, 1, 1)
    for node in readers:
        for index, tensor in enumerate(node.inputs[:2]):
            if node.op == "Conv" and index == 1:
                node.inputs[1] = round_trip(tensor, np.abs(tensor.values).max(axis=(1, 2, 3)), axis=0)
            else:
                limit = np.abs(tensor.values).max() if isinstance(tensor, gs.Constant) else largest.get(tensor.name, 1)
                node.inputs[index] = round_trip(tensor, limit)
    model = gs.export_onnx(graph.cleanup().toposort(), do_type_check=False)
    model.ir_version = 9
    onnx.save(model, path := path.with_name("qdq.onnx"))
    return path


def test_an_export_with_qdq_keeps_it(with_qdq, frames, rtx, tmp_path):
    description = trtyolo.convert(with_qdq, tmp_path / "out.onnx", top_k=256)
    found = description.quantization
    assert (description.precision, found.int8_share, found.float_layers, found.images) == ("int8", 1, (), None)
    assert description.head.boxes.bins == tuple(range(16))
    graph = gs.import_onnx(onnx.load(tmp_path / "out.onnx"))
    assert all((node.inputs[1].values > 0).all() for node in graph.nodes if node.op == "QuantizeLinear")
    wanted = decode_yolo_output(run_stock(MODEL, frames[0]), frames[0].shape, 0.6)
    assert len(wanted) >= 5
    assert_same(trtyolo.Detector(tmp_path / "out.onnx", "cpu")(frames[0], conf=0.6), wanted, px=4, score=0.1)
    (built,) = trtyolo.build(with_qdq, tmp_path / "out.engine", backend="rtx", target="sm89")
    assert built.manifest.model.quantization == found


def test_dfl_weights_that_are_stored_as_integers_are_read_as_they_are(tmp_path):
    graph = gs.import_onnx(onnx.load(exports.anchor_free(tmp_path / "float.onnx")))
    dfl = [node for node in graph.nodes if node.op == "Conv"][-1]
    stored = [np.rint(dfl.inputs[1].values * 127 / 15).astype(np.int8), np.float32([15 / 127]), np.int8([0])]
    (dfl.inputs[1],) = graph.layer(op="DequantizeLinear", inputs=stored, outputs=["bins"], attrs={"axis": 0})
    dfl.inputs[1].dtype = np.float32
    onnx.save(gs.export_onnx(graph.toposort()), tmp_path / "stored.onnx")
    bins = trtyolo.convert(tmp_path / "stored.onnx", tmp_path / "out.onnx").head.boxes.bins
    assert bins[:3] == pytest.approx([0, 8 * 15 / 127, 17 * 15 / 127])


@pytest.mark.parametrize("name", ["v8_obb", "v26_pose_end2end", "v8_seg", "yolov5n"])
def test_each_task_and_family_quantizes_and_builds(corpus, rtx, tmp_path, name):
    images = sorted((corpus / "coco" / "calibration").iterdir())[:2]
    options = {"precision": "int8", "calibrate": images, "backend": "rtx", "target": "sm89"}
    (built,) = trtyolo.build(corpus_model(corpus, name), tmp_path / "out.engine", **options)
    found = built.manifest.model.quantization
    assert found.images == 2 and 0.8 < found.int8_share < 1
