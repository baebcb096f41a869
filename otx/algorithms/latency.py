"""The template and input size that should score best within a latency, found by timing untrained INT8 models."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from otx.algorithms.parameters import TaskParameters
from otx.algorithms.preparing import plan_model
from otx.algorithms.torch_model import build_learner
from otx.api.entities.model_template import ModelTemplate
from otx.api.errors import InputError
from otx.api.parameters import with_values
from otx.exporting.export import export_model
from otx.exporting.formats import open_files
from otx.exporting.options import ExportOptions
from otx.exporting.quantize import quantize_unchecked
from otx.runtime.geometry.input_sizes import AUTOMATIC, size_step
from otx.runtime.latency import measure_latency
from otx.runtime.media.images import ArraySource
from otx.runtime.model_metadata import ModelSpec
from otx.training.job import TrainingData

logger = logging.getLogger(__name__)

INPUT_SIZE, INPUT_SCALE = "learning_parameters.input_size", "model.input_scale"
_TIMED_IMAGES, _TIMING_SECONDS = 3, 0.5
_HEADROOM = 0.97  # an untrained model finds no objects, and a trained one spends a little time on them
_LEAST_SIDE = 56


@dataclass(frozen=True)
class Candidate:
    template: ModelTemplate
    settings: TaskParameters


def choose_within(
    limit: float, candidates: Sequence[Candidate], data: TrainingData, least_share: float = 0
) -> tuple[ModelTemplate, str]:
    """The first of the templates that is fast enough at a size that suits it, and the largest such input size.

    Args:
        limit: Milliseconds for an image, as `otx benchmark` measures them for the INT8 model.
        candidates: The most accurate comes first.
        data: It decides the input's shape, and its images are timed.
        least_share: Of its usual sides, below which the last candidate does not shrink.
    """
    timed: dict[str, float] = {}
    for candidate in candidates:
        name, is_last = candidate.template.model_template_id, candidate is candidates[-1]
        sizes = _list_sizes(
            plan_candidate(candidate, data), least_share if is_last else candidate.template.lighter_below
        )

        def measure(size: str, candidate: Candidate = candidate, name: str = name) -> float:
            timed[f"{name} at {size}"] = milliseconds = _time_untrained(plan_candidate(candidate, data, size), data)
            logger.info("In INT8, %s takes %.1f ms at %s.", name, milliseconds, size)
            return milliseconds

        if size := find_largest_size(sizes, measure, _HEADROOM * limit, tries_smallest=is_last and not least_share):
            return candidate.template, size
    fastest = min(timed, key=timed.__getitem__)
    raise InputError(
        f"No model answers within {limit:g} ms on this machine. The fastest is {fastest}, "
        f"for which --max-latency must be at least {math.ceil(10 * timed[fastest] / _HEADROOM) / 10:g}ms."
    )


def find_largest_size(
    areas: dict[str, int], measure: Callable[[str], float], limit: float, tries_smallest: bool
) -> str | None:
    """Timing a size takes many seconds, so each next one is found on a line through the last two times."""
    left, last = sorted(areas, key=areas.__getitem__, reverse=True), (0, 0.0)
    while left:
        size, *smaller = left
        if (milliseconds := measure(size)) <= limit:
            return size
        # No time falls faster than the area, give or take; a slope of 0 or less is noise.
        slope = (milliseconds - last[1]) / (areas[size] - last[0])
        slope = slope if 0 < slope < milliseconds / areas[size] else milliseconds / areas[size]
        left = [each for each in smaller if milliseconds - slope * (areas[size] - areas[each]) <= limit]
        left, last = left or (smaller[-1:] if tries_smallest else []), (areas[size], milliseconds)
    return None


def plan_candidate(candidate: Candidate, data: TrainingData, size: str = "") -> ModelSpec:
    settings = with_values(candidate.settings, {INPUT_SIZE: size} if size else {}, "the parameters")
    return plan_model(candidate.template, settings, frozenset(), data, seed=0, earlier=None)


def _list_sizes(spec: ModelSpec, least_share: float) -> dict[str, int]:
    """The area of the size that the data asks for, and of smaller ones of its shape, down to a share of its sides."""
    whole, step = np.array(spec.pipeline.input_size), size_step(spec.settings.model.backbone)
    sizes = [whole]
    if spec.settings.learning_parameters.input_size in AUTOMATIC:
        sizes += [step * np.round(whole * share / step).astype(int) for share in np.linspace(1, least_share, 50)]
    return {"x".join(map(str, size)): int(size.prod()) for size in sizes if size is whole or min(size) >= _LEAST_SIDE}


def _time_untrained(spec: ModelSpec, data: TrainingData) -> float:
    learner = build_learner(spec, pretrained=False)
    if not any(weight.requires_grad for weight in learner.parameters()):
        raise InputError(
            f"The time of {spec.template.model_template_id} depends on what it has learned. "
            "Leave out --max-latency, and lower --input-size if `otx benchmark` finds it too slow."
        )
    spec = replace(spec, metadata=replace(spec.metadata, architecture=learner.architecture))
    items = [replace(item, source=ArraySource(item.source.read())) for item in data.train[:_TIMED_IMAGES]]
    exported = open_files(export_model(learner, spec, ExportOptions()), "The untrained model", spec.template)
    model = quantize_unchecked(exported, items)
    return measure_latency(model.pipeline, model.graphs(), items, _TIMING_SECONDS)
