import os
import shutil
import subprocess
import threading
import time
from contextlib import ExitStack
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

import otx
from otx.algorithms.action.pipeline import ActionClassificationPipeline
from otx.api.utils.image_files import read_image
from otx.runtime.drawing.predictions import label_colour
from otx.runtime.drawing.visualizer import file_frames
from otx.runtime.items import Prediction
from otx.runtime.media.video import Video
from otx.testing.datasets import write_video
from tests.support import OTX

SHOWN = {0: "red one", 1: "grün", 2: "青"}


@pytest.fixture(autouse=True)
def no_display(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    """Three red frames, three green, three blue."""
    frames = np.random.default_rng(0).integers(0, 90, (9, 80, 112, 3), np.uint8)
    for number, frame in enumerate(frames):
        frame[..., number // 3] += 140
    write_video(path := tmp_path_factory.mktemp("film") / "my film.mkv", frames, rate=12)
    return path


def drawn_label(picture, model):
    """The legend begins in the top left corner."""
    colours = [label_colour(position) for position in range(3)]
    return otx.load(model).labels[np.abs(picture[1, 1].astype(int) - colours).sum(1).argmin()]


def test_a_folder_gives_a_picture_for_each_readable_image(colour_export, colours, cli, tmp_path):
    images = shutil.copytree(colours / "test", tmp_path / "images")
    (images / "broken.jpg").write_bytes(b"no image")
    words = ("demo", "--load-weights", colour_export.output, "-i", images, "-o", "out", "--fit-to-size", 280, 999)
    done = cli(*words, "--loop")
    assert float(done.out.removesuffix(" FPS\n")) > 0
    assert all(said in done.err for said in ("Skipped 1 unreadable", "Drew 6 frames", "no window to loop in"))
    for name in SHOWN.values():
        picture = read_image(tmp_path / "out" / name / "1.png")
        assert (picture.shape, drawn_label(picture, colour_export)) == ((200, 280, 3), name)
    cli(*words).assert_refused("exists already")
    assert cli(*words, "--force", "--display-perf").status == 0
    assert picture[-1, 0].any()
    assert not read_image(tmp_path / "out/青/1.png")[-1, 0].any()  # the frame rate, on black


def test_a_video_keeps_its_frames_and_rate_at_any_size(colour_run, film, tmp_path):
    shown = otx.demo(load_weights=colour_run, input=film, output=tmp_path, fit_to_size=(225, 999))
    assert (shown.files, shown.frames) == ([tmp_path / "my film.mp4"], 9)
    video = Video.open(shown.files[0])
    assert (video.length, round(video.rate, 1), video.width, video.height) == (9, 12, 226, 162)
    assert [drawn_label(frame, colour_run) for frame in video.frames([0, 4, 8])] == list(SHOWN.values())


def test_each_frame_of_an_action_video_gets_the_nearest_answer(film):
    pipeline = ActionClassificationPipeline(
        labels=[], input_size=(8, 8), exclusive=[], independent=[], parents=[], clip_length=3
    )
    answers = [(item, Prediction()) for item in pipeline.input_reader().items(film.parent)]
    frames = list(file_frames(pipeline, answers, film.parent))
    assert [(round(frame.seconds * 12), frame.item.frame) for frame in frames] == [
        (n, n // 3 * 3 + 1) for n in range(9)
    ]
    assert [frame.pixels.mean((0, 1)).argmax() for frame in frames] == [n // 3 for n in range(9)]


def test_the_input_is_never_replaced(colour_export, colours, cli, tmp_path):
    image = shutil.copy(colours / "test/青/0.png", tmp_path)
    for source in (image, tmp_path):
        cli("demo", "--load-weights", colour_export.output, "-i", source, "-o", ".", "--force").assert_refused("input")
    assert (tmp_path / "0.png").read_bytes() == (colours / "test/青/0.png").read_bytes()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["-i", "absent"], "does not exist"),
        (["-i", ".", "--fit-to-size", 0, 5], "--fit-to-size"),
        (["-i", ".", "--max-frames", 0], "--max-frames"),
        (["-i", 0, "--prompts", "p.json"], "cannot be prompted"),
    ],
)
def test_bad_usage_writes_nothing(colour_export, cli, tmp_path, words, cause):
    cli("demo", "--load-weights", colour_export.output, *words).assert_refused(cause)
    assert list(tmp_path.iterdir()) == []


def test_a_cameras_recording_ends_whole_on_ctrl_c(colour_export, film, cli, tmp_path, monkeypatch):
    """There is no camera to test with, so OpenCV captures from a file in its place, a frame for each answer."""
    real, released, answered = cv2.VideoCapture, [], threading.Semaphore()

    def camera(number):
        capture = real(str(film if number == 0 else tmp_path / "absent"))

        def read():
            answered.acquire(timeout=0 if number else 60)
            return capture.read()

        return SimpleNamespace(read=read, set=capture.set, release=lambda: released.append(number))

    def progress(event):
        answered.release()
        if event.done == 5:
            raise KeyboardInterrupt

    monkeypatch.setattr(cv2, "VideoCapture", camera)
    otx.demo(load_weights=colour_export, input=0, output="out", progress=progress)
    video = Video.open(tmp_path / "out/camera0.mp4")
    assert [drawn_label(frame, colour_export) for frame in video.frames(range(video.length))] == [
        SHOWN[number // 3] for number in range(5)
    ]
    cli("demo", "--load-weights", colour_export.output, "-i", 1).assert_refused("camera 1: it gives no picture")
    assert released == [0, 1]


@pytest.mark.skipif(not (shutil.which("Xvfb") and shutil.which("xdotool")), reason="Xvfb or xdotool is not installed")
def test_a_window_loops_until_escape_and_the_video_is_written_once(colour_export, film, tmp_path):
    pytest.importorskip("tkinter")
    with ExitStack() as stack:

        def started(*line, **options):
            process = stack.enter_context(subprocess.Popen(line, stdout=subprocess.PIPE, text=True, **options))
            stack.callback(process.terminate)
            return process

        screen = started("Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-noreset")
        environment = os.environ | {"DISPLAY": f":{screen.stdout.readline().strip()}"}
        words = ("demo", "--load-weights", colour_export.output, "-i", film, "-o", tmp_path, "--loop")
        demo = started(*OTX, *words, env=environment)
        while not (tmp_path / "my film.mp4").exists():
            assert demo.poll() is None
            time.sleep(0.1)
        press = ["xdotool", "search", "--sync", "--name", "my film.mkv - .* FPS", "windowfocus", "--sync"]
        subprocess.run(press, env=environment, check=True, timeout=60)
        assert demo.poll() is None
        subprocess.run(["xdotool", "key", "Escape"], env=environment, check=True)
        assert demo.wait(60) == 0
    assert [Video.open(file).length for file in tmp_path.glob("[!.]*")] == [9]
