"""A full disk, a kill and damaged files: each gives a clear error, and leaves earlier output as it was."""

import json
import signal
import subprocess
import sys
from concurrent.futures import wait
from contextlib import closing, contextmanager
from pathlib import Path
from threading import Event

import cv2
import pytest

import trtyolo
from tests.conftest import ROOT
from tests.simulated import tensorrt_double
from tests.videos import picture, write_video
from trtyolo import TrtyoloError
from trtyolo.cli import run
from trtyolo.demo import MODEL
from trtyolo.media.recording import Recording
from trtyolo.media.video import Video
from trtyolo.runtime.futures import ResultFuture, ResultThread

resource = pytest.importorskip("resource", reason="needs POSIX")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    cv2.imwrite(str(folder / "scene.png"), picture(3))
    write_video(folder / "clip.mp4", 3)
    trtyolo.convert(MODEL, folder / "converted.onnx", top_k=128)
    return folder


@pytest.fixture
def out(tmp_path, monkeypatch):
    """The current folder, with the cache beside it."""
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    monkeypatch.setenv("TRTYOLO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "out"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_earlier(folder, names):
    for name in names:
        (folder / name).write_bytes(b"earlier")
    return contents(folder)


@contextmanager
def room_for(nbytes):
    """The kernel fails every write past this many bytes of a file, whichever library makes it."""
    limits, no_bytecode = resource.getrlimit(resource.RLIMIT_FSIZE), sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # An import would leave a .pyc file that is cut short.
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        sys.dont_write_bytecode = no_bytecode


@pytest.mark.parametrize(
    ("command", "outputs"),
    [
        ("inspect {stock} --json o.json", "o.json"),
        ("convert {stock} -o o.onnx", "o.onnx"),
        ("build {converted} -o o.engine --backend rtx --target sm89", "o.engine o.engine.json"),
        ("predict {converted} {scene} --json o.jsonl", "o.jsonl"),
        ("predict {converted} {scene} --save .", "scene.png"),
        ("predict {converted} {clip} --save . --json o.jsonl", "clip.mp4 o.jsonl"),
        ("verify {stock} {converted} --images {scene} --json o.json --report o.html", "o.json o.html"),
        ("bench {converted} --seconds 0.01 --fps 1000 --json o.json", "o.json"),
        ("triton {converted} -o .", "another"),
        ("demo -o .", "shapes.fp32.onnx"),
    ],
)
def test_a_full_disk_is_an_error_that_keeps_earlier_output(request, inputs, out, capsys, command, outputs):
    if command.startswith("build"):
        request.getfixturevalue("rtx")
    files = {"stock": MODEL} | {path.stem: path for path in inputs.iterdir()}
    earlier = write_earlier(out, outputs.split())
    with room_for(64):
        status = run([*(word.format(**files) for word in command.split()), *["--force"] * ("triton" not in command)])
    assert status == 2 and "error: Cannot write" in capsys.readouterr().err
    assert contents(out) == earlier


def test_a_disk_that_fills_on_the_way_leaves_whole_lines_and_video_that_plays(inputs, out, capsys):
    clip = write_video(out.parent / "clip.mp4", 8)
    with room_for(1000):
        assert run(["predict", str(inputs / "converted.onnx"), str(clip), "--json", "o.jsonl"]) == 2
    assert [json.loads(line)["frame"] for line in Path("o.jsonl").read_text().splitlines()] == [0, 1, 2]

    def record():
        with closing(Recording("v.mp4", 2)) as recording:
            for index in range(8):
                recording.write(picture(index), index / 2)

    record()
    with room_for(Path("v.mp4").stat().st_size * 2 // 3), pytest.raises(TrtyoloError, match=r"Cannot write v\.mp4"):
        record()
    assert 2 <= len(list(Video("v.mp4"))) < 8 and sorted(contents(out)) == ["o.jsonl", "v.mp4"]


KILLED = """
import os, signal, sys, trtyolo
from trtyolo.demo import MODEL

job, moment, image = sys.argv[1:]

def kill(*unused):
    os.kill(os.getpid(), signal.SIGKILL)

def progress(phase, done, total):
    if moment == "working" and phase != "Converting":
        kill()

os.fsync = kill
if job == "build":
    trtyolo.build(MODEL, "o.engine", backend="rtx", target="sm89", force=True, progress=progress)
else:
    trtyolo.convert(MODEL, "o.onnx", precision="int8", calibrate=image, size=64, force=True, progress=progress)
"""


@pytest.mark.parametrize("moment", ["working", "writing"])
@pytest.mark.parametrize("job", ["build", "calibration"])
def test_a_kill_leaves_earlier_output_and_no_cache_entry(request, inputs, out, monkeypatch, job, moment):
    if job == "build":
        request.getfixturevalue("rtx")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    earlier = write_earlier(out, ["o.engine", "o.engine.json", "o.onnx"])
    ended = subprocess.run([sys.executable, "-c", KILLED, job, moment, inputs / "scene.png"])
    assert ended.returncode == -signal.SIGKILL
    left = contents(out.parent)
    drafts = [name for name in left if Path(name).match(".*.tmp")]
    assert bool(drafts) == (moment == "writing")
    assert {name: left[name] for name in left if name not in drafts} == earlier


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: b"", "is damaged"),
        (lambda text: text[: len(text) // 2], "is damaged"),
        (lambda text: bytes(len(text)), "is damaged"),
        (lambda text: b"\xff" + text, "is not UTF-8"),
        (lambda text: text.replace(b'"size_hw"', b'"size_hv"'), "is damaged .*size_hw"),
        (lambda text: text.replace(b'"format": 3', b'"format": 9'), "is in format 9"),
    ],
    ids=["empty", "cut short", "zeroed", "not text", "a field lost", "newer"],
)
def test_a_damaged_description_is_refused_by_name(inputs, out, damage, message):
    tensorrt_double.engine(inputs / "converted.onnx").save("m.engine")
    beside = out / "m.engine.json"
    beside.write_bytes(damage(beside.read_bytes()))
    with pytest.raises(TrtyoloError, match=rf"m\.engine\.json {message}"):
        trtyolo.Detector("m.engine", "cpu")


def test_a_run_of_jpegs_that_ends_inside_one_is_an_error(tmp_path):
    path, jpegs = tmp_path / "v.mjpeg", [cv2.imencode(".jpg", picture(index))[1].tobytes() for index in range(5)]
    for padding in b"", bytes(100):
        path.write_bytes(b"".join(jpegs) + padding)
        assert len(list(Video(path))) == 5
    for lost in 1, len(jpegs[-1]) // 2, len(jpegs[-1]) - 10:
        path.write_bytes(b"".join(jpegs)[:-lost])
        with pytest.raises(TrtyoloError, match="is cut short"):
            list(Video(path))


def test_a_callback_that_exits_strands_no_later_result(caplog):
    results, released = ResultThread(), Event()
    first, second = (results.deliver(ResultFuture(released.wait)) for _ in range(2))
    first.add_done_callback(sys.exit)
    released.set()
    results.close()
    assert not wait([first, second], timeout=0).not_done
    assert "SystemExit" in caplog.text
