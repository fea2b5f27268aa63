import shutil
from dataclasses import fields

import cv2
import onnx
import pytest

import trtyolo
from tests.conftest import ROOT
from trtyolo import ParityError, TrtyoloError
from trtyolo.cli import run
from trtyolo.demo import MODEL
from trtyolo.demo.scenes import scene
from trtyolo.engine.files import Engine
from trtyolo.engine.recipes import load_recipe, shipped_recipes
from trtyolo.model.options import BuildOptions


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr("trtyolo.engine.backend.gpu_count", lambda: 0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    for seed in range(12):
        cv2.imwrite(f"photos/{seed}.png", scene(seed).image)
    return "photos"


def engines(folder):
    return sorted(path.name for path in folder.glob("*.engine"))


def test_each_recipe_targets_its_gpus_compute_capability():
    assert {name: load_recipe(name)["target"] for name in shipped_recipes()} == {
        "jetson-orin": "sm87",
        "t4": "sm75",
        "l4": "sm89",
        "a100": "sm80",
        "h100": "sm90",
        "rtx": "sm86,sm89,sm120",
    }


@pytest.mark.parametrize("name", ["t4", "l4", "a100", "rtx"])
def test_a_recipe_builds_by_name_and_flags_override_it(rtx, name):
    (built,) = trtyolo.build(MODEL, recipe=name, max_det=50, size=160)
    assert built.path.name == f"shapes.{name}.engine"
    manifest = Engine.load(built.path).manifest
    assert ",".join(manifest.targets) == load_recipe(name)["target"]
    assert (manifest.model.precision, manifest.model.max_det, manifest.model.size_hw) == ("fp16", 50, (160, 160))


@pytest.mark.parametrize(("name", "place"), [("jetson-orin", "a Jetson Orin"), ("h100", "an H100")])
def test_a_recipe_that_cannot_be_built_here_says_where_to_run_it(name, place):
    with pytest.raises(TrtyoloError, match=f"run it on {place}"):
        trtyolo.build(MODEL, recipe=name)


def test_one_command_builds_and_verifies_each_precision(rtx, tmp_path, photos, capsys):
    options = ["--precision", "fp16", "int8", "--calibrate", photos, "--images", photos]
    assert run(["build", str(MODEL), "--recipe", "l4", "--batch", "1", *options]) == 0
    assert engines(tmp_path) == ["shapes.l4.fp16.engine", "shapes.l4.int8.engine"]
    assert Engine.load("shapes.l4.int8.engine").description.batch == (1, 1, 1)
    said = capsys.readouterr().out
    assert (said.count("PASS"), said.count("simulated")) == (2, 2)


def test_an_engine_that_fails_verification_is_not_written(rtx, tmp_path, photos):
    # Scaling one layer up and the next down changes nothing in FP32, and overflows FP16.
    model = onnx.load(MODEL)
    first = next(node for node in model.graph.node if node.op_type == "Conv")
    model.graph.initializer.append(onnx.helper.make_tensor("big", onnx.TensorProto.FLOAT, [], [6e4]))
    scaled = [("Mul", "small", "large"), ("Div", "large", first.output[0])]
    model.graph.node.extend(onnx.helper.make_node(op, [source, "big"], [result]) for op, source, result in scaled)
    first.output[0] = "small"
    onnx.save(model, "m.onnx")
    (tmp_path / "m.fp16.engine").write_text("earlier")

    assert run(["build", "m.onnx", "--precision", "fp16,fp32", "--target", "sm89", "--images", photos, "--force"]) == 1
    assert (tmp_path / "m.fp16.engine").read_text() == "earlier"
    assert Engine.load("m.fp32.engine").description.precision == "fp32"
    with pytest.raises(ParityError, match="overflow"):
        trtyolo.build("m.onnx", target="sm89", images=photos)


def test_a_recipe_as_windows_saves_it_reads_the_same(tmp_path):
    (tmp_path / "sub").mkdir()
    recipe = tmp_path / "sub" / "mine.toml"
    recipe.write_text('top-k = 512\n\ncalibrate = "photos"\nconf = 1\n', encoding="utf-8-sig", newline="\r\n")
    assert load_recipe(recipe) == {"top_k": 512, "calibrate": [tmp_path / "sub" / "photos"], "conf": 1.0}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('precisions = ["fp16"]', "unknown key 'precisions'. Did you mean 'precision'"),
        ("zzz = 1", "The keys are: about, anchors"),
        ('top_k = "many"', "top_k is 'many'"),
        ("\nbatch = 1:4:8", "line 2"),
        ("max-det = 5\nmax_det = 6", "sets max-det twice"),
        pytest.param("top_k = " + "9" * 5000, "not valid TOML", id="endless number"),
        ("format = 2", "format 2"),
        ('precision = "fp8"', "fp32, fp16, int8"),
    ],
)
def test_a_faulty_recipe_names_its_fault(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(TrtyoloError, match=message):
        trtyolo.build(MODEL, recipe="mine.toml")


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(TrtyoloError, match="a100, h100, jetson-orin, l4, rtx, t4"):
        load_recipe("orin")


def test_a_model_converted_elsewhere_builds_by_recipe_and_keeps_its_own_options(rtx):
    converted = trtyolo.convert(MODEL, "m.onnx", precision="fp16", batch=2)
    (built,) = trtyolo.build("m.onnx", recipe="l4")
    assert (built.manifest.model, built.manifest.targets) == (converted, ("sm89",))
    with pytest.raises(TrtyoloError, match="batch is fixed"):
        trtyolo.build("m.onnx", recipe="l4", batch=4)


def test_the_recipe_in_the_manual_builds(rtx, tmp_path, photos):
    manual = (ROOT / "docs" / "engines.md").read_text()
    (tmp_path / "mine.toml").write_text(manual.partition("```toml")[2].partition("```")[0])
    for part in "train", "val":
        shutil.copytree(photos, tmp_path / "photos" / part)
    assert run(["build", str(MODEL), "--recipe", "mine.toml"]) == 0
    assert engines(tmp_path) == ["shapes.mine.fp16.engine"]  # This is TensorRT-RTX.


def test_another_size_than_the_exports_is_verified_as_it_is_built(rtx, photos):
    (built,) = trtyolo.build(MODEL, size="160x256", images=photos)
    assert built.parity and built.parity.verdicts[0].stock_resized


def test_a_pose_export_with_no_metadata_is_verified_as_it_is_built(rtx, corpus):
    model = onnx.load(corpus / "trained" / "yolov8n-pose.onnx")
    del model.metadata_props[:]
    onnx.save(model, "pose.onnx")
    people = sorted((corpus / "coco" / "val").iterdir())[:20]
    (built,) = trtyolo.build("pose.onnx", precision="fp32", target="sm89", images=people)
    assert built.parity.verdicts[0].checks["keypoint drift"].passed


def test_on_tensorrt_rtx_a_recipe_leaves_int8_out_unless_it_is_asked_for_by_name(rtx, tmp_path, photos, caplog):
    (tmp_path / "only.toml").write_text('precision = "int8"\ntarget = "sm89"')
    for options, name in [
        ({"recipe": "l4"}, "shapes.l4.fp16.engine"),
        ({"recipe": "l4", "precision": "int8"}, "shapes.l4.engine"),
        ({"recipe": "only.toml"}, "shapes.only.engine"),
    ]:
        caplog.clear()
        (built,) = trtyolo.build(MODEL, calibrate=photos, batch=1, size=160, **options)
        assert (built.path.name, built.manifest.model.precision) == (name, "fp16" if "fp16" in name else "int8")
        assert caplog.text.count("INT8 engine does more work than an FP16 one") == 1


def test_every_option_is_a_keyword_a_flag_and_a_key_of_a_recipe(tmp_path, capsys):
    (tmp_path / "mine.toml").write_text('workspace = 2\noptimization-level = 5\nprobe = false\nlog = "build.log"')
    assert BuildOptions.of(load_recipe(tmp_path / "mine.toml")).given() == {
        "workspace": 2,
        "optimization_level": 5,
        "probe": False,
        "log": tmp_path / "build.log",
    }
    run(["build", "--help"])
    said = capsys.readouterr().out
    assert all(f"--{one.name.replace('_', '-')} " in said for one in fields(BuildOptions))
