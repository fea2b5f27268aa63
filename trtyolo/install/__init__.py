"""Installs extras. `python -m trtyolo.install` picks the GPU's that suit this machine; or name them."""

import sys
from importlib.util import find_spec

from trtyolo.core.extras import install_command, requirement, runtime_extra
from trtyolo.core.gpu import describe_device, gpu_count, jetson_release
from trtyolo.engine.backend import MODULES, Backend, installed_backends
from trtyolo.errors import TrtyoloError
from trtyolo.install.pycuda_wheel import cached_wheel, is_installed, run

EXTRAS = ("tensorrt", "rtx", "cu12", "cu13", "track")
_TRACKER = "trackers>=2.6,<3"
_RTX_DESKTOPS = {(8, 6), (8, 9), (12, 0)}
"""Data-centre GPUs such as the A10 and L4 share these compute capabilities, so the name decides too."""


def suitable_backend() -> Backend:
    """TensorRT-RTX is a tenth of the download, and the only one that builds without a GPU."""
    if gpu_count():
        name, capability = describe_device(0)
        return "rtx" if "GeForce" in name and capability in _RTX_DESKTOPS else "tensorrt"
    return "tensorrt" if jetson_release() else "rtx"


def suitable_extras() -> list[str]:
    extras = [] if installed_backends() or sys.platform == "darwin" else [str(suitable_backend())]
    return [*extras, runtime_extra()] if gpu_count() else extras


def install(extra: str) -> None:
    if extra not in EXTRAS:
        raise TrtyoloError(f"There is no extra {extra!r}. Choose from: {', '.join(EXTRAS)}.")
    if extra == "tensorrt" and jetson_release():
        if find_spec(MODULES["tensorrt"]):
            return
        raise TrtyoloError(f"On a Jetson, TensorRT comes with JetPack. Run: {install_command(extra)}")
    pip_install = sys.executable, "-m", "pip", "install"
    if extra.startswith("cu") and sys.platform == "linux" and not is_installed():
        run(*pip_install, "--force-reinstall", "--no-deps", cached_wheel())
    run(*pip_install, requirement(extra))
    if extra == "track":  # It asks for the OpenCV with windows, whose files would overwrite the headless one's.
        run(*pip_install, "--no-deps", _TRACKER)
