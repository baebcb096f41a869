"""What PatchCore catches beside strange patches, what it learns from known defects, and its tiles."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import otx
from otx.algorithms.anomaly import patchcore
from otx.algorithms.anomaly.cues import View
from otx.algorithms.anomaly.fitting import discriminate_defects
from otx.algorithms.anomaly.model import FrozenBackbone
from otx.algorithms.anomaly.pipeline import choose_tiles
from otx.api.entities.task_type import TaskType
from otx.data.loading import load_training_data
from otx.runtime.items import Item
from otx.runtime.media.images import write_picture
from otx.training.checkpoints import StoredModel, load_model
from tests.support import in_model_api, tiny_backbone

PARAMS = {name: value for name, value in tiny_backbone().items() if name.startswith("model.")}
PLACES = [(12, 12), (12, 76), (76, 12), (76, 76)]


def draw_board(random, places=PLACES, heat=1.0):
    pixels = random.normal(60, 3, (128, 128, 3))
    for number, (y, x) in enumerate(places + random.integers(-1, 2, (len(places), 2))):
        pixels[y : y + 30, x : x + 30] += 60 * (heat if number == 0 else 1)
    return pixels


def draw_speckles(random, dent=0):
    """Coloured specks are normal, and stranger to a network than a faint grey dent."""
    pixels, mask = random.normal(120, 2, (64, 64, 3)), np.zeros((64, 64), np.uint8)
    y, x = random.integers(0, 58, 2)
    pixels[y : y + 6, x : x + 6] += random.uniform(-70, 70, 3)
    y, x = random.integers(8, 44, 2)
    mask[y : y + 12, x : x + 12] = 255
    return (pixels - dent * (mask[..., None] > 0)).astype(np.uint8), mask


def write_speckles(root, dent):
    random = np.random.default_rng(0)
    for folder, count in {"train/good": 20, "val/good": 12, "val/dent": 12, "test/good": 20, "test/dent": 20}.items():
        for number in range(count):
            pixels, mask = draw_speckles(random, dent * ("dent" in folder))
            write_picture(root / folder / (name := f"{folder[:3]}{number}.png"), pixels)
            if "dent" in folder:
                write_picture(root / "ground_truth/dent" / name.replace(".", "_mask."), mask)
    return root


def train(data, output, **params):
    return otx.train(task="anomaly_classification", train_data_roots=data, output=output, params=PARAMS | params)


@pytest.mark.parametrize(("dtype", "unit"), [(np.uint8, 1), (np.uint16, 25)])
def test_wrong_and_hot_parts_are_caught_and_another_exposure_passes(dtype, unit, tmp_path):
    random = np.random.default_rng(0)
    for number in range(30):
        write_picture(tmp_path / f"good/{number}.png", (unit * draw_board(random)).astype(dtype))
    model = otx.load(train(tmp_path / "good", tmp_path / "run", **{"model.input_scale": 128}))

    def score(pixels):
        return model.predict((unit * pixels).astype(dtype))["anomaly_score"]

    for gain in (0.8, 1, 1.2):
        assert score(gain * draw_board(random)) < 0.5
        assert score(gain * draw_board(random, heat=1.6)) > 0.5
        for places in (PLACES[:3], [*PLACES, (44, 44)], [*PLACES[:3], (44, 76)]):
            assert score(gain * draw_board(random, places)) > 0.5


def test_known_defects_are_learned_and_scored_as_if_they_were_not(tmp_path):
    data = write_speckles(tmp_path / "data", 20)
    run, plain = train(data, tmp_path / "run"), train(data / "train/good", tmp_path / "plain")
    after, before = (otx.eval(load_weights=each, test_data_roots=data, output=each.output) for each in (run, plain))
    assert after["image_AUROC"] > max(0.9, before["image_AUROC"])

    model, val = otx.load(run), load_training_data(data, task=TaskType.ANOMALY_CLASSIFICATION).subsets["val"]
    assert len(model.pipeline.cross_validated) == 12 and min(model.pipeline.cross_validated.values()) < 0.999
    assert model.score(val) == pytest.approx(run.metrics["validation"])
    evaluator, naive = model.pipeline.evaluator(), replace(model.pipeline, cross_validated={}).evaluator()
    gains = [
        naive.condense(item, found).tallies["distance"] - evaluator.condense(item, found).tallies["distance"]
        for item, found in model.candidates(val)
    ]
    assert min(gains) == 0 < max(gains)

    unknown = draw_speckles(np.random.default_rng(1))[0]
    unknown[20:44:2, 20:44] = 255
    assert model.predict(unknown)["anomaly_score"] > 0.5

    dent = min(data.glob("test/dent/*"), key=lambda file: -model.predict(file)["anomaly_score"])
    write_picture(tmp_path / "feedback/good/0.png", model.pipeline.input_reader().item_of(dent).source.read())
    second = otx.train(load_weights=run, train_data_roots=tmp_path / "feedback", output=tmp_path / "second")
    assert otx.load(second).predict(dent)["anomaly_score"] < 0.5 < model.predict(dent)["anomaly_score"]


def test_defects_without_masks_are_found_by_their_likeness_to_each_other():
    random = torch.Generator().manual_seed(0)
    points, distances = torch.randn(12, 8, 8, 16, generator=random), torch.rand(12, 1, 8, 8, generator=random)
    points[:, 0, :4, 3] += 6
    distances[::3, 0, 0, :4] += 1  # in the other images, the distances point anywhere
    assert (discriminate_defects(View(points, distances, None), torch.zeros(12, 64), torch.eye(16))[:, 3] > 0.9).all()


def test_defects_that_cannot_be_seen_are_not_reported_as_found(tmp_path):
    run = train(write_speckles(tmp_path / "data", 0), tmp_path / "run")
    assert run.metrics["validation"]["image_AUROC"] < 0.8


def test_large_images_are_tiled_in_every_runtime(tmp_path):
    random = np.random.default_rng(0)
    for number in range(8):
        write_picture(tmp_path / f"good/{number}.jpg", random.integers(118, 122, (900, 1200, 3), np.uint8))
    run = train(tmp_path / "good", tmp_path / "run")
    assert list(otx.load(run).pipeline.tiles) == [3, 5]
    scratched = random.integers(118, 122, (900, 1200, 3), np.uint8)
    scratched[700:712, 300:312] = 0
    export = otx.export(load_weights=run, output=tmp_path / "export")
    ours, exported = (otx.load(each).predict(scratched) for each in (run, export))
    assert exported["anomaly_score"] == pytest.approx(ours["anomaly_score"], rel=0.01) and ours["anomaly_score"] > 0.5
    top = np.argwhere(exported.anomaly_map >= exported.anomaly_map.max() * 0.999).mean(axis=0)
    assert top == pytest.approx((706, 306), abs=75)  # a cell of the coarser map; a tile has four across
    assert in_model_api(export.weights)(scratched).pred_label == "Anomalous"


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(50, 9000), st.integers(50, 9000), st.integers(1, 64))
def test_smaller_defects_get_more_tiles_up_to_the_limit(height, width, most):
    def count(defect_side):
        mask = np.pad(np.ones((defect_side, defect_side)), (0, 500 - defect_side))
        return np.prod(choose_tiles((height, width), [Item(None, "", 1, 1, index_map=lambda: mask)] * 3, 224, most))

    assert 1 == count(100) <= count(1) <= (most if height * width > 1e6 else 1)
    assert choose_tiles((2048, 2448), [], 224, 16) == (2, 3)


def test_the_fast_effort_learns_an_even_sample_at_a_smaller_size(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(patchcore, "_FAST_IMAGES", 5)
    caplog.set_level("INFO", "otx")
    data = write_speckles(tmp_path / "data", 0) / "train/good"
    run = train(data, tmp_path / "run", **{"learning_parameters.effort": "Fast", "model.input_scale": 128})
    assert list(otx.load(run).pipeline.input_size) == [96, 96] and "learns 5 of the 15 good images" in caplog.text


def test_each_image_passes_through_the_backbone_once(tmp_path, monkeypatch):
    seen, extract = defaultdict(list), FrozenBackbone._extract

    def count(backbone, images):
        seen[backbone] += [image for image in images if 60 < image.mean() < 200 and image.std() < 50]  # no blank frame
        return extract(backbone, images)

    monkeypatch.setattr(FrozenBackbone, "_extract", count)
    train(write_speckles(tmp_path / "data", 20), tmp_path / "run")
    assert max(map(len, seen.values())) == 20 + 12 + 12  # the report's pictures come from another backbone


def test_effort_sets_the_input_size_and_a_model_without_cues_scores_by_the_nearest_patch(tmp_path):
    data = write_speckles(tmp_path / "data", 0) / "train/good"
    run = train(data, tmp_path / "run", **{"learning_parameters.effort": "Thorough"})
    assert list(otx.load(run).pipeline.input_size) == [96, 96]
    stored, newer = load_model(run.weights, "run"), ("tiles", "exposure", "learned_region", "threshold_range")
    pipeline = {name: value for name, value in stored.metadata.pipeline.items() if name not in newer}
    weights = {name: value for name, value in stored.weights.items() if not name.startswith("cues.")}
    StoredModel(replace(stored.metadata, pipeline=pipeline), weights).save(tmp_path / "old.pth")
    model, pixels = otx.load(tmp_path / "old.pth"), np.random.default_rng(0).integers(0, 90, (96, 96, 3), np.uint8)
    backbone, image = model.learner.extractor, torch.from_numpy(pixels).permute(2, 0, 1)[None].float()
    distance = model.learner.smooth_map()(model.learner.scorer(backbone.maps_and_tokens(image)[0])).max().item()
    assert 2 * model.pipeline.image_threshold * model.predict(pixels)["anomaly_score"] == pytest.approx(distance, 1e-4)
