"""Identities that follow objects from frame to frame, by ByteTrack from the `trackers` package."""

import os
from typing import Any

import numpy as np

from trtyolo.core.extras import install_command
from trtyolo.detections import Detections
from trtyolo.errors import TrtyoloError
from trtyolo.media.frames import Frame
from trtyolo.model.thresholds import CONF

_MEMORY_SECONDS = 3.0
"""How long an object may be out of sight and keep its identity; in slow video, as many frames."""


class Tracking:
    """A tracker for each video or camera, for each folder of photos, and for pictures in memory."""

    def __init__(self) -> None:
        try:
            import supervision
            import trackers
        except ImportError as error:
            raise TrtyoloError(f"Tracking needs a tracker ({error}). Run: {install_command('track')}") from None
        self._boxes, self._byte_track = supervision.Detections, trackers.ByteTrackTracker
        self._cameras: dict[str | None, Any] = {}
        self._in_order: dict[str | None, Any] = {}
        """Other sources come one after another, so this holds only the last."""

    def label(self, frame: Frame, found: Detections) -> None:
        # The tracker gives its rows back in an order of its own.
        boxes = self._boxes(found.xyxy, confidence=found.confidence, data={"row": np.arange(len(found))})
        tracked = self._tracker(frame).update(boxes, timestamp=frame.time)
        found.track_id = np.full(len(found), -1, np.int32)
        if len(tracked):
            found.track_id[tracked.data["row"]] = tracked.tracker_id

    def _tracker(self, frame: Frame) -> Any:
        is_still = frame.fps is None
        key = os.path.dirname(frame.source) if is_still and frame.source else frame.source
        known = self._cameras if frame.live else self._in_order
        if key not in known or not (is_still or frame.index):
            if not frame.live:
                known.clear()
            fps = frame.fps or 30.0
            # Its own thresholds, of 0.6 and 0.7, would leave many boxes with no identity.
            known[key] = self._byte_track(
                lost_track_buffer=round(30 * _MEMORY_SECONDS / min(fps, 1)),
                frame_rate=fps,
                track_activation_threshold=CONF,
                high_conf_det_threshold=CONF,
            )
        return known[key]
