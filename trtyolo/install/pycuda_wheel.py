"""Builds pycuda for the Python that runs this, with a C++ compiler and no CUDA toolkit (Linux).

pycuda is published as source only, and its own build wants a toolkit. All that it needs of one is two
headers, which NVIDIA publishes as wheels, and a libcuda to link against. The built wheel is kept in the
user's cache folder, so only the first run compiles.
"""

import os
import shutil
import subprocess
import sysconfig
import tempfile
import venv
from importlib.util import find_spec
from pathlib import Path

from trtyolo.core.files import cache_dir
from trtyolo.core.gpu import DRIVER_LIBRARY
from trtyolo.errors import TrtyoloError

PYCUDA = "2026.1"
# Drivers keep old entry points, so one build against these headers serves CUDA 12 and 13 alike.
HEADERS = "12.4.127"
BUILD = 2
"""Raised whenever the recipe below changes, so that no cached wheel outlives it."""


def run(*command: str | Path, cwd: Path | None = None) -> None:
    """Runs a step quietly; its output is shown only if it fails."""
    words = [str(word) for word in command]
    step = subprocess.run(words, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if step.returncode:
        raise TrtyoloError(f"This step failed: {' '.join(words)}\n{step.stdout}")


def is_installed() -> bool:
    """And linked to the driver, without which it cannot load. An import would tell only where there is a driver."""
    spec = find_spec("pycuda")
    extensions = Path(spec.origin).parent.glob("_driver*.so") if spec and spec.origin else ()
    return any(DRIVER_LIBRARY.encode() in extension.read_bytes() for extension in extensions)


def find_compiler() -> str:
    compiler = shutil.which("c++") or shutil.which("g++")
    if compiler is None:
        raise TrtyoloError("pycuda needs a C++ compiler. Install one (Debian, Ubuntu: apt install g++).")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise TrtyoloError("pycuda needs Python's headers. Install them (Debian, Ubuntu: apt install python3-dev).")
    return compiler


def build_wheel(work: Path) -> Path:
    compiler = find_compiler()
    # The build's own packages stay out of the caller's environment, where they could displace its CUDA.
    venv.create(work / "env", with_pip=True, symlinks=True)
    pip = (work / "env/bin/python", "-m", "pip")
    headers = [f"nvidia-cuda-{part}-cu12=={HEADERS}" for part in ("runtime", "profiler-api")]
    # A build against NumPy 2 also loads under NumPy 1; the reverse does not.
    run(*pip, "install", "setuptools", "wheel", "numpy>=2", *headers)
    run(*pip, "download", "--no-deps", "--no-build-isolation", "-d", work, f"pycuda=={PYCUDA}")
    shutil.unpack_archive(next(work.glob("pycuda-*.tar.gz")), work)
    source = work / f"pycuda-{PYCUDA}"

    # The link only records the driver's name; whichever driver is there at import supplies the symbols.
    run(compiler, "-shared", f"-Wl,-soname,{DRIVER_LIBRARY}", "-x", "c++", os.devnull, "-o", work / "libcuda.so")
    settings = {
        "CUDA_ROOT": str(work),
        "CUDA_INC_DIR": [str(path) for path in work.glob("env/lib/*/site-packages/nvidia/*/include")],
        "CUDADRV_LIB_DIR": [str(work)],
        "CUDA_ENABLE_CURAND": False,
        # Debian and Ubuntu drop a library that gives no symbol. These come last, so they must name it again.
        "LDFLAGS": ["-Wl,--no-as-needed", str(work / "libcuda.so")],
    }
    (source / "siteconf.py").write_text("".join(f"{key} = {value!r}\n" for key, value in settings.items()))
    run(*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", work, ".", cwd=source)
    return next(work.glob("pycuda-*.whl"))


def cached_wheel() -> Path:
    cache = cache_dir() / f"pycuda-{PYCUDA}-{BUILD}-cuda{HEADERS}-{sysconfig.get_config_var('SOABI')}"
    if wheel := next(cache.glob("*.whl"), None):
        return wheel
    print("Compiling pycuda, once: about two minutes.", flush=True)
    cache.mkdir(parents=True, exist_ok=True)
    # Built inside the cache so that the last step is a rename, which leaves no half-written wheel.
    with tempfile.TemporaryDirectory(dir=cache) as work:
        wheel = build_wheel(Path(work))
        return wheel.rename(cache / wheel.name)
