"""Opens any model file on a device.

Each kind of model imports only what it needs, as it is opened: an engine's server never loads ONNX Runtime.
"""

from functools import partial
from typing import TYPE_CHECKING

from trtyolo.core.outputs import BUILD_LOG, claim_outputs
from trtyolo.core.reporting import Progress
from trtyolo.core.types import PathLike
from trtyolo.engine.backend import choose_toolchain, full_log
from trtyolo.engine.files import Engine, is_engine, load_engine, model_files, refuse_options
from trtyolo.errors import ParityError, TrtyoloError
from trtyolo.model.options import DetectorOptions, Options, Precision
from trtyolo.runtime.cuda.driver import on_device
from trtyolo.runtime.executor import Executor

if TYPE_CHECKING:
    import onnx


class OtherKind(TrtyoloError):
    """A classifier was given where a detector is needed, or the reverse."""


def open_executor(
    path: PathLike,
    gpu: int | None,
    precision: Precision | None,
    options: DetectorOptions,
    slots: int,
    progress: Progress,
    classifies: bool,
) -> Executor:
    if is_engine(path):
        engine = load_engine(path)
        _require_kind(path, engine.description.is_classifier, classifies)
        refuse_options(path, precision, options)
        if gpu is None:
            raise engine.needs_gpu()
    elif gpu is None:
        return _cpu_executor(_load(path, options, classifies), path, precision, options, slots)
    else:
        engine = _built_engine(_load(path, options, classifies), path, gpu, precision, options, progress)

    from trtyolo.runtime.cuda.executor import CudaExecutor

    return CudaExecutor(engine, gpu, slots)


def _require_kind(path: PathLike, is_classifier: bool, wanted: bool) -> None:
    if is_classifier and not wanted:
        raise OtherKind(f"{path} is a classifier, which gives no boxes. Open it with trtyolo.Classifier.")
    if wanted and not is_classifier:
        raise OtherKind(f"{path} does not give one row of scores an image. Open a detector with trtyolo.Detector.")


def _load(path: PathLike, options: DetectorOptions, classifies: bool) -> "onnx.ModelProto":
    from trtyolo.model.onnx_file import holds_classifier, load_model

    _require_kind(path, holds_classifier(model := load_model(path), path, options.outputs), classifies)
    return model


def _built_engine(
    model: "onnx.ModelProto",
    path: PathLike,
    gpu: int,
    precision: Precision | None,
    options: DetectorOptions,
    progress: Progress,
) -> Engine:
    from trtyolo.conversion import build_and_probe, prepare
    from trtyolo.engine.cache import cached_engine

    def build() -> Engine:
        with full_log(toolchain.trt, options.log):
            engine, probe = build_and_probe(model, str(path), convert(check=True), toolchain, options, progress)
        if probe is not None and not probe:
            raise ParityError(str(probe))
        return engine

    claim_outputs([(options.log, BUILD_LOG)], model_files(path), force=False)
    convert = partial(prepare, model, str(path), precision, options, progress)
    with on_device(gpu):
        toolchain = choose_toolchain(device=gpu)
        # This runs at every start, so the comparison with the export is left to `build`.
        return cached_engine(convert(check=False).model, toolchain, options, str(path), build)


def _cpu_executor(
    model: "onnx.ModelProto", path: PathLike, precision: Precision | None, options: DetectorOptions, slots: int
) -> Executor:
    from trtyolo.model.onnx_file import description_of
    from trtyolo.runtime.cpu import CpuExecutor

    description = description_of(model, path)
    if description is None or precision or options.given(Options):
        from trtyolo.conversion import prepare

        if description is None:
            precision = precision or "fp32"
        model, description = prepare(model, str(path), precision, options, for_cpu=True)
    return CpuExecutor(model, description, str(path), slots)
