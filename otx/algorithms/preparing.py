"""From a template, settings and data to a job for the loop. Whatever can fail on bad input fails here."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from otx.algorithms import adapted_backbones
from otx.algorithms.parameters import SEMI_SUPERVISED, FewLabelsBackend
from otx.algorithms.torch_model import build_learner, restore_learner
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.entities.model_template import ModelTemplate
from otx.api.errors import InputError
from otx.api.parameters import declared, values_of, with_values
from otx.api.serialization.label_mapper import LabelSchemaMapper
from otx.data.labels import label_names
from otx.runtime.card import ModelCard, OpenedCard, pipeline_class, pipeline_fields
from otx.runtime.input_sizes import AUTOMATIC
from otx.runtime.items import Item
from otx.training.devices import Devices
from otx.training.job import Job
from otx.training.learner import Learner
from otx.training.sampling import stratified_sample
from otx.training.storage import StoredModel, load_checkpoint

logger = logging.getLogger(__name__)

WEIGHTS_FILE = Path("models/weights.pth")
CHECKPOINT_FILE = Path("checkpoints/last.pth")
FEWEST_VALIDATION_ITEMS = 20

# Without pretrained weights there are no features worth freezing or protecting.
_FROM_SCRATCH = {
    "model.trainable_fraction": 1.0,
    "learning_parameters.head_steps": 0,
    "learning_parameters.backbone_rate_factor": 1.0,
}


@dataclass(frozen=True, kw_only=True)
class Request:
    template: ModelTemplate
    settings: Any
    schema: LabelSchemaEntity
    train: Sequence[Item]
    val: Sequence[Item]
    other_val: Mapping[str, Sequence[Item]] = field(default_factory=dict)
    unlabeled: Sequence[Item] = ()
    folder: Path
    devices: Devices
    seed: int
    deterministic: bool
    started: float
    start_from: StoredModel | None = None
    start_source: object = "The starting model"
    resume_from: Path | None = None
    notes: dict[str, Any] = field(default_factory=dict)


def prepare(request: Request) -> Job:
    if not request.train:
        raise InputError("There are no training images. Give the dataset items whose subset is TRAINING.")
    if not 0 <= request.seed < 2**63:
        raise InputError(f"The seed must be a whole number from 0 to 2**63 - 1, not {request.seed}.")
    if request.settings.algo_backend.train_type == SEMI_SUPERVISED and not request.unlabeled:
        raise InputError(
            "Semi-supervised training needs unlabelled images. "
            "Give --unlabeled-data-roots, or dataset items whose subset is UNLABELED."
        )
    description, learner, known = _resumed(request) if request.resume_from else _started(request)
    job = job_for(request, description, learner)
    sample = partial(stratified_sample, fraction=job.settings.val_fraction, seed=job.seed)
    job = replace(job, val=sample(job.val), other_val={name: sample(own) for name, own in request.other_val.items()})
    shown = {label for item in job.train for label in item.truth.labels.tolist()}
    names = description.pipeline.labels
    remembered = [label for label, name in enumerate(names) if name in (known or ()) and label not in shown]
    if remembered and not request.template.task_type.is_anomaly:
        logger.info(
            "These classes have no images and are kept, unless algo_backend.keep_old_classes is Never: %s.",
            ", ".join(names[label] for label in remembered),
        )
        train = [replace(item, ignored_labels=tuple(sorted({*item.ignored_labels, *remembered}))) for item in job.train]
        job = replace(job, train=train, remembered=remembered)
    return replace(job, new_head=known is None)


def job_for(request: Request, description: OpenedCard, learner: Learner) -> Job:
    train, val = description.pipeline.arranged(request.train, request.val, request.seed)
    backend = description.settings.algo_backend
    few_labels = backend if isinstance(backend, FewLabelsBackend) else FewLabelsBackend()
    if 0 < len(val) < FEWEST_VALIDATION_ITEMS:
        logger.warning("%d validation images are too few to choose a model reliably.", len(val))
    card = replace(description.card, architecture=learner.architecture)
    for_ranks = partial(restore_learner, StoredModel(card, learner.state_dict()), "The job", request.template)
    return Job(
        build=(lambda: learner) if request.devices.is_alone else for_ranks,
        settings=description.settings.learning_parameters,
        pipeline=description.pipeline,
        card=card,
        train=train,
        val=val,
        unlabeled=request.unlabeled,
        unlabeled_per_round=few_labels.unlabeled_per_round,
        doubts_labels=few_labels.enable_noisy_label_detection,
        checkpoint_path=(request.folder / CHECKPOINT_FILE).absolute(),
        weights_path=(request.folder / WEIGHTS_FILE).absolute(),
        cache_bytes=description.settings.algo_backend.mem_cache_size,
        seed=request.seed,
        deterministic=request.deterministic,
        resume_from=request.resume_from,
        started=request.started,
        notes=request.notes,
    )


def _effective(settings: Any) -> Any:
    return settings if settings.model.pretrained else with_values(settings, _FROM_SCRATCH, "the parameters")


def _started(request: Request) -> tuple[OpenedCard, Learner, Sequence[str] | None]:
    """Also gives the labels that the starting model knows; None for a new head."""
    start = request.start_from
    is_backbone = (
        start and start.card.template_id == adapted_backbones.TEMPLATE_ID != request.template.model_template_id
    )
    earlier = start.card.open(request.start_source, request.template) if start and not is_backbone else None
    settings = _effective(_continuing(request, earlier) if earlier else request.settings)
    pipeline = pipeline_class(request.template).planned(settings, request.schema, request.train)
    card = ModelCard(
        template_id=request.template.model_template_id,
        parameters=values_of(settings),
        label_schema=LabelSchemaMapper.forward(request.schema),
        pipeline=pipeline_fields(pipeline),
        architecture=earlier.card.architecture if earlier else {},
        seed=request.seed,
    )
    description = card.open("The parameters", request.template)
    if start is None:
        return description, build_learner(description, pretrained=True), None
    if earlier is None:
        return description, adapted_backbones.build_on_adapted(description, start, request.start_source), None
    learner = build_learner(description, pretrained=False)
    _check_backbone_fits(learner, start, request.start_source)
    learner.adopt(start.weights, earlier.pipeline.labels)
    return description, learner, earlier.pipeline.labels


def _resumed(request: Request) -> tuple[OpenedCard, Learner, Sequence[str] | None]:
    assert request.resume_from is not None
    _, run = load_checkpoint(request.resume_from)
    card = ModelCard.from_json(run["card"], request.resume_from)
    stored = card.open(request.resume_from, request.template)
    if list(stored.pipeline.labels) != label_names(request.schema):
        raise InputError(f"{request.resume_from}: was trained on other labels. Start a new run from its weights.")
    card = replace(card, parameters=values_of(_effective(_continuing(request, stored))))
    learner = restore_learner(StoredModel(card, run["weights"]), request.resume_from, request.template)
    return card.open(request.resume_from, request.template), learner, ()


def _continuing(request: Request, earlier: OpenedCard) -> Any:
    """The settings, with the earlier model's architecture wherever the user did not ask for another."""
    if earlier.template.entrypoints.base != request.template.entrypoints.base:
        raise InputError(
            f"{request.start_source}: is a {earlier.template.model_template_id} model, whose weights do not fit "
            f"{request.template.model_template_id}. Leave out the template to use the model's own."
        )
    wanted, defaults, old = map(declared, (request.settings, request.template.default_settings(), earlier.settings))
    kept = {
        name: old[name].value
        for name, leaf in wanted.items()
        if (leaf.affects == "ARCHITECTURE" or name == "model.pretrained") and leaf.value == defaults[name].value
    }
    if earlier.template.model_template_id != request.template.model_template_id:
        kept.pop("model.backbone", None)  # naming another template is asking for its backbone
    if request.settings.learning_parameters.input_size in AUTOMATIC and "model.input_scale" in kept:
        kept["learning_parameters.input_size"] = "x".join(map(str, earlier.pipeline.input_size))
    settings = with_values(request.settings, kept, str(request.start_source))
    if settings.model.backbone != earlier.settings.model.backbone:
        raise InputError(
            f"{request.start_source}: has the backbone {earlier.settings.model.backbone}, not "
            f"{settings.model.backbone}. Leave out the template and model.backbone to use the model's own."
        )
    return settings


def _check_backbone_fits(learner: Learner, earlier: StoredModel, source: object) -> None:
    for name, value in learner.state_dict().items():
        if name.startswith("backbone.") and (name not in earlier.weights or earlier.weights[name].shape != value.shape):
            raise InputError(
                f"{source}: its '{name}' does not fit these settings; a transformer, for one, keeps the input size "
                "that it was trained at. Leave the model's input size and architecture as they were."
            )
