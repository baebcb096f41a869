"""Unfamiliar input: the summary on vectors, its way through every kind of file, and `otx drift`."""

import json
from dataclasses import replace

import cv2
import numpy as np
import onnx
import openvino
import pytest

import otx
from otx.commands.drift import compare_values
from otx.data.entities.to_entities import attach, entity_from_item
from otx.exporting.end_to_end.checking import compile_whole
from otx.exporting.formats import format_of
from otx.runtime.inputs import image_item
from otx.runtime.media.images import write_picture
from otx.runtime.novelty import FamiliarFeatures
from otx.training.checkpoints import load_model
from otx.training.events import EpochResult
from tests.support import quick

BLACK = np.zeros((40, 56, 3), np.uint8)


def draw_set(random, width=96):
    """A function that draws vectors near a few random directions, as those of one set of images are."""
    centre, directions = 3 * random.normal(size=width), random.normal(size=(4, width))
    return lambda count: centre + random.normal(size=(count, 4)) @ directions + random.normal(0, 0.3, (count, width))


def flagged(familiar, vectors):
    stored = FamiliarFeatures.from_json(json.loads(json.dumps(familiar.to_json())))
    return np.mean([stored.score(vector) > 0.5 for vector in vectors])


@pytest.mark.parametrize(("learned", "held_out"), [(32, 64), (16, 4), (0, 40)])
@pytest.mark.parametrize("seed", range(3))
def test_a_set_is_familiar_and_another_is_not(seed, learned, held_out):
    random = np.random.default_rng(seed)
    own, other, blanks = draw_set(random), draw_set(random), draw_set(random)(3)
    familiar = FamiliarFeatures.fit(own(learned), own(held_out), blanks)
    assert flagged(familiar, own(100)) <= 0.05
    assert flagged(familiar, other(100)) == flagged(familiar, blanks) == 1


def test_a_blank_frame_along_the_directions_is_unfamiliar_even_if_one_was_learned():
    random = np.random.default_rng(0)
    lit = random.uniform(1, 5, (200, 1)) * random.normal(size=96) + random.normal(0, 0.01, (200, 96))
    lit[0] = 0
    familiar = FamiliarFeatures.fit(lit[:32], lit[32:96], np.zeros((1, 96)))
    assert familiar.measure(np.zeros(96)) < familiar.limit
    assert (flagged(familiar, np.zeros((1, 96))), flagged(familiar, lit[96:]) < 0.05) == (1, True)


def test_an_extended_summary_knows_both_sets_and_a_shifted_one_follows_the_network():
    random = np.random.default_rng(0)
    old, new, other, blanks = draw_set(random), draw_set(random), draw_set(random), draw_set(random)(3)
    first = FamiliarFeatures.fit(old(32), old(32), blanks)
    both = FamiliarFeatures.fit(new(8), new(2), blanks, earlier=first)
    assert [flagged(both, draw(50)) for draw in (old, new, other)] == [0, 0, 1]
    move, before = 4 * random.normal(size=96), old(12)
    moved = first.shift(before, before + move, blanks + move)
    assert [flagged(each, old(50) + move) for each in (first, moved)] == [1, 0]


def test_identical_images_and_a_broken_vector_give_a_score():
    familiar = FamiliarFeatures.fit(np.ones((3, 8)), np.ones((1, 8)), np.zeros((3, 8)))
    assert [familiar.score(np.full(8, value)) for value in (1, 0, np.nan)] == [0.333333, 1, 1]


@pytest.mark.parametrize("export_type", ["openvino", "onnx"])
def test_every_file_gives_the_novelty_of_torch_and_a_plain_one_has_no_new_output(
    colours, colour_run, tmp_path, export_type
):
    images = [BLACK, cv2.imread(str(colours / "test/red one/0.png"))[..., ::-1]]
    expected = otx.load(colour_run).predict(images)
    assert [result["unfamiliar"] for result in expected] == [True, False]
    novelties = pytest.approx([result["novelty"] for result in expected], abs=1e-3)
    plain = otx.export(load_weights=colour_run, export_type=export_type, output=tmp_path / "plain")
    whole = otx.export(load_weights=plain, export_type=export_type, end_to_end=True, output=tmp_path / "whole")
    for run in (plain, whole):
        assert [result["novelty"] for result in otx.load(run).predict(images)] == novelties
    files = {file.name: file.read_bytes() for file in whole.output.iterdir() if file.is_file()}
    graph = compile_whole(files, format_of(otx.load(whole)).engine)
    assert [graph.run({"image": image})["novelty"][0] for image in images] == novelties
    assert [port.names for port in openvino.Core().read_model(plain.weights).outputs] == [{"logits"}]
    if export_type == "onnx":
        onnx.checker.check_model(plain.weights)


def test_int8_has_a_summary_of_its_own(colours, colour_export, tmp_path):
    model = otx.load(otx.optimize(load_weights=colour_export, train_data_roots=colours, output=tmp_path))
    assert (model.pipeline.familiar.centre != otx.load(colour_export).pipeline.familiar.centre).any()
    assert model.predict(BLACK)["novelty"] > 0.99
    assert not any(result["unfamiliar"] for result in model.predict(colours / "train"))


def test_the_console_the_picture_and_a_host_are_told(cli, colour_run, tmp_path):
    write_picture(tmp_path / "black.png", np.zeros((200, 280, 3), np.uint8))
    outcome = cli("predict", "--load-weights", colour_run.output, "-i", "black.png")
    assert "black.png: is unlike the training images" in outcome.err
    model = otx.load(colour_run)
    assert model.predict(tmp_path / "black.png").plot()[0, 0].tolist() == [200, 0, 0]
    ((item, found),) = model.candidates([image_item(BLACK)])
    attach(entity := entity_from_item(item, model.spec.schema, model.spec.template.task_type), found, model.spec.schema)
    values = {each.data.name: getattr(each.data, "value", None) for each in entity.get_metadata()}
    assert (values["unfamiliar"], values["novelty"]) == (1, found.novelty)


def test_a_run_that_is_cut_short_has_a_summary_and_resumes_to_the_same_one(colours, colour_run, tmp_path):
    def interrupt(event):
        if isinstance(event, EpochResult):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        otx.train("ConvNeXt-Atto", train_data_roots=colours, output=tmp_path, params=quick(), progress=interrupt)
    assert otx.load(tmp_path / "models/weights.pth").predict(BLACK)["unfamiliar"]
    resumed, unbroken = (otx.load(run).pipeline for run in (otx.train(resume_from=tmp_path), colour_run))
    assert resumed.familiar_features == unbroken.familiar_features


def test_a_model_without_a_summary_answers_without_the_fields(cli, colours, colour_run, tmp_path):
    stored = load_model(colour_run.weights, "")
    fields = {
        key: value
        for key, value in stored.metadata.pipeline.items()
        if key not in ("familiar_features", "training_profile")
    }
    replace(stored, metadata=replace(stored.metadata, pipeline=fields)).save(tmp_path / "earlier.pth")
    assert not {"unfamiliar", "novelty"} & otx.load(tmp_path / "earlier.pth").predict(BLACK).keys()
    cli("drift", "--load-weights", "earlier.pth", "-i", colours / "val").assert_refused("no summary")


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        (lambda pixels: pixels, ""),
        (lambda pixels: pixels // 3, "darker"),
        (lambda pixels: cv2.GaussianBlur(pixels, (0, 0), 2), "blurrier"),
        (lambda pixels: pixels * 0, "100% unfamiliar"),
    ],
)
def test_drift_is_quiet_on_validation_images_until_they_change(cli, colours, colour_export, tmp_path, change, finding):
    for number, file in enumerate(sorted((colours / "val").rglob("*.png"))):
        write_picture(tmp_path / "new" / f"{number}.png", change(cv2.imread(str(file))[..., ::-1]))
    outcome = cli("drift", "--load-weights", colour_export.output, "-i", "new", "-o", "out")
    summary = json.loads((tmp_path / "out/drift.json").read_text())
    assert (outcome.status, summary["drifted"], summary["images"]) == (0, bool(finding), 9)
    assert (finding or "No drift") in outcome.out
    assert sum(shares["input"] for shares in summary["labels"].values()) == pytest.approx(1)
    assert (tmp_path / "out/report.html").read_text().count("<img") == len(summary["strangest"]) == 9


@pytest.mark.parametrize("seed", range(20))
def test_chance_is_no_drift_even_in_a_set_of_dark_and_bright_images(seed):
    random = np.random.default_rng(seed)
    training, values = (
        random.choice([8, 180], count) * random.lognormal(0, 0.3, count) for count in (60, 1 + 5 * seed)
    )
    assert not compare_values(training, values)["drifted"]


def test_images_stay_familiar_when_int8_brings_a_blank_frame_near_them():
    vectors = np.random.default_rng(0).normal(size=(60, 64))
    far, near = (np.full((1, 64), value) for value in (50.0, 3.0))
    shifted = FamiliarFeatures.fit(vectors[:30], vectors[30:], far).shift(vectors[:8], vectors[:8], near)
    assert max(map(shifted.score, vectors)) < 0.5 < shifted.score(near[0])
