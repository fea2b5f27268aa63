"""What `trtyolo triton` writes, read back with Triton's own definition of a configuration."""

import errno
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import onnx
import pytest
from google.protobuf import text_format

import trtyolo
from tests.exports import anchor_based, anchor_free
from trtyolo import Detector
from trtyolo.cli import run
from trtyolo.deploy.triton_repository import plan_config
from trtyolo.model.onnx_file import description_of

messages = pytest.importorskip("tritonclient.grpc.model_config_pb2", reason="needs the interop extra")
ONNX_TYPES = {"TYPE_FP32": "FLOAT", "TYPE_INT32": "INT32", "TYPE_UINT8": "UINT8"}


@pytest.fixture
def triton(tmp_path, monkeypatch, capfd):
    """Runs the command beside a tiny model.onnx, and returns its status and all that it said."""
    monkeypatch.chdir(tmp_path)
    anchor_free("model.onnx")

    def command(model, *flags, output="models"):
        return run(["triton", str(model), "-o", output, *flags]), "".join(capfd.readouterr())

    return command


def parsed(text):
    return text_format.Parse(text, messages.ModelConfig())


def contents(folder="models"):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def test_while_files_are_written_the_repository_holds_no_folder_that_triton_would_choke_on(triton, monkeypatch):
    assert triton("model.onnx")[0] == 0
    seen = []
    monkeypatch.setattr(os, "fsync", lambda _: seen.append([one.name for one in os.scandir("models") if one.is_dir()]))
    assert triton("model.onnx")[0] == triton("model.onnx", "--name", "other")[0] == 0
    assert len(seen) >= 8 and all(folders == ["model"] for folders in seen)
    assert sorted(os.listdir("models")) == ["model", "other"]


def test_writing_again_adds_a_version_and_keeps_everything_else(triton):
    assert triton("model.onnx")[0] == triton("model.onnx", "--name", "other")[0] == 0
    with open("models/model/config.pbtxt", "a") as config:
        config.write("instance_group { count: 3 }\n")
    os.rename("models/model/1", "models/model/9")
    before = contents()
    status, said = triton("model.onnx")
    assert status == 0 and "models/model/10:" in said
    assert "--http-address=127.0.0.1 --allow-grpc=false --allow-metrics=false" in said
    assert {name: content for name, content in contents().items() if not name.startswith("model/10")} == before
    assert contents("models/model/10") == contents("models/model/9")


@pytest.mark.parametrize("occupant", ["a stranger's model", "a model of another task", "a file"])
def test_a_name_that_is_taken_is_refused(triton, segmenter, occupant):
    os.mkdir("models")
    if occupant == "a file":
        Path("models/model").write_text("notes")
    elif occupant == "a stranger's model":
        os.makedirs("models/model/1")
        Path("models/model/config.pbtxt").write_text('backend: "pytorch"\n')
    else:
        triton(segmenter, "--name", "model")
    before = contents()
    status, said = triton("model.onnx")
    assert status == 2 and "Give another --name" in said and contents() == before


@pytest.mark.parametrize("name", ["model", "new"])
def test_a_disk_that_fills_leaves_the_repository_as_it_was(triton, monkeypatch, name):
    triton("model.onnx")
    before, synced = contents(), []

    def fsync(file):
        synced.append(file)
        if len(synced) == 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    status, said = triton("model.onnx", "--name", name)
    assert status == 2 and "No space left" in said and contents() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.onnx"], "Cannot read the model"),
        (["absent.engine"], "Cannot read the engine"),
        (["model.onnx", "--batch", "8:4:1"], "batch is '8:4:1'"),
        (["model.onnx", "--name", "../up"], "does not suit Triton"),
        (["model.onnx", "--name", ""], "does not suit Triton"),
    ],
)
def test_mistakes_write_nothing(triton, arguments, message):
    status, said = triton(*arguments)
    assert status == 2 and message in said and os.listdir() == ["model.onnx"]


def test_a_repository_that_is_a_file_is_refused(triton):
    status, said = triton("model.onnx", output="model.onnx")
    assert status == 2 and "Cannot write into model.onnx" in said


@pytest.mark.parametrize(("stem", "name"), [('my "best" } model', "my_best_model"), ("模型", "model"), ("..a", "a")])
def test_any_file_name_gives_a_plain_model_name(triton, stem, name):
    assert triton(shutil.move("model.onnx", f"{stem}.onnx"))[0] == 0
    assert os.listdir("models") == [name] == [parsed(Path("models", name, "config.pbtxt").read_text()).name]


def test_a_path_that_an_old_triton_would_hang_on_is_pointed_out(triton):
    assert "hangs" in triton("model.onnx", output="my models")[1] and "hangs" not in triton("model.onnx")[1]


def test_external_weights_and_reading_options_travel_with_the_model(triton):
    grids = onnx.load(anchor_based("grids.onnx", ending="grids"))
    onnx.save(grids, "grids.onnx", save_as_external_data=True, location="weights", size_threshold=256)
    assert triton("grids.onnx", "--anchors", "11,12,13,14,15,16," * 3, "--batch", "2")[0] == 0
    os.remove("weights")
    options = json.loads(Path("models/grids/1/detector.json").read_text())
    with Detector(Path("models/grids/1", options.pop("model")), "cpu", **options) as detector:
        assert detector.description.batch == (2, 2, 2)
        assert detector.description.head.anchors[0] == ((11, 12), (13, 14), (15, 16))


@pytest.mark.parametrize("backend", ["rtx", "tensorrt"])
def test_an_engine_is_also_written_for_the_tensorrt_backend(triton, rtx, backend):
    trtyolo.build("model.onnx", "m.engine", backend="rtx", target="sm89")
    manifest = Path("m.engine.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"backend": backend}))
    status, said = triton("m.engine")
    assert status == 0 and Path("models/m_plan/1/model.plan").read_bytes() == Path("m.engine").read_bytes()
    assert parsed(Path("models/m_plan/config.pbtxt").read_text()).backend == "tensorrt"
    assert ("cannot load this plan" in said) == ("--load-model=m\n" in said) == (backend == "rtx")
    assert "already built" in triton("m.engine", "--batch", "4")[1]


def assert_configured_as_the_graph(path, max_batch):
    model = onnx.load(path)
    config = parsed(plan_config("m", description_of(model, path)))
    assert config.max_batch_size == max_batch and config.HasField("dynamic_batching") == bool(max_batch)
    for declared, tensors in (config.input, model.graph.input), (config.output, model.graph.output):
        actual = {tensor.name: tensor.type.tensor_type for tensor in tensors}
        assert sorted(tensor.name for tensor in declared) == sorted(actual)
        assert declared[0].dims
        for tensor in (tensor for tensor in declared if tensor.dims):
            kind = actual[tensor.name]
            assert [-1] * bool(max_batch) + list(tensor.dims) == [dim.dim_value or -1 for dim in kind.shape.dim]
            assert ONNX_TYPES[messages.DataType.Name(tensor.data_type)] == onnx.TensorProto.DataType.Name(
                kind.elem_type
            )


@pytest.mark.parametrize(
    ("options", "max_batch"),
    [
        ({}, 0),
        ({"batch": 4, "precision": "fp16"}, 0),
        ({"batch": "1:2:4", "max_det": 20}, 4),
        ({"batch": "2:2:4"}, 0),
        ({"batch": "1:1:2", "classic": True}, 2),
        ({"nms": "plugin"}, 0),
    ],
)
def test_the_native_configuration_lists_the_graphs_tensors(tmp_path, options, max_batch):
    trtyolo.convert(anchor_free(tmp_path / "stock.onnx"), tmp_path / "m.onnx", **options)
    assert_configured_as_the_graph(tmp_path / "m.onnx", max_batch)


def test_the_native_configuration_lists_a_segmenters_tensors(segmenter, tmp_path):
    trtyolo.convert(segmenter, tmp_path / "m.onnx", batch="1:2:3")
    assert_configured_as_the_graph(tmp_path / "m.onnx", 3)


def test_the_native_configuration_lists_the_other_tasks_tensors(other_task):
    assert_configured_as_the_graph(other_task[0], 0)


def test_class_names_stay_text(tmp_path):
    names = ('a" } } backend: "python" #', "back\\slash\nline\x7f", "猫 🐈")
    description = trtyolo.convert(anchor_free(tmp_path / "stock.onnx"), tmp_path / "m.onnx")
    config = parsed(plan_config("m", replace(description, class_names=names)))
    assert config.backend == "tensorrt" and tuple(json.loads(config.parameters["class_names"].string_value)) == names
