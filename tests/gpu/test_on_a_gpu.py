"""The very tests that pass on the simulated driver, with this folder's `rig`."""

import pytest

from tests.runtime.cuda.test_detector import *  # noqa: F403
from tests.runtime.cuda.test_executor import *  # noqa: F403
from tests.runtime.cuda.test_families import (  # noqa: F401
    test_the_kernel_crops_a_videos_frames_however_they_are_turned,
    test_the_kernel_is_byte_equal_to_pillow,
)
from tests.runtime.cuda.test_letterbox import *  # noqa: F403
from tests.runtime.cuda.test_video import *  # noqa: F403

pytestmark = pytest.mark.gpu
