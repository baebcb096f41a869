"""Opening a template's task, and reading its answer from the entities."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from otx.algorithms.task import OTXTask
from otx.api.configuration.helper import create
from otx.api.entities.annotation import Annotation, AnnotationSceneEntity, AnnotationSceneKind
from otx.api.entities.dataset_item import DatasetItemEntity
from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.image import Image
from otx.api.entities.inference_parameters import InferenceParameters
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.entities.model import ModelConfiguration, ModelEntity
from otx.api.entities.model_template import ModelTemplate
from otx.api.entities.task_environment import TaskEnvironment
from otx.api.entities.task_type import TaskType
from otx.api.parameters import hyper_parameters, with_values
from otx.api.serialization.label_mapper import LabelSchemaMapper
from otx.api.utils.image_files import read_image
from otx.api.utils.importing import get_impl_class
from otx.data.documents import Record, read_json
from otx.data.entities.from_entities import read_prediction, source_of
from otx.data.writers.labelling_tools import drop_rivals
from otx.runtime.geometry import masks
from otx.runtime.items import Item
from otx.runtime.records import prediction_record

MODEL_FILES = WEIGHTS_FILE, SCHEMA_FILE = "weights.pth", "label_schema.json"


def open_task(
    template: ModelTemplate, schema: LabelSchemaEntity, model: ModelEntity | None, params: Mapping[str, object]
) -> OTXTask:
    settings = with_values(template.default_settings(), params, "params")
    parameters = hyper_parameters(template.hyper_parameters.data, settings, params)
    return get_impl_class(template.entrypoints.base)(TaskEnvironment(template, model, parameters, schema))


def read_model(folder: Path, template: ModelTemplate) -> ModelEntity:
    schema = LabelSchemaMapper.backward(read_json(folder / SCHEMA_FILE))
    model = ModelEntity(None, ModelConfiguration(create(template.hyper_parameters.data), schema))
    model.set_data(WEIGHTS_FILE, (folder / WEIGHTS_FILE).read_bytes())
    return model


def infer(task: OTXTask, image: bytes, prompts: Sequence[Annotation] = ()) -> Record:
    """An item of predictions.json. Each class of a semantic mask is an object, with its best region's score."""
    scene = AnnotationSceneEntity(list(prompts), AnnotationSceneKind.ANNOTATION)
    dataset = DatasetEntity([DatasetItemEntity(Image(read_image(image)), scene)])
    (entity,) = task.infer(dataset, InferenceParameters(is_evaluation=True))
    labels, is_semantic = task.task_environment.get_labels(), task.template.task_type is TaskType.SEGMENTATION
    found = read_prediction(entity, labels, TaskType.INSTANCE_SEGMENTATION if is_semantic else task.template.task_type)
    item = Item(source_of(entity.media)[0], "", entity.width, entity.height)
    record = prediction_record(item, found, [label.name for label in labels])
    if not is_semantic:
        return record | {"annotations": drop_rivals(record)}
    classes = ([each for each in record["annotations"] if each["label"] == label.name] for label in labels)
    joined = [own[0] | {"segmentation": masks.union([each["segmentation"] for each in own])} for own in classes if own]
    return record | {"annotations": joined}
