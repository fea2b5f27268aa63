"""Boxes in the network's input pixels, before and after selection, and how much they overlap."""

from typing import NamedTuple

import numpy as np

from trtyolo.core.types import Array


class Predictions(NamedTuple):
    """A row an anchor."""

    xyxy: Array
    """[A, 4]. A rotated box is given before its rotation about its centre."""
    scores: Array
    """[A, classes], 0 to 1."""
    extras: Array
    """[A, E]: mask coefficients, flattened keypoints, an angle, or nothing."""


class Candidates(NamedTuple):
    """A row a possible detection, best first."""

    xyxy: Array
    score: Array
    class_id: Array
    extras: Array

    def take(self, rows: Array) -> "Candidates":
        return Candidates(*(column[rows] for column in self))


def to_corners(centre: Array, size: Array) -> Array:
    return np.hstack([centre - size / 2, centre + size / 2])


def to_xywhr(xyxy: Array, angle: Array) -> Array:
    return np.hstack([(xyxy[:, :2] + xyxy[:, 2:]) / 2, xyxy[:, 2:] - xyxy[:, :2], angle])


def iou(a: Array, b: Array) -> Array:
    """Intersection over union of [..., 4] corner boxes that broadcast. NaN where both are empty."""
    width = np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0])
    height = np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1])
    both = np.maximum(width, 0) * np.maximum(height, 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        return both / (_area(a) + _area(b) - both)


def _area(xyxy: Array) -> Array:
    return (xyxy[..., 2] - xyxy[..., 0]) * (xyxy[..., 3] - xyxy[..., 1])


def probiou(a: Array, b: Array) -> Array:
    """Overlap of [..., 5] rotated boxes that broadcast (Llerena et al., 2021).

    Each box is taken as the Gaussian with its mean and covariance. ProbIoU is one minus the Hellinger
    distance between the two, which follows from their Bhattacharyya coefficient.
    """
    xx, yy, xy = ((of_a + of_b) / 2 for of_a, of_b in zip(_covariance(a), _covariance(b), strict=True))
    determinant = xx * yy - xy**2
    dx, dy = a[..., 0] - b[..., 0], a[..., 1] - b[..., 1]
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        mahalanobis = (yy * dx**2 - 2 * xy * dx * dy + xx * dy**2) / determinant
        shape = np.abs(a[..., 2] * a[..., 3] * b[..., 2] * b[..., 3]) / 144 / determinant
        bhattacharyya = np.sqrt(shape) * np.exp(-mahalanobis / 8)
        return 1 - np.sqrt(np.maximum(1 - bhattacharyya, 0))


def _covariance(xywhr: Array) -> tuple[Array, Array, Array]:
    """xx, yy and xy of a uniformly filled rectangle."""
    along, across = xywhr[..., 2] ** 2 / 12, xywhr[..., 3] ** 2 / 12
    cos, sin = np.cos(xywhr[..., 4]), np.sin(xywhr[..., 4])
    return along * cos**2 + across * sin**2, along * sin**2 + across * cos**2, (along - across) * cos * sin


def sigmoid(logits: Array) -> Array:
    """In FP32, as the stock model's scores are, so that they tie where those do."""
    with np.errstate(over="ignore"):
        probability: Array = 1 / (1 + np.exp(-logits.astype(np.float64)))
    return probability.astype(np.float32)
