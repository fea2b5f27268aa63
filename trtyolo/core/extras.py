"""The commands that install optional parts into the Python that is running."""

import os
import re
import shlex
import sys
from collections.abc import Iterable
from importlib.metadata import distributions

from trtyolo.core.gpu import default_capability, driver_major, jetson_release

_NVRTC_13 = "nvidia-cuda-nvrtc"
_FOR_CUDA_12 = {"tensorrt": "tensorrt-cu12>=10.3", "rtx": "tensorrt-rtx-cu12>=1.7"}


def command_line(words: Iterable[str]) -> str:
    """For pasting into this system's shell. Windows' shells take only double quotes, and POSIX's mostly take those."""

    def quoted(word: str) -> str:
        if os.name != "nt" and re.search(r'["$`!\\]', word):
            return shlex.quote(word)
        return word if re.fullmatch(r"[\w:/\\.=+-]+", word) else f'"{word}"'

    return " ".join(map(quoted, words))


def runtime_extra() -> str:
    """`cu12` or `cu13`; with no driver yet, the newer. NVRTC 13 compiles for no GPU below 7.5, whatever its driver."""
    return "cu12" if 0 < driver_major() < 13 or (default_capability() or (7, 5)) < (7, 5) else "cu13"


def requirement(extra: str, cuda_major: int | None = None) -> str:
    """What to give pip, by default for this machine's driver. NVIDIA's plain package names are for CUDA 13."""
    cuda_major = driver_major() if cuda_major is None else cuda_major
    return _FOR_CUDA_12[extra] if cuda_major == 12 and extra in _FOR_CUDA_12 else f"trtyolo[{extra}]"


def install_command(extra: str, cuda_major: int | None = None) -> str:
    if extra == "tensorrt" and jetson_release():  # JetPack's own build is the only one that runs there.
        venv = command_line(["python3", "-m", "venv", "--system-site-packages", sys.prefix])
        return "sudo apt install nvidia-jetpack python3-libnvinfer" + f" && {venv}" * (sys.prefix != sys.base_prefix)
    # pip alone cannot build pycuda without a whole CUDA toolkit, and would let the tracker replace our OpenCV.
    if extra in ("cu12", "cu13", "track"):
        install = command_line([sys.executable, "-m", "trtyolo.install", extra])
        if extra == "cu12" and any(distributions(name=_NVRTC_13)):  # Even cuda-bindings 12 loads it in preference.
            return command_line([sys.executable, "-m", "pip", "uninstall", _NVRTC_13]) + f" && {install}"
        return install
    return command_line([sys.executable, "-m", "pip", "install", requirement(extra, cuda_major)])
