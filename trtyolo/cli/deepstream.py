"""`trtyolo deepstream`."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from trtyolo.cli.console import progress_bars, say
from trtyolo.cli.convert import say_quantization
from trtyolo.cli.flags import Force, with_flags
from trtyolo.core.extras import command_line
from trtyolo.model.options import Options, Precision


@with_flags(Options, "fit", "size", "conf", "iou", "max_det", "top_k", "lighten", "calibrate", "keep_float")
def deepstream(
    model: Path,
    /,
    *,
    output: Annotated[Path, Parameter(alias="-o")],
    precision: Precision | None = None,
    batch: int = 1,
    force: Force = False,
    **options: Any,
) -> None:
    """Write a model, its nvinfer configuration and its labels, for the parser that DeepStream ships.

    Args:
        model: A stock ONNX export of a detector.
        output: The folder for the three files.
        precision: Of the network: fp16 by default. int8 needs --calibrate.
        batch: The most frames that nvinfer runs at once, usually the number of cameras.
    """
    from trtyolo.deploy.deepstream import write_deepstream

    with progress_bars() as progress:
        written = write_deepstream(
            model, output, precision=precision, batch=batch, force=force, progress=progress, **options
        )
    description = written.description
    say(
        f"Wrote {written.config}, {written.labels.name} and {written.model.name}: {description.precision}, "
        + "{}x{}.".format(*description.size_hw)
    )
    say_quantization(description)
    setting = command_line([f"config-file-path={written.config.absolute()}"])
    say(f"nvinfer builds its engine at the first start. Give it: {setting}")
