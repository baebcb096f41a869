import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import otx
from otx.api.errors import InputError
from otx.cli.terminal import escape_controls
from otx.runtime.items import Item
from otx.runtime.runner import PictureNames
from tests.support import read_json


@pytest.mark.parametrize("kind", ["colour_run", "colour_export"])
def test_a_path_a_pil_image_an_array_and_a_sideways_photo_give_one_answer(kind, request, colours, tmp_path):
    model, path = otx.load(request.getfixturevalue(kind)), colours / "test/red one/0.png"
    image, exif = Image.open(path), Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "sideways.png", exif=exif)
    answers = [model.predict(each, threshold=0) for each in (path, image, np.array(image), tmp_path / "sideways.png")]
    assert all(answer | {"image": ""} == answers[0] | {"image": ""} for answer in answers)
    assert [annotation["label"] for annotation in answers[0]["annotations"]][:1] == ["red one"]
    assert sum(annotation["score"] for annotation in answers[0]["annotations"]) == pytest.approx(1, abs=1e-5)
    assert len(model.predict(path)["annotations"]) == 1
    with pytest.raises(InputError):
        model.predict(np.zeros((2, 3, 4, 5)))


@pytest.mark.parametrize("kind", ["colour_run", "colour_export"])
def test_unreadable_images_are_skipped_and_counted(kind, request, cli, colours):
    weights, data = request.getfixturevalue(kind).weights, Path(shutil.copytree(colours / "test", "photos"))
    (data / "grün/empty.jpg").touch()
    (data / "青/cut.png").write_bytes((data / "青/0.png").read_bytes()[:2000])
    (data / ".DS_Store").touch()
    assert "Skipped 2 unreadable images" in cli("predict", "--load-weights", weights, "-i", data, "-o", "out").err
    content = read_json("out/predictions.json")
    assert content["skipped"] == ["grün/empty.jpg", "青/cut.png"]
    assert [(item["image"], item["annotations"][0]["label"]) for item in content["items"]] == [
        (f"{label}/{number}.png", label) for label in content["labels"] for number in range(2)
    ]
    assert otx.eval(load_weights=weights, test_data_roots=data, output="out")["skipped_images"] == 2
    for good in data.glob("*/?.png"):
        good.unlink()
    cli("predict", "--load-weights", weights, "-i", data, "-o", "none").assert_refused("no image that can be read")


def test_test_classes_are_matched_by_name(cli, colours, colour_export):
    data = Path(shutil.copytree(colours / "test", "photos"))
    shutil.rmtree(data / "grün")
    outcome = cli("eval", "--load-weights", colour_export.weights, "--test-data-roots", data, "-o", "out")
    assert read_json("out/performance.json")["Accuracy"] == 1
    assert "grün" in outcome.err


def test_a_video_gets_an_answer_for_each_frame(cli, colour_export):
    writer = cv2.VideoWriter("clip.avi", cv2.VideoWriter_fourcc(*"MJPG"), 5, (56, 40))
    for channel in (2, 1, 0):
        frame = np.random.default_rng(0).integers(0, 90, (40, 56, 3), np.uint8)
        frame[..., channel] += 140
        writer.write(frame)
    writer.release()
    items = read_json(otx.predict(load_weights=colour_export, input="clip.avi", output="out"))["items"]
    assert [(item["frame"], item["annotations"][0]["label"]) for item in items] == list(
        enumerate(["red one", "grün", "青"])
    )


def test_explain_writes_the_files_of_otx_1_6(cli, colours, colour_run, colour_export):
    image = ["-i", colours / "test/青/0.png"]
    assert (
        cli("explain", "--load-weights", colour_export.weights, *image, "--process-saliency-maps", "-o", "a").status
        == 0
    )
    assert {file.name: Image.open(file).size for file in Path("a").glob("[!.]*")} == {
        "0_青_saliency_map.png": (56, 40),
        "0_青_overlay_img.png": (56, 40),
    }
    for method in ("ActivationMap", "EigenCAM"):
        (file,) = otx.explain(load_weights=colour_run, input=image[1], explain_algorithm=method.lower(), output=method)
        assert (file.name, np.ptp(np.array(Image.open(file)))) == (f"0_{method}_saliency_map.tiff", 255)
    cli("explain", "--load-weights", colour_export.weights, *image, "--explain-algorithm", "eigencam").assert_refused(
        "weights.pth"
    )
    cli("explain", "--load-weights", otx.export(load_weights=colour_run).weights, *image).assert_refused(
        "--dump-features"
    )


def test_users_text_stays_text_in_paths_and_on_the_terminal():
    names = PictureNames()
    made = [names.new(Item(None, name, 1, 1), "../up/../x", suffix=".png") for name in ("d/a.jpg", "d/A.png")]
    assert made == ["d/a_.._up_.._x.png", "d/A_.._up_.._x_2.png"]
    assert escape_controls("\x1b[2J[bold]é") == "\\x1b[2J[bold]é"
