"""What a program written for OTX 1.6 does before it trains, with images that exist only in memory."""

import numpy as np

from otx.api.configuration.helper import create
from otx.api.entities.annotation import Annotation, AnnotationSceneEntity, AnnotationSceneKind
from otx.api.entities.dataset_item import DatasetItemEntity
from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.id import ID
from otx.api.entities.image import Image
from otx.api.entities.label import Domain, LabelEntity
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.entities.model import ModelEntity
from otx.api.entities.scored_label import ScoredLabel
from otx.api.entities.shapes.rectangle import Rectangle
from otx.api.entities.subset import Subset
from otx.api.entities.task_environment import TaskEnvironment
from otx.api.templates import find_template
from otx.api.utils.importing import get_impl_class
from tests.support import quick

CHANNELS = {"red": 0, "green": 1, "blue": 2}


def coloured_dataset(labels):
    random, items = np.random.default_rng(0), []
    for subset, count in {Subset.TRAINING: 6, Subset.VALIDATION: 2, Subset.TESTING: 2}.items():
        for label in labels * count:
            pixels = random.integers(0, 90, (40, 56, 3), np.uint8)
            pixels[..., CHANNELS[label.name]] += 140
            whole = Annotation(Rectangle.generate_full_box(), [ScoredLabel(label)])
            scene = AnnotationSceneEntity([whole], AnnotationSceneKind.ANNOTATION)
            items.append(DatasetItemEntity(Image(data=lambda pixels=pixels: pixels), scene, subset=subset))
    return DatasetEntity(items)


def new_environment(names=tuple(CHANNELS), model=None, **learning):
    template = find_template("ConvNeXt-Atto")
    hyper_parameters = create(template.hyper_parameters.data)
    for name, value in quick(**learning).items():
        group, leaf = name.split(".")
        setattr(getattr(hyper_parameters, group), leaf, value)
    labels = [LabelEntity(name, Domain.CLASSIFICATION, id=ID(number)) for number, name in enumerate(names)]
    return TaskEnvironment(template, model, hyper_parameters, LabelSchemaEntity.from_labels(labels))


def new_task(names=tuple(CHANNELS), model=None, processes=None, output_path=None, **learning):
    """A task, a dataset and an empty model."""
    environment = new_environment(names, model, **learning)
    task_class = get_impl_class(environment.model_template.entrypoints.base)
    task = task_class(task_environment=environment, output_path=output_path, processes=processes)
    dataset = coloured_dataset(environment.get_labels())
    return task, dataset, ModelEntity(dataset, environment.get_model_configuration())
