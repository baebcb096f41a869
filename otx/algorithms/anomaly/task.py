"""One task for each method. The template's pipeline decides whether it classifies, detects or segments."""

from dataclasses import replace

from otx.algorithms.anomaly.padim import Padim
from otx.algorithms.anomaly.patchcore import PatchCore
from otx.algorithms.anomaly.stfpm import Stfpm
from otx.algorithms.task import OTXTask
from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.entities.subset import Subset
from otx.api.errors import InputError
from otx.api.parameters import declared
from otx.data.labelled import LabelledData
from otx.data.splitting.splits import split_feedback
from otx.runtime.geometry.input_sizes import AUTOMATIC, choose_input_size
from otx.runtime.model import Model
from otx.runtime.seen_images import SeenImages
from otx.training.job import Job, TrainingData, TrainOptions
from otx.training.learner import Blueprint, Learner

_INPUT_SIZE, _MEMORY_SIZE = "learning_parameters.input_size", "model.memory_size"


class OnePassTask(OTXTask):
    """With a starting model, training is feedback: the model is extended."""

    def prepare_job(self, dataset: DatasetEntity, options: TrainOptions) -> Job:
        # Validation often cannot show what feedback gains, and must not undo it.
        return super().prepare_job(dataset, replace(options, start_competes=False))

    def _split(self, dataset: DatasetEntity, schema: LabelSchemaEntity, seed: int, model: Model | None) -> TrainingData:
        if model is not None:
            self._check_can_extend(model)
        if model is None or self._divided_items(dataset) is not None:
            return super()._split(dataset, schema, seed, model)
        train, val = (self._usable(dataset.get_subset(subset)) for subset in (Subset.TRAINING, Subset.VALIDATION))
        seen = model.spec.metadata.seen_images or SeenImages()
        data = LabelledData(self.template.task_type, "entities", schema, {"train": train, "val": val})
        subsets = split_feedback(data, seen).subsets
        return TrainingData(schema, subsets["train"], subsets["val"], seen=seen)

    def _check_can_extend(self, start: Model) -> None:
        """What a model has learned, and its thresholds, hold only for the architecture that it was made with."""
        old = {name: leaf.value for name, leaf in declared(start.spec.settings).items()}
        new = {name: leaf.value for name, leaf in declared(self.settings).items() if leaf.affects == "ARCHITECTURE"}
        old[_INPUT_SIZE] = new[_INPUT_SIZE] = "x".join(map(str, start.pipeline.input_size))
        if self.settings.learning_parameters.input_size not in AUTOMATIC:  # a transformer rounds a stated size
            size = choose_input_size(replace(self.settings, model=start.spec.settings.model), [])
            new[_INPUT_SIZE] = "x".join(map(str, size))
        for name in sorted((self.stated & new.keys() & old.keys()) - {_MEMORY_SIZE}):
            if new[name] != old[name]:
                raise InputError(
                    f"{self._source}: was made with {name} {old[name]}, and cannot be extended with {new[name]}. "
                    "Leave that parameter out, or train a new model without --load-weights."
                )


class PatchCoreTask(OnePassTask):
    @classmethod
    def build_learner(cls, blueprint: Blueprint) -> Learner:
        return PatchCore(blueprint)


class PadimTask(OnePassTask):
    @classmethod
    def build_learner(cls, blueprint: Blueprint) -> Learner:
        return Padim(blueprint)


class StfpmTask(OTXTask):
    @classmethod
    def build_learner(cls, blueprint: Blueprint) -> Learner:
        return Stfpm(blueprint)
