"""Build a plan. Precision is in the ONNX, so one strongly typed path serves TensorRT 10.3, 11 and RTX."""

import hashlib
import logging
import os
from typing import Any

import onnx

from trtyolo.core.extras import install_command
from trtyolo.core.gpu import jetson_release
from trtyolo.core.reporting import Progress, silent
from trtyolo.engine.backend import TITLES, Toolchain, held_interruptions, logger_of, rtx_targets, spelled_out, start
from trtyolo.engine.cache import timing_cache
from trtyolo.engine.files import Engine, Manifest, network_name
from trtyolo.engine.profiles import profiles_of
from trtyolo.errors import TrtyoloError
from trtyolo.model.description import Description
from trtyolo.model.options import BuilderOptions
from trtyolo.precision.qdq import with_fp32_scales

RTX_INT8 = "TensorRT-RTX does not fuse INT8 convolutions, so there an INT8 engine does more work than an FP16 one."
_GIB = 2**30


class _Refused(TrtyoloError):
    """TensorRT's parser or builder gave up on this graph."""


def build_engine(
    model: onnx.ModelProto,
    description: Description,
    source: str,
    toolchain: Toolchain,
    options: BuilderOptions,
    progress: Progress = silent,
) -> Engine:
    """`model` is converted, and `source` names the file that it came from."""
    if description.nms == "plugin" and toolchain.backend == "rtx":
        raise TrtyoloError("TensorRT-RTX has no EfficientNMS_TRT plugin. Use --nms standard, or TensorRT.")
    warn = logging.getLogger("trtyolo").warning
    if description.precision == "int8" and toolchain.backend == "rtx":
        warn("Building int8 as asked, but %s", RTX_INT8)
    try:
        return _build(model, description, source, toolchain, options, progress)
    except _Refused as refusal:
        if description.precision != "int8":
            raise
        warn("%s\nTrying once more, with FP32 scales and the weights behind Q and DQ.", str(refusal).partition("\n")[0])
    return _build(with_fp32_scales(model), description, source, toolchain, options, progress)


def _build(
    model: onnx.ModelProto,
    description: Description,
    source: str,
    toolchain: Toolchain,
    options: BuilderOptions,
    progress: Progress,
) -> Engine:
    trt, title = toolchain.trt, f"{TITLES[toolchain.backend]} {toolchain.trt.__version__}"
    log = logger_of(trt)
    serialized = model.SerializeToString()
    digest = hashlib.sha256(serialized).hexdigest()
    manifest = Manifest(description, source, digest, toolchain.backend, trt.__version__, toolchain.targets)

    with held_interruptions() as interruptions:
        builder = start(toolchain.backend, trt, trt.Builder)
        if description.nms == "plugin":
            trt.init_libnvinfer_plugins(log, "")
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, log)  # It owns the weights, so it must outlive the build.
        if not parser.parse(serialized):
            raise _Refused(f"{title} cannot read {source}: {_parser_complaint(parser)}")
        network.name = network_name(manifest.to_json())

        config = _configure(builder, toolchain, options)
        for batches, sizes in profiles_of(description):
            profile = builder.create_optimization_profile()
            for tensor in map(network.get_input, range(network.num_inputs)):
                rows = map(description.image_shape, sizes) if tensor.name == "images" else [tuple(tensor.shape)[1:]] * 3
                profile.set_shape(tensor.name, *((batch, *row) for batch, row in zip(batches, rows, strict=True)))
            config.add_optimization_profile(profile)
        config.progress_monitor = _progress_monitor(trt, progress, interruptions)
        with timing_cache(config, toolchain):
            plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise _Refused(
            f"{title} cannot build {source} for {spelled_out(toolchain.targets)} ({log.explain()}).\n"
            f"{_cure(toolchain, description)} --log FILE keeps all that TensorRT says."
        )
    return Engine(bytes(plan), manifest, network.name, source)


def default_workspace() -> int | None:
    """TensorRT's own limit is all of the device's memory, which on a Jetson is the system's."""
    if not jetson_release():
        return None
    return min(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 4, 2 * _GIB)


def _configure(builder: Any, toolchain: Toolchain, options: BuilderOptions) -> Any:
    trt, config = toolchain.trt, builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # FP32 should mean FP32.
    if options.optimization_level is not None:
        config.builder_optimization_level = int(options.optimization_level)
    if workspace := int(options.workspace * _GIB) if options.workspace else default_workspace():
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace)
    if toolchain.backend == "rtx":
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # Or a CUDA graph cannot capture it.
        names = ["CURRENT"] if toolchain.gpu_name else [target.upper() for target in toolchain.targets]
        config.num_compute_capabilities = len(names)
        for index, name in enumerate(names):
            config.set_compute_capability(getattr(trt.ComputeCapability, name), index)
    return config


def _cure(toolchain: Toolchain, description: Description) -> str:
    """The likeliest, since TensorRT's own words seldom suggest one."""
    targets = set(toolchain.targets)
    if toolchain.backend == "rtx":
        if not targets <= set(rtx_targets(toolchain.trt)):
            return f"TensorRT-RTX does not list this GPU. Use TensorRT: {install_command('tensorrt')}"
        if "sm75" in targets and description.precision == "fp32":
            return "Turing has no FP32 matrix product: use fp16."
    elif "sm70" in targets:
        return 'The last TensorRT for Volta is 10.4: install "tensorrt-cu12==10.4.*".'
    if description.precision == "int8":
        return "If that names a layer, leave it out with --keep-float. Or try fp16, or a smaller batch or size."
    return "Try a smaller batch or size, or a larger --workspace."


def _parser_complaint(parser: Any) -> str:
    """The first error only, since the rest follow from it."""
    error = parser.get_error(0)
    node = f"its {error.node_operator()} node {error.node_name()!r}" if error.node_operator() else "its graph"
    if error.node_operator() == "EfficientNMS_TRT":
        return f"it lacks or refuses the plugin of {node}. Use --nms standard."
    if "plugin" in error.desc().lower():  # An unknown operator is looked for among the plugins last.
        return f"it does not have the operator of {node}. Export the model without it, or try a newer TensorRT."
    return f"it refuses {node} ({' '.join(error.desc().split())}). Export the model with the stock exporter."


def _progress_monitor(trt: Any, progress: Progress, interruptions: list[BaseException]) -> Any:
    """Cancels the build once there is anything in `interruptions`, to which it adds what `progress` raises."""

    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.totals: dict[str, int] = {}

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            self.totals[phase_name] = num_steps
            self._report(phase_name, 0)

        def step_complete(self, phase_name: str, step: int) -> bool:
            self._report(phase_name, step + 1)
            return not interruptions

        def phase_finish(self, phase_name: str) -> None:
            self._report(phase_name, self.totals.get(phase_name, 0))

        def _report(self, phase: str, done: int) -> None:
            try:
                progress(phase, done, self.totals.get(phase, done))
            except BaseException as error:  # TensorRT would swallow it and build on.
                interruptions.append(error)

    return Monitor()
