import os
import subprocess
import sys

import cv2
import pytest

from trtyolo.cli import run
from trtyolo.core import extras, gpu
from trtyolo.core.gpu import gpu_count
from trtyolo.demo import MODEL
from trtyolo.demo.scenes import scene


@pytest.fixture
def no_builder(monkeypatch):
    for absent in "tensorrt", "tensorrt_rtx":
        monkeypatch.setitem(sys.modules, absent, None)


def test_the_demo_builds_detects_and_ends_with_a_verdict_for_each_precision(rtx, tmp_path, capsys):
    assert run(["demo", "-o", str(tmp_path)]) == 0
    said = capsys.readouterr().out
    assert ("built, not run: no GPU" in said) == (not gpu_count())
    assert said.split("verdict")[-1].split() == ["PASS"] * (4 if gpu_count() else 3)
    assert (tmp_path / "shapes.fp16.engine").stat().st_size > 100_000
    assert cv2.imread(str(tmp_path / "detections.jpg")).shape == (720, 1280, 3)


def test_the_demo_takes_a_users_files_and_does_the_rest_without_a_builder(no_builder, tmp_path, capsys):
    cv2.imwrite(str(tmp_path / "mine.png"), scene(5).image)
    assert run(["demo", str(MODEL), str(tmp_path / "mine.png"), "-o", str(tmp_path)]) == 0
    said = capsys.readouterr().out
    assert "Not built" in said and said.split("verdict")[-1].split() == ["PASS", "PASS"]


def test_doctor_gives_a_command_for_each_gap(no_builder, capsys):
    assert run(["doctor"]) == 0
    said = capsys.readouterr().out
    assert all(f"  {part} " in said for part in ("driver", "GPU", "TensorRT", "TensorRT-RTX", "pycuda", "NVRTC"))
    assert "cannot build engines" in said
    assert ("-m pip install" in said) == (sys.platform != "darwin")


def test_the_commands_suit_a_jetson_and_a_cuda_12_driver(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "_JETSON_RELEASE", tmp_path / "release")
    assert extras.install_command("tensorrt", 12).endswith('pip install "tensorrt-cu12>=10.3"')
    assert extras.install_command("tensorrt", 13).endswith('pip install "trtyolo[tensorrt]"')
    (tmp_path / "release").write_text("# R36 (release), REVISION: 4.0\n# KERNEL_VARIANT: oot\n")
    assert extras.jetson_release() == "R36 (release), REVISION: 4.0"
    assert extras.install_command("tensorrt", 12).startswith("sudo apt install nvidia-jetpack python3-libnvinfer")


@pytest.mark.parametrize(("wheel", "in_the_way"), [("nvrtc_cu12-12.9.86", False), ("nvrtc-13.0.88", True)])
def test_the_command_for_cu12_removes_an_nvrtc_that_would_load_instead(tmp_path, monkeypatch, wheel, in_the_way):
    (tmp_path / f"nvidia_cuda_{wheel}.dist-info").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert ("pip uninstall nvidia-cuda-nvrtc && " in extras.install_command("cu12")) == in_the_way
    assert "uninstall" not in extras.install_command("cu13")


def test_onnx_runtimes_telemetry_is_off_before_it_loads():
    code = "import os, sys, trtyolo; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    clean = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", code], env=clean, text=True).split() == ["1", "False"]
