"""`otx train --max-latency`: the run's template and input size."""

from otx.algorithms.common.adapted_backbones import is_self_supervised
from otx.algorithms.latency import INPUT_SIZE, Candidate, choose_within
from otx.algorithms.training_options import TrainingData
from otx.api.entities.model_template import ModelTemplate
from otx.api.errors import InputError
from otx.api.templates import find_template
from otx.data.labelled import LabelledData
from otx.experiments.run.config import TrainConfig


def fit_latency(config: TrainConfig, template: ModelTemplate, data: LabelledData) -> tuple[ModelTemplate, TrainConfig]:
    """What the user has stated stays: a template, a backbone or an input size."""
    if not config.max_latency:
        return template, config
    if config.load_weights or not template.entrypoints.pipeline or is_self_supervised(config.settings(template)):
        raise InputError("--max-latency chooses a new model, which this run does not make. Leave it out.")
    templates = [template]
    while templates[-1].lighter and not config.template and "model.backbone" not in config.stated(template):
        templates.append(find_template(templates[-1].lighter))
    candidates = [Candidate(each, config.settings(each)) for each in templates]
    template, size = choose_within(config.max_latency, candidates, TrainingData(data.schema, data.subsets["train"]))
    return template, config.with_parameters({INPUT_SIZE: size}, "--max-latency")
