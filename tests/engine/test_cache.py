import errno
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import onnx
import pytest

import trtyolo
from tests.conftest import ROOT
from trtyolo.demo import MODEL
from trtyolo.engine.backend import Toolchain
from trtyolo.engine.cache import cached_engine, timing_cache
from trtyolo.engine.files import Engine, Manifest
from trtyolo.model.onnx_file import description_of
from trtyolo.model.options import BuilderOptions

L4 = Toolchain("tensorrt", SimpleNamespace(__version__="10.3.0"), ("sm89",), "NVIDIA L4")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTYOLO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    trtyolo.convert(MODEL, path := tmp_path_factory.mktemp("model") / "m.onnx")
    return path


def plan_for(path, plan, toolchain=L4, **options):
    """The plan that comes back, where a build would make `plan()`."""
    model = onnx.load(path)
    manifest = Manifest(description_of(model, path), "m.onnx", "", "tensorrt", "10.3.0", ("sm89",))
    engine = cached_engine(
        model, toolchain, BuilderOptions(**options), "m.onnx", lambda: Engine(plan(), manifest, "name", "m.onnx")
    )
    assert (engine.manifest, engine.network_name) == (manifest, "name")
    return engine.plan


def process(converted, plan, **options):
    code = f"import os, sys, time, tests.engine.test_cache as t; print(t.plan_for(sys.argv[1], lambda: {plan}))"
    return subprocess.Popen([sys.executable, "-c", code, converted], cwd=ROOT, stdout=subprocess.PIPE, **options)


def test_an_engine_is_reused_only_for_the_same_model_options_gpu_and_version(converted, tmp_path):
    assert plan_for(converted, lambda: b"first") == plan_for(converted, lambda: b"again") == b"first"
    trtyolo.convert(MODEL, tmp_path / "other.onnx", max_det=10)
    assert plan_for(tmp_path / "other.onnx", lambda: b"options") == b"options"
    for option in {"workspace": 1}, {"optimization_level": 5}, {"probe": False}:
        assert plan_for(converted, repr(option).encode, **option) == repr(option).encode()
    assert plan_for(converted, lambda: b"gpu", replace(L4, gpu_name="RTX 4090")) == b"gpu"
    assert plan_for(converted, lambda: b"version", replace(L4, trt=SimpleNamespace(__version__="11.0"))) == b"version"


def test_every_process_converts_to_the_same_bytes(converted, tmp_path):
    command = [sys.executable, "-m", "trtyolo", "convert", MODEL, "-o", tmp_path / "again.onnx"]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONHASHSEED": "7"})
    assert (tmp_path / "again.onnx").read_bytes() == converted.read_bytes()


def test_concurrent_processes_share_one_build(converted):
    builders = [process(converted, "time.sleep(2) or str(os.getpid()).encode()") for _ in range(3)]
    (plan,) = {builder.communicate()[0].strip() for builder in builders}
    assert plan in {b"b'%d'" % builder.pid for builder in builders}


def test_a_killed_build_leaves_nothing_in_the_way(converted):
    assert process(converted, "os.kill(os.getpid(), 9)").wait() == -9
    assert plan_for(converted, lambda: b"whole") == b"whole"


def test_a_full_disk_leaves_nothing_half_written(converted, cache, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert plan_for(converted, lambda: b"uncached") == b"uncached"
    assert {path.suffix for path in (cache / "engines").iterdir()} <= {".lock"}


def test_a_damaged_entry_is_built_again(converted, cache):
    plan_for(converted, lambda: b"first")
    (entry,) = cache.glob("engines/*.v3")
    entry.write_bytes(entry.read_bytes().replace(b"first", b"fir5t"))
    assert plan_for(converted, lambda: b"second") == b"second"


def test_timings_pass_from_one_build_to_the_next_unless_tensorrt_refuses_them():
    def build(accept):
        attached = []

        def attach(timings, ignore_mismatch):
            attached.append(timings.serialize())
            return accept or timings.serialize() == b"+"

        def create(stored):
            return SimpleNamespace(serialize=lambda: stored + b"+")

        with timing_cache(SimpleNamespace(create_timing_cache=create, set_timing_cache=attach), L4):
            return attached[-1]

    assert [build(True), build(True), build(False)] == [b"+", b"++", b"+"]
