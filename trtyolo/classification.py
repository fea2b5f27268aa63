"""What one image was found to be."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from trtyolo.core.types import Array, Size
from trtyolo.detections import Detections
from trtyolo.errors import TrtyoloError


@dataclass(eq=False)
class Classification:
    """The likeliest classes, best first, as parallel arrays that the caller owns."""

    confidence: Array
    """[N] float32: each one's probability, among all the model's classes."""
    class_id: Array
    """[N] int32"""
    image_hw: Size
    class_names: Sequence[str] = field(default=(), repr=False)
    """The model's names by class id, where known."""

    def __post_init__(self) -> None:
        if not self.confidence.shape == self.class_id.shape == (self.confidence.size,):
            raise TrtyoloError(
                f"confidence has shape {self.confidence.shape} and class_id {self.class_id.shape}. "
                "Give one value of each for every class."
            )

    def __len__(self) -> int:
        return len(self.confidence)

    @property
    def class_name(self) -> list[str]:
        return [self.class_names[i] if self.class_names else str(i) for i in self.class_id.tolist()]

    def draw(self, image: Array) -> Array:
        """A copy of the BGR picture that this is of, with the best class written on it."""
        whole = np.array([[0, 0, *self.image_hw[::-1]]], np.float32)
        return Detections(whole, self.confidence[:1], self.class_id[:1], self.image_hw, self.class_names).draw(image)


Result: TypeAlias = Detections | Classification
