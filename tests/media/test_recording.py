import json
import subprocess
from contextlib import closing

import numpy as np
import pytest

from tests.videos import frame_times, picture, program, read_video
from trtyolo.media.recording import Recording
from trtyolo.media.video import Video


def record(path, images, times, endless=False):
    with closing(Recording(path, 25, endless)) as recording:
        for image, seconds in zip(images, times, strict=True):
            recording.write(image, seconds)
    return path


@pytest.mark.parametrize("endless", [False, True])
def test_it_is_h264_that_browsers_play_with_each_frame_at_its_own_time(tmp_path, endless):
    times = [0, 0.04, 0.08, 0.5, 0.52, 3, 3.04, 4.5]
    path = record(tmp_path / "v.mp4", map(picture, range(8)), times, endless)
    command = [program("ffprobe"), "-v", "error", "-show_streams", "-of", "json", path]
    (stream,) = json.loads(subprocess.check_output(command))["streams"]
    assert [stream[key] for key in ("codec_tag_string", "profile", "pix_fmt")] == ["avc1", "High", "yuv420p"]
    assert frame_times(path) == pytest.approx(times) and float(stream["duration"]) == pytest.approx(4.54)
    assert (stream.get("nb_frames") == "8") != endless and list(tmp_path.iterdir()) == [path]
    assert [seconds for _, seconds in Video(path)] == times


def test_colours_come_back(tmp_path):
    bars = np.uint8([[[30, 40, 220], [40, 220, 30], [220, 30, 40], [20, 20, 20]]]).repeat(32, 0).repeat(32, 1)
    ((image, _),) = Video(record(tmp_path / "v.mp4", [bars], [0]))
    assert np.abs(np.asarray(image)[16, 16::32].astype(int) - bars[16, 16::32]).max() <= 4


def test_an_odd_size_gains_a_line_and_a_new_size_keeps_its_shape(tmp_path):
    white = np.full((45, 79, 3), 255, np.uint8)
    first, second = read_video(record(tmp_path / "v.mp4", [white, white[:, :45]], [0, 1]))
    assert first.shape == second.shape == (46, 80, 3) and first[:44, :78].min() > 230
    assert np.flatnonzero(second[20, :, 1] > 128).tolist() == list(range(17, 63))


def test_a_camera_that_is_away_for_a_day_leaves_an_hour(tmp_path):
    path = record(tmp_path / "v.mp4", map(picture, range(4)), [0, 1, 86401, 86402], endless=True)
    assert frame_times(path) == pytest.approx([0, 1, 3601, 3602])


def test_the_earlier_file_stays_until_there_is_video_and_then_all_but_a_second_can_be_read(tmp_path):
    (path := tmp_path / "v.mp4").write_bytes(b"earlier")
    with closing(Recording(path, 25)) as recording:
        for index in range(90):
            recording.write(picture(index % 5), index / 25)
            assert (path.read_bytes() == b"earlier") == (index < 25)
        assert len(frame_times(path)) == len(list(Video(path))) == 75
