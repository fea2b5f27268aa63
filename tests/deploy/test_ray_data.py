"""The stage on a real local Ray."""

import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
import pytest

import trtyolo
from trtyolo import TrtyoloError
from trtyolo.demo import MODEL

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="needs the interop extra")
FIELDS = ["width", "height", "xyxy", "confidence", "class_id", "class_name"]


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    """A Ray that listens on, and talks to, nothing but its own processes on loopback."""
    home = tmp_path_factory.getbasetemp()  # The same at each start, since Ray remembers the token that it put there.
    # Unless it finds this file, Ray asks the clouds' metadata addresses where it is, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        # On Linux too, this takes loopback as the node's address, and not the one on a route to a public resolver.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        import ray
        from ray._private.ray_constants import ENABLE_RAY_CLUSTER

        assert not ENABLE_RAY_CLUSTER, "Ray was imported before it could be confined to loopback"
        # With accelerators declared, none is looked for. The CPUs are only counted: two actors, and one for the rest.
        declared = {"num_cpus": 3, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 200 * 2**20}
        ray.init("local", include_dashboard=False, log_to_driver=False, **declared)
        try:
            assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
            yield ray
        finally:
            ray.shutdown()


@pytest.fixture
def detect_dataset(ray):
    from trtyolo.deploy.ray_data import detect_dataset

    return detect_dataset


def written(dataset, folder):
    """Through Parquet: each file's schema, and the rows in order of source."""
    import pyarrow.parquet as parquet

    dataset.write_parquet(str(folder))
    tables = [parquet.read_table(file) for file in folder.iterdir()]
    rows = [row for table in tables for row in table.to_pylist()]
    return [table.schema for table in tables], sorted(rows, key=lambda row: row["source"])


def as_rows(records):
    assert any(record["xyxy"] for record in records)
    return sorted(({**record, "error": None} for record in records), key=lambda row: row["source"])


def test_rows_equal_predicts_and_bad_images_are_named_under_one_schema(
    detect_dataset, photos, predict, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)  # Which the workers do not share.
    folder = shutil.copytree(photos[0].parent, "in")
    shutil.copy(MODEL, "model.onnx")
    cv2.imwrite("in/blank.png", np.full((40, 60, 3), 114, np.uint8))
    records = predict(MODEL, [folder], conf=0.5, iou=0.9, classes="cube,star,ring")
    (tmp_path / "in" / "x-cut.jpg").write_bytes(photos[1].read_bytes()[:900])

    sources = [folder, "missing.png", os.fsdecode(b"n\xff.png")]
    thresholds = {"conf": 0.5, "iou": 0.9, "classes": ["cube", "star", "ring"]}
    dataset = detect_dataset("model.onnx", sources, actors=2, batch_size=1, **thresholds)
    schemas, (*rows, cut, missing, misnamed) = written(dataset, tmp_path / "out")

    assert rows == as_rows(records) and rows[-1]["xyxy"] == []
    assert "x-cut.jpg cannot be decoded" in cut["error"] and "missing.png: No such file" in missing["error"]
    assert [row["source"] for row in (cut, missing, misnamed)] == ["in/x-cut.jpg", "missing.png", r"n\udcff.png"]
    assert [cut[field] for field in FIELDS] == [None] * len(FIELDS)
    assert len(schemas) == 12 and all(schema == schemas[0] for schema in schemas)
    assert schemas[0].names == ["source", *FIELDS, "error"]


def test_a_dataset_of_bytes_gives_predicts_masks(ray, detect_dataset, segmenter, photos, predict, tmp_path):
    files = ray.data.read_binary_files([str(photo) for photo in photos[:2]], include_paths=True)
    _, rows = written(detect_dataset(segmenter, files, max_det=5, actors=1), tmp_path / "out")
    assert rows == as_rows(predict(segmenter, photos[:2], max_det=5)) and rows[0]["mask_rle"]


def test_other_tasks_bring_their_fields(detect_dataset, other_task, photos, predict, tmp_path):
    model, field = other_task
    _, rows = written(detect_dataset(model, photos[0], conf=0, actors=1), tmp_path / "out")
    assert rows == as_rows(predict(model, photos[:1], conf=0)) and rows[0][field]


def reader_of(pipe):
    """The process, among those that this one started, that has the pipe open."""
    import psutil

    for child in psutil.Process().children(recursive=True):
        with suppress(OSError):  # Files and processes come and go meanwhile.
            if any(file.readlink() == pipe for file in Path(f"/proc/{child.pid}/fd").iterdir()):
                return child
    return None


@pytest.mark.skipif(sys.platform != "linux", reason="finds the worker through /proc")
def test_a_worker_killed_in_the_middle_of_a_batch_loses_no_image(detect_dataset, photos, predict, tmp_path):
    # One image is a pipe at first, so the worker that reaches it waits there to be killed.
    late = tmp_path.resolve() / "late.png"
    os.mkfifo(late)
    files = [*photos[:5], late, *photos[5:]]
    dataset = detect_dataset(MODEL, files, actors=1, batch_size=3)
    with ThreadPoolExecutor() as pool, late.open("r+b", buffering=0):
        job = pool.submit(written, dataset, tmp_path / "out")
        try:
            deadline = time.monotonic() + 300
            while not (worker := reader_of(late)):
                assert not wait([job], timeout=0.2).done and time.monotonic() < deadline, job
        finally:  # Or a failure here would leave the job waiting for ever.
            os.replace(shutil.copy(photos[0], tmp_path / "whole.png"), late)
        worker.kill()
        _, rows = job.result()
    assert rows == as_rows(predict(MODEL, files))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "absent.onnx"}, "Cannot read the model absent.onnx"),
        ({"conf": 25}, "conf is 25"),
        ({"classes": "cat"}, "no class 'cat'"),
        ({"actors": 0}, "actors is 0"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"gpus_per_actor": 2}, "gpus_per_actor is 2"),
        ({"colour": "red"}, "no option 'colour'"),
        ({"precision": "fp4"}, "precision is 'fp4'"),
        ({"images": "absent/*.jpg"}, "Found no images"),
        ({"images": []}, "images is empty"),
        ({"images": [np.zeros((8, 8, 3), np.uint8)]}, "holds more than paths"),
    ],
)
def test_mistakes_are_refused_before_any_actor_starts(detect_dataset, segmenter, photos, arguments, message):
    with pytest.raises(TrtyoloError, match=message):
        detect_dataset(**{"model": segmenter, "images": photos, **arguments})


def test_a_dataset_without_bytes_is_refused(ray, detect_dataset, segmenter):
    with pytest.raises(TrtyoloError, match=r"\['image'\], and needs path and bytes"):
        detect_dataset(segmenter, ray.data.from_items([{"image": 1}]))


def test_an_engine_is_refused_where_no_actor_would_have_a_gpu(detect_dataset, rtx, segmenter, photos, tmp_path):
    trtyolo.build(segmenter, tmp_path / "m.engine", backend="rtx", target="sm89")
    with pytest.raises(TrtyoloError, match="the actors have no GPU"):
        detect_dataset(tmp_path / "m.engine", photos)


def test_without_ray_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setitem(sys.modules, "ray.data", None)
    monkeypatch.delitem(sys.modules, "trtyolo.deploy.ray_data", raising=False)
    with pytest.raises(TrtyoloError, match=r"trtyolo\[ray\]"):
        __import__("trtyolo.deploy.ray_data")
