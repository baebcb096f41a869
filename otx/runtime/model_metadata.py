"""The description that every model file carries, so that it can be loaded alone."""

import binascii
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Generic, Self

from otx.api import __version__
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.entities.model_template import ModelTemplate
from otx.api.errors import InputError, check_version
from otx.api.parameters import check_values, values_of, with_switches_for, with_values
from otx.api.serialization.label_mapper import LabelSchemaMapper
from otx.api.templates import installed_template
from otx.api.utils.importing import get_impl_class
from otx.runtime.pipeline import Pipeline, Settings
from otx.runtime.seen_images import SeenImages

FORMAT_VERSION = 3


@dataclass(frozen=True, kw_only=True)
class ModelMetadata:
    """Plain data only. Classes come from the installed template with this id, never from the file."""

    format_version: int = FORMAT_VERSION
    otx_version: str = __version__
    template_id: str
    parameters: dict[str, Any]
    label_schema: dict[str, Any]
    pipeline: dict[str, Any]
    architecture: dict[str, Any] = field(default_factory=dict)
    seed: int = 0
    images: dict[str, str] | None = None  # see `seen_images`; a model of version 1 has only the seed of its split
    validation: dict[str, float] = field(default_factory=dict)
    calibrated_for: str = ""  # the goal, if `otx calibrate` chose the thresholds
    graphs: list[str] = field(default_factory=list)  # this and the fields below describe an export
    precision: str = "FP32"
    recipe: str = ""  # what `optimize` quantized
    has_features: bool = False
    end_to_end: bool = False  # whether the graph holds the pre- and post-processing, thresholds included

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str, source: object) -> Self:
        try:
            stored = json.loads(text)
            check_version(stored.get("format_version"), FORMAT_VERSION, source)
            metadata = cls(**stored | {"format_version": FORMAT_VERSION})
            SeenImages.from_json(metadata.images or {})
            return metadata
        except (json.JSONDecodeError, binascii.Error, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{source}: its description of the model is damaged. Use an intact copy.") from error

    @property
    def is_optimized(self) -> bool:
        return self.precision == "INT8" or bool(self.recipe)  # version 1 names no recipe

    @property
    def seen_images(self) -> SeenImages | None:
        return None if self.images is None else SeenImages.from_json(self.images)

    def with_pipeline(self, pipeline: Pipeline) -> Self:
        return replace(self, pipeline=pipeline_fields(pipeline))

    def open(self, source: object, template: ModelTemplate | None = None) -> "ModelSpec":
        """Build the objects that it describes. `template` serves a model whose template is not installed."""
        try:
            if template is None or template.model_template_id != self.template_id:
                template = installed_template(self.template_id)
            settings = with_values(template.default_settings(), self.parameters, "its parameters", quiet=True)
            pipeline = pipeline_class(template)(**self.pipeline)
            return ModelSpec(self, template, settings, LabelSchemaMapper.backward(self.label_schema), pipeline)
        except InputError as error:
            raise InputError(f"{source}: {error}") from error
        except (TypeError, KeyError, ValueError, AttributeError) as error:
            raise InputError(f"{source}: its description of the model is damaged. Use an intact copy.") from error


@dataclass(frozen=True)
class ModelSpec(Generic[Settings]):
    metadata: ModelMetadata
    template: ModelTemplate
    settings: Settings
    schema: LabelSchemaEntity
    pipeline: Pipeline

    def with_parameters(self, values: Mapping[str, object], source: str) -> Self:
        """Apply the values that can change after training, such as thresholds."""
        if not values:
            return self
        stated = check_values(self.settings, values, source)
        settings = with_switches_for(with_values(self.settings, stated, source), stated)
        if settings == self.settings:
            return self
        pipeline = self.pipeline.with_stated_window(settings).configured(settings)
        metadata = replace(self.metadata.with_pipeline(pipeline), parameters=values_of(settings))
        return replace(self, metadata=metadata, settings=settings, pipeline=pipeline)


def pipeline_class(template: ModelTemplate) -> type[Pipeline]:
    if not template.entrypoints.pipeline:
        raise InputError(f"{template.model_template_path}: names no `entrypoints.pipeline`. Add the family's class.")
    return get_impl_class(template.entrypoints.pipeline)


def pipeline_fields(pipeline: Pipeline) -> dict[str, Any]:
    return json.loads(json.dumps({entry.name: getattr(pipeline, entry.name) for entry in fields(pipeline)}))
