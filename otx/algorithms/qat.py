"""From a torch model to INT8: quantization-aware training on the shared loop, and else post-training recipes."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from otx.algorithms.common.quantized_backbones import add_quantizers, can_train_quantized
from otx.algorithms.parameters import INCREMENTAL
from otx.algorithms.preparing import CHECKPOINT_FILE, WEIGHTS_FILE, job_for
from otx.algorithms.torch_model import TorchModel, restore_learner
from otx.algorithms.training_options import TrainingData, TrainOptions
from otx.api.errors import InputError
from otx.exporting.export import convert_quantized_networks
from otx.exporting.options import ExportOptions
from otx.exporting.quantize import Quantized, check_quantizable, quantize
from otx.runtime.engines.exported import open_files
from otx.runtime.model_metadata import ModelMetadata
from otx.runtime.output import Output
from otx.training.checkpoints import StoredModel, load_checkpoint, load_model
from otx.training.events import EpochResult, Event, Listener, Progress
from otx.training.launch import launch
from otx.training.learner import Learner
from otx.training.state import CANCELLED

logger = logging.getLogger(__name__)

_TRAINING_FILES = (WEIGHTS_FILE.as_posix(), CHECKPOINT_FILE.as_posix())


def to_int8(
    model: TorchModel,
    data: TrainingData,
    options: TrainOptions,
    listener: Listener,
    cancelled: Callable[[], bool],
) -> Quantized | None:
    """None if cancelled. The options' folder holds the checkpoint until it has served."""
    exported = open_files(model.export(ExportOptions()), "The export", model.spec.template)
    calibrate = partial(
        quantize,
        check_quantizable(exported, "The export"),
        data.train,
        data.val,
        lambda activity, done, total: listener(Progress(activity, done, total)),
    )
    if obstacle := _find_obstacle(model, data):
        logger.info("There is no quantization-aware training, since %s.", obstacle)
        return calibrate(None)
    assert options.folder is not None
    with Output(options.folder, "optimize", True, () if options.resume_from else _TRAINING_FILES) as output:
        if not options.resume_from:
            output.remove(_TRAINING_FILES)
        output.manifest.claim(*_TRAINING_FILES)
        if (learner := _train_quantized(model, data, options, listener, cancelled)) is None:
            return None
        result = calibrate(convert_quantized_networks(learner, model.pipeline))
        output.remove(_TRAINING_FILES)
    with suppress(OSError):
        options.folder.rmdir()
    return result


def _find_obstacle(model: TorchModel, data: TrainingData) -> str:
    shown = {label for item in data.train for label in item.truth.labels.tolist()}
    if not model.spec.settings.nncf_optimization.max_epochs:
        return "nncf_optimization.max_epochs is 0"
    if not data.val:
        return "there are no validation images to choose an epoch"
    if not can_train_quantized(model.learner):
        return "this model has no timm backbone or learns without gradients"
    if len(shown) < len(model.pipeline.labels) and not model.spec.template.task_type.is_anomaly:
        return "it would forget the classes that have no training images"
    return ""


def _train_quantized(
    model: TorchModel, data: TrainingData, options: TrainOptions, listener: Listener, cancelled: Callable[[], bool]
) -> Learner | None:
    settings, template = model.spec.settings, model.spec.template
    assert options.folder is not None and options.devices is not None
    values = {
        "learning_parameters.head_steps": 0,
        "learning_parameters.num_iters": settings.nncf_optimization.max_epochs,
        "learning_parameters.learning_rate": min(
            1.0, max(1e-7, settings.learning_parameters.learning_rate * settings.nncf_optimization.learning_rate_factor)
        ),
        "learning_parameters.enable_early_stopping": False,
        "learning_parameters.time_budget": 0,
        "learning_parameters.mixed_precision": False,  # bfloat16 rounds as coarsely as the INT8 that is simulated
        "algo_backend.train_type": INCREMENTAL,
    }
    origin = model.spec.metadata.validation
    if options.resume_from:
        run = load_checkpoint(options.resume_from)[1]
        metadata = ModelMetadata.from_json(run["card"], options.resume_from)
        if metadata.validation != origin:
            raise InputError(f"{options.resume_from}: was made from another model. Leave out --resume.")
        learner = restore_learner(StoredModel(metadata, run["weights"]), options.resume_from, template)
    else:
        learner = restore_learner(model.stored(), "The model", template)
        train, _ = model.pipeline.evaluator().split(data.train, data.val, options.seed)
        calibration = settings.pot_parameters
        order = np.random.default_rng(options.seed).permutation(len(train))[: calibration.stat_subset_size]
        add_quantizers(learner, model.pipeline, [train[index] for index in order], calibration.clip_activations)
    job = job_for(model.spec.with_parameters(values, "nncf_optimization"), learner, data, options)
    job = replace(job, goal=model.pipeline.evaluator().monitored(origin) if origin else None, finds_label_issues=False)

    def listen(event: Event) -> None:
        if isinstance(event, EpochResult):
            logger.info("%s", event)
        listener(event)

    if launch(job, options.devices, listen, cancelled).stop_reason == CANCELLED:
        return None
    return restore_learner(load_model(job.weights_path, job.weights_path), job.weights_path, template)
