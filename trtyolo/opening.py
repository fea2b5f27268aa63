"""Opens any model file on a device.

Each kind of model imports only what it needs, as it is opened: an engine's server never loads ONNX Runtime.
"""

from functools import partial

from trtyolo.core.outputs import BUILD_LOG, claim_outputs
from trtyolo.core.reporting import Progress
from trtyolo.core.types import PathLike
from trtyolo.engine.backend import choose_toolchain, full_log
from trtyolo.engine.files import Engine, is_engine, load_engine, model_files, refuse_options
from trtyolo.errors import ParityError
from trtyolo.model.options import DetectorOptions, Options, Precision
from trtyolo.runtime.cuda.driver import on_device
from trtyolo.runtime.executor import Executor

CPU_TOP_K = 128
"""On a CPU the K x K matrix is the cost, and finishing a crowded image on the host is cheap."""


def open_executor(
    path: PathLike,
    gpu: int | None,
    precision: Precision | None,
    options: DetectorOptions,
    slots: int,
    progress: Progress,
) -> Executor:
    if is_engine(path):
        engine = load_engine(path)
        refuse_options(path, precision, options)
        if gpu is None:
            raise engine.needs_gpu()
    elif gpu is None:
        return _cpu_executor(path, precision, options, slots)
    else:
        engine = _built_engine(path, gpu, precision, options, progress)

    from trtyolo.runtime.cuda.executor import CudaExecutor

    return CudaExecutor(engine, gpu, slots)


def _built_engine(
    path: PathLike, gpu: int, precision: Precision | None, options: DetectorOptions, progress: Progress
) -> Engine:
    from trtyolo.conversion import build_and_probe, prepare
    from trtyolo.engine.cache import cached_engine
    from trtyolo.model.onnx_file import load_model

    def build() -> Engine:
        with full_log(toolchain.trt, options.log):
            engine, probe = build_and_probe(model, str(path), convert(check=True), toolchain, options, progress)
        if probe is not None and not probe:
            raise ParityError(str(probe))
        return engine

    claim_outputs([(options.log, BUILD_LOG)], model_files(path), force=False)
    model = load_model(path)
    convert = partial(prepare, model, str(path), precision, options, progress)
    with on_device(gpu):
        toolchain = choose_toolchain(device=gpu)
        # This runs at every start, so the comparison with the export is left to `build`.
        return cached_engine(convert(check=False).model, toolchain, options, str(path), build)


def _cpu_executor(path: PathLike, precision: Precision | None, options: DetectorOptions, slots: int) -> Executor:
    from trtyolo.model.onnx_file import description_of, load_model
    from trtyolo.runtime.cpu import CpuExecutor

    model = load_model(path)
    description = description_of(model, path)
    if description is None or precision or options.given(Options):
        from trtyolo.conversion import prepare

        if description is None:
            precision, options = precision or "fp32", options.of({"top_k": CPU_TOP_K, "batch": 1}, options.given())
        model, description = prepare(model, str(path), precision, options)
    return CpuExecutor(model, description, str(path), slots)
