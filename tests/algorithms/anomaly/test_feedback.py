"""Extending a trained model with good images and with defects."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import otx
from otx.api.configuration.helper import create
from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.model import ModelEntity
from otx.api.entities.subset import Subset
from otx.api.entities.task_environment import TaskEnvironment
from otx.api.errors import InputError
from otx.api.templates import find_template
from otx.api.usecases.adapters.model_adapter import ModelAdapter
from otx.api.utils.image_files import read_image
from otx.api.utils.importing import get_impl_class
from otx.data import load_dataset
from otx.runtime.media.images import write_picture
from otx.training.checkpoints import StoredModel, load_model
from tests.support import tiny_backbone

RATE = "postprocessing.false_alarm_rate"
PARAMS = {name: value for name, value in tiny_backbone().items() if name.startswith("model.")}


@pytest.fixture(scope="module")
def stripes(tmp_path_factory):
    """They always lie alike, so that a few images and a random backbone are enough to know them."""
    root, random = tmp_path_factory.mktemp("stripes"), np.random.default_rng(0)
    for folder, count in {"train/good": 24, "val/good": 8, "test/good": 3, "test/blot": 2}.items():
        for number in range(count):
            pixels = (120 + 50 * np.sin(np.arange(80) / 2)[:, None] + random.normal(0, 5, (64, 80, 3))).astype(np.uint8)
            if "blot" in folder:
                pixels[30:54, 10 + 30 * number : 34 + 30 * number] = (255, 0, 0)
            write_picture(root / folder / f"{folder.partition('/')[0]}_{number}.png", pixels)
    return root


@pytest.fixture(scope="module", params=["dinov2-small", "padim"])
def first(request, stripes, tmp_path_factory):
    """Its threshold comes from good images alone."""
    template, output = f"anomaly-segmentation-{request.param}", tmp_path_factory.mktemp("first")
    return otx.train(template, train_data_roots=stripes / "train", output=output, params=PARAMS | {RATE: 0.002})


@pytest.fixture(scope="module")
def mistakes(first, stripes, tmp_path_factory):
    """A harmless stamp that raises an alarm, and a faint dent that does not."""
    root, model = tmp_path_factory.mktemp("mistakes"), otx.load(first)
    stamped, dented = (read_image(stripes / "test" / "good" / f"test_{number}.png").copy() for number in (0, 1))
    stamped[10:30, 10:30] = (0, 0, 255)
    mask = np.zeros(dented.shape[:2], np.uint8)
    mask[36:52, 50:66] = 255
    dents = (np.where(mask[..., None], dented * share, dented).astype(np.uint8) for share in np.arange(0.5, 1, 0.02))
    write_picture(root / "good" / "stamped.png", stamped)
    write_picture(root / "dent" / "dented.png", next(each for each in dents if not is_flagged(model, each)))
    write_picture(root / "ground_truth" / "dent" / "dented_mask.png", mask)
    assert is_flagged(model, stamped)
    return root


@pytest.fixture(scope="module")
def second(first, mistakes, tmp_path_factory):
    return otx.train(load_weights=first, train_data_roots=mistakes, output=tmp_path_factory.mktemp("second"))


def is_flagged(model, image):
    return model.predict(image)["anomaly_score"] > 0.5


def assert_corrected(model, mistakes, stripes):
    assert not is_flagged(model, mistakes / "good" / "stamped.png")
    assert is_flagged(model, mistakes / "dent" / "dented.png")
    assert not any(is_flagged(model, file) for file in stripes.glob("train/good/*.png"))
    assert all(is_flagged(model, file) for file in stripes.glob("test/blot/*.png"))


def test_mistakes_end_and_nothing_is_forgotten(first, second, mistakes, stripes):
    before, after = otx.load(first), otx.load(second)
    assert_corrected(after, mistakes, stripes)
    assert not any(is_flagged(after, file) > is_flagged(before, file) for file in stripes.glob("val/good/*.png"))
    assert after.pipeline.image_threshold == before.pipeline.image_threshold
    assert after.pipeline.false_alarm_rate == 0.002
    assert after.spec.metadata.seen_images.learned > before.spec.metadata.seen_images.learned


def test_a_later_round_and_its_exports_keep_the_corrections(first, second, mistakes, stripes, tmp_path):
    data = {"train_data_roots": stripes / "train", "val_data_roots": stripes / "val"}
    third = otx.train(load_weights=second, **data, output=tmp_path / "third")
    export = otx.export(load_weights=third, output=tmp_path / "export")
    assert_corrected(otx.load(export), mistakes, stripes)
    if "padim" in first.metrics["template"]:
        return
    data["train_data_roots"] = [stripes / "train", mistakes]
    int8 = otx.load(otx.optimize(load_weights=export, **data, output=tmp_path / "int8"))
    layers = [layer for layer in int8.networks["model"].get_ordered_ops() if layer.get_type_name() == "Constant"]
    size = otx.load(third).learner.scorer.memory.numel()
    assert [layer.get_element_type().bitwidth for layer in layers if layer.data.size == size] == [8]
    assert [len(layer.shape) for layer in layers if layer.data.size == size] == [4]  # as a convolution, for AVX2
    before, after = (
        model.predict(mistakes / "good" / "stamped.png")["anomaly_score"] * model.pipeline.image_threshold
        for model in (otx.load(first), int8)
    )
    assert after < before / 4, (before, after)


def test_validation_cannot_raise_the_threshold_over_a_known_defect(first, mistakes, stripes, tmp_path):
    params = {"postprocessing.result_based_confidence_threshold": True}
    harsh = np.random.default_rng(0).integers(0, 256, (3, 64, 80, 3), np.uint8)
    for number, pixels in enumerate(harsh):
        write_picture(tmp_path / "val" / "good" / f"{number}.png", pixels)
    data = {"train_data_roots": mistakes, "val_data_roots": tmp_path / "val"}
    model = otx.load(otx.train(load_weights=first, **data, output=tmp_path / "run", params=params))
    assert model.pipeline.image_threshold < max(model.pipeline.good_scores)
    assert is_flagged(model, mistakes / "dent" / "dented.png")


def test_feedback_that_is_in_the_validation_data_too_is_learned(first, mistakes, stripes, tmp_path):
    data = {"train_data_roots": mistakes, "val_data_roots": [mistakes, stripes / "val" / "good"]}
    run = otx.train(load_weights=first, **data, output=tmp_path)
    assert run.metrics["images"] == {"train": 2, "val": len(list(stripes.glob("val/good/*.png")))}
    assert not is_flagged(otx.load(run), mistakes / "good" / "stamped.png")


def test_the_first_dataset_again_keeps_its_held_out_images(first, mistakes, stripes, tmp_path):
    run = otx.train(load_weights=first, train_data_roots=[stripes / "train", mistakes], output=tmp_path)
    before, after = (otx.load(each).spec.metadata.seen_images for each in (first, run))
    assert (
        after.validated == before.validated and run.metrics["images"]["train"] == first.metrics["images"]["train"] + 2
    )


def test_a_host_feeds_back_through_entities(first, mistakes, stripes):
    template = find_template(first.metrics["template"])
    loaded, schema = load_dataset(stripes, None, mistakes, template.task_type)
    dataset = DatasetEntity(list(loaded.get_subset(Subset.TESTING)))
    for item in dataset:
        item.subset = Subset.TRAINING
    environment = TaskEnvironment(template, None, create(template.hyper_parameters.data), schema)
    adapters = {"weights.pth": ModelAdapter(Path(first.weights).read_bytes())}
    environment.model = ModelEntity(None, environment.get_model_configuration(), model_adapters=adapters)
    task = get_impl_class(template.entrypoints.base)(environment)
    task.train(dataset, ModelEntity(dataset, environment.get_model_configuration()))
    assert_corrected(task.loaded_model(), mistakes, stripes)


def test_weights_from_before_feedback_open_and_take_it(first, mistakes, stripes, tmp_path):
    stored = load_model(first.weights, "first")
    newer = ("known_defects.points", "known_defects.levels", "count", "centre", "shared_whitening", "accepted")
    weights = {name: value for name, value in stored.weights.items() if name.removeprefix("scorer.") not in newer}
    StoredModel(stored.metadata, weights).save(old := tmp_path / "old.pth")
    image = mistakes / "good" / "stamped.png"
    assert otx.load(old).predict(image)["anomaly_score"] == otx.load(first).predict(image)["anomaly_score"]
    run = otx.train(load_weights=old, train_data_roots=mistakes, output=tmp_path / "run")
    assert_corrected(otx.load(run), mistakes, stripes)


def test_a_lone_folder_of_defects_is_never_learned_as_good(first, mistakes, tmp_path):
    shutil.copytree(mistakes / "dent", tmp_path / "data" / "dent")
    options = {"load_weights": first, "train_data_roots": tmp_path / "data", "output": tmp_path / "run"}
    with pytest.raises(InputError, match="dent: it is not clear whether these images are good"):
        otx.train(**options)
    for root in (tmp_path / "data" / "dent", shutil.make_archive(str(tmp_path / "missed"), "zip", tmp_path / "data")):
        for command, role in ((otx.train, "train"), (otx.calibrate, "val"), (otx.eval, "test")):
            with pytest.raises(InputError, match="dent: it is not clear"):
                command(load_weights=first, output=tmp_path / "run", **{f"{role}_data_roots": root})
    named = shutil.copytree(mistakes / "dent", tmp_path / "defects")
    assert otx.eval(load_weights=first, test_data_roots=named, output=tmp_path / "scores")["defects_caught"] == 0
    (tmp_path / "data" / "good").mkdir()
    assert is_flagged(otx.load(otx.train(**options)), mistakes / "dent" / "dented.png")


@pytest.mark.parametrize("params", [{"model.input_scale": 96}, {"learning_parameters.input_size": "96x96"}])
def test_another_input_size_is_refused(first, mistakes, params, tmp_path):
    with pytest.raises(InputError, match=rf"{next(iter(params))} 64.*cannot be extended with 96"):
        otx.train(load_weights=first, train_data_roots=mistakes, output=tmp_path, params=params)


def test_another_backbone_is_refused(first, mistakes, tmp_path):
    with pytest.raises(InputError, match=r"model\.backbone .*cannot be extended with test_vit"):
        otx.train(load_weights=first, train_data_roots=mistakes, output=tmp_path, params={"model.backbone": "test_vit"})


def test_padim_in_two_rounds_has_the_gaussians_of_one(stripes, tmp_path):
    parts, val = [stripes / "train" / "good", stripes / "test" / "good"], {"val_data_roots": stripes / "val"}
    new = {"template": "anomaly-classification-padim", "params": PARAMS, **val}
    whole = otx.train(train_data_roots=parts, output=tmp_path / "whole", **new)
    half = otx.train(train_data_roots=parts[0], output=tmp_path / "half", **new)
    extended = otx.train(load_weights=half, train_data_roots=parts[1], output=tmp_path / "extended", **val)
    ours, wanted = (load_model(run.weights, "run").weights for run in (extended, whole))
    for name in ("scorer.count", "scorer.mean", "scorer.whitening"):
        torch.testing.assert_close(ours[name], wanted[name], rtol=1e-3, atol=1e-3)
