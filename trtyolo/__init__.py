"""YOLO on NVIDIA GPUs: a stock ONNX export to a plugin-free TensorRT engine to boxes."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from trtyolo import golden
from trtyolo.classification import Classification
from trtyolo.detections import Detections
from trtyolo.errors import Disconnected, ParityError, TrtyoloError

if TYPE_CHECKING:
    from trtyolo.classifier import Classifier
    from trtyolo.conversion import convert
    from trtyolo.detector import Detector
    from trtyolo.parity.verify import verify
    from trtyolo.workflows.build import build

__all__ = [
    "Classification",
    "Classifier",
    "Detections",
    "Detector",
    "Disconnected",
    "ParityError",
    "TrtyoloError",
    "build",
    "convert",
    "golden",
    "verify",
]

# ONNX Runtime otherwise reports to its makers, with a lasting device identifier. It reads this as it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Loaded on first use, so that the golden decoder costs NumPy alone and serving never loads the builder.
_HOMES = {
    "Classifier": "classifier",
    "Detector": "detector",
    "build": "workflows.build",
    "convert": "conversion",
    "verify": "parity.verify",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'trtyolo' has no attribute {name!r}")
    return getattr(import_module(f"trtyolo.{_HOMES[name]}"), name)
