"""`otx select`, and the near-duplicates that it shares with `otx check`."""

import csv
import shutil

import cv2
import numpy as np
import pytest
from PIL import Image, ImageEnhance

import otx
from otx.algorithms.common.coverage import pick_covering
from otx.api.utils.image_files import read_image
from otx.testing.datasets import write_video
from tests.support import SHARED, as_words, needs_shared, read_json, tiny_backbone


def scene(seed, size=(320, 240)):
    coarse = np.random.default_rng(seed).integers(0, 200, (9, 12, 3), np.uint8)
    return Image.fromarray(cv2.resize(coarse, size, interpolation=cv2.INTER_NEAREST))


def save_copy(image, path, number):
    """Saved again, at half the size, or brighter."""
    edits = image, image.resize((image.width // 2, image.height // 2)), ImageEnhance.Brightness(image).enhance(1.08)
    edits[number % 3].save(path, quality=80)


def causes(report):
    return {problem["file"]: problem["message"] for problem in report["problems"]}


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for number in range(12):
        scene(number).save(folder / f"{number:02d}.png")
    for number in range(3):
        save_copy(scene(number), folder / f"copy{number}.jpg", number)
    Image.new("RGB", (160, 120)).save(folder / "black.png")
    Image.fromarray(cv2.GaussianBlur(np.array(scene(20)), (0, 0), 14)).save(folder / "shaken.png")
    (folder / "broken.jpg").write_bytes(b"no image")
    write_video(folder / "clip.mp4", [np.array(scene(30 + number // 10)) for number in range(20)])
    return folder


def test_check_takes_a_folder_without_labels(cli, photos):
    outcome = cli("check", photos, "-o", "out")
    assert (outcome.status, "otx select" in outcome.out) == (0, True)
    report = read_json("out/check.json")
    assert report["subsets"]["unlabeled"]["images"] == 14
    found = causes(report)
    assert found.pop("broken.jpg").startswith("It cannot be read")
    assert found == {
        **{f"copy{number}.jpg": f"It repeats {number:02d}.png." for number in range(3)},
        "black.png": "It is blank.",
        "shaken.png": "It is blurred.",
        "clip.mp4": "18 of its frames repeat the one before.",
    }
    cli("check", photos, "--task", "detection").assert_refused("without annotations", "otx select")


def test_the_larger_of_two_copies_stays(cli, photos):
    scene(5).resize((160, 120)).save(photos / "00-small.jpg")
    assert causes(otx.check(photos, output=photos.parent / "out"))["00-small.jpg"] == "It repeats 05.png."
    cli("predict", "--input", photos, "--rank").assert_refused("otx select")


def test_select_writes_each_usable_image_once(cli, photos):
    words = ("select", photos, "--count", 99, "-o", photos / "out", "--force", "--template", "ResNet-18")
    for _ in range(2):  # the second time, its own results lie in the input
        assert "only 14 different" in cli(*words, *as_words(tiny_backbone())).err
    with (photos / "out/selected.csv").open(encoding="utf-8-sig") as file:
        names = [row["image"] for row in csv.DictReader(file)]
    assert sorted(names) == [*(f"{number:02d}.png" for number in range(12)), "clip_000000.png", "clip_000010.png"]
    assert sorted(path.name for path in (photos / "out/images").iterdir()) == sorted(names)
    assert np.abs(read_image(photos / "out/images/clip_000010.png") - np.array(scene(31), int)).mean() < 10
    assert (photos / "out/report.html").read_text(encoding="utf-8").count("data:image/jpeg") == 14
    cli("select", photos, "--count", 0).assert_refused("at least 1")
    cli("select", photos / "broken.jpg", *words[-2:], *as_words(tiny_backbone())).assert_refused("no image or video")


@pytest.mark.parametrize("seed", range(5))
def test_each_group_gets_a_pick_however_small_it_is(seed):
    random, sizes = np.random.default_rng(seed), [60, 20, 8, 3, 2]
    groups = np.repeat(np.arange(5), sizes)
    picks = pick_covering(random.normal(size=(5, 64))[groups] + random.normal(0, 0.1, (len(groups), 64)), 5)
    assert (groups[list(picks)].tolist(), list(picks.values())) == ([0, 1, 2, 3, 4], sizes)
    assert len(pick_covering(np.ones((4, 8)), 4)) == 4


def test_like_parts_on_a_line_are_no_copies_but_a_copy_among_them_is(tmp_path):
    random, part = np.random.default_rng(0), np.array(scene(0), float)
    for subset, name, number in np.ndindex(2, 2, 10):
        (folder := tmp_path / "data" / ("train", "test")[subset] / "ab"[name]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.normal(part + 20, 3).astype(np.uint8)).save(folder / f"{number}.png")
    Image.open(tmp_path / "data/train/a/0.png").save(tmp_path / "data/test/a/again.bmp")
    (problem,) = otx.check(tmp_path / "data", output=tmp_path / "out")["problems"]
    assert (problem["file"], problem["kind"]) == ("test/a/again.bmp", "near-duplicate across splits")


@needs_shared
def test_copies_are_found_among_photos_of_one_chess_board(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    files = sorted((SHARED / "data/chess/images/train").iterdir())[:70]
    for number, file in enumerate(files):
        shutil.copy(file, folder / f"{number:02d}.jpg")
    for number in range(15):
        save_copy(Image.open(files[number]), folder / f"copy{number}.jpg", number)
    found = causes(otx.check(folder, output=tmp_path / "out"))
    assert found == {f"copy{number}.jpg": f"It repeats {number:02d}.jpg." for number in range(15)}
