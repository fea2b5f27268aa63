from functools import partial
from importlib.util import find_spec

import pytest

from tests.gpu.rig import GpuRig, choose_backend
from tests.runtime.cuda.models import model, variants  # noqa: F401
from tests.simulated.worker import Worker, pytest_pyfunc_call  # noqa: F401
from trtyolo.core.gpu import gpu_count

_report = []


@pytest.fixture(scope="session")
def worker(variants):  # noqa: F811
    if not gpu_count():
        pytest.skip("needs an NVIDIA GPU")
    with Worker(partial(GpuRig, None)) as scout:
        backend, report = scout.call(choose_backend, model=variants("single"))
    _report.extend(report)
    if backend is None and not find_spec("torch"):
        pytest.fail("No TensorRT works on this GPU, and the stand-in engine needs torch. Install either.")
    with Worker(partial(GpuRig, backend)) as real:
        yield real


@pytest.fixture
def rig(worker):
    return worker


def pytest_terminal_summary(terminalreporter):
    for line in _report:
        terminalreporter.write_line(line)
