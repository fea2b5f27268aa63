"""The result as one page of HTML that needs no other file and runs no script."""

import base64
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np

from trtyolo.core.types import Array
from trtyolo.detections import Detections, outlines
from trtyolo.parity.evaluation import WorstImage
from trtyolo.parity.match import FIRST_FAULT, Outcome
from trtyolo.parity.result import Parity, figure

_MOST_CAPTIONS = 6


def render_report(result: Parity, worst: Sequence[Sequence[WorstImage]], class_name: Callable[[int], str]) -> str:
    """`worst` holds each candidate's worst_images."""
    engine = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    template = engine.from_string(files("trtyolo.parity").joinpath("report.html").read_text("utf-8"))
    worst_images = [[_worst_image(one, class_name) for one in sorted(some, reverse=True)] for some in worst]
    return template.render(result=result, worst_images=worst_images, figure=figure, zip=zip)


def _worst_image(image: WorstImage, class_name: Callable[[int], str]) -> dict[str, Any]:
    one = image.comparison
    return {
        "source": image.source,
        "faults": image.faults,
        "harmless": image.differences - image.faults,
        "jpeg": base64.b64encode(image.jpeg).decode(),
        "size_hw": one.stock.image_hw,
        "sides": [_shapes(one.stock, one.stock_outcome, class_name), _shapes(one.found, one.found_outcome, class_name)],
    }


def _shapes(found: Detections, outcomes: Array, class_name: Callable[[int], str]) -> list[dict[str, Any]]:
    """The faults come last, so that they are drawn on top. Only the last few get a caption."""
    order = np.lexsort((found.confidence, outcomes)).tolist()
    polygons = outlines(found)
    return [
        {
            "points": " ".join(f"{x:.1f},{y:.1f}" for x, y in polygons[row].tolist()),
            "corner": found.xyxy[row, :2].tolist(),
            "caption": f"{class_name(int(found.class_id[row]))} {found.confidence[row]:.2f}",
            "outcome": Outcome(outcomes[row]).name.lower(),
            "kind": "fault" if outcomes[row] >= FIRST_FAULT else "harmless" if outcomes[row] else "same",
            "captioned": outcomes[row] != Outcome.SAME and row in order[-_MOST_CAPTIONS:],
        }
        for row in order
    ]
