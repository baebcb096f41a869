"""From a template, settings and data to a job for the loop. Whatever can fail on bad input fails here."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path

from otx.algorithms import effective_settings as effective
from otx.algorithms.common import adapted_backbones
from otx.algorithms.common.backbones import Backbone
from otx.algorithms.common.flips import FLIP_AXES, find_unsafe_flips
from otx.algorithms.parameters import SEMI_SUPERVISED, FewLabelsBackend, TaskParameters
from otx.algorithms.torch_model import build_learner, restore_learner
from otx.api.entities.model_template import ModelTemplate
from otx.api.errors import InputError
from otx.api.parameters import declared, values_of, warn_of_unused
from otx.api.serialization.label_mapper import LabelSchemaMapper
from otx.data.labels import label_names
from otx.exporting.quantizers import build_int8_encoder
from otx.runtime.items import Item
from otx.runtime.model_metadata import ModelMetadata, ModelSpec, pipeline_class, pipeline_fields
from otx.runtime.seen_images import SeenImages, image_ids
from otx.training.checkpoints import StoredModel, load_checkpoint, load_model
from otx.training.features import OutputCache
from otx.training.job import Job, RunOptions, TrainingData, TrainOptions
from otx.training.learner import Learner
from otx.training.loaders import sample_stratified

logger = logging.getLogger(__name__)

Spec = ModelSpec[TaskParameters]
WEIGHTS_FILE = Path("models/weights.pth")
CHECKPOINT_FILE = Path("checkpoints/last.pth")
FEWEST_VALIDATION_ITEMS = 20
_LEARNED_SHARE = 1 / 3


def prepare_job(
    template: ModelTemplate,
    settings: TaskParameters,
    stated: frozenset[str],
    data: TrainingData,
    options: TrainOptions,
    start: StoredModel | None = None,
    source: object = "The starting model",
) -> Job:
    """`stated` names the parameters that the user gave a value, and `source` names `start` in messages."""
    _check(settings, data, options.seed)
    warn_of_unused(template.default_settings(), settings, "the settings")
    if adapted_backbones.is_self_supervised(settings):
        template, settings, stated = adapted_backbones.switch_to_self_supervised(template, settings, stated)
    if options.resume_from:
        spec, learner = _restore_run(template, settings, stated, data, options.resume_from)
        return replace(build_job(spec, learner, data, options), new_head=False)

    is_backbone = start and start.metadata.template_id == adapted_backbones.TEMPLATE_ID != template.model_template_id
    earlier = start.metadata.open(source, template) if start and not is_backbone else None
    if earlier:
        settings = effective.inherit_settings(template, settings, stated, earlier, source)
    elif start:
        settings = adapted_backbones.with_adapted_backbone(settings, stated, start)
    gpus = options.devices.world_size if options.devices and options.devices.gpus else 0
    settings = effective.with_effort(settings, stated, bool(gpus))
    settings = effective.with_gpu_batch(template, settings, stated, len(data.train), gpus)
    settings = effective.with_epochs_for(settings, stated, bool(data.unlabeled), bool(options.teacher))
    settings = effective.follow_backbone(template, settings, stated)
    spec = plan_model(template, settings, stated, data, options.seed, earlier)
    learner = _build_starting_learner(spec, start, earlier, source)
    flips = [name for name in FLIP_AXES if name not in stated and declared(spec.settings)[name].value]
    if unsafe := find_unsafe_flips(learner, spec.pipeline, data.train, flips):
        spec = spec.with_parameters(dict.fromkeys(unsafe, False), "the parameters")
        learner = _build_starting_learner(spec, start, earlier, source)
    job = replace(build_job(spec, learner, data, options), new_head=earlier is None)
    if start is None or earlier is None:
        return job
    if options.start_competes and _is_unchanged(learner, start, spec.pipeline.labels):
        job = replace(job, start_metadata=replace(job.metadata, images=data.seen.extended(validated=job.val).to_json()))
    keeps_classes = getattr(settings.algo_backend, "keep_old_classes", None) != "Never"
    if keeps_classes and not template.task_type.is_anomaly:
        job = _keep_old_classes(job, earlier.pipeline.labels)
    return job


def _build_starting_learner(spec: Spec, start: StoredModel | None, earlier: Spec | None, source: object) -> Learner:
    """From pretrained weights, a self-supervised backbone, or the `earlier` model that `start` holds."""
    if start is None:
        return build_learner(spec, pretrained=True)
    if earlier is None:
        return adapted_backbones.build_on_adapted(spec, start, source)
    learner = build_learner(spec, pretrained=False)
    for name, value in learner.state_dict().items():
        if name.startswith("backbone.") and (name not in start.weights or start.weights[name].shape != value.shape):
            raise InputError(
                f"{source}: its '{name}' does not fit these settings; a transformer, for one, keeps the input size "
                "that it was trained at. Leave the model's input size and architecture as they were."
            )
    learner.adopt(start.weights, earlier.pipeline.labels)
    return learner


def build_job(spec: Spec, learner: Learner, data: TrainingData, options: TrainOptions) -> Job:
    assert options.folder is not None and options.devices is not None
    train, val = spec.pipeline.evaluator().split(data.train, data.val, options.seed)
    loop, backend = spec.settings.learning_parameters, spec.settings.algo_backend
    few_labels = backend if isinstance(backend, FewLabelsBackend) else FewLabelsBackend()
    if 0 < len(val) < FEWEST_VALIDATION_ITEMS:
        logger.warning("%d validation images are too few to choose a model reliably.", len(val))
    if options.feature_cache and not options.resume_from:
        for backbone in (module for module in learner.modules() if isinstance(module, Backbone)):
            backbone.cache = OutputCache(options.feature_cache, backbone)
    seen = data.seen.extended(learned=[*train, *data.unlabeled], validated=val)
    metadata = replace(spec.metadata, architecture=learner.architecture, images=seen.to_json())
    for_ranks = partial(restore_learner, StoredModel(metadata, learner.state_dict()), "The job", spec.template)
    sample = partial(sample_stratified, fraction=loop.val_fraction, seed=options.seed)
    return Job(
        build=(lambda: learner) if options.devices.is_alone else for_ranks,
        build_teacher=_check_teacher(options.teacher, spec, learner) if options.teacher else None,
        build_int8_encoder=build_int8_encoder if loop.head_int8 and not options.feature_cache else None,
        settings=loop,
        pipeline=spec.pipeline,
        metadata=metadata,
        train=train,
        val=sample(val),
        other_val={name: sample(items) for name, items in data.other_val.items()},
        unlabeled=data.unlabeled,
        unlabeled_per_round=few_labels.unlabeled_per_round,
        finds_label_issues=few_labels.enable_noisy_label_detection,
        checkpoint_path=(options.folder / CHECKPOINT_FILE).absolute(),
        weights_path=(options.folder / WEIGHTS_FILE).absolute(),
        cache_bytes=backend.mem_cache_size,
        **{each.name: getattr(options, each.name) for each in fields(RunOptions)},
    )


def _check_teacher(path: Path, spec: Spec, student: Learner) -> Callable[[], Learner]:
    """What builds the teacher on a rank, once it is known to suit the student."""
    stored = load_model(path, path)
    own, wanted = stored.metadata.open(path), spec.template.task_type
    if own.template.task_type is not wanted:
        raise InputError(f"{path}: is a model for {own.template.task_type}. Give a teacher for {wanted}.")
    if list(own.pipeline.labels) != list(spec.pipeline.labels):
        raise InputError(
            f"{path}: has the labels {', '.join(own.pipeline.labels)}, but the data has "
            f"{', '.join(spec.pipeline.labels)}. Train the teacher on this data first."
        )
    build = partial(restore_learner, stored, path, None)
    if obstacle := student.obstacle_to_distilling(build()):
        raise InputError(f"{path}: cannot be the teacher, since {obstacle}")
    return build


def _check(settings: TaskParameters, data: TrainingData, seed: int) -> None:
    if not data.train:
        raise InputError("There are no training images. Give the dataset items whose subset is TRAINING.")
    if not 0 <= seed < 2**63:
        raise InputError(f"The seed must be a whole number from 0 to 2**63 - 1, not {seed}.")
    if settings.algo_backend.train_type == SEMI_SUPERVISED and not data.unlabeled:
        raise InputError(
            "Semi-supervised training needs unlabelled images. "
            "Give --unlabeled-data-roots, or dataset items whose subset is UNLABELED."
        )


def plan_model(
    template: ModelTemplate,
    settings: TaskParameters,
    stated: frozenset[str],
    data: TrainingData,
    seed: int,
    earlier: Spec | None,
) -> Spec:
    old = earlier.pipeline if earlier else None
    pipeline = pipeline_class(template).from_dataset(settings, data.schema, data.train, old)
    if old:
        measurable = _collect_labels(data.train) & _collect_labels(data.val)
        kept = [name for label, name in enumerate(pipeline.labels) if label not in measurable and name in old.labels]
        pipeline = pipeline.evaluator().inherit_thresholds(old, kept)
    else:
        pipeline = pipeline.sized_for(settings, data.train, data.val)
    settings = effective.with_planned_epochs(settings, stated, len(data.train), pipeline.input_size)
    if earlier and pipeline.keeps_trained_head and _only_adds_images(data, earlier):
        settings = effective.without_head_warmup(settings, stated)
    metadata = ModelMetadata(
        template_id=template.model_template_id,
        parameters=values_of(settings),
        label_schema=LabelSchemaMapper.forward(data.schema),
        pipeline=pipeline_fields(pipeline),
        architecture=earlier.metadata.architecture if earlier else {},
        seed=seed,
    )
    return metadata.open("The parameters", template)


def _only_adds_images(data: TrainingData, earlier: Spec) -> bool:
    """Whether the data shows the model's own classes, all labelled, and the model has learned a good part of it."""
    names = label_names(data.schema)
    shown = {names[label] for label in _collect_labels(data.train)}
    has_same_classes = shown == set(names) == set(earlier.pipeline.labels)
    learned = image_ids(data.train) & (earlier.metadata.seen_images or SeenImages()).learned
    is_labelled = bool(names) and not data.unlabeled
    return has_same_classes and is_labelled and len(learned) >= _LEARNED_SHARE * len(data.train)


def _restore_run(
    template: ModelTemplate, settings: TaskParameters, stated: frozenset[str], data: TrainingData, checkpoint: Path
) -> tuple[Spec, Learner]:
    running = load_running_model(checkpoint)
    stored = running.metadata.open(checkpoint, template)
    if list(stored.pipeline.labels) != label_names(data.schema):
        raise InputError(f"{checkpoint}: was trained on other labels. Start a new run from its weights.")
    settings = effective.inherit_settings(template, settings, stated, stored, checkpoint)
    settings = effective.follow_backbone(template, settings, stated)
    settings = effective.with_budget_of(stored.settings, settings, stated)
    settings = effective.with_planned_epochs(settings, stated, len(data.train), stored.pipeline.input_size)
    running = replace(running, metadata=replace(running.metadata, parameters=values_of(settings)))
    return running.metadata.open(checkpoint, template), restore_learner(running, checkpoint, template)


def load_running_model(checkpoint: Path) -> StoredModel:
    """The model that a run was at, which need not be its best."""
    _, run = load_checkpoint(checkpoint)
    return StoredModel(ModelMetadata.from_json(run["card"], checkpoint), run["weights"])


def _keep_old_classes(job: Job, old_labels: Sequence[str]) -> Job:
    """The starting model's classes that have no training images are neither learned nor forgotten."""
    names, shown = job.pipeline.labels, _collect_labels(job.train)
    kept = [label for label, name in enumerate(names) if name in old_labels and label not in shown]
    if not kept:
        return job
    logger.info(
        "These classes have no images and are kept, unless algo_backend.keep_old_classes is Never: %s.",
        ", ".join(names[label] for label in kept),
    )
    val = _ignore_labels(job.val, set(kept) - _collect_labels(job.val))
    return replace(job, train=_ignore_labels(job.train, kept), val=val, remembered=kept)


def _collect_labels(items: Sequence[Item]) -> set[int]:
    return {label for item in items for label in item.truth.labels.tolist()}


def _ignore_labels(items: Sequence[Item], labels: Collection[int]) -> list[Item]:
    return [replace(item, ignored_labels=tuple(sorted({*item.ignored_labels, *labels}))) for item in items]


def _is_unchanged(learner: Learner, start: StoredModel, labels: Sequence[str]) -> bool:
    """Whether the learner is now the starting model, with no new class or layer."""
    own, old = ({name: value.shape for name, value in each.items()} for each in (learner.state_dict(), start.weights))
    return own == old and set(labels) == set(start.metadata.pipeline["labels"])
