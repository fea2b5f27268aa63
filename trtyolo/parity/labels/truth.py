"""One image's labels, whichever format they came from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from trtyolo.core.types import Array, Size
from trtyolo.errors import TrtyoloError


@dataclass(frozen=True)
class Truth:
    source: Path
    xyxy: Array
    class_id: Array
    crowd: Array
    """A region in which nothing counts, found or missed."""
    frame_hw: Size | None
    """The size of the image, where the labels state it."""
    fractions: bool = False
    """Whether `xyxy` is in fractions of the image, and not yet in pixels."""

    @classmethod
    def from_rows(
        cls, source: Path, rows: Sequence[Sequence[float]], frame_hw: Size | None = None, fractions: bool = False
    ) -> "Truth":
        """Each row is four edges, a class and a crowd flag."""
        table = np.array(rows, float).reshape(-1, 6)
        return cls(source, table[:, :4], table[:, 4].astype(int), table[:, 5] > 0, frame_hw, fractions)

    def in_pixels(self, image_hw: Size, image: str) -> "Truth":
        if self.fractions:
            return replace(self, xyxy=self.xyxy.clip(0, 1) * np.tile(image_hw[::-1], 2), fractions=False)
        if self.frame_hw and self.frame_hw != image_hw:
            raise TrtyoloError(
                f"{image} is {image_hw[1]}x{image_hw[0]}, but {self.source} labels it at "
                f"{self.frame_hw[1]}x{self.frame_hw[0]}. Give the images as they were labelled."
            )
        return self


def refuse_shared(claims: Iterable[tuple[Path, str]]) -> None:
    """Each claim is an image and where its labels are. Namesakes in two folders cannot both be the one labelled."""
    owners: dict[str, Path] = {}
    for image, place in claims:
        if (owner := owners.setdefault(place, image)).parent != image.parent:
            raise TrtyoloError(
                f"Both {owner} and {image} would take the labels in {place}. "
                "Give labels that tell their folders apart, or leave one image out."
            )
