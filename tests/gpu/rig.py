"""A real GPU, with a real TensorRT if one works on it."""

import onnx

from tests.simulated import tensorrt_double
from trtyolo import TrtyoloError
from trtyolo.core.gpu import describe_device
from trtyolo.engine.backend import TITLES, choose_toolchain, installed_backends
from trtyolo.engine.builder import build_engine
from trtyolo.engine.files import Engine
from trtyolo.model.onnx_file import description_of
from trtyolo.model.options import BuilderOptions
from trtyolo.runtime.cuda.driver import on_device
from trtyolo.runtime.cuda.network import Network


class GpuRig:
    def __init__(self, backend):
        """`backend` is a real one's name, or None for the stand-in."""
        self._backend = backend

    def engine(self, converted):
        if self._backend is None:
            from tests.gpu.stand_in import TorchWork

            tensorrt_double.install(TorchWork)
            return tensorrt_double.engine(converted)
        path = converted.with_suffix(f".{self._backend}.engine")
        if not path.exists():
            model = onnx.load(converted)
            with on_device(0):
                toolchain = choose_toolchain(self._backend)
                build_engine(model, description_of(model, converted), converted.name, toolchain, BuilderOptions()).save(
                    path
                )
        return Engine.load(path)

    def supply_pictures(self, video):
        """A real NVDEC decodes its own."""

    def assert_clean(self):
        """A real driver keeps no tally to check."""


def choose_backend(rig, model):
    """The first backend that builds and loads `model` here, or None; and a report of the choice."""
    name, (major, minor) = describe_device(0)
    report = [f"GPU: {name} ({major}.{minor})"]
    for backend in installed_backends():
        try:
            engine = GpuRig(backend).engine(model.path)
            with on_device(0):
                Network(engine).close()
        except TrtyoloError as error:
            report.append(f"{TITLES[backend]} does not work here: {error}")
        else:
            return backend, [*report, f"Engine: {engine.manifest.built_for}"]
    return None, [*report, "Engine: the torch stand-in. These results test the runtime, not TensorRT."]
