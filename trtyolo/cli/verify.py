"""`trtyolo verify`."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import trtyolo
from trtyolo.cli.console import progress_bars, say
from trtyolo.cli.flags import Force, with_flags
from trtyolo.model.options import StockOptions
from trtyolo.parity.rules import Limits


@with_flags(Limits)
@with_flags(StockOptions)
def verify(
    stock: Path,
    /,
    *candidate: Path,
    images: Annotated[list[str], Parameter(consume_multiple=True)],
    labels: Path | None = None,
    json: Path | None = None,
    report: Path | None = None,
    conf: float | None = None,
    iou: float | None = None,
    device: str = "auto",
    force: Force = False,
    **options: Any,
) -> int:
    """Check that models still give the stock export's answers. Exits with 1 if any does not.

    Args:
        stock: The stock ONNX export.
        candidate: Converted ONNX models, engines, or other tools' ONNX models.
        images: Folders, globs, videos, list files or a dataset YAML. 40 images are enough.
        labels: A COCO JSON file, a folder of YOLO text files, or a dataset YAML. Adds mAP.
        json: Also write the result to this file.
        report: Write a self-contained HTML page.
        conf: Compare the boxes that score above this: 0.25, or what a candidate has baked in.
        iou: The NMS threshold: 0.7, or what a candidate has baked in.
        device: The GPU for engines: auto or cuda:N.
    """
    options |= {"labels": labels, "json": json, "report": report, "force": force}
    with progress_bars() as progress:
        result = trtyolo.verify(
            stock, candidate, images, conf=conf, iou=iou, device=device, progress=progress, **options
        )
    say(str(result))
    return 0 if result else 1
