"""Which library builds, and for which GPUs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trtyolo.core.extras import install_command
from trtyolo.core.gpu import describe_device, gpu_count
from trtyolo.engine.backend import Backend, installed_backends, load_backend
from trtyolo.errors import TrtyoloError
from trtyolo.model.options import BackendChoice

GPUS = {
    "sm75": "RTX 20, T4",
    "sm80": "A100",
    "sm86": "RTX 30",
    "sm87": "Jetson Orin",
    "sm89": "RTX 40, L4",
    "sm90": "H100",
    "sm120": "RTX 50",
    "sm121": "DGX Spark",
}
_NOT_IN_RTX = {"sm87", "sm90"}


def spelled_out(targets: Sequence[str]) -> str:
    return ", ".join(f"{target} ({GPUS[target]})" if target in GPUS else target for target in targets)


@dataclass(frozen=True)
class Toolchain:
    backend: Backend
    trt: Any
    targets: tuple[str, ...]
    gpu_name: str | None
    """Set where the plan is tuned on this machine's GPU, and so is for it alone."""
    device: int | None = None
    """This machine's GPU, if it can run the plan."""

    @property
    def key(self) -> str:
        """All that a plan depends on, besides its model."""
        return f"{self.backend} {self.trt.__version__} {self.targets} {self.gpu_name}"


def choose_toolchain(
    backend: BackendChoice = "auto", target: str | Sequence[str] | None = None, device: int = 0
) -> Toolchain:
    wanted, gpu_name, gpu_target = _parse(target), None, ""
    if gpu_count():
        gpu_name, (major, minor) = describe_device(device)
        gpu_target = f"sm{major}{minor}"
    for_this_gpu = gpu_name is not None and wanted in ((), (gpu_target,))
    if backend == "auto":
        installed = installed_backends()
        if not installed:
            raise TrtyoloError(
                "Building an engine needs TensorRT, which is not installed. Install one of two extras.\n"
                f"'tensorrt' builds for this machine's GPU: {install_command('tensorrt')}\n"
                f"'rtx' builds for RTX GPUs, and needs no GPU: {install_command('rtx')}"
            )
        preferred: Backend = "tensorrt" if for_this_gpu else "rtx"
        backend = preferred if preferred in installed else installed[0]
    if for_this_gpu:
        return Toolchain(backend, load_backend(backend), (gpu_target,), gpu_name, device)
    here = f"this one is {gpu_name} ({gpu_target})" if gpu_name else "this machine has none"
    if backend == "tensorrt":
        rtx = "--backend rtx" if "rtx" in installed_backends() else install_command("rtx")
        instead = f" For an RTX GPU, TensorRT-RTX builds anywhere: {rtx}" if _NOT_IN_RTX.isdisjoint(wanted) else ""
        raise TrtyoloError(
            f"TensorRT builds only for the GPU that it runs on, and {here}. Convert here, and build on "
            f"{spelled_out(wanted) or 'the target'}, where `trtyolo doctor` says what to install.{instead}"
        )
    trt = load_backend(backend)
    known = rtx_targets(trt)
    if unknown := [one for one in wanted if one not in known]:
        raise TrtyoloError(
            f"TensorRT-RTX cannot build for {spelled_out(unknown)}; it knows {spelled_out(known)}. "
            "Convert here, and build on that GPU with TensorRT."
        )
    # Turing only when asked: it lacks FP32 matrix products, which attention in FP32 needs.
    wanted = wanted or tuple(one for one in known if _number(one) >= 80)
    return Toolchain(backend, trt, wanted, None, device if gpu_target in wanted else None)


def rtx_targets(trt: Any) -> list[str]:
    return sorted((name.lower() for name in dir(trt.ComputeCapability) if name.startswith("SM")), key=_number)


def _parse(target: str | Sequence[str] | None) -> tuple[str, ...]:
    parts = [part for one in ([target] if isinstance(target, str) else target or []) for part in str(one).split(",")]
    found = [re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", part.strip().lower()) for part in parts]
    if None in found:
        raise TrtyoloError(f"target is {target!r}. Give a compute capability: {spelled_out(list(GPUS))}.")
    return tuple(sorted({f"sm{match[1]}{match[2]}" for match in found if match}, key=_number))


def _number(target: str) -> int:
    return int(target.removeprefix("sm"))
