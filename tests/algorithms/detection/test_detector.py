from dataclasses import replace

import numpy as np
import pytest
import torch

from otx.algorithms.detection.model import Detector, RotatedDetector
from otx.algorithms.detection.segmenter import Segmenter
from otx.training.learner import Blueprint
from otx.training.loaders import collate
from otx.training.validation import torch_graphs
from tests.algorithms.detection.scenes import LABELS, TINY, planned, scene

CPU = torch.device("cpu")
LEARNERS = {"detection-resnet18": Detector, "rotated-resnet18": RotatedDetector, "instance-resnet18": Segmenter}
ITEM = scene(64, 96, [(24, 24, 30, 16, 0.5), (70, 40, 24, 24, 0), (5.5, 58.5, 1, 1, 0)])


TRANSFORMER = {"model.backbone": "vit_tiny_patch16_224"}


def built(template, values=None, names=LABELS, architecture=None):
    fixed = {"learning_parameters.input_size": "64x96", "model.trainable_fraction": 1}
    settings, pipeline = planned(template, [ITEM], TINY | fixed | (values or {}), names)
    return LEARNERS[template](Blueprint(settings, pipeline, False, architecture or {}))


def losses_on(learner, items):
    stream = learner.streams(items)["labeled"]
    return learner({"labeled": collate([stream.example(index, None) for index in range(stream.size)], CPU)})


@pytest.mark.parametrize("template", LEARNERS)
@pytest.mark.parametrize("items", [[scene(64, 96, [])] * 2, [scene(64, 96, []), ITEM]], ids=["empty", "mixed"])
@pytest.mark.parametrize("half", [False, True])
def test_every_weight_gets_a_gradient_with_or_without_objects(template, items, half):
    learner = built(template)
    with torch.autocast("cpu", torch.bfloat16, enabled=half):
        losses = losses_on(learner, items)
    sum(losses.values()).backward()
    assert [name for name, weight in learner.named_parameters() if weight.grad is None] == []
    assert all(weight.grad.isfinite().all() for weight in learner.parameters())


@pytest.mark.parametrize(
    "values",
    [
        {"model.backbone": "test_vit"},
        {"model.backbone": "test_convnext", "learning_parameters.input_size": "70x110", "model.adaptive_depth": False},
        {"model.backbone": "test_efficientnet", "learning_parameters.input_size": "200x300"},
    ],
    ids=lambda values: values["model.backbone"],
)
def test_other_backbones_and_odd_sizes_train_and_predict(values):
    learner = built("instance-resnet18", values)
    assert sum(losses_on(learner, [ITEM, ITEM]).values()).isfinite()
    (found,) = learner.pipeline.predict([ITEM], torch_graphs(learner, CPU, with_features=True))
    assert len(found.saliency) == len(LABELS) and found.feature_vector.shape == (learner.backbone.channels[-1],)


@pytest.mark.parametrize("template", LEARNERS)
def test_a_plain_transformer_gets_a_fine_branch_that_learns_with_the_head(template):
    learner = built(template, TRANSFORMER | {"learning_parameters.input_size": "80x112"})
    sum(losses_on(learner, [ITEM, ITEM]).values()).backward()
    assert all(weight.grad.any() for weight in learner.neck.parameters() if weight.ndim > 1)
    assert not set(learner.neck.parameters()) & set(learner.backbone_parameters())
    maps = learner.features({"image": torch.zeros(1, 3, 80, 112)})
    assert [tuple(level.shape[2:]) for level in maps] == learner.grid.shapes
    built(
        template, TRANSFORMER | {"learning_parameters.input_size": "80x112"}, architecture=learner.architecture
    ).load_state_dict(learner.state_dict())


def test_a_transformer_that_was_stored_without_a_fine_branch_is_rebuilt_without_one():
    learner = built("detection-resnet18", TRANSFORMER, architecture={"strides": [8, 16]})
    assert {name.partition(".")[0] for name in learner.state_dict()} == {"backbone", "head"}
    assert learner.architecture == {"strides": [8, 16]}


def test_the_fine_branch_stays_as_it_is_while_old_classes_are_replayed():
    learner = built("detection-resnet18", TRANSFORMER)
    learner.prepare_replay([0])
    before = {name: value.clone() for name, value in learner.neck.state_dict().items()}
    sum(losses_on(learner.train(), [ITEM, ITEM]).values()).backward()
    torch.testing.assert_close(dict(learner.neck.state_dict()), before)
    assert all(weight.grad is None for weight in learner.neck.parameters())


def test_a_label_that_was_not_checked_for_is_not_learned_as_background():
    learner = built("detection-resnet18")
    losses_on(learner, [replace(scene(64, 96, []), ignored_labels=(1,))] * 2)["score"].backward()
    assert (learner.head.classifier.bias.grad != 0).tolist() == [True, False]


def test_adopting_keeps_class_rows_by_name():
    old, new = built("detection-resnet18"), built("detection-resnet18", names=["blue", *LABELS[::-1]])
    fresh = new.head.classifier.weight[0].clone()
    new.adopt(old.state_dict(), LABELS)
    assert torch.equal(new.head.classifier.weight, torch.stack([fresh, *old.head.classifier.weight.flip(0)]))
    assert torch.equal(new.head.regressor.weight, old.head.regressor.weight)


@pytest.mark.parametrize("angle", np.linspace(-np.pi / 2, np.pi / 2, 9))
@pytest.mark.parametrize("ratio", [1, 6])
def test_the_rotated_code_holds_squares_and_long_boxes_at_every_angle(angle, ratio):
    geometry, wanted = RotatedDetector.geometry, torch.tensor([0, 0, 4 * ratio**0.5, 4 / ratio**0.5, angle]).float()
    turns = np.log(ratio) * np.exp(2j * angle), np.exp(4j * angle)
    code = torch.tensor([0, 0, 0, *(part for turn in turns for part in (turn.real, turn.imag))]).float()
    shape = geometry.shapes(code, torch.zeros(2), torch.ones(1))
    assert geometry.loss(code, shape, wanted) < 0.01
    assert torch.sin(2 * (shape[4] - angle)).abs() < 1e-4
