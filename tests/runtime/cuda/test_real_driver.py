"""Whether the installed packages load with NVIDIA's own libcuda, which a simulation can hide. It needs no device."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.simulated.driver import needs

DRIVER = Path(os.environ.get("TRTYOLO_DRIVER", ROOT / ".venv" / "driver"), "cuda-compat")


@pytest.fixture
def python():
    if not DRIVER.is_dir():
        pytest.skip("needs conda-forge's cuda-compat-impl, which .ci/run installs")
    needs("pycuda")
    path = os.pathsep.join(filter(None, [str(DRIVER), os.environ.get("LD_LIBRARY_PATH")]))
    environment = {**os.environ, "LD_LIBRARY_PATH": path, "CUDA_VISIBLE_DEVICES": ""}

    def run(*arguments):
        done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_pycuda_and_cuda_bindings_load_and_reach_it(python):
    program = """
from trtyolo.core.extras import driver_major
from trtyolo.runtime.cuda.driver import bindings, checked, pycuda
print(pycuda().get_driver_version() // 1000, checked(bindings("driver").cuDriverGetVersion()) // 1000, driver_major())
"""
    (major,) = set(python("-c", program).split())
    assert int(major) >= 12


def test_doctor_finds_no_fault_in_pycuda(python):
    said = python("-m", "trtyolo", "doctor")
    assert f"  pycuda         {needs('pycuda').version}\n" in said and "cannot run them" in said
