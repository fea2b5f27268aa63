"""From a stock export to a converted model at any precision, and from that to an engine that has been probed."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from trtyolo.core.outputs import CONVERTED_MODEL, claim_outputs
from trtyolo.core.reporting import Progress, silent
from trtyolo.core.types import PathLike
from trtyolo.engine.backend import Toolchain
from trtyolo.engine.builder import build_engine
from trtyolo.engine.files import Engine, model_files
from trtyolo.errors import TrtyoloError, check_choice
from trtyolo.families import rtdetr
from trtyolo.families.check_model import check_model
from trtyolo.families.export import read_export
from trtyolo.media.shapes import measure_shapes
from trtyolo.model.canvas import canvases_for
from trtyolo.model.description import Description
from trtyolo.model.head import Queries
from trtyolo.model.onnx_file import describe, description_of, load_model, save_model
from trtyolo.model.options import DetectorOptions, GraphOptions, Int8Options, Options, Precision, flag_of
from trtyolo.precision.fp16 import to_fp16
from trtyolo.precision.int8 import has_qdq, read_quantization, to_int8
from trtyolo.runtime.cuda.executor import require_runtime
from trtyolo.runtime.probe import Probe, probe_engine
from trtyolo.surgery.lighten import lighten


class Converted(NamedTuple):
    model: onnx.ModelProto
    description: Description


def convert(
    model: PathLike,
    output: PathLike,
    *,
    precision: Precision = "fp32",
    force: bool = False,
    progress: Progress = silent,
    **options: Any,
) -> Description:
    """Write `model` with decoding and NMS folded in. `options` are the fields of `model.options.Options`."""
    claim_outputs([(output, CONVERTED_MODEL)], model_files(model), force)
    converted = prepare(load_model(model), str(model), precision, Options.of(options), progress)
    save_model(converted.model, output)
    return converted.description


def prepare(
    model: onnx.ModelProto,
    label: str,
    precision: Precision | None,
    options: Options,
    progress: Progress = silent,
    check: bool = True,
    for_cpu: bool = False,
) -> Converted:
    """A stock or converted model as a converted one at the given precision."""
    return next(prepare_each(model, label, [precision], options, progress, check, for_cpu))


def prepare_each(
    model: onnx.ModelProto,
    label: str,
    precisions: Sequence[Precision | None],
    options: Options,
    progress: Progress = silent,
    check: bool = True,
    for_cpu: bool = False,
) -> Iterator[Converted]:
    """`prepare` for several precisions, which share one surgery. None is a converted model's own, or else FP16."""
    asked = [precision for precision in precisions if precision is not None]
    for precision in asked:
        check_choice("precision", precision, Precision)
    if description := description_of(model, label):
        _refuse_changes(description, label, asked, options)
        converted, usual = Converted(model, description), description.precision
        plain = converted
    else:
        (plain, converted), usual = _run_surgery(model, label, options, progress, check, for_cpu), "fp16"

    quantized = has_qdq(converted.model)
    chosen: list[Precision] = ["int8" if quantized else precision or usual for precision in precisions]
    if "int8" in chosen and isinstance(converted.description.head.boxes, Queries):
        raise TrtyoloError(rtdetr.NO_INT8)
    _check_int8_options(options.given(Int8Options), "int8" if "int8" in chosen else chosen[0], quantized, label)
    for precision in chosen:
        yield _at_precision(plain, converted, precision, options, progress)


def build_and_probe(
    source: onnx.ModelProto,
    label: str,
    converted: Converted,
    toolchain: Toolchain,
    options: DetectorOptions,
    progress: Progress,
) -> tuple[Engine, Probe | None]:
    """`converted` came from `source`. If its engine fails the probe, the export's own network gets a turn.

    There is no probe where this machine cannot run the plan, or if `options` turn it off.
    """
    gpu = None if options.probe is False else toolchain.device
    if gpu is not None:  # Before the build, which can take many minutes.
        try:
            require_runtime(gpu)
        except TrtyoloError as error:
            raise TrtyoloError(
                f"{error}\nA new engine is run once to check it. --no-probe builds without that."
            ) from None
    engine = build_engine(*converted, Path(label).name, toolchain, options, progress)
    probe = None if gpu is None else probe_engine(engine, converted.model, gpu, progress)
    if probe is None or probe or not converted.description.lightened:
        return engine, probe
    if description_of(source, label):
        return engine, replace(probe, failure=f"{probe.failure} Convert its stock export again with --no-lighten.")
    logging.getLogger("trtyolo").warning("The engine is wrong: %s\nBuilding it again with --no-lighten.", probe.failure)
    precision, options = converted.description.precision, replace(options, lighten=False)
    if precision != "int8":
        options = replace(options, calibrate=None, keep_float=None)
    plain = prepare(source, label, precision, options, progress)
    return build_and_probe(source, label, plain, toolchain, options, progress)


def _refuse_changes(description: Description, label: str, precisions: list[Precision], options: Options) -> None:
    settled, given = description.options().given(), options.given(GraphOptions)
    if options.fits and description.canvases:
        sizes = max(description.size_hw), description.head.step
        given["fit"] = canvases_for(measure_shapes(options.fits), *sizes, description.preprocess)
        settled["fit"] = description.canvases
    changed = ["lighten"] if given.pop("lighten", True) is False and description.lightened else []
    changed += [name for name, value in given.items() if value is not False and str(value) != str(settled.get(name))]
    if changed or (description.precision != "fp32" and set(precisions) - {description.precision}):
        raise TrtyoloError(
            f"{label} is already converted ({description.precision}), so its {next(iter(changed), 'precision')} "
            "is fixed. Start from the stock export."
        )


def _run_surgery(
    model: onnx.ModelProto, label: str, options: Options, progress: Progress, check: bool, for_cpu: bool
) -> tuple[Converted, Converted]:
    """The FP32 model with the export's own network, and the one that ships."""
    progress("Converting", 0, 3)
    if options.fits:
        options = replace(options, fit=measure_shapes(options.fits))
    export = read_export(model, label, options)
    description = export.plan(options, for_cpu)
    # What is tied to one size or batch is read again at those that are wanted, if the export leaves them open.
    other_size = description.size_hw != export.size_hw and not export.entry.fixed_hw
    other_batch = export.has_queries and description.batch.largest != export.batch and not export.entry.batch
    if other_batch or (other_size and (export.layout.keeps_decoding or not export.layout.levels)):
        export = read_export(
            model, label, options, description.size_hw, description.batch.largest if other_batch else 1
        )
        description = export.plan(options, for_cpu)
    progress("Converting", 1, 3)
    plain = Converted(export.convert(description), description)
    converted = plain if options.lighten is False else Converted(*lighten(*plain))
    progress("Converting", 2, 3)
    try:
        if check:
            check_model(export, *converted)
    except TrtyoloError:
        # Exact rewrites still add in another order, and some networks blow that rounding up. Any other fault recurs.
        if not converted.description.lightened:
            raise
        check_model(export, *(converted := plain))
    progress("Converting", 3, 3)
    return plain, converted


def _at_precision(
    plain: Converted, converted: Converted, precision: Precision, options: Options, progress: Progress
) -> Converted:
    """INT8 is calibrated on the export's own network and lightened after, which leaves its numbers as they were."""
    model, description = converted
    if description.precision == precision:
        return converted
    if precision == "int8":
        (model, description), images = plain, None
        if options.calibrate is not None:
            model, images = to_int8(model, description, options, progress)
        description = replace(description, quantization=read_quantization(model, description.size_hw, images))
        if converted.description != plain.description:
            model, description = lighten(model, description)
    describe(model := to_fp16(model), description := replace(description, precision=precision))
    return Converted(model, description)


def _check_int8_options(given: dict[str, Any], precision: Precision, quantized: bool, label: str) -> None:
    flags = " and ".join(map(flag_of, given))
    if given and quantized:
        raise TrtyoloError(f"{label} is already quantized. Leave out {flags}, or start from the float export.")
    if given and precision != "int8":
        raise TrtyoloError(f"Only int8 takes {flags}, and the precision is {precision}. Add --precision int8.")
    if precision == "int8" and not quantized and "calibrate" not in given:
        raise TrtyoloError(
            "int8 needs images to calibrate on. Add --calibrate with about 100 like those that the model will see."
        )
