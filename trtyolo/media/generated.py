"""Generated pictures, for questioning a network that may have been trained on anything."""

import cv2
import numpy as np

from trtyolo.core.types import Array, Size


def probe_images(size_hw: Size, count: int = 2) -> list[Array]:
    """Shapes of every size on smooth backgrounds, with a little grain, so that every stride and channel responds."""
    (height, width), images = size_hw, []
    for random in map(np.random.default_rng, range(count)):
        image = cv2.resize(random.integers(0, 256, (5, 5, 3), np.uint8), (width, height), interpolation=cv2.INTER_CUBIC)
        for radius in np.geomspace(max(size_hw) / 4, 3, 60):
            centre, axes = random.integers(0, (width, height)), np.ceil(radius * random.uniform(0.3, 1, 2)).astype(int)
            colour = random.integers(0, 256, 3).tolist()
            cv2.ellipse(image, centre.tolist(), axes.tolist(), random.uniform(0, 180), 0, 360, colour, cv2.FILLED)
        images.append(cv2.add(image, random.integers(0, 12, image.shape, np.uint8)))
    return images


def shapes_of_size(size_hw: Size, shape_wh: Array, stride: int, seed: int) -> tuple[Array, Array]:
    """Bright ellipses of one size on a plain ground, each centred in a cell; and those cells, as [n, 2] x and y."""
    random, pitch = np.random.default_rng(seed), np.ceil(shape_wh * 2 / stride).astype(int) + 2
    image = np.full((*size_hw, 3), random.integers(30, 90), np.uint8)
    spans = [
        np.arange(min(step, side // stride) // 2, side // stride, step)[:6]
        for step, side in zip(pitch, size_hw[::-1], strict=True)
    ]
    cells = np.array([(x, y) for x in spans[0] for y in spans[1]])
    for centre in (cells + 0.5) * stride:
        cv2.ellipse(
            image,
            (centre.tolist(), shape_wh.tolist(), 0),
            random.integers(120, 256, 3).tolist(),
            cv2.FILLED,
            cv2.LINE_AA,
        )
    return cv2.add(image, random.integers(0, 12, image.shape, np.uint8)), cells
