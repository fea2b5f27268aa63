"""What goes wrong around a build: signals, a library that does not start or suit the GPU, the wrong package."""

import ctypes
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest

import trtyolo
from trtyolo import TrtyoloError, install
from trtyolo.core import gpu
from trtyolo.demo import MODEL
from trtyolo.engine.backend import Toolchain, load_backend, logger_of
from trtyolo.engine.builder import build_engine
from trtyolo.model.onnx_file import description_of, load_model
from trtyolo.model.options import BuilderOptions


@pytest.fixture(scope="module")
def build(rtx, tmp_path_factory):
    trtyolo.convert(MODEL, path := tmp_path_factory.mktemp("model") / "m.onnx")
    model = load_model(path)

    def build(backend="rtx", target="sm89", gpu_name=None, precision="fp32", **options):
        toolchain = Toolchain(backend, rtx, (target,), gpu_name)
        description = replace(description_of(model, path), precision=precision)
        return build_engine(model, description, "m.onnx", toolchain, BuilderOptions(), **options)

    return build


@pytest.mark.parametrize(
    ("number", "handler", "raised"),
    [
        (signal.SIGINT, signal.default_int_handler, KeyboardInterrupt),
        (signal.SIGTERM, lambda *_: sys.exit(1), SystemExit),
    ],
)
def test_a_signal_that_lands_in_the_logger_stops_the_build(rtx, build, monkeypatch, number, handler, raised):
    phases = set()
    monkeypatch.setattr(type(logger_of(rtx)), "log", lambda *_: phases and signal.raise_signal(number))
    before = signal.signal(number, handler)
    try:
        with pytest.raises(raised):
            build(progress=lambda phase, done, total: phases.add(phase))
        assert signal.getsignal(number) is handler
    finally:
        signal.signal(number, before)


def test_a_build_runs_on_any_thread(build):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(build).result().plan.startswith(b"vtrt")


def test_a_library_that_cannot_start_cuda_gives_its_reason_and_a_cure(rtx, build, monkeypatch):
    def null(log):
        log.log(rtx.ILogger.Severity.ERROR, "CUDA initialization failure with error: 35")
        raise TypeError("pybind11::init(): factory function returned nullptr")

    monkeypatch.setattr(rtx, "Builder", null)
    with pytest.raises(TrtyoloError, match=r"(?s)did not start \(CUDA initialization failure.*pip install"):
        build()


@pytest.mark.parametrize(
    ("backend", "target", "cure"),
    [
        ("rtx", "sm75", "use fp16"),
        ("rtx", "sm90", "does not list this GPU"),
        ("tensorrt", "sm75", "smaller batch"),
        ("tensorrt", "sm70", r"Volta is 10\.4"),
    ],
)
def test_a_failed_build_suggests_what_suits_the_library_and_the_gpu(rtx, build, monkeypatch, backend, target, cure):
    monkeypatch.setattr(rtx.Builder, "build_serialized_network", lambda *_: None)
    monkeypatch.setattr(rtx.IBuilderConfig, "create_timing_cache", lambda *_: SimpleNamespace(serialize=bytes))
    monkeypatch.setattr(rtx.IBuilderConfig, "set_timing_cache", lambda *_: True)
    with pytest.raises(TrtyoloError, match=cure):
        build(backend, target, "some GPU")


def test_a_failed_int8_build_suggests_leaving_the_layer_in_float(rtx, build, monkeypatch):
    monkeypatch.setattr(rtx.Builder, "build_serialized_network", lambda *_: None)
    with pytest.raises(TrtyoloError, match="--keep-float"):
        build(precision="int8")


@pytest.mark.parametrize(("version", "package"), [(12060, "tensorrt-cu12"), (13000, r"trtyolo\[tensorrt\]")])
def test_an_error_names_the_package_for_this_machines_driver(monkeypatch, tmp_path, version, package):
    driver = SimpleNamespace(cuDriverGetVersion=lambda pointer: setattr(pointer._obj, "value", version))
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    monkeypatch.setattr(gpu, "_JETSON_RELEASE", tmp_path / "absent")
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    with pytest.raises(TrtyoloError, match=f'pip install "{package}'):
        load_backend("tensorrt")


@pytest.mark.parametrize(
    ("name", "capability", "backend"),
    [
        ("NVIDIA GeForce RTX 3060", (8, 6), "rtx"),
        ("NVIDIA GeForce RTX 4090", (8, 9), "rtx"),
        ("NVIDIA GeForce RTX 2080", (7, 5), "tensorrt"),
        ("NVIDIA A10G", (8, 6), "tensorrt"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", (12, 0), "tensorrt"),
        ("Orin", (8, 7), "tensorrt"),
    ],
)
def test_the_installer_gives_servers_standard_tensorrt(monkeypatch, name, capability, backend):
    monkeypatch.setattr(install, "gpu_count", lambda: 1)
    monkeypatch.setattr(install, "describe_device", lambda device: (name, capability))
    assert install.suitable_backend() == backend
