"""Nothing that leaves the tool overwrites, collides, leaks or is skipped."""

import json
import logging
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from PIL import Image

import trtyolo
from tests.videos import encode
from trtyolo import TrtyoloError
from trtyolo.cli import run
from trtyolo.core.extras import command_line, install_command
from trtyolo.demo import MODEL
from trtyolo.demo.scenes import scene
from trtyolo.urls import without_secrets


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    trtyolo.convert(MODEL, path := tmp_path_factory.mktemp("model") / "c.onnx", top_k=128)
    return path


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys, converted):
    """Runs a command in a folder with a stock model, a converted one and a photo."""
    monkeypatch.chdir(tmp_path)
    shutil.copyfile(MODEL, "m.onnx")
    shutil.copyfile(converted, "c.onnx")
    Path("cam").mkdir()
    cv2.imwrite("cam/a.jpg", scene(0).image)

    def call(command):
        status = run(shlex.split(command))
        return status, "".join(capsys.readouterr())

    return call


VERIFY = "verify m.onnx c.onnx --images cam --min-images 1 --min-boxes 1"
WRITERS = {
    "convert m.onnx -o out.onnx": "out.onnx",
    "inspect c.onnx --json out.json": "out.json",
    "predict c.onnx cam --json out.json": "out.json",
    "predict c.onnx cam --coco out.json": "out.json",
    "predict c.onnx cam --save .": "a.jpg",
    "predict c.onnx cam --yolo out": "out/a.txt",
    "predict c.onnx cam --yolo out/": "out/data.yaml",
    f"{VERIFY} --json out.json": "out.json",
    f"{VERIFY} --report out.html": "out.html",
    "bench c.onnx --seconds 0.001 --fps 1000 --json out.json": "out.json",
    "build c.onnx --target sm89 -o out.engine": "out.engine",
    "build c.onnx --target sm89 -o other.engine": "other.engine.json",
    "build c.onnx --target sm89 --log out.log": "out.log",
    "deepstream m.onnx -o out": "out/config_infer.txt",
    "deepstream m.onnx -o out/": "out/labels.txt",
}


@pytest.mark.parametrize(("command", "output"), WRITERS.items())
def test_an_output_replaces_only_an_empty_file_or_its_own_kind_and_keeps_its_mode(cli, rtx, command, output):
    output = Path(output)
    output.parent.mkdir(exist_ok=True)
    shutil.copyfile("cam/a.jpg" if output.suffix == ".jpg" else "m.onnx", output)
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    status, said = cli(command)
    assert status == 2 and f"{output} exists" in said and "--force" in said
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before

    output.chmod(0o600)
    assert cli(f"{command} --force")[0] == 0 and output.read_bytes() != before[output]
    assert cli(command)[0] == 0 and output.stat().st_mode & 0o777 == 0o600


def test_an_empty_file_may_be_replaced_but_an_output_of_another_kind_may_not(cli):
    Path("out.json").touch()
    assert cli("predict c.onnx cam --json out.json")[0] == 0
    assert [cli(f"{other} out.json")[0] for other in ("predict c.onnx cam --coco", "inspect c.onnx --json")] == [2, 2]
    assert "would be both" in cli("predict c.onnx cam --json new.json --coco new.json")[1]


def test_labels_that_someone_has_corrected_are_no_longer_ours(cli):
    assert cli("predict c.onnx cam --yolo out --coco out.json")[0] == 0
    Path("out/a.txt").write_text("0 0.500000 0.500000 0.200000 0.100000\n")
    Path("out.json").write_text(json.dumps(json.loads(Path("out.json").read_text()) | {"info": {}}))
    assert [cli(f"predict c.onnx cam {flag}")[0] for flag in ("--yolo out", "--coco out.json")] == [2, 2]


@pytest.mark.parametrize("force", ["", "--force"])
def test_a_models_separate_weights_are_an_input(cli, force):
    onnx.save(onnx.load("m.onnx"), "m.onnx", save_as_external_data=True, location="m.onnx.data")
    weights = Path("m.onnx.data").read_bytes()
    status, said = cli(f"convert m.onnx -o m.onnx.data {force}")
    assert status == 2 and "overwrite an input" in said and Path("m.onnx.data").read_bytes() == weights


@pytest.mark.parametrize("suffix", ["png", "webp", "tif", "bmp", "gif", "jpe"])
def test_a_picture_of_each_format_is_written_readably_and_can_be_written_again(cli, suffix):
    Image.open("cam/a.jpg").save(source := f"cam/b.{suffix}")
    assert [cli(f"predict c.onnx {source} --save out")[0] for _ in range(2)] == [0, 0]
    (written,) = Path("out").iterdir()
    assert np.median(cv2.absdiff(cv2.imread(str(written)), cv2.imread("cam/a.jpg"))) < 6


def test_outputs_that_want_one_name_each_get_their_own(cli):
    for name, count in ("c.mov", 2), ("c.mov.mp4", 3):
        encode(Path("cam", name), [scene(0).image] * count)
    Image.open("cam/a.jpg").save("cam/b.gif")
    shutil.copyfile("cam/a.jpg", "cam/b.gif.jpg")
    assert [cli("predict c.onnx cam --save out")[0] for _ in range(2)] == [0, 0]
    assert sorted(os.listdir("out")) == ["a.jpg", "b.gif.2.jpg", "b.gif.jpg", "c.mov.2.mp4", "c.mov.mp4"]
    assert [cv2.VideoCapture(f"out/c.mov{tag}.mp4").get(cv2.CAP_PROP_FRAME_COUNT) for tag in (".2", "")] == [2, 3]


def test_a_picture_that_cannot_be_written_costs_nothing_else(cli):
    cv2.imwrite("cam/0.ppm", np.zeros((8, 66000, 3), np.uint8))  # Too wide for a JPEG.
    status, said = cli("predict c.onnx cam --save out --json out.jsonl")
    assert status == 2 and "0.ppm.jpg" in said and os.listdir("out") == ["a.jpg"]
    assert [json.loads(line)["width"] for line in Path("out.jsonl").read_text().splitlines()] == [66000, 640]


@pytest.mark.parametrize("kind", ["tif", "gif", "webp", "png"])
def test_every_page_of_a_file_is_a_frame(cli, kind):
    pages = [Image.new("RGB", (640, 480), "grey"), *(Image.fromarray(scene(seed).image[..., ::-1]) for seed in (1, 2))]
    pages[0].save(path := f"cam/p.{kind}", save_all=True, append_images=pages[1:], lossless=True)
    assert cli(f"predict c.onnx {path} --json out.jsonl --save out")[0] == 0
    rows = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    wanted = pytest.approx([0, len(scene(1).class_id), len(scene(2).class_id)], rel=0.15)  # A GIF has few colours.
    assert [row["frame"] for row in rows] == [0, 1, 2] and [len(row["xyxy"]) for row in rows] == wanted
    assert len(os.listdir("out")) == 3
    with trtyolo.Detector("c.onnx", "cpu") as detect:
        assert list(map(len, detect(path))) == wanted
        with pytest.raises(TrtyoloError, match="has 3 pages"):
            detect.submit(path)
    assert trtyolo.verify("m.onnx", "c.onnx", path, min_images=1, min_boxes=1).verdicts[0].images == 3


def test_no_file_in_a_folder_is_passed_over_without_a_word(cli, caplog):
    shutil.copyfile("cam/a.jpg", "cam/b.jpe")
    Path("cam/c.heif").write_bytes(b"\0\0\0\x18ftypheic" + bytes(20))
    for name in "d.vob", "e.mxf", "f.dng", "a.txt":
        Path("cam", name).write_bytes(b"no")
    with caplog.at_level(logging.WARNING):
        status, said = cli("predict c.onnx cam")
    assert status == 2 and all(name in said for name in ("b.jpe: ", "c.heif is a HEIF", "d.vob", "e.mxf"))
    assert "Passing over 1 of the files in cam, such as 'f.dng'" in caplog.text


SECRET_URLS = [
    "rtsp://hunter:s3cret@127.0.0.1:1/live",
    "rtsp://hunter:s3 cr@et/x@127.0.0.1:1/live",
    "http://127.0.0.1:1/v.cgi?loginuse=hunter&loginpas=s3cret",
    "http://127.0.0.1:1/v?p=s3cret&jwt=a.s3cret.c",
    "rtsp://127.0.0.1:1/user=hunter_pw=s3cret_channel=1.sdp",
]


@pytest.mark.parametrize("url", SECRET_URLS)
@pytest.mark.parametrize(
    "command",
    [
        "predict c.onnx URL --no-reconnect",
        "predict URL c.onnx",
        "predict c.onnx cam --json URL",
        "predict c.onnx cam --save URL",
        "predict c.onnx cam --conf URL",
        "predict c.onnx cam --classes URL",
        "predict c.onnx cam --device URL",
        "inspect c.onnx URL",
        "verify m.onnx c.onnx --images URL",
        "build m.onnx --recipe URL",
        "deepstream m.onnx -o URL",
        "triton c.onnx -o URL",
        "URL",
    ],
)
def test_no_secret_is_shown_wherever_a_url_is_given(cli, command, url):
    status, said = cli(command.replace("URL", shlex.quote(url)))
    assert status == 2 and "s3" not in said and "hunter" not in said, said
    assert sorted(os.listdir()) == ["c.onnx", "cam", "m.onnx"]


def test_a_message_keeps_all_but_the_secrets():
    assert without_secrets("Cannot open 'rtsp://a:b@cam/1?x=2&y=3'. See C:/me@home, or set a=1.") == (
        "Cannot open 'rtsp://***@cam/1?x=***&y=***'. See C:/me@home, or set a=1."
    )
    assert str(TrtyoloError("http://h/v?pw=secret is gone")) == "http://h/v?pw=*** is gone"


def test_names_stay_text_on_any_terminal(cli):
    shutil.copyfile("cam/a.jpg", "cam/\u732b\x1b[2J\nfake.jpg: 1 cat\u202e.jpg")
    Path("cam/\x1b[2J\nerror: fake.jpg").touch()
    Path("cam/\x1b[2J.odd").touch()
    command = [sys.executable, "-m", "trtyolo", "predict", "c.onnx", "cam", "--device", "cpu"]
    ended = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}, text=True)
    assert ended.returncode == 2 and "\x1b" not in ended.stdout + ended.stderr and "Traceback" not in ended.stderr
    assert len(ended.stdout.splitlines()) == 2 and r"cam/\u732b\x1b[2J\nfake.jpg: 1 cat\u202e.jpg: " in ended.stdout
    assert sum(line.startswith("error:") for line in ended.stderr.splitlines()) == 1


def test_commands_are_quoted_for_every_shell(monkeypatch):
    assert install_command("rtx", 12).endswith(' -m pip install "tensorrt-rtx-cu12>=1.7"')
    words = ["a b", "$HOME", "it's", '"', "x\\y", "", "*"]
    printed = subprocess.run(command_line(["printf", "%s|", *words]), shell=True, capture_output=True, text=True)
    assert printed.stdout.split("|")[:-1] == words
    with monkeypatch.context() as windows:
        windows.setattr(os, "name", "nt")
        line = command_line([r"C:\venv\python.exe", "trtyolo[ray]", r"C:\My Files\m.onnx"])
    assert line == r'C:\venv\python.exe "trtyolo[ray]" "C:\My Files\m.onnx"'
