"""A ModelEntity for the files of a model on disk."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from otx.algorithms.parameters import TaskParameters
from otx.api.entities.model import ModelConfiguration, ModelEntity
from otx.api.entities.model_template import ModelTemplate
from otx.api.entities.task_environment import TaskEnvironment
from otx.api.parameters import from_configurable
from otx.api.usecases.adapters.model_adapter import IDataSource, ModelAdapter
from otx.data.labelled import LabelledData
from otx.data.splitting.migration import seen_in_test_data
from otx.runtime.model import Model
from otx.runtime.seen_images import SeenImages

WEIGHTS_KEY = "weights.pth"


class FileData(IDataSource):
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    @property
    def data(self) -> bytes:
        return self.path.read_bytes()


class FileModel(ModelEntity):
    """A model on disk. `loaded` is the model that was opened to find its template, so that no task reads it again."""

    def __init__(
        self,
        path: Path,
        is_export: bool,
        files: Mapping[str, Path],
        configuration: ModelConfiguration,
        template: ModelTemplate,
        seen: SeenImages,
        loaded: Model | None,
    ) -> None:
        adapters = {key: ModelAdapter(FileData(file)) for key, file in files.items()}
        super().__init__(None, configuration, model_adapters=adapters)
        self.path, self.is_export, self.template, self.seen, self.loaded = path, is_export, template, seen, loaded
        self.source: object = path  # what messages call it

    @property
    def settings(self) -> TaskParameters:
        return from_configurable(self.template.default_settings(), self.configuration.configurable_parameters)

    def environment(self) -> TaskEnvironment:
        own = self.configuration
        return TaskEnvironment(self.template, self, own.configurable_parameters, own.label_schema)

    def seen_among(self, data: LabelledData, subset: str) -> SeenImages | None:
        """Its images, with their copies in data that may be new to it. None if that cannot be told."""
        return seen_in_test_data(self.loaded, data, subset) if self.loaded and not data.has_errors else self.seen

    def __getstate__(self) -> object:
        state: Any = super().__getstate__()
        attributes, slots = state
        return attributes | {"loaded": None}, slots


def stored_keys(model: ModelEntity | None) -> list[str]:
    """Without the flags and empty placeholders that callers of OTX 1.6 put there."""
    adapters = model.model_adapters.items() if model else ()
    return [key for key, each in adapters if isinstance(each, ModelAdapter) and (each.from_file_storage or each.data)]


def stored_files(model: ModelEntity | None) -> dict[str, bytes]:
    return {key: model.get_data(key) for key in stored_keys(model)} if model else {}
