import numpy as np
import pytest

from trtyolo import Detections, TrtyoloError


def boxes(xyxy, image_hw):
    count = len(xyxy)
    return Detections(
        np.float32(xyxy).reshape(-1, 4), np.full(count, 0.9, "f4"), np.zeros(count, "i4"), image_hw, ["person"]
    )


def test_small_objects_in_a_4k_frame_stay_visible():
    left, top = np.mgrid[100:900:30, 100:700:50].reshape(2, -1)
    xyxy, image = np.column_stack([left, top, left + 20, top + 40]), np.zeros((2160, 3840, 3), np.uint8)
    drawn = boxes(xyxy, image.shape[:2]).draw(image).any(axis=2)
    assert not image.any()
    for x1, y1, x2, y2 in xyxy:
        assert drawn[y1, x1:x2].all() and drawn[y1 + 2 : y2 - 1, x1 + 2 : x2 - 1].mean() < 0.4


def test_a_large_object_gets_a_bold_outline_and_a_lone_small_one_its_label():
    image = np.zeros((2160, 3840, 3), np.uint8)
    drawn = boxes([[500, 500, 2000, 1800], [3000, 300, 3020, 340]], image.shape[:2]).draw(image).any(axis=2)
    assert drawn[1000, 480:520].sum() >= 6 and drawn[440:490, 500:700].mean() > 0.5
    assert drawn[320, 2990:3010].sum() <= 3 and drawn[292:298, 3000:3040].mean() > 0.5 and not drawn[:280].any()


@pytest.mark.parametrize("image", ["photo.jpg", np.zeros((9, 9, 3), np.uint8), np.zeros((20, 30, 3))], ids=lambda _: "")
def test_another_picture_is_refused(image):
    with pytest.raises(TrtyoloError, match=r"Give a BGR array of uint8 \(20, 30, 3\)"):
        boxes([], (20, 30)).draw(image)
