"""The parts that run in the test process itself."""

import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.simulated.driver import needs
from trtyolo import TrtyoloError
from trtyolo.core.letterbox import Letterbox
from trtyolo.runtime.cuda.kernel import compile_kernel, sampling


@pytest.fixture
def nvrtc():
    needs("cuda-bindings")
    needs("nvidia-cuda-nvrtc")


@pytest.mark.parametrize("capability", [(7, 5), (8, 7), (9, 0), (12, 0)])
def test_nvrtc_compiles_the_kernel_to_machine_code(nvrtc, capability):
    code = compile_kernel(capability)
    assert code.startswith(b"\x7fELF") and b"\0letterbox\0" in code


def test_a_gpu_newer_than_nvrtc_gets_ptx_and_an_older_one_a_refusal(nvrtc):
    assert b".entry letterbox(" in compile_kernel((99, 0))
    with pytest.raises(TrtyoloError, match=r"compute capability 3\.0"):
        compile_kernel((3, 0))


@pytest.mark.parametrize(
    ("image_hw", "rows"),
    [
        ((480, 640), range(480)),
        ((720, 1280), range(720)),
        ((1080, 1920), range(1, 1080, 3)),
        ((2160, 3840), sorted([*range(2, 2160, 6), *range(3, 2160, 6)])),
    ],
)
def test_only_the_rows_that_the_resize_reads_are_staged(image_hw, rows):
    assert sampling(Letterbox.fit(image_hw, (640, 640))).rows.tolist() == list(rows)


def test_importing_the_runtime_and_counting_gpus_needs_no_package():
    program = """
import sys
sys.modules.update(dict.fromkeys(["pycuda", "cuda", "tensorrt", "tensorrt_rtx"]))
import trtyolo.runtime.cuda.executor
print(trtyolo.core.gpu.gpu_count())
"""
    output = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert output.stdout.strip().isdecimal(), output.stderr


def test_nvrtcs_builtins_are_loaded_even_if_another_package_loaded_nvrtc_first(nvrtc):
    library = next(file.locate() for file in needs("nvidia-cuda-nvrtc").files if file.name.startswith("libnvrtc.so"))
    program = """
import ctypes, sys
from trtyolo.runtime.cuda.kernel import _load_nvrtc
ctypes.CDLL(sys.argv[1])
_load_nvrtc()
print(open("/proc/self/maps").read())
"""
    assert "libnvrtc-builtins" in subprocess.check_output([sys.executable, "-c", program, library], cwd=ROOT, text=True)
