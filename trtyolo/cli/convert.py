"""`trtyolo convert` and `trtyolo build`, and the words that other commands share with them."""

from pathlib import Path
from typing import Any

import trtyolo
from trtyolo.cli.console import progress_bars, say
from trtyolo.cli.flags import Force, Output, with_flags
from trtyolo.core.files import output_path
from trtyolo.engine.backend import TITLES, spelled_out
from trtyolo.engine.files import Manifest, manifest_path
from trtyolo.model.description import Description
from trtyolo.model.options import BuildOptions, Options, Precision


@with_flags(Options)
def convert(
    model: Path, /, *, output: Output = None, precision: Precision = "fp32", force: Force = False, **options: Any
) -> None:
    """Fold decoding and NMS into a stock ONNX export.

    Args:
        model: A stock ONNX export.
        output: The converted model, or a folder for it. By default NAME.PRECISION.onnx in the current folder.
        precision: Of the network; int8 needs --calibrate. Box arithmetic is FP32 in any case.
    """
    path = output_path(output, f"{model.stem}.{precision}.onnx")
    with progress_bars() as progress:
        description = trtyolo.convert(model, path, precision=precision, force=force, progress=progress, **options)
    say(f"Wrote {path}: {summary(description)}.")
    say_quantization(description)


def say_quantization(description: Description) -> None:
    if found := description.quantization:
        how = "as the export came" if found.images is None else f"calibration images: {found.images}"
        say(f"INT8 runs {found.int8_share:.1%} of the convolutions' MACs ({how}). These stay in FP16:")
        for name in found.float_layers:
            say(f"  {name}")


def builder(manifest: Manifest) -> str:
    return f"{TITLES[manifest.backend]} {manifest.backend_version} for {spelled_out(manifest.targets)}"


def summary(description: Description) -> str:
    smallest, _, largest = description.batch
    batch = largest if smallest == largest else f"{smallest} to {largest}"
    sizes = ["{}x{}".format(*size) for size in description.sizes]
    size = f"{len(sizes)} canvases from {sizes[0]} to {sizes[-1]}" if len(sizes) > 3 else " or ".join(sizes)
    nms = "no NMS needed" if description.head.nms_free else f"{description.nms} NMS"
    ending = f"the best {description.top_k} classes" if description.is_classifier else nms
    return f"{description.head.task}, {description.precision}, {size}, batch {batch}, {ending}"


@with_flags(BuildOptions)
def build(
    model: Path, /, *, output: Output = None, recipe: str | None = None, force: Force = False, **options: Any
) -> int:
    """Build TensorRT engines, converting the model first if it is a stock export.

    Args:
        model: A stock or converted ONNX model.
        output: The engine, or a folder for it. By default NAME.engine in the current folder.
        recipe: A TOML file, or jetson-orin, t4, l4, a100, h100 or rtx. Flags override it.
    """
    from trtyolo.workflows.build import build_each

    status = 0
    with progress_bars() as progress:
        for built in build_each(model, output, recipe=recipe, force=force, progress=progress, **options):
            if built.written:
                say(f"Wrote {built.path} and {manifest_path(built.path).name}: {summary(built.manifest.model)}.")
                say_quantization(built.manifest.model)
                say(f"Built by {builder(built.manifest)}.")
            for check in built.probe, built.parity:
                if check is not None:
                    say(str(check))
            if not built.written:
                say(f"{built.path} was not written.")
                status = 1
    return status
