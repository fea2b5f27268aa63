"""The very tests that pass on the simulated driver, with this folder's `rig`."""

import pytest

from tests.runtime.cuda.test_detector import *  # noqa: F403
from tests.runtime.cuda.test_executor import *  # noqa: F403
from tests.runtime.cuda.test_letterbox import *  # noqa: F403
from tests.runtime.cuda.test_video import *  # noqa: F403

pytestmark = pytest.mark.gpu
