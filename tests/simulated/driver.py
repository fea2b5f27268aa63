"""Builds the simulated driver, and loads it in a worker."""

import ctypes
import os
import re
import shutil
import subprocess
from contextlib import contextmanager, suppress
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import av
import numpy as np
import pytest

import trtyolo.runtime.cuda
from tests.simulated import tensorrt_double
from tests.simulated.host_work import HostWork
from tests.simulated.worker import Worker

OUT_OF_MEMORY, NO_DEVICE, LAUNCH_FAILED, DRIVER_MISMATCH = 2, 100, 719, 803


def needs(distribution):
    for name in distribution, f"{distribution}-cu12":
        with suppress(metadata.PackageNotFoundError):
            return metadata.distribution(name)
    pytest.skip(f"needs {distribution}, which scripts/test.sh installs on Linux")


def simulated_worker(folder):
    """Compiles the driver into `folder`, or skips the test if it cannot be run here."""
    if not (compiler := shutil.which("cc")):
        pytest.skip("needs a C compiler")
    for distribution in ("pycuda", "cuda-bindings", "nvidia-cuda-nvrtc"):
        needs(distribution)
    header = next(file.locate() for file in needs("nvidia-cuda-runtime").files if file.name == "cuda.h")

    # pycuda will not load unless every function that it names exists, nor FFmpeg start, so the rest are weak stubs.
    users = [next(Path(find_spec("pycuda").origin).parent.glob("_driver*.so"))]
    users += (file.locate() for file in needs("av").files if file.name.startswith(("libavutil", "libavcodec")))
    named = (re.findall(rb"\0(cu(?:vid)?[A-Z]\w+)(?=\0)", user.read_bytes()) for user in users)
    names = sorted({name.decode() for each in named for name in each})
    stubs = folder / "stubs.c"
    stubs.write_text("".join(f"__attribute__((weak)) int {name}() {{ return 801; }}\n" for name in names))

    library = folder / "libcuda.so.1"
    includes = [f"-I{Path(path).parent}" for path in (header, trtyolo.runtime.cuda.__file__)]
    flags = ["-O2", "-Wall", "-Wno-parentheses", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    sources = [Path(__file__).with_name("libcuda.c"), stubs]
    subprocess.run([compiler, *flags, *includes, *sources, "-o", library, "-ldl", "-pthread"], check=True)
    # NVDEC's library is an empty one that leads to the driver.
    flags = ["-shared", "-Wl,-soname,libnvcuvid.so.1,--no-as-needed", "-x", "c", os.devnull, "-x", "none"]
    subprocess.run([compiler, *flags, library, "-o", folder / "libnvcuvid.so.1"], check=True)
    return Worker(partial(SimulatedRig, library))


class SimulatedRig:
    """Whoever asks for libcuda.so.1 in this process from now on gets the one that is already loaded."""

    def __init__(self, library):
        self.driver = ctypes.CDLL(library)  # Not globally, or it would serve a package that is not linked to it.
        ctypes.CDLL(library.with_name("libnvcuvid.so.1"))
        tensorrt_double.install(partial(HostWork, self.driver))

    engine = staticmethod(tensorrt_double.engine)

    def supply_pictures(self, video):
        """Gives NVDEC what the CPU decodes from a video with no B-frames, as NV12 of whole macroblocks."""
        with av.open(str(video)) as container:
            frames = [frame.to_ndarray(format="nv12") for frame in container.decode(video=0)]
        height, width = len(frames[0]) * 2 // 3, frames[0].shape[1]
        coded, pitch = -(-height // 16) * 16, -(-width // 256) * 256
        self._pictures = pictures = np.zeros((len(frames), coded * 3 // 2, pitch), np.uint8)
        pictures[:, [*range(height), *range(coded, coded + height // 2)], :width] = frames
        self.driver.sim_set_pictures(ctypes.c_void_p(pictures.ctypes.data), len(frames), pitch, coded * 3 // 2)

    @contextmanager
    def counting(self, *functions):
        """A dict that, after the block, says how often it called each driver function."""
        counts = {name: self.driver.sim_calls(name.encode()) for name in functions}
        yield counts
        counts.update({name: self.driver.sim_calls(name.encode()) - before for name, before in counts.items()})

    @contextmanager
    def failing(self, function, status, from_call=1):
        self.driver.sim_fail(function.encode(), from_call, status)
        try:
            yield
        finally:
            self.driver.sim_fail(function.encode(), 0, 0)

    def assert_clean(self):
        current = ctypes.c_void_p()
        self.driver.cuCtxGetCurrent(ctypes.byref(current))
        assert not current, "a context was left current"
        assert self.driver.sim_violations() == 0, "a rule of the driver's was broken"
        assert self.driver.sim_resources() == 0, "memory, a stream, a module or a graph was not freed"
