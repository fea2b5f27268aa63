"""A classifier's top-1 accuracy, against labels that are the names of its images' folders."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trtyolo.core.types import Array, PathLike
from trtyolo.errors import TrtyoloError
from trtyolo.parity.accuracy import resampled
from trtyolo.parity.match import Comparison


@dataclass(frozen=True)
class Top1:
    """In points, from 0 to 100."""

    accuracy: float
    stock_accuracy: float
    interval: tuple[float, float]
    """95% on `change`."""

    @property
    def change(self) -> float:
        return self.accuracy - self.stock_accuracy


def read_class_folders(labels: PathLike, images: Sequence[Path], names: Sequence[str]) -> Array:
    """Each image's class: the innermost of its folders under `labels` that is named for one."""
    root, ids, classes = Path(os.path.abspath(os.path.expanduser(labels))), {n: i for i, n in enumerate(names)}, []
    for image in (Path(os.path.abspath(image)) for image in images):
        folders = image.parent.relative_to(root).parts if image.is_relative_to(root) else ()
        if not (named := [ids[folder] for folder in folders if folder in ids]):
            raise TrtyoloError(
                f"{image} is not in a folder under {labels} that is named for a class. A classifier's labels are a "
                f"folder that holds the images, in a folder for each class, such as {root / names[0]}."
            )
        classes.append(named[-1])
    return np.array(classes)


def top1(comparisons: Sequence[Comparison], classes: Array) -> Top1:
    pairs = zip(comparisons, classes, strict=True)
    ours, theirs = (
        100.0 * np.array([[truth in one.found.class_id, truth in one.stock.class_id] for one, truth in pairs]).T
    )
    low, high = np.percentile(resampled(len(classes)) @ (ours - theirs) / len(classes), [2.5, 97.5]).tolist()
    return Top1(float(ours.mean()), float(theirs.mean()), (low, high))
