"""The values that a run uses for the parameters that its user left unstated."""

import logging
import math
from collections.abc import Collection, Mapping, Sequence

import timm

from otx.algorithms.common.backbones import timm_name
from otx.algorithms.common.flips import FLIP_AXES
from otx.algorithms.parameters import BY_DEVICE, FAST, STANDARD, THOROUGH, TaskParameters
from otx.api.entities.model_template import ModelTemplate
from otx.api.errors import InputError
from otx.api.parameters import declared, with_switches_for, with_values
from otx.runtime.geometry.input_sizes import AUTOMATIC
from otx.runtime.model_metadata import ModelSpec

logger = logging.getLogger(__name__)

RATE_FACTOR, _HEAD_STEPS = "learning_parameters.backbone_rate_factor", "learning_parameters.head_steps"
# Without pretrained weights there are no features worth freezing or protecting.
_FROM_SCRATCH = {"model.trainable_fraction": 1.0, _HEAD_STEPS: 0, RATE_FACTOR: 1.0}
EPOCHS, _MIN_EPOCHS = "learning_parameters.num_iters", "learning_parameters.min_epochs"
_DISTILLATION_EPOCHS = 4
_FEWEST_TUNING_EPOCHS = 3  # after a long head warm-up, fewer gain almost nothing for a third more time
_VIEW_COST = 0.5  # of a fine-tuning epoch, since a cached view needs no backward pass
MEGAPIXELS, BATCH_SIZE, RATE = (f"learning_parameters.{name}" for name in ("megapixels", "batch_size", "learning_rate"))
_EFFORT, _VIEWS, _PREVIEW = (f"learning_parameters.{name}" for name in ("effort", "head_views", "head_preview"))
_WORK = {FAST: 0.25, STANDARD: 1, THOROUGH: 4}  # times that of the template's recipe
_INPUT_SCALE = "model.input_scale"
# More steps on the same views gain little, so a thorough detector gets a larger input, and then fine-tunes.
_FACTORS_WITH_PREVIEW: dict[str, dict[str, float]] = {
    FAST: {_HEAD_STEPS: 0.25, _VIEWS: 0.5},
    STANDARD: {},
    THOROUGH: {_HEAD_STEPS: 2, _INPUT_SCALE: 1.25},
}
_THOROUGH_TUNING = 1 / 8  # of the head's examples, at least. A large input leaves no megapixels for fine-tuning.
_BATCHES_PER_GPU = 4  # of a CPU's size, since a GPU would mostly wait with one
_FEWEST_STEPS = 50  # of an epoch, below which a batch does not grow with the number of GPUs
_A1_WEIGHT_SIZE = 10  # timm's `a1` weights are about this many times the usual size, and need a learning rate to match


def follow_backbone(template: ModelTemplate, settings: TaskParameters, stated: Collection[str]) -> TaskParameters:
    """The template's values suit its own pretrained backbone. Those that were not stated follow another choice."""
    if settings.model.pretrained:
        defaults = template.default_settings()
        ratio = _get_weight_size(settings.model.backbone) / _get_weight_size(defaults.model.backbone)
        factor = min(defaults.learning_parameters.backbone_rate_factor * ratio, 10)
        values = {RATE_FACTOR: round(factor, 6)}
    else:
        values = _FROM_SCRATCH
    return with_switches_for(_set_unstated(settings, values, stated), stated)


def with_effort(settings: TaskParameters, stated: Collection[str], has_gpu: bool) -> TaskParameters:
    """The template's recipe, with a quarter of its work or up to six times as much."""
    if EPOCHS in settings.without_effect:
        return settings
    learning = settings.learning_parameters
    effort = learning.effort if learning.effort != BY_DEVICE else THOROUGH if has_gpu else STANDARD
    work = _WORK[effort]
    scaled = {MEGAPIXELS: learning.megapixels * work} if learning.megapixels else {EPOCHS: learning.num_iters * work}
    scaled[_MIN_EPOCHS] = learning.min_epochs * min(work, 1)
    leaves = declared(settings)
    if learning.head_preview:  # such a head does most of the learning
        scaled |= {name: leaves[name].value * factor for name, factor in _FACTORS_WITH_PREVIEW[effort].items()}
        if learning.input_size not in AUTOMATIC:  # as with a starting model
            scaled.pop(_INPUT_SCALE, None)
    values = {name: min(math.ceil(value), leaves[name].high or math.inf) for name, value in scaled.items()}
    values[_PREVIEW] = learning.head_preview if work >= 1 else 0
    return with_values(_set_unstated(settings, values, stated), {_EFFORT: effort}, "the parameters", quiet=True)


def with_gpu_batch(
    template: ModelTemplate, settings: TaskParameters, stated: Collection[str], images: int, gpus: int
) -> TaskParameters:
    """Each GPU takes several of a CPU's batches at once, if the data is large enough for that."""
    defaults = template.default_settings().learning_parameters
    steps = images * settings.learning_parameters.train_fraction / defaults.batch_size
    batches = min(gpus * _BATCHES_PER_GPU, int(steps / _FEWEST_STEPS), 2048 // defaults.batch_size)
    if batches <= 1 or BATCH_SIZE in stated:
        return settings
    # Adam's learning rate goes with the square root of the batch size.
    values = {BATCH_SIZE: defaults.batch_size * batches, RATE: min(defaults.learning_rate * batches**0.5, 1.0)}
    return _set_unstated(settings, values, stated)


def with_budget_of(earlier: TaskParameters, settings: TaskParameters, stated: Collection[str]) -> TaskParameters:
    """A resumed run keeps its recipe, on whichever devices it goes on. Another effort changes how long it goes on."""
    if EPOCHS in settings.without_effect:
        return settings
    old = {name: leaf.value for name, leaf in declared(earlier).items()}
    if settings.learning_parameters.effort == BY_DEVICE:
        settings = with_values(settings, {_EFFORT: old[_EFFORT]}, "the parameters", quiet=True)
    settings = with_effort(settings, stated, has_gpu=False)
    kept = {name: old[name] for name in (BATCH_SIZE, RATE, _HEAD_STEPS, *FLIP_AXES)}
    if settings.learning_parameters.effort == old[_EFFORT].replace(BY_DEVICE, STANDARD):
        kept[MEGAPIXELS] = old[MEGAPIXELS]
    return _set_unstated(settings, kept | {_MIN_EPOCHS: old[EPOCHS]}, stated)


def with_epochs_for(
    settings: TaskParameters, stated: Collection[str], has_unlabeled: bool, has_teacher: bool
) -> TaskParameters:
    """Unlabelled images join in the second epoch, and a teacher needs several epochs of fine-tuning."""
    needed = _DISTILLATION_EPOCHS if has_teacher else 1 + has_unlabeled
    return _set_unstated(settings, {_MIN_EPOCHS: max(settings.learning_parameters.min_epochs, needed)}, stated)


def with_planned_epochs(
    settings: TaskParameters, stated: Collection[str], images: int, input_size: Sequence[int]
) -> TaskParameters:
    """As many cached views, then epochs, as `megapixels` allows, so that a run's time depends little on its data."""
    learning = settings.learning_parameters
    if not learning.megapixels or not settings.model.pretrained:
        return settings
    passes = learning.megapixels * 1e6 / (images * math.prod(input_size))
    views = min(learning.head_views, max(1, math.ceil(passes / _VIEW_COST)))
    tuning = passes - views * _VIEW_COST
    if learning.head_preview and learning.effort == THOROUGH and MEGAPIXELS not in stated:
        tuning = max(tuning, _THOROUGH_TUNING * learning.head_steps * learning.head_batch_size / images)
    epochs = 1 + round(tuning / learning.train_fraction)
    if learning.head_preview and epochs <= _FEWEST_TUNING_EPOCHS:
        epochs = 1
    planned = {_VIEWS: views, EPOCHS: min(learning.num_iters, max(learning.min_epochs, epochs))}
    return _set_unstated(settings, planned, stated)


def without_head_warmup(settings: TaskParameters, stated: Collection[str]) -> TaskParameters:
    """A classifier that goes on with many images that it has learned does better with the head that it has."""
    if settings.learning_parameters.num_iters == 1 or settings.algo_backend.enable_noisy_label_detection:
        return settings
    return _set_unstated(settings, {_HEAD_STEPS: 0}, stated)


def inherit_settings(
    template: ModelTemplate,
    settings: TaskParameters,
    stated: Collection[str],
    earlier: ModelSpec[TaskParameters],
    source: object,
) -> TaskParameters:
    """The settings, with an earlier model's architecture and inference parameters wherever none is stated."""
    if earlier.template.entrypoints.base != template.entrypoints.base:
        raise InputError(
            f"{source}: is a {earlier.template.model_template_id} model, whose weights do not fit "
            f"{template.model_template_id}. Leave out the template to use the model's own."
        )
    old = declared(earlier.settings)
    kept = {
        name: old[name].value
        for name, leaf in declared(settings).items()
        if name not in stated and (leaf.affects in ("ARCHITECTURE", "INFERENCE") or name.startswith("model.pretrained"))
    }
    if earlier.template.model_template_id != template.model_template_id:
        kept.pop("model.backbone", None)  # naming another template is asking for its backbone
    if getattr(settings.algo_backend, "keep_old_classes", None) == "Never":
        kept.pop("postprocessing.class_thresholds", None)
    has_same_scale = kept.get("model.input_scale", settings.model.input_scale) == earlier.settings.model.input_scale
    if settings.learning_parameters.input_size in AUTOMATIC:
        kept.pop("learning_parameters.input_size", None)
        if has_same_scale:
            kept["learning_parameters.input_size"] = "x".join(map(str, earlier.pipeline.input_size))
    settings = with_values(settings, kept, str(source))
    if settings.model.backbone != earlier.settings.model.backbone:
        raise InputError(
            f"{source}: has the backbone {earlier.settings.model.backbone}, not "
            f"{settings.model.backbone}. Leave out the template and model.backbone to use the model's own."
        )
    return settings


def _set_unstated(settings: TaskParameters, values: Mapping[str, object], stated: Collection[str]) -> TaskParameters:
    unstated = {name: value for name, value in values.items() if name not in stated}
    return with_values(settings, unstated, "the parameters", quiet=True)


def _get_weight_size(backbone: str) -> int:
    name = timm_name(backbone)
    tag = name.partition(".")[2]
    if not tag and timm.is_model(name):
        tag = getattr(timm.get_pretrained_cfg(name), "tag", None) or ""
    return _A1_WEIGHT_SIZE if tag.startswith("a1") else 1
