"""`trtyolo demo`."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import trtyolo
from trtyolo.cli.console import progress_bars, say
from trtyolo.cli.convert import builder, summary
from trtyolo.cli.flags import Force
from trtyolo.cli.predict import tally
from trtyolo.core.gpu import gpu_count
from trtyolo.core.outputs import claim_outputs
from trtyolo.core.reporting import Progress
from trtyolo.engine.backend import installed_backends
from trtyolo.errors import TrtyoloError
from trtyolo.media.annotated import PICTURE
from trtyolo.model.options import Precision

_CALIBRATION_SEEDS, _CHECKED_SEEDS = range(100, 112), range(40)


def demo(
    model: Path | None = None,
    image: Path | None = None,
    /,
    *,
    output: Annotated[Path, Parameter(alias="-o")] = Path("trtyolo-demo"),
    force: Force = False,
) -> int:
    """Convert a model, build an engine, detect, and check the result against the golden decoder.

    Args:
        model: A stock ONNX export. By default the small detector that ships with trtyolo.
        image: A picture for it. Needed with MODEL.
        output: The folder for what is made.
    """
    from trtyolo.demo import MODEL
    from trtyolo.demo.scenes import scene
    from trtyolo.media.annotated import save_annotated
    from trtyolo.media.images import load_image

    if model and not image:
        raise TrtyoloError("A model needs a picture to detect in: trtyolo demo MODEL.onnx IMAGE")
    stock, picture = model or MODEL, load_image(image) if image else scene(0, (720, 1280), count=14).image
    annotated = output / "detections.jpg"
    claim_outputs([(annotated, PICTURE)], filter(None, [image]), force)
    # One picture is too few to calibrate INT8 on.
    calibration = None if model else [scene(seed).image for seed in _CALIBRATION_SEEDS]
    precisions: list[Precision] = ["fp32", "fp16"] if model else ["fp32", "fp16", "int8"]

    with progress_bars() as progress:
        converted = {precision: output / f"{stock.stem}.{precision}.onnx" for precision in precisions}
        for precision, path in converted.items():
            calibrate = calibration if precision == "int8" else None
            description = trtyolo.convert(
                stock, path, precision=precision, calibrate=calibrate, force=force, progress=progress
            )
            say(f"Converted  {path}: {summary(description)}")

        engine = _build(converted["fp16"], force, progress)
        with trtyolo.Detector(engine or converted["fp32"], "cuda" if engine else "cpu") as detect:
            found = detect(picture)
        save_annotated(picture, found, annotated)
        where = f"the engine on {detect.device}" if engine else "ONNX Runtime on the CPU"
        say(f"Detected   {tally(found)}\n           with {where}")
        say(f"Saved      {annotated}")
        if model and not found:
            say("Not checked: there is no box to compare. Try another picture.")
            return 0

        candidates = {precision.upper(): path for precision, path in converted.items()}
        candidates |= {"FP16 engine": engine} if engine else {}
        images = [picture] if model else (scene(seed).image for seed in _CHECKED_SEEDS)
        options: dict[str, Any] = {"min_images": 1, "min_boxes": 1} if model else {}
        parity = trtyolo.verify(stock, candidates.values(), images, progress=progress, **options)
    say("Checked    against the golden decoder on the stock model:\n")
    say("\n\n".join(filter(None, [parity.table(list(candidates)), parity.failures()])))
    return 0 if parity else 1


def _build(converted: Path, force: bool, progress: Progress) -> Path | None:
    """Build what this machine can. Returns the engine, if it can also be run here."""
    backends = installed_backends()
    if not backends or not (gpu_count() or "rtx" in backends):
        reason = "TensorRT needs a GPU to build" if backends else "no TensorRT is installed"
        say(f"Not built  {reason}. `trtyolo doctor` says what this machine can install.")
        return None
    (built,) = trtyolo.build(converted, converted.with_suffix(".engine"), force=force, progress=progress)
    say(f"Built      {built.path}\n           by {builder(built.manifest)}")
    if not gpu_count():
        say("           built, not run: no GPU")
    return built.path if gpu_count() else None
