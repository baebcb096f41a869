"""Decoding: the right frames, from sound and from damaged files."""

from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import otx
from otx.algorithms.action.pipeline import ActionClassificationPipeline, ActionDetectionPipeline
from otx.runtime.media import video as video_module
from otx.runtime.media.video import Clip, UnreadableVideo, Video
from otx.testing.datasets import write_video

LENGTH = 60
KINDS = {
    "a.mp4": ("libx264", {"g": "10", "bf": "3"}),
    "b.avi": ("libx264", {"g": "10", "bf": "3"}),
    "c.avi": ("mpeg4", {}),
    "d.mkv": ("libx264", {"g": "7"}),
    "e.mpg": ("mpeg2video", {"bf": "2"}),
}
COMMON = {"labels": "ab", "input_size": (8, 8), "clip_length": 4, "frame_step": 2}
CLASSIFIER = ActionClassificationPipeline(**COMMON, exclusive=[[0, 1]], independent=[], parents=[-1, -1])


def numbered_frames(count=LENGTH):
    """Each shows its number in binary."""
    bits = (np.arange(count)[:, None] >> np.arange(6) & 1).astype(np.uint8) * 255
    return [np.ascontiguousarray(np.broadcast_to(row.repeat(16)[None, :, None], (32, 96, 3))) for row in bits]


def numbers(frames):
    return [int((frame[16, 8::16, 0] > 127) @ (1 << np.arange(6))) for frame in frames]


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    for name, (codec, options) in KINDS.items():
        write_video(folder / name, numbered_frames(), 25, codec, **options)
    return {name: Video.open(folder / name) for name in KINDS}


@settings(max_examples=40, deadline=None, derandomize=True)
@given(name=st.sampled_from(list(KINDS)), positions=st.lists(st.integers(0, LENGTH - 1), min_size=1, max_size=6))
def test_any_frames_of_any_container_come_back_exactly(videos, name, positions):
    assert (videos[name].length, videos[name].damage) == (LENGTH, "")
    assert numbers(Clip.spanning(videos[name]).frames(positions)) == positions
    assert [videos[name].timestamp(position) * 25 for position in positions] == pytest.approx(positions)


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_turned_or_mirrored_video_is_shown_as_its_matrix_says(tmp_path, turns, is_mirrored):
    stored = np.zeros((32, 48, 3), np.uint8)
    stored[:16, :16] = 255
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("libx264", rate=5, width=48, height=32)
        stream.set_display_rotation(90 * turns, hflip=is_mirrored)
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(stored)), *stream.encode()])
    expected = np.rot90(stored, turns)[:, :: -1 if is_mirrored else 1]
    assert np.array_equal(next(Video.open(tmp_path / "a.mp4").frames([0])) > 127, expected > 127)


@pytest.mark.parametrize("step", [1, 3])
def test_a_variable_frame_rate_keeps_its_times(colour_export, tmp_path, step):
    milliseconds = [*range(0, 400, 40), *range(400, 3000, 500), 3010, 3020]
    with av.open(path := tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("libx264", rate=25, width=96, height=32)
        stream.codec_context.time_base = Fraction(1, 1000)
        for pixels, time in zip(numbered_frames(), milliseconds, strict=False):
            (frame := av.VideoFrame.from_ndarray(pixels)).pts = time
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    times = [time / 1000 for time in milliseconds[::step]]
    assert [result["timestamp"] for result in otx.load(colour_export).stream(path, frame_step=step)] == times
    (drawn,) = otx.demo(
        load_weights=colour_export, input=path, frame_step=step, output=tmp_path / "out", delay=-1
    ).files
    with av.open(drawn) as container:
        assert [frame.time for frame in container.decode(video=0)] == pytest.approx(times, abs=1e-3)
    video = Video.open(path)
    assert [video.position_at(time) for time in (0.2, 1.0, 2.3)] == [5, 11, 14]
    assert video.position_at(-1) < 0 and video.position_at(4) >= video.length


@settings(max_examples=100, deadline=None, derandomize=True)
@given(name=st.sampled_from(list(KINDS)), hundredths=st.integers(-50, 300))
def test_at_a_constant_rate_a_time_is_its_nearest_frame(videos, name, hundredths):
    assert videos[name].position_at(hundredths / 100) == round(hundredths / 4)


def test_only_the_frames_from_the_key_frame_on_are_decoded(videos, monkeypatch):
    seen, decoded = [], video_module._decode_frames
    monkeypatch.setattr(
        video_module, "_decode_frames", lambda *given: (seen.append(0) or frame for frame in decoded(*given))
    )
    assert numbers(videos["a.mp4"].frames([42, 44])) == [42, 44]
    assert len(seen) <= 13


def test_a_file_that_is_cut_short_gives_the_frames_that_decode(videos, tmp_path):
    content = videos["c.avi"].path.read_bytes()
    (tmp_path / "cut.avi").write_bytes(content[: (content.index(b"movi") + content.index(b"idx1")) // 2])
    video = Video.open(tmp_path / "cut.avi")
    assert 10 < video.length < LENGTH and f"of its {LENGTH} frames" in video.damage
    assert numbers(video.frames(range(video.length)))[:-1] == list(range(video.length - 1))


@pytest.mark.parametrize("content", [b"", b"not a video", b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.mp4\n"])
def test_an_undecodable_file_is_named(tmp_path, content):
    write_video(tmp_path / "a.mp4", numbered_frames(4))
    (tmp_path / "bad.mp4").write_bytes(content)
    with pytest.raises(UnreadableVideo, match=r"bad\.mp4"):
        Video.open(tmp_path / "bad.mp4")


def test_a_tag_that_is_not_utf_8_does_no_harm(videos, tmp_path):
    (tmp_path / "a.mp4").write_bytes(videos["a.mp4"].path.read_bytes().replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert Video.open(tmp_path / "a.mp4").length == LENGTH


def test_a_short_video_is_padded_at_its_own_speed(tmp_path):
    write_video(tmp_path / "short.mp4", numbered_frames(3))
    assert numbers(CLASSIFIER.view(CLASSIFIER.input_reader().item_of(tmp_path / "short.mp4"))) == [0, 0, 2, 2]


@pytest.mark.parametrize("pipeline", [CLASSIFIER, ActionDetectionPipeline(**COMMON)], ids=["classes", "boxes"])
@pytest.mark.parametrize("step", [0, 1, 25])
def test_windows_cover_a_long_video_and_show_their_own_frames(videos, pipeline, step):
    pipeline = type(pipeline)(**vars(pipeline) | {"window_step": step})
    windows = list(pipeline.input_reader().items(videos["a.mp4"].path))
    assert len(windows) == round(LENGTH / (step or 8))
    for item in windows:
        assert numbers(pipeline.view(item)) == pipeline.positions(item.source)
        assert numbers([item.source.read()]) == [item.frame]
        assert abs(np.median(pipeline.positions(item.source)) - item.frame) <= 4
