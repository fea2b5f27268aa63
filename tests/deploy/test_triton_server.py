"""Repositories that `trtyolo triton` wrote, on a real Triton server and through its real client."""

import json
import os
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
import pytest
from pycocotools import mask as coco_mask

import trtyolo
from tests.conftest import ROOT
from trtyolo.cli import run
from trtyolo.demo import MODEL

http = pytest.importorskip("tritonclient.http", reason="needs the interop extra")
Refused = http.InferenceServerException

SERVER = Path(os.environ.get("TRTYOLO_TRITON", ROOT / ".venv" / "triton"), "bin", "tritonserver")
BLANK = cv2.imencode(".png", np.full((50, 70, 3), 114, np.uint8))[1].tobytes()


class Triton:
    def __init__(self, client, repository):
        self.client, self.repository = client, repository

    def write(self, model, name):
        assert run(["triton", str(model), "-o", str(self.repository), "--name", name]) == 0
        return name

    def serve(self, model, name):
        self.client.load_model(self.write(model, name))
        return name

    def send(self, name, images, **thresholds):
        """Start a request. Each image is a file or bytes, and each threshold has a value an image."""
        encoded = [image.read_bytes() if isinstance(image, Path) else image for image in images]
        arrays = {"image": np.array(encoded, object), **{key: np.float32(row) for key, row in thresholds.items()}}
        inputs = [
            http.InferInput(key, [len(images), 1], "BYTES" if key == "image" else "FP32").set_data_from_numpy(
                array[:, None]
            )
            for key, array in arrays.items()
        ]
        return self.client.async_infer(name, inputs)

    def ask(self, name, images, **thresholds):
        return self.send(name, images, **thresholds).get_result()


def is_live(client):
    try:
        return client.is_server_live()
    except ConnectionError:
        return False


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    if not SERVER.exists():
        pytest.skip("needs a Triton server: run scripts/install_triton.sh")
    repository, log = tmp_path_factory.mktemp("repository"), tmp_path_factory.mktemp("triton") / "log"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    loopback_only = ["--http-address=127.0.0.1", f"--http-port={port}", "--allow-grpc=false", "--allow-metrics=false"]
    command = [SERVER, f"--model-repository={repository}", "--model-control-mode=explicit", *loopback_only]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    with (
        log.open("wb") as output,
        subprocess.Popen([*command, "--exit-timeout-secs=5"], stdout=output, stderr=output, env=environment) as server,
    ):
        try:
            with http.InferenceServerClient(f"127.0.0.1:{port}", concurrency=8, network_timeout=120) as client:
                deadline = time.monotonic() + 120
                while not is_live(client):
                    assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                    time.sleep(0.1)
                yield Triton(client, repository)
        finally:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(30)
            server.kill()


@pytest.fixture(scope="module")
def shapes(triton):
    return triton.serve(MODEL, "shapes")


def assert_answers(reply, records):
    """Each row of the reply is a record of `predict`, which rounds its numbers, and then padding."""
    assert reply.as_numpy("count").tolist() == [[len(record["class_id"])] for record in records]
    assert reply.as_numpy("count").any()
    for row, record in enumerate(records):
        count = len(record["class_id"])
        assert reply.as_numpy("class_id")[row, :count].tolist() == record["class_id"]
        assert [name.decode() for name in reply.as_numpy("class_name")[row, :count]] == record["class_name"]
        for name, margin in ("xyxy", 0.01), ("confidence", 1e-5), ("keypoints", 0.01), ("xywhr", 0.01):
            if name in record and count:
                np.testing.assert_allclose(reply.as_numpy(name)[row, :count], record[name], atol=margin)
        assert not reply.as_numpy("xyxy")[row, count:].any()


def test_an_encoded_image_gets_predicts_boxes_in_its_own_pixels(triton, shapes, photos, predict):
    for photo, record in zip(photos, predict(MODEL, photos), strict=True):
        reply = triton.ask(shapes, [photo])
        assert_answers(reply, [record])
        assert reply.as_numpy("xyxy").shape == (1, len(record["xyxy"]), 4)


def test_an_image_with_nothing_in_it_gets_empty_arrays(triton, shapes):
    reply = triton.ask(shapes, [BLANK])
    shape = {output["name"]: reply.as_numpy(output["name"]).shape for output in reply.get_response()["outputs"]}
    assert reply.as_numpy("count").tolist() == [[0]]
    assert (shape["xyxy"], shape["confidence"], shape["class_name"]) == ((1, 0, 4), (1, 0), (1, 0))


def test_a_request_may_hold_more_images_than_the_models_batch(triton, shapes, photos, predict):
    reply = triton.ask(shapes, [BLANK, *photos, *photos])
    assert_answers(reply, [{"class_id": [], "class_name": []}, *predict(MODEL, photos) * 2])


def test_each_image_has_its_own_thresholds(triton, shapes, photos, predict):
    confs, ious = [0.9, 0.25, 0.25], [0.7, 0.7, 0.99]
    records = [predict(MODEL, photos[:1], conf=conf, iou=iou)[0] for conf, iou in zip(confs, ious, strict=True)]
    assert len(records[0]["xyxy"]) < len(records[1]["xyxy"]) < len(records[2]["xyxy"])
    assert_answers(triton.ask(shapes, photos[:1] * 3, conf=confs, iou=ious), records)


def test_requests_run_as_one_batch_in_which_only_the_bad_ones_fail(triton, photos, predict):
    name = triton.write(MODEL, "patient")
    # The scheduler is told to wait for all five, so that the outcome does not depend on how fast they arrive.
    config = triton.repository / name / "config.pbtxt"
    patience = "dynamic_batching { preferred_batch_size: 5 max_queue_delay_microseconds: 100000000 }"
    config.write_text(config.read_text().replace("dynamic_batching { }", patience))
    triton.client.load_model(name)
    requests = [(photos[0], 0.25), (photos[1].read_bytes()[:900], 0.25), (photos[2], 0.9), (photos[0], 7), (b"", 0.9)]
    first, cut_short, second, bad_conf, empty = (triton.send(name, [image], conf=[conf]) for image, conf in requests)

    assert_answers(first.get_result(), predict(MODEL, [photos[0]]))
    assert_answers(second.get_result(), predict(MODEL, [photos[2]], conf=0.9))
    for request, cause in (cut_short, "cannot be decoded"), (bad_conf, "conf is 7.0"), (empty, "is empty"):
        with pytest.raises(Refused, match=cause) as refusal:
            request.get_result()
        assert refusal.value.status() == "400"
    (statistics,) = triton.client.get_inference_statistics(name)["model_stats"]
    assert [batch["batch_size"] for batch in statistics["batch_stats"]] == [5]


def test_a_request_that_would_decode_to_gigabytes_is_refused_from_its_headers(triton, shapes):
    bomb = cv2.imencode(".png", np.zeros((9000, 9000), np.uint8), [cv2.IMWRITE_PNG_BILEVEL, 1])[1].tobytes()
    with pytest.raises(Refused, match="hold 5184 megapixels, and the limit is 135"):
        triton.ask(shapes, [bomb] * 64)
    with (triton.repository / triton.write(MODEL, "limited") / "config.pbtxt").open("a") as config:
        config.write('parameters { key: "max_megapixels" value { string_value: "0.005" } }\n')
    triton.client.load_model("limited")
    assert triton.ask("limited", [BLANK]).as_numpy("count").tolist() == [[0]]
    with pytest.raises(Refused, match=r"the limit is 0\.005"):
        triton.ask("limited", [BLANK] * 2)


def test_the_path_of_an_image_on_the_server_is_not_an_image(triton, shapes, photos):
    with pytest.raises(Refused, match="Image 1 of the request is not an image"):
        triton.ask(shapes, [photos[0], os.fsencode(photos[0])])


def test_a_flagged_frame_is_finished_and_baked_thresholds_hold(triton, photos, predict, tmp_path):
    trtyolo.convert(MODEL, tmp_path / "cramped.onnx", top_k=4, classic=True, conf=0.3)
    name = triton.serve(tmp_path / "cramped.onnx", "cramped")
    reply = triton.ask(name, [photos[0], BLANK], conf=[0.3, 0.3])
    assert reply.as_numpy("host_finished").tolist() == [[True], [False]]
    assert_answers(reply, [*predict(MODEL, photos[:1], conf=0.3), {"class_id": [], "class_name": []}])
    with pytest.raises(Refused, match="baked"):
        triton.ask(name, photos[:1], conf=[0.5])


def test_masks_come_as_coco_run_lengths(triton, segmenter, photos, predict):
    reply = triton.ask(triton.serve(segmenter, "masks"), [photos[1]])
    (record,) = predict(segmenter, [photos[1]])
    assert_answers(reply, [record])
    masks = coco_mask.decode([json.loads(text) for text in reply.as_numpy("mask_rle")[0]])
    assert masks.shape[:2] == (200, 150) and masks.any()
    np.testing.assert_array_equal(masks, coco_mask.decode(record["mask_rle"]))


def test_other_tasks_bring_their_fields(triton, other_task, photos, predict):
    model, field = other_task
    records = predict(model, photos[:2], conf=0)
    assert all(record[field] for record in records)
    assert_answers(triton.ask(triton.serve(model, field), photos[:2], conf=[0, 0]), records)


def test_the_server_loads_the_newest_version(triton, photos, tmp_path):
    trtyolo.convert(MODEL, tmp_path / "one.onnx", max_det=1, top_k=64)
    triton.write(MODEL, "renewed")
    reply = triton.ask(triton.serve(tmp_path / "one.onnx", "renewed"), photos[:1])
    assert (reply.get_response()["model_version"], reply.as_numpy("count").item()) == ("2", 1)


def test_an_engines_two_models_lack_only_a_gpu_and_the_tensorrt_backend(triton, rtx, tmp_path, capfd):
    trtyolo.build(MODEL, tmp_path / "demo.engine", backend="rtx", target="sm89", batch="1:2:4")
    triton.write(tmp_path / "demo.engine", "built")
    with pytest.raises(Refused, match="needs an NVIDIA GPU"):
        triton.client.load_model("built")
    with pytest.raises(Refused, match="unable to find backend library for backend 'tensorrt'"):
        triton.client.load_model("built_plan")
    # The server parses the configuration before it looks for the backend, or the above would prove nothing.
    config = triton.repository / "built_plan" / "config.pbtxt"
    config.write_text(config.read_text().replace("TYPE_UINT8", "TYPE_BYTE"))
    with pytest.raises(Refused, match="failed to poll"):
        triton.client.load_model("built_plan")
