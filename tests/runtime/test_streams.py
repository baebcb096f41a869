import json
import shutil
import signal
import subprocess
import threading
import time
from contextlib import closing
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pytest

import otx
from otx.api.errors import InputError, OTXError
from otx.api.utils.image_files import image_size
from otx.runtime.media import streams
from otx.runtime.media.streams import open_input
from otx.runtime.media.video import Video
from otx.testing.bench import run_demo, unpack_package
from tests.runtime.cameras import PASSWORD, FileServer, HttpCamera, RtspCamera, write_certificate
from tests.support import OTX, read_json

LABELS = ["red one", "grün", "青"]
FRAMES = (
    np.random.default_rng(0).integers(0, 90, (3, 48, 64, 3), np.uint8) + 140 * np.eye(3, dtype=np.uint8)[:, None, None]
)
each_protocol = pytest.mark.parametrize("kind", [HttpCamera, RtspCamera])


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(streams, "_RETRY_SECONDS", 0.02)
    monkeypatch.delenv("DISPLAY", raising=False)


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


@each_protocol
def test_each_answer_is_that_of_its_frame_and_no_output_holds_the_password(kind, colour_export, cli, tmp_path):
    with kind(FRAMES) as camera:
        words = ("--load-weights", colour_export.output, "-i", camera.url, "--max-frames", 5, "--debug")
        outcomes = [cli("predict", *words, "-o", "out", "--frame-step", 2), cli("demo", *words, "-o", "drawn")]
    assert [outcome.status for outcome in outcomes] == [0, 0]
    items = read_json("out/predictions.json")["items"]
    assert [{"format_version": 1} | item for item in items] == lines_of("out/predictions.jsonl")
    assert [item["frame"] % 2 for item in items] == [0] * 5
    assert [item["annotations"][0]["label"] for item in items] == [LABELS[item["frame"] % 3] for item in items]
    assert 0 < time.time() - items[0]["time"] < 600
    assert Video.open(tmp_path / "drawn/stream.mp4").length == 5
    written = [bytes(file) + file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    assert PASSWORD.encode() not in b"".join([*written, repr(outcomes).encode()])


def test_a_slow_caller_gets_the_newest_frame():
    with HttpCamera(FRAMES, rate=200) as camera:
        stream = open_input(camera.url)
        with closing(stream.items()) as items:
            next(items)
            while camera.sent < 150:
                time.sleep(0.05)
            time.sleep(0.5)
            assert next(items).frame > 100
    assert stream.dropped > 90
    assert "otx-stream" not in [thread.name for thread in threading.enumerate()]


@each_protocol
def test_a_lost_stream_is_joined_again_and_given_up_in_the_end(kind, colour_export, caplog):
    caplog.set_level("INFO", "otx")
    numbers = []
    with kind(FRAMES, lengths=[6, 0, 6]) as camera, pytest.raises(OTXError, match="has not come back") as raised:
        numbers.extend(result["frame"] for result in otx.load(colour_export).stream(camera.url, reconnect=1))
    assert numbers == sorted(set(numbers)) and numbers[-1] >= 9
    assert f"Reconnected to {kind.scheme}://{camera.host}." in caplog.text
    assert PASSWORD not in caplog.text + str(raised.value)


def test_a_stream_that_is_lost_for_good_fails_with_its_results_kept(colour_export, cli, tmp_path):
    package = unpack_package(otx.deploy(load_weights=colour_export, output="package").weights)
    with HttpCamera(FRAMES, lengths=[20] * 3) as camera:
        words = ("-i", camera.url, "--reconnect", 0, "-o")
        outcomes = [cli(name, "--load-weights", colour_export.output, *words, name) for name in ("predict", "demo")]
        done = run_demo(package, *words, tmp_path / "packaged")
    for status, message in [*((each.status, each.err) for each in outcomes), (done.returncode, done.stderr)]:
        assert (status, "has not come back" in message, "Traceback" in message) == (1, True, False)
    for folder in ("predict", "packaged"):
        assert len(read_json(f"{folder}/predictions.json")["items"]) == len(lines_of(f"{folder}/predictions.jsonl")) > 0
    assert all(Video.open(tmp_path / name).length for name in ("demo/stream.mp4", "packaged/pictures/stream.mp4"))


def test_a_camera_is_asked_for_the_size_of_the_training_images(colour_export, colours, monkeypatch, caplog, tmp_path):
    asked = {}
    camera = SimpleNamespace(set=asked.__setitem__, read=lambda: time.sleep(0.01) or (True, FRAMES[0]), release=list)
    monkeypatch.setattr(cv2, "VideoCapture", lambda number: camera)
    caplog.set_level("INFO", "otx")
    otx.predict(load_weights=colour_export, input=0, max_frames=3, output=tmp_path)
    height, width = image_size(colours / "test/青/0.png")
    assert asked == {cv2.CAP_PROP_FRAME_HEIGHT: height, cv2.CAP_PROP_FRAME_WIDTH: width}
    assert caplog.text.count(f"camera 0 have 64x48 pixels. The training images have {width}x{height}.") == 1


def test_an_action_model_gets_consecutive_frames():
    with HttpCamera(FRAMES) as camera, closing(open_input(camera.url).items(step=4, window=4)) as items:
        *_, clip = (item.source for item in islice(items, 2))
    positions = range(clip.start, clip.stop)
    assert (clip.start % 4, len(positions)) == (0, 4)
    assert clip.frames(positions).mean((1, 2)).argmax(1).tolist() == [position % 3 for position in positions]


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_results_are_on_disk_as_they_come(stop, colour_export, tmp_path):
    log = tmp_path / "predictions.jsonl"
    with HttpCamera(FRAMES) as camera:
        line = [*OTX, "predict", "--load-weights", colour_export.output, "-i", camera.url, "-o", tmp_path]
        with subprocess.Popen(line) as process:
            while process.poll() is None and not (log.exists() and log.read_bytes().count(b"\n") > 2):
                time.sleep(0.05)
            process.send_signal(stop)
    assert len(lines_of(log)) > 2
    if stop == signal.SIGTERM:
        assert process.returncode == 0
        assert len(lines_of(log)) - len(read_json(tmp_path / "predictions.json")["items"]) in (0, 1)


@pytest.mark.parametrize("states_length", [True, False])
@pytest.mark.parametrize("name", ["film.mkv", "film.mp4", "film.avi", "film.flv"])
def test_a_video_on_a_server_loses_no_frame_and_ends(colour_export, tmp_path, name, states_length):
    write_film(tmp_path / name, **{"movflags": "faststart"} if name == "film.mp4" else {})
    model = otx.load(colour_export)
    with FileServer(tmp_path, states_length=states_length) as server:
        served = list(model.stream(f"{server.url}/{name}", reconnect=0))
    assert [result | {"image": name} for result in served] == list(model.stream(tmp_path / name))
    assert len(served) == 60


@pytest.mark.parametrize("states_length", [True, False])
@pytest.mark.parametrize("name", ["film.mkv", "film.mp4", "film.avi", "film.flv"])
def test_a_video_that_breaks_off_is_a_failure(tmp_path, name, states_length):
    write_film(tmp_path / name, **{"movflags": "faststart"} if name == "film.mp4" else {})
    with FileServer(tmp_path, states_length=states_length, share=0.9) as server:
        stream = open_input(f"{server.url}/{name}", reconnect=0)
        assert 10 < len(list(stream.items())) < 60
    assert "broke off" in str(stream.loss)


def write_film(path, **options):
    """Sixty frames in six seconds."""
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream("libx264", rate=10, width=64, height=48, options={"g": "10", "crf": "10"})
        for pixels in np.tile(FRAMES, (20, 1, 1, 1)):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())


@pytest.fixture
def trusted(tmp_path, monkeypatch):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    monkeypatch.setenv("SSL_CERT_FILE", str(write_certificate(tmp_path / "trusted.pem")))
    return tmp_path / "trusted.pem"


@pytest.mark.parametrize("layout", [{}, {"hls_flags": "single_file"}, {"hls_segment_type": "fmp4"}])
def test_hls_is_read_through_tls_a_login_and_a_redirection(tmp_path, trusted, layout):
    write_film(tmp_path / "film.m3u8", hls_time="1", hls_list_size="0", **layout)
    with FileServer(tmp_path, trusted, has_login=True) as server:
        stream = open_input(f"{server.url}/moved/film.m3u8")
        assert [item.source.read().mean((0, 1)).argmax() for item in stream.items()] == [0, 1, 2] * 20
    assert stream.loss is None


def test_a_live_playlist_is_followed_as_it_grows(tmp_path):
    write_film(playlist := tmp_path / "film.m3u8", hls_time="1", hls_list_size="0", hls_flags="omit_endlist")
    whole = playlist.read_text()
    playlist.write_text(whole[: whole.index("film2.ts\n") + 9])
    with FileServer(tmp_path) as server, closing(open_input(f"{server.url}/film.m3u8").items()) as items:
        next(items)
        playlist.write_text(whole + "#EXT-X-ENDLIST\n")
        assert any(item.frame == 59 for item in items)


@pytest.mark.parametrize("is_playlist_secure", [True, False])
def test_no_segment_comes_from_a_server_with_an_untrusted_certificate(tmp_path, trusted, is_playlist_secure):
    with (
        FileServer(tmp_path, trusted if is_playlist_secure else None) as server,
        FileServer(tmp_path, write_certificate(tmp_path / "other.pem")) as other,
    ):
        write_film(tmp_path / "film.m3u8", hls_time="1", hls_list_size="0", hls_base_url=f"{other.url}/")
        with pytest.raises(InputError, match="certificate verify failed"):
            next(open_input(f"{server.url}/film.m3u8").items())
        with pytest.raises(InputError, match="Cannot read https"):
            next(open_input(f"{other.url}/film0.ts").items())
    assert other.served == []


@pytest.mark.parametrize(("segment", "cause"), [("absent.ts", "Not Found"), ("file://{}/film4.ts", "")])
def test_a_playlist_cannot_skip_a_segment_or_name_a_local_file(tmp_path, segment, cause):
    write_film(playlist := tmp_path / "film.m3u8", hls_time="1", hls_list_size="0")
    playlist.write_text(playlist.read_text().replace("film4.ts", segment.format(tmp_path)))
    with FileServer(tmp_path) as server:
        stream = open_input(f"{server.url}/film.m3u8")
        assert 0 < len(list(stream.items())) < 50
    assert stream.loss and cause in str(stream.loss)


@each_protocol
@pytest.mark.parametrize("command", ["predict", "demo", "explain", "benchmark"])
def test_a_refused_login_is_one_error_without_the_password(kind, command, colour_export, cli, tmp_path):
    with kind(FRAMES) as camera:
        url = camera.url.replace("admin", "guest")
        outcome = cli(command, "--load-weights", colour_export.output, "-i", url, "--debug")
    assert (outcome.status, PASSWORD in outcome.err, list(tmp_path.iterdir())) == (2, False, [])
    assert ("401" if command in ("predict", "demo") else "Give a file") in outcome.err


@pytest.mark.parametrize("password", ["12/34", "a@b", "a#b", "9?x=1", "[x", "a b"])
def test_no_piece_of_an_odd_password_is_shown(password):
    assert str(open_input(f"rtsp://admin:{password}@127.0.0.1:1/a")) in ("the rtsp stream", "rtsp://127.0.0.1:1")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["-i", "ftp://127.0.0.1/a"], "rtsp:// or http://"),
        (["-i", "0", "--rank"], "Record a video"),
        (["-i", "0", "--reconnect", -1], "--reconnect"),
        (["-i", ".", "--frame-step", 0], "at least 1"),
        (["-i", ".", "--frame-step", 2], "no frames to skip"),
    ],
)
def test_bad_usage(colour_export, cli, words, cause):
    cli("predict", "--load-weights", colour_export.output, *words).assert_refused(cause)


def test_predict_takes_no_address(colour_export):
    with pytest.raises(InputError, match="stream") as raised:
        otx.load(colour_export).predict(f"http://admin:{PASSWORD}@127.0.0.1:1/a.jpg")
    assert PASSWORD not in str(raised.value)
