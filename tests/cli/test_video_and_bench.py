import _thread
import itertools
import json
import signal
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

from tests.cli.test_commands import check_refusal, lines, trtyolo  # noqa: F401
from tests.videos import PASSWORD, Camera, encode, picture, read_video, serving, write_video
from trtyolo import install
from trtyolo.cli import predict
from trtyolo.demo import MODEL
from trtyolo.demo.scenes import scene


@pytest.fixture
def command(trtyolo):  # noqa: F811
    return trtyolo


def test_predict_writes_a_line_a_frame_and_an_annotated_video_for_each(command, tmp_path):
    for name in "a.avi", "a.mp4":
        write_video(tmp_path / name, 4)
    assert command("predict", MODEL, ".", "--json", "o.jsonl", "--save", "seen")[0] == 0
    written = lines(tmp_path / "o.jsonl")
    assert [(line["source"], line.get("frame")) for line in written] == [
        *itertools.product(["a.avi", "a.mp4"], range(4)),
        ("scene.png", None),
    ]
    assert [len(line["xyxy"]) for line in written[:4]] == [1, 2, 3, 4]
    assert sorted(path.name for path in Path("seen").iterdir()) == ["a.avi.mp4", "a.mp4", "scene.png"]
    for index, (line, image) in enumerate(zip(written[:4], read_video("seen/a.avi.mp4"), strict=True)):
        change = np.abs(image.astype(int) - picture(index)).max(axis=2)
        assert np.median(change) < 10
        assert all(change[round(y2), round(x1) : round(x2)].mean() > 20 for x1, _, x2, y2 in line["xyxy"] if y2 < 239)


def test_a_cut_video_is_named_and_its_frames_and_the_other_files_are_kept(command, tmp_path):
    path = write_video(tmp_path / "cut.mkv", 4)
    path.write_bytes(path.read_bytes()[:-5000])
    status, _, errors = command("predict", MODEL, "cut.mkv", "scene.png", "--json", "o.jsonl", "--save", "seen")
    assert status == 2 and "cut.mkv is cut short after 3 frames" in errors
    assert (len(lines(tmp_path / "o.jsonl")), len(read_video("seen/cut.mkv.mp4"))) == (4, 3)


def test_a_urls_password_is_in_no_output(command, tmp_path):
    with serving(write_video(tmp_path / "v.mjpeg", 3, codec="MJPG").read_bytes()) as url:
        status, said, errors = command("predict", MODEL, url, "--json", "o.jsonl", "--save", "seen")
    assert status == 0 and "://***@" in said and read_video("seen/stream-1.mp4")
    assert PASSWORD not in said + errors + Path("o.jsonl").read_text()


def interrupt_after_a_frame(monkeypatch):
    monkeypatch.setattr(predict, "tally", lambda found: _thread.interrupt_main())


def test_ctrl_c_ends_a_camera_and_keeps_what_it_gave(command, tmp_path, monkeypatch):
    monkeypatch.setattr(cv2, "VideoCapture", camera := Camera(itertools.repeat(picture(0))))
    interrupt_after_a_frame(monkeypatch)
    assert command("predict", MODEL, 0, "--json", "o.jsonl", "--save", "seen")[0] == 0
    assert len(lines(tmp_path / "o.jsonl")) == len(read_video("seen/camera-0.mp4")) == 1 and camera.released


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_in_a_file_keeps_what_is_finished(command, tmp_path, monkeypatch, name):
    write_video(tmp_path / "a.avi", 6)
    number, readable = getattr(signal, name), []
    usual = signal.signal(number, signal.default_int_handler)  # It may be ignored here, as under nohup.

    def tally(found):
        readable.append(len(lines(tmp_path / "o.jsonl")))
        for _ in range(2 * (len(readable) == 3)):
            signal.raise_signal(number)

    monkeypatch.setattr(predict, "tally", tally)
    with pytest.raises(SystemExit, match=str(128 + number)):
        command("predict", MODEL, "a.avi", "--json", "o.jsonl", "--save", "seen")
    assert signal.signal(number, usual) is signal.default_int_handler
    assert readable == [1, 2, 3] and len(read_video("seen/a.avi.mp4")) == 3
    assert sorted(path.name for path in tmp_path.rglob("*.*")) == ["a.avi", "a.avi.mp4", "o.jsonl", "scene.png"]


def test_json_on_standard_output_is_alone_there(command, tmp_path):
    write_video(tmp_path / "a.avi", 3, fps=10)
    status, said, errors = command("predict", MODEL, "a.avi", "gone.mp4", "--json", "-")
    written = [json.loads(line) for line in said.splitlines()]
    assert [(line["time"], line["width"], line["height"]) for line in written] == [(t, 320, 240) for t in (0, 0.1, 0.2)]
    assert status == 2 and "a.avi frame 2: " in errors and "gone.mp4" in errors and not Path("-").exists()


def test_each_source_has_its_own_tracks(command, tmp_path):
    pytest.importorskip("trackers", reason="needs the track extra")
    drawn = scene(0)
    pan = [np.pad(drawn.image, [(0, 0), (shift, 12 - shift), (0, 0)], "edge") for shift in range(0, 12, 2)]
    blank = np.full_like(pan[0], 114)
    encode(tmp_path / "a.mp4", [*pan[:3], blank, *pan[4:]])
    assert command("predict", MODEL, "a.mp4", "a.mp4", "--track", "--json", "o.jsonl", "--save", "seen")[0] == 0
    identities = []
    for line in (line for line in lines(tmp_path / "o.jsonl") if line["frame"] != 3):
        moved = np.float32(drawn.xyxy) + [2 * line["frame"], 0] * 2
        identities.append([line["track_id"][np.abs(line["xyxy"] - box).sum(axis=1).argmin()] for box in moved])
    count = len(drawn.xyxy)
    assert sorted(identities[1]) == list(range(count))
    assert identities == [[-1] * count, *[identities[1]] * 4] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--track --json out", "trtyolo.install track"),
        ("--decoder nvdec --device cpu", "needs a GPU"),
        ("--json --save out", "--json"),
    ],
)
def test_predict_refuses_what_cannot_work(command, tmp_path, monkeypatch, arguments, message):
    monkeypatch.setitem(sys.modules, "trackers", None)
    check_refusal(command, tmp_path, ["predict", MODEL, "scene.png", *arguments.split(), "--force"], message)


@pytest.mark.parametrize(
    ("arguments", "times"),
    [
        ("wide.png wide.png", 1),
        ("wide.mp4", 1),
        ("wide.mp4 wide.png", 1),
        ("wide.mp4 --fit 16:9", 0),
        ("square.png", 0),
    ],
)
def test_fitting_is_advised_once_where_it_saves_work(command, tmp_path, arguments, times):
    wide = scene(0, (180, 320)).image
    cv2.imwrite("wide.png", wide)
    cv2.imwrite("square.png", wide[:, :180])
    encode(tmp_path / "wide.mp4", [wide] * 2)
    status, said, errors = command("predict", MODEL, *arguments.split())
    assert (status, errors.count("--fit"), errors.count("--fit 16:9")) == (0, times, times) and "--fit" not in said


def test_a_video_calibrates_and_verifies(command, tmp_path):
    write_video(tmp_path / "a.avi", 12)
    assert (
        command("convert", MODEL, "-o", "m.onnx", "--precision", "int8", "--calibrate", "a.avi", "--size", 64)[0] == 0
    )
    assert command("convert", MODEL, "-o", "m.onnx")[0] == 0
    status, said, _ = command("verify", MODEL, "m.onnx", "--images", "a.avi")
    assert status == 0 and ["images", "12"] in map(str.split, said.splitlines())


def test_bench_reports_every_size_and_batch_and_names_what_ran_it(command, tmp_path):
    write_video(tmp_path / "a.avi", 1)
    arguments = "a.avi", "--seconds", 0.01, "--batch", "1:1:2", "--json", "b.json", "--device", "cpu"
    status, said, _ = command("bench", MODEL, *arguments)
    result = json.loads(Path("b.json").read_text())
    assert status == 0 and result["executor"].startswith("ONNX Runtime") and result["executor"] in said
    assert "cores" in result["hardware"] and result["load_ms"] > 0 and result["first_result_ms"] > 0
    assert [(case["frame"], case["batch"]) for case in result["cases"]] == [
        *itertools.product(["640x480", "1920x1080", "3840x2160"], [1, 2])
    ]
    assert result["cases"][0]["boxes"] == 1
    for case in result["cases"]:
        assert list(case["stages_ms"]) == ["letterbox", "engine", "python"] and case["frames_per_second"] > 0
        for latency in case["back_to_back"], case["paced"]:
            assert 0 < latency["p50_ms"] <= latency["p99_ms"] and latency["runs"] >= 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gone.mp4 --json out", "gone.mp4: No such file"),
        ("--seconds 0", "above 0"),
        ("scene.png --json scene.png", "would overwrite an input"),
    ],
)
def test_bench_refuses_bad_input(command, tmp_path, arguments, message):
    check_refusal(command, tmp_path, ["bench", MODEL, *arguments.split(), "--force"], message)


def test_the_tracker_is_installed_without_its_own_opencv(monkeypatch):
    steps = []
    monkeypatch.setattr(install, "run", lambda *command: steps.append(command[4:]))
    install.install("track")
    assert steps[0] == ("trtyolo[track]",) and steps[1][0] == "--no-deps" and steps[1][1].startswith("trackers")
