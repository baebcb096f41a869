"""A folder through Python or the entity API, in whichever release is imported: python|entities EXPORT FOLDER"""

import sys
from pathlib import Path

import otx

way, export, folder = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
model = otx.load(export)
if way == "python":
    for file in sorted(folder.iterdir()):
        model.predict(file)
else:
    from otx.algorithms.exported_task import ExportedModelTask
    from otx.api.configuration.helper import create
    from otx.api.entities.annotation import NullAnnotationSceneEntity
    from otx.api.entities.dataset_item import DatasetItemEntity
    from otx.api.entities.datasets import DatasetEntity
    from otx.api.entities.image import Image
    from otx.api.entities.model import ModelEntity
    from otx.api.entities.task_environment import TaskEnvironment
    from otx.api.usecases.adapters.model_adapter import ModelAdapter

    template = model.spec.template
    environment = TaskEnvironment(template, None, create(template.hyper_parameters.data), model.spec.schema)
    adapters = {file.name: ModelAdapter(file.read_bytes()) for file in export.glob("openvino.*")}
    environment.model = ModelEntity(None, environment.get_model_configuration(), model_adapters=adapters)
    items = [DatasetItemEntity(Image(file_path=file), NullAnnotationSceneEntity()) for file in sorted(folder.iterdir())]
    ExportedModelTask(environment).infer(DatasetEntity(items))
