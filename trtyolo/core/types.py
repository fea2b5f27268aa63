"""Type aliases that the whole package uses."""

import os
from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Size: TypeAlias = tuple[int, int]
"""Height, then width."""
PathLike: TypeAlias = str | os.PathLike[str]
PATH_TYPES = (str, os.PathLike)
