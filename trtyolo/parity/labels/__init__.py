"""Ground truth from COCO JSON or YOLO text files, as upright boxes of the model's classes."""

import os
from collections.abc import Sequence
from pathlib import Path

from trtyolo.core.types import PathLike
from trtyolo.errors import TrtyoloError
from trtyolo.media.datasets import is_dataset
from trtyolo.parity.labels.coco import read_coco
from trtyolo.parity.labels.truth import Truth
from trtyolo.parity.labels.yolo import read_yolo

__all__ = ["Truth", "read_labels"]


def read_labels(
    labels: PathLike, images: Sequence[Path], class_names: Sequence[str], keypoint_shape: tuple[int, int] | None = None
) -> list[Truth]:
    """A `Truth` an image. `labels` is a COCO JSON file, a folder of YOLO text files or a dataset YAML."""
    path = Path(os.path.expanduser(labels))
    images = [Path(os.path.abspath(image)) for image in images]
    if os.path.isdir(path) or is_dataset(path):
        truths = read_yolo(path, images, class_names, keypoint_shape)
    elif path.suffix.lower() == ".json":
        truths = read_coco(path, images, class_names)
    else:
        found = "is not a set of labels" if os.path.exists(path) else "does not exist"
        raise TrtyoloError(f"{path} {found}. Give a COCO JSON file, a folder of YOLO text files or a dataset YAML.")
    if all(truth.crowd.all() for truth in truths):
        raise TrtyoloError(
            f"{path} has no label for any of the {len(images)} images. Those of {images[0]} were looked for in "
            f"{truths[0].source}. Give the labels of these images."
        )
    return truths
