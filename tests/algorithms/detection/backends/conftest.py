import json

import numpy as np
import pytest
import torch

from otx.algorithms.detection.pipeline import DetectionPipeline
from otx.algorithms.torch_model import TorchModel, build_learner
from otx.api.entities.label import Domain, LabelEntity
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.parameters import values_of, with_values
from otx.api.serialization.label_mapper import LabelSchemaMapper
from otx.api.templates import installed_template
from otx.runtime.items import Annotations, Item
from otx.runtime.media.images import ArraySource
from otx.runtime.model_metadata import ModelMetadata, pipeline_fields
from otx.training.loaders import collate

CPU = torch.device("cpu")


@pytest.fixture(scope="session")
def new_model():
    """A model as training starts it. Keywords are the parameters of the group `model`."""

    def make(template_id, labels=("cat", "dog"), size=(64, 96), overrides=None, object_sides=(32, 256), **model):
        values = {"model": {"pretrained": False, "config_overrides": json.dumps(overrides or {})} | model}
        settings = with_values(installed_template(template_id).default_settings(), values, "the test")
        entities = [LabelEntity(name, Domain.DETECTION, id=row) for row, name in enumerate(labels)]
        metadata = ModelMetadata(
            template_id=template_id,
            parameters=values_of(settings),
            label_schema=LabelSchemaMapper.forward(LabelSchemaEntity.from_labels(entities)),
            pipeline=pipeline_fields(DetectionPipeline(labels=labels, input_size=size, object_sides=object_sides)),
        )
        learner = build_learner(metadata.open("the test"), pretrained=True)
        metadata = ModelMetadata.from_json(
            json.dumps(json.loads(metadata.to_json()) | {"architecture": learner.architecture}), ""
        )
        return TorchModel(metadata.open("the test"), learner, CPU)

    return make


@pytest.fixture(scope="session")
def scene():
    """A red square (label 0) and a blue one (label 1), or the first `objects` of them."""

    def make(seed, objects=2, **fields):
        random = np.random.default_rng(seed)
        pixels = random.integers(90, 140, (64, 96, 3), np.uint8)
        corners = random.integers(0, (20, 36), (2, 2)) + np.array([[0, 0], [48, 0]])
        boxes = np.hstack([corners, corners + 28])[:objects]
        for (x1, y1, x2, y2), colour in zip(boxes, [(250, 0, 0), (0, 0, 250)], strict=False):
            pixels[y1:y2, x1:x2] = colour
        truth = Annotations(np.arange(objects), boxes=boxes.astype(np.float32))
        return Item(ArraySource(pixels), f"scene {seed}", 96, 64, truth, **fields)

    return make


@pytest.fixture(scope="session")
def loss_of():
    def compute(learner, items):
        stream = learner.streams(items)["labeled"]
        batch = collate([stream.example(index, None) for index in range(stream.size)], CPU)
        return sum(learner.train()({"labeled": batch}).values())

    return compute
