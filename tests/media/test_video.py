import gc
import pickle
import subprocess
import sys
import time

import av
import cv2
import numpy as np
import pytest

from tests.support import run_capped
from tests.videos import PASSWORD, encode, ffmpeg, frame_times, picture, read_video, serving, write_video
from trtyolo import TrtyoloError
from trtyolo.media import video
from trtyolo.media.containers import is_broken, is_cut_short
from trtyolo.media.datasets import gather_images
from trtyolo.media.frames import read_frames
from trtyolo.media.images import load_image
from trtyolo.media.sources import find_files, name_of
from trtyolo.media.video import Video


@pytest.mark.parametrize("suffix", [".avi", ".mkv", ".mp4", ".ts"])
def test_a_whole_file_gives_every_frame_and_a_cut_one_is_an_error(tmp_path, suffix):
    path = write_video(tmp_path / f"12:30{suffix}", 10)
    content = path.read_bytes()
    assert len(list(Video(path))) == 10
    for cut in len(content) - 1, len(content) * 3 // 5 | 1:
        path.write_bytes(content[:cut])
        with pytest.raises(TrtyoloError, match="is cut short"):
            list(Video(path))


@pytest.mark.parametrize(
    "kind", ["m2ts mp4v", "mpg PIM1", "vob MPG2", "flv FLV1", "wmv WMV2", "ogv VP80", "y4m I420"], ids=str
)
def test_so_it_is_in_every_other_container_that_declares_lengths(tmp_path, kind):
    suffix, codec = kind.split()
    path = write_video(tmp_path / f"v.{suffix}", 10, codec)
    content = path.read_bytes()
    assert len(list(Video(path))) == 10
    for fifths in 2, 3, 4:
        path.write_bytes(content[: len(content) * fifths // 5 | 1])
        with pytest.raises(TrtyoloError, match="is cut short"):
            list(Video(path))


@pytest.mark.parametrize(
    ("colour", "size"),  # The bytes of a raw 6x3 frame, as FFmpeg writes it.
    [
        ("", 30),
        (" C420mpeg2", 30),
        (" C422", 36),
        (" C411", 30),
        (" Cmono16", 36),
        (" C420p10", 60),
        (" C444alpha", 72),
    ],
)
def test_a_y4m_frame_has_the_size_of_its_colour_format(tmp_path, colour, size):
    content = f"YUV4MPEG2 W6 H3 F25:1{colour} XA=1\n".encode() + (b"FRAME\n" + bytes(size)) * 2
    for missing in range(size):
        (tmp_path / "v").write_bytes(content[: len(content) - missing])
        assert is_cut_short(tmp_path / "v") == bool(missing)


def fuzz(folder):
    random = np.random.default_rng(0)
    starts = [b"RIFF", b"\x1a\x45\xdf\xa3", b"\0\0\1\xba", b"FLV", b"OggS", b"YUV4MPEG2 W0 H0 C499p0\nFRAME\n"]
    for start in starts * 100:
        rest = random.choice(np.uint8([0, 0, 0, 1, 9, 0x44, 0xBA, 0xE0, 0xFF]), random.integers(40))
        (folder / "v").write_bytes(content := start + rest.tobytes())
        print(content.hex())
        assert {is_cut_short(folder / "v"), is_broken(folder / "v", 20, len(rest) % 2)} <= {True, False}


def test_any_bytes_after_a_containers_signature_get_an_answer(tmp_path):
    assert len(run_capped(fuzz, tmp_path, seconds=60).split()) == 600


def test_the_frames_before_a_cut_come_first(tmp_path):
    path, frames = write_video(tmp_path / "v.mkv", 10), []
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(TrtyoloError, match="cut short after 9 frames"):
        frames.extend(Video(path))
    assert np.array_equal([pixels for pixels, _ in frames], [picture(index) for index in range(9)])


def test_a_frame_that_cannot_be_decoded_is_not_taken_for_the_end(tmp_path):
    path = write_video(tmp_path / "v.avi", 10, codec="MJPG")
    parts = path.read_bytes().split(b"\xff\xd8")
    end = parts[4].index(b"\xff\xd9")
    parts[4] = bytes(end) + parts[4][end:]
    path.write_bytes(b"\xff\xd8".join(parts))
    with pytest.raises(TrtyoloError, match="is damaged from frame 3: 9 frames could be read"):
        list(Video(path))


@pytest.mark.parametrize(
    ("content", "cut"),
    [
        (b"\0\0\0\x08ftyp" + b"\0\0\0\x01mdat" + (20).to_bytes(8, "big") + b"abcd", False),
        (b"\0\0\0\x08ftyp" + b"\0\0\0\x01mdat" + (2**40).to_bytes(8, "big") + b"abcd", True),
        (b"\0\0\0\x08ftyp" + b"\0\0\0\x00mdat to the end of the file", False),
        (b"\0\0\0\x08ftyp" + b"a vendor's trailer", False),
        (b"RIFF\xff\xff\xff\xffAVI ", False),
        (b"\x1a\x45\xdf\xa3\x80" + b"\x18\x53\x80\x67\x01" + b"\xff" * 7 + b"live", False),
        (b"\x1a\x45\xdf\xa3\x80" + b"\x18\x53\x80\x67\x40\x05" + b"four", True),
        (b"\0\0\1\xba\x21" + bytes(7) + bytes(20) + b"\0\0\1\xe0\0\4four" + b"\0\0\1\xb9", False),
        (b"\0\0\1\xba\x21" + bytes(7) + bytes(20) + b"\0\0\1\xe0\0\5four", True),
    ],
)
def test_only_a_declared_length_can_be_missed(tmp_path, content, cut):
    (tmp_path / "v").write_bytes(content)
    assert is_cut_short(tmp_path / "v") == cut


@pytest.mark.parametrize(("content", "message"), [(None, "No such file"), (b"", "Cannot open"), (b"x", "Cannot open")])
def test_a_file_that_is_no_video_is_named(tmp_path, content, message):
    if content is not None:
        (tmp_path / "v.mp4").write_bytes(content)
    with pytest.raises(TrtyoloError, match=message):
        Video(tmp_path / "v.mp4")


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("rtsp://admin:s3cret@cam:554/1?channel=2", "rtsp://***@cam:554/1?channel=***"),
        ("rtsp://admin:p@ss/w#rd@cam/1", "rtsp://***@cam/1"),
        ("https://token@cam/1", "https://***@cam/1"),
        ("http://cam/v.cgi?user=a&Password=s3cret&rate=1", "http://cam/v.cgi?user=***&Password=***&rate=***"),
        ("http://cam:80/v.cgi?pwd=s3@cret", "http://***"),
        ("rtsp://admin:s3cretkey=1@cam/1", "rtsp://***"),
        ("srt://cam:9000?passphrase=s3cret", "srt://cam:9000?passphrase=***"),
        ("me@home/key=1.mp4", "me@home/key=1.mp4"),
    ],
)
def test_a_urls_secrets_are_starred_out(url, shown):
    assert name_of(url) == shown


def test_a_url_where_a_file_is_needed_is_refused_without_its_password():
    for use in load_image, find_files:
        with pytest.raises(TrtyoloError, match=r"^http://\*\*\*@cam/1\.jpg\?b is a URL"):
            use(f"http://a:{PASSWORD}@cam/1.jpg?b")


def test_a_stream_of_no_known_length_is_live_and_a_stall_is_an_error_at_the_limit(tmp_path, monkeypatch):
    content = write_video(tmp_path / "v.mjpeg", 6, codec="MJPG").read_bytes()
    for length in True, False:
        with serving(content * 100, length=length) as url:
            source = Video(url)
            assert source.live != length and len(list(source)) == 600
    monkeypatch.setattr(video, "TIMEOUT_SECONDS", 1.0)
    with serving(content * 100, stall=True) as url, pytest.raises(TrtyoloError, match="stopped sending for 1 s after"):
        for _ in Video(url):
            last = time.monotonic()
        pytest.fail("It ended quietly.")
    assert 1 <= time.monotonic() - last < 2  # A second wait would make it 2.


def test_a_password_is_in_no_complaint_of_ours_or_of_ffmpegs():
    """FFmpeg quotes the URL of a playlist's missing segment. Its log is a process's own, hence a new one."""
    program = "import sys, av, trtyolo.media.video; av.logging.restore_default_callback(); {}(sys.argv[1])"
    playlist = b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:1,\na.ts\n#EXT-X-ENDLIST\n"

    def output_of(opener):
        command = [sys.executable, "-c", program.format(opener), url]
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout.decode()

    with serving(playlist, "v.m3u8") as url:
        theirs, ours = output_of("av.open"), output_of("trtyolo.media.video.Video")
    assert PASSWORD in theirs.split("Traceback")[0]
    assert PASSWORD not in ours and "Cannot open http://***@127" in ours


def images_of(path):
    return [np.asarray(pixels) for pixels, _ in Video(path)]


def difference(one, other):
    assert np.shape(one) == np.shape(other)
    return np.abs(np.asarray(one, int) - other).mean()


@pytest.mark.parametrize("mirror", ["", "-display_hflip"])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_frame_is_turned_and_mirrored_as_a_player_shows_it(tmp_path, degrees, mirror):
    stored, path = encode(tmp_path / "stored.mp4", [picture(4)]), tmp_path / "v.mp4"
    ffmpeg(f"-display_rotation {degrees} {mirror} -i", stored, "-c copy", path)
    shown = cv2.imdecode(np.frombuffer(ffmpeg("-i", path, "-f image2pipe -c:v png -"), np.uint8), cv2.IMREAD_COLOR)
    assert difference(images_of(path)[0], shown) < 2


@pytest.mark.parametrize("where", ["-vf scale=176:240,setdar=4/3", "-vf scale=176:240,setsar=1 -aspect 4:3"])
@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
def test_pixels_that_are_not_square_are_stretched(tmp_path, where, suffix):
    path = encode(tmp_path / f"v{suffix}", [picture(4)] * 2, f"{where} -c:v libx264 -pix_fmt yuv420p -crf 8")
    assert difference(images_of(path)[0], picture(4)) < 6


@pytest.mark.parametrize("pixels", ["yuv420p", "yuv422p", "yuv420p10le"])
@pytest.mark.parametrize("span", ["tv", "pc"])
@pytest.mark.parametrize("matrix", ["bt709", "smpte170m", "bt2020nc"])
def test_colours_follow_the_streams_matrix_and_range(tmp_path, matrix, span, pixels):
    bars = np.uint8([[[30, 40, 220], [40, 220, 30], [220, 30, 40], [20, 20, 20]]]).repeat(32, 0).repeat(16, 1)
    options = f"-vf scale=out_color_matrix={matrix}:out_range={span} -pix_fmt {pixels} -c:v libx264 -qp 0"
    (image,) = images_of(encode(tmp_path / "v.mp4", [bars], options))
    assert np.abs(image[16, 8::16].astype(int) - bars[16, 8::16]).max() <= 4


def test_joined_recordings_keep_their_own_sizes_and_time_goes_on(tmp_path):
    large = cv2.resize(picture(1), (640, 480))
    parts = [encode(tmp_path / f"{len(image)}.ts", [image] * 3, fps=10) for image in (picture(0), large)]
    (tmp_path / "v.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    frames = list(Video(tmp_path / "v.ts"))
    assert [seconds for _, seconds in frames] == [0, 0.1, 0.2, 0.3, 0.4, 0.5]
    assert difference(frames[2][0], picture(0)) < 5 and difference(frames[3][0], large) < 5


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """Two seconds of video with B-frames, and four of sound."""
    path = tmp_path_factory.mktemp("clip") / "clip.mp4"
    ffmpeg("-f lavfi -i testsrc2=320x240:25:d=2 -f lavfi -i sine=d=4 -c:v libx264 -g 10 -crf 12 -pix_fmt yuv420p", path)
    return path


KINDS = {
    "a.mp4": "-c copy -movflags faststart",
    "index-last.mp4": "-c copy",
    "fragments.mp4": "-c copy -movflags frag_keyframe+empty_moov",
    "a.mkv": "-c copy",
    "jpegs.mkv": "-an -c:v mjpeg",
    "a.ts": "-c copy",
    "a.flv": "-c copy",
    "jpegs.avi": "-an -c:v mjpeg",
    "a.avi": "-an -c copy",
    "a.264": "-an -c copy",
    "a.265": "-an -c:v libx265 -preset ultrafast -crf 12 -g 10",
    "latin1.avi": "-an -c:v mpeg4 -q 1 -bf 2 -metadata title=caf\udce9",
}


@pytest.fixture(scope="module", params=KINDS)
def whole(request, clip):
    ffmpeg("-i", clip, KINDS[request.param], clip.with_name(request.param))
    return clip.with_name(request.param)


def test_a_sound_file_gives_every_frame_with_its_time_also_over_http(whole):
    with serving(whole.read_bytes(), whole.name) as url:
        for source in Video(whole), Video(url):
            assert not source.live and source.fps == 25
            assert [seconds for _, seconds in source] == pytest.approx(np.arange(50) / 25, abs=1e-3)


def test_frames_lost_to_a_hole_or_a_blank_end_are_an_error_after_the_rest(whole, tmp_path):
    content, path = whole.read_bytes(), tmp_path / whole.name
    for start in np.random.default_rng(0).integers(len(content) // 4, len(content) * 2 // 5, 3):
        counts = []
        for end in start + len(content) // 5, len(content):
            path.write_bytes(content[:start] + bytes(end - start) + content[end:])
            frames = []
            with pytest.raises(TrtyoloError, match=r"is damaged|index-last.mp4. It is cut short"):
                frames.extend(Video(path))
            counts.append(len(frames))
        # FFmpeg does not find its way past a hole between fragments, and nothing can be read with no index.
        assert counts[0] > counts[1] or (whole.name == "fragments.mp4" and counts[0] == counts[1])
        assert counts[1] or whole.name == "index-last.mp4"


def test_a_download_that_is_cut_is_an_error(whole):
    if whole.suffix in (".mp4", ".mkv", ".flv", ".avi") and whole.stem != "fragments":
        with serving(whole.read_bytes()[: whole.stat().st_size // 3], whole.name) as url, pytest.raises(TrtyoloError):
            list(Video(url))
    with serving(whole.read_bytes(), whole.name, sent=2 / 3) as url, pytest.raises(TrtyoloError):
        list(Video(url))


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
def test_an_uneven_rate_and_a_trimmed_start_are_no_damage(clip, tmp_path, suffix):
    path = tmp_path / f"v{suffix}"
    for options in "-vf select=lt(n\\,9)+not(mod(n\\,7)) -fps_mode vfr -c:v libx264", "-c copy":
        ffmpeg("-ss 0.3 -i", clip, "-an", options, path)
        times = np.array(frame_times(path))
        assert [seconds for _, seconds in Video(path)] == pytest.approx(times - times[0], abs=1e-5)


def test_a_recording_that_starts_between_key_frames_is_no_damage(clip, tmp_path):
    content = ffmpeg("-i", clip, "-an -c copy -f mpegts -")
    (path := tmp_path / "v.ts").write_bytes(content[len(content) // 188 // 10 * 188 :])
    assert len(list(Video(path))) == len(frame_times(path)) == 40


def test_a_cropped_left_edge_is_left_out(tmp_path):
    path = encode(tmp_path / "v.mp4", [picture(4)], "-pix_fmt yuv420p -crf 8 -bsf:v h264_metadata=crop_left=6")
    assert difference(images_of(path)[0], picture(4)[:, 6:]) < 5


def test_a_live_playlist_gives_its_frames_at_their_own_pace(clip):
    with serving(ffmpeg("-i", clip, "-an -c copy -f mpegts -"), "a.ts") as url:
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXT-X-MEDIA-SEQUENCE:0\n" + f"#EXTINF:2,\n{url}\n" * 3
        with serving(playlist.encode(), "v.m3u8") as url:
            source, start = Video(url), time.monotonic()
            assert source.live and next(seconds for _, seconds in source if seconds >= 0.4) <= time.monotonic() - start


def test_a_file_with_no_video_says_so(clip, tmp_path):
    ffmpeg("-i", clip, "-vn -c copy", tmp_path / "sound.mp4")
    with pytest.raises(TrtyoloError, match="has no video"):
        Video(tmp_path / "sound.mp4")


def test_a_frame_is_an_ordinary_picture_to_draw_on_or_pickle_and_is_freed_at_once(clip):
    def decoded():
        return sum(isinstance(one, av.VideoFrame) for one in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = decoded()
        *_, (frame, _) = read_frames(clip, load_image)
        _ = None
        assert decoded() - before <= 1
    finally:
        gc.enable()
    assert difference(frame.image, read_video(clip)[-1]) < 1 and frame.pixels.shape == (240, 320, 3)
    cv2.rectangle(frame.image, (0, 0), (9, 9), (1, 2, 3), cv2.FILLED)
    assert pickle.loads(pickle.dumps(frame)).image[5, 5].tolist() == [1, 2, 3]


@pytest.mark.parametrize(("count", "gop"), [(30, 250), (400, 250), (1000, 5)])
def test_a_video_stands_for_frames_spread_evenly_through_it(tmp_path, count, gop):
    """Each frame shows its number, as ten bars."""
    bits = (np.arange(count)[:, None] >> np.arange(10) & 1).astype(np.uint8) * 255
    images = bits[:, None, :, None].repeat(16, 1).repeat(8, 2).repeat(3, 3)
    encode(tmp_path / "v.mp4", images, f"-c:v libx264 -pix_fmt yuv420p -g {gop} -sc_threshold 0")
    numbers = [(image[8, 4::8, 0] > 128) @ (1 << np.arange(10)) for image in gather_images(tmp_path, "val")]
    step = max(count // 100, 1)
    assert len(numbers) == min(count, 100) and set(np.diff(numbers)) == {step} and numbers[0] < step
    cv2.imwrite(str(tmp_path / "a.png"), picture(0))
    assert gather_images(tmp_path, "val") == [tmp_path / "a.png"]
    assert len(gather_images([tmp_path, tmp_path / "v.mp4"], "val")) == 1 + len(numbers)
