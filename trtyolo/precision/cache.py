"""Calibrations on disk, named by a digest of all that they depend on, so that none can be stale.

An entry holds a NumPy archive, with no pickle.
"""

import hashlib
import io
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import numpy as np

from trtyolo.core.files import cache_dir, read_entry, write_entry
from trtyolo.core.types import Array
from trtyolo.model.format1 import head_in_format_1
from trtyolo.model.head import Head
from trtyolo.precision.layers import Layer, Site
from trtyolo.precision.qdq import Calibration, Weights
from trtyolo.surgery.graph import Graph, to_model

FORMAT = 1
"""Rises with any change to the archive."""
METHOD = "0.1.0"
"""The release that last changed how calibration works. Later ones reuse its entries."""


def entry_for(network: Graph, head: Head, kept_float: Iterable[Layer], images: Iterable[Array]) -> Path:
    settings = repr((head_in_format_1(head) or head, [layer.key for layer in kept_float])).encode()
    contents = chain([to_model(network).SerializeToString(), settings], (image.tobytes() for image in images))
    digest = hashlib.sha256(f"{FORMAT} {METHOD}".encode())
    for part in contents:
        digest.update(hashlib.sha256(part).digest())
    return cache_dir() / "calibration" / f"{digest.hexdigest()}.v{FORMAT}"


def load(entry: Path) -> Calibration | None:
    """None if the entry is missing or damaged."""
    if (stored := read_entry(entry)) is None:
        return None
    with np.load(io.BytesIO(stored), allow_pickle=False) as archive:
        sites = [Site(*names) for names in archive["sites"].tolist()]
        weights = {
            key: Weights(*(archive[f"{field}{index}"] for field in Weights._fields))
            for index, key in enumerate(archive["layers"].tolist())
        }
        return Calibration(dict(zip(sites, archive["scales"].tolist(), strict=True)), weights)


def save(entry: Path, calibration: Calibration) -> None:
    scales, weights = calibration.scales, calibration.weights
    arrays = {f"{field}{i}": array for i, one in enumerate(weights.values()) for field, array in one._asdict().items()}
    archive = io.BytesIO()
    np.savez(archive, sites=list(scales), scales=list(scales.values()), layers=list(weights), **arrays)
    write_entry(entry, archive.getvalue())
