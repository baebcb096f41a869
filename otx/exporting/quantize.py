"""Post-training quantization: the first recipe that keeps the main metric within the allowed drop."""

import logging
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from otx.api.errors import InputError, OTXError
from otx.exporting.layers import layers_by_sensitivity
from otx.exporting.options import OptimizationLimits
from otx.exporting.packing import Files, pack_openvino
from otx.exporting.recipes import INT8, RECIPES, TRAINED, Recipe, apply_recipe
from otx.exporting.recording import record_inputs
from otx.runtime.engines.exported import ExportedModel, OpenVINOModel, open_files
from otx.runtime.items import Arrays, Item, Prediction
from otx.runtime.latency import time_in_turns
from otx.runtime.model_metadata import ModelSpec
from otx.runtime.pipeline import Graphs

logger = logging.getLogger(__name__)

Report = Callable[[str, int, int], None]  # activity, done, total
Networks = dict[str, Any]  # an OpenVINO model for each graph

_ROUNDING = 1e-9
_TIMED_CALLS, _TIMING_SECONDS = 30, 1.0
_CLASS_MEAN_ALLOWANCE = 2  # times the allowed drop: one image weighs more in a small class than in the main metric


@dataclass(frozen=True)
class Quantized:
    """A quantized model, with the report that compares it with the original."""

    files: Files
    model: ExportedModel
    report: dict[str, Any]
    items: Sequence[Item] = ()  # the validation items
    answers: Sequence[Prediction] = ()  # its condensed predictions for them


def check_quantizable(model: object, source: object) -> OpenVINOModel:
    """Return the model if `quantize` can take it.

    Args:
        model: Any loaded model.
        source: What to call it in an error.

    Raises:
        InputError: If it is not an OpenVINO model in floating point.
    """
    if not isinstance(model, OpenVINOModel):
        raise InputError(f"{source}: INT8 is made from an OpenVINO model. Export with --export-type openvino.")
    if model.spec.metadata.precision.startswith(INT8):
        raise InputError(f"{source}: is INT8 already. Give the FP32 or FP16 export that it was made from.")
    return model


def quantize(
    model: OpenVINOModel, train: Sequence[Item], val: Sequence[Item], report: Report, trained: Networks | None = None
) -> Quantized:
    """Try the recipes in turn, and keep the first that is accurate enough.

    Args:
        model: An FP32 or FP16 export. Its parameters `nncf_optimization` give the allowed drop.
        train: The items to calibrate on.
        val: The items that decide whether a recipe is accurate enough.
        report: Called with an activity, how much of it is done, and its total.
        trained: The graphs from quantization-aware training, which are tried first.

    Raises:
        OTXError: If not even FP16 stays within the allowed drop on validation.
    """
    spec, evaluator = model.spec, model.pipeline.evaluator()
    train, held_out = evaluator.split(train, val, spec.metadata.seed)
    val = held_out or train  # too few images to split: these show how far INT8 departs, but not how good it is
    sample = (train[index] for index in np.random.default_rng(spec.metadata.seed).permutation(len(train)))
    inputs = record_inputs(model.pipeline, model.graphs(), sample, spec.settings.pot_parameters.stat_subset_size)
    before = evaluator.score(val, _predict(model, val, "Scoring the original", report))
    metric, max_drop = next(iter(before)), allowed_drop(spec.settings.nncf_optimization, len(val))
    refits = bool(held_out) and not spec.metadata.calibrated_for
    if spec.metadata.calibrated_for:
        logger.warning("The calibrated thresholds are kept, but INT8 shifts scores. Run `otx calibrate` on the result.")

    attempts: list[dict[str, Any]] = []
    for recipe, networks in _candidates(model, inputs, trained, report):
        metadata = replace(spec.metadata, precision=recipe.precision, recipe=recipe.name)
        _, candidate = _saved(networks, replace(spec, metadata=metadata), model.device)
        found = _predict(candidate, val, "Scoring the quantized model", report)
        # Rounding shifts scores, and so the best thresholds.
        pipeline = evaluator.fit_thresholds(val, found) if refits else model.pipeline
        after = pipeline.evaluator().score(val, found)
        old_ms, new_ms = _latencies_ms([model, candidate], inputs)
        attempts.append(
            {"recipe": recipe.name, metric: after[metric], "size_bytes": candidate.size_bytes, "latency_ms": new_ms}
        )
        logger.info(
            "Quantizing %s: %s %.4f from %.4f, %.1f MB, %.1f ms.",
            *(recipe.name, metric, after[metric], before[metric], candidate.size_bytes / 1e6, new_ms),
        )
        drop = before[metric] - after[metric]
        in_class_mean = evaluator.monitored(before) - evaluator.monitored(after)
        if max(drop, in_class_mean / _CLASS_MEAN_ALLOWANCE) <= max_drop + _ROUNDING:
            break
        if recipe is TRAINED:
            logger.warning("Quantization-aware training could not keep within the allowed drop. Trying without it.")
    else:
        least = before[metric] - max(attempt[metric] for attempt in attempts)
        raise OTXError(
            f"No smaller model stays within --max-drop {max_drop:g}: the best lowers {metric} by {least:.4f}. "
            "Allow that much, or use the export as it is."
        )

    if recipe.precision != INT8:
        logger.warning("No model that computes in INT8 was accurate enough. This one has %s.", recipe.precision)
    elif new_ms >= old_ms:
        logger.warning("On this CPU the INT8 model is no faster: %.1f ms, against %.1f ms.", new_ms, old_ms)
    metadata = replace(metadata.with_pipeline(pipeline), validation=after if held_out else {})
    if seen := metadata.seen_images:
        metadata = replace(metadata, images=seen.extended(train if trained else (), held_out).to_json())
    files, quantized = _saved(networks, replace(spec, metadata=metadata, pipeline=pipeline), model.device)
    summary = {
        "format_version": 2,
        "main_metric": metric,
        "max_drop": max_drop,
        "drop": drop,
        "recipe": recipe.name,
        "precision": recipe.precision,
        "attempts": attempts,
        "before": {"metrics": before, "size_bytes": model.size_bytes, "latency_ms": old_ms},
        "after": {"metrics": after, "size_bytes": quantized.size_bytes, "latency_ms": new_ms},
    }
    return Quantized(files, quantized, summary, val, found)


def quantize_unchecked(model: OpenVINOModel, items: Sequence[Item]) -> OpenVINOModel:
    """The first recipe, calibrated on the items. It shows how fast INT8 is, and nothing of how accurate."""
    inputs = record_inputs(model.pipeline, model.graphs(), items, len(items))
    recipe, networks = next(_candidates(model, inputs, None, lambda *_: None))
    metadata = replace(model.spec.metadata, precision=recipe.precision)
    return _saved(networks, replace(model.spec, metadata=metadata), model.device)[1]


def allowed_drop(limits: OptimizationLimits, validation_images: int) -> float:
    """How far the main metric, from 0 to 1, may fall.

    Args:
        limits: The parameters `nncf_optimization`.
        validation_images: How many images decide.
    """
    stated = round(limits.maximal_accuracy_degradation / 100, 12)
    return max(stated, 1 / validation_images) if limits.allow_one_image else stated


def _candidates(
    model: OpenVINOModel, inputs: dict[str, list[Arrays]], trained: Networks | None, report: Report
) -> Iterator[tuple[Recipe, Networks]]:
    if trained:
        yield TRAINED, trained
    settings = model.spec.settings.pot_parameters
    ranked = {name: cache(partial(layers_by_sensitivity, model.networks[name], inputs[name])) for name in inputs}
    for recipe in RECIPES:
        report(f"Quantizing {recipe.name}", 0, 1)
        networks = {
            name: apply_recipe(model.networks[name], rows, recipe, settings, ranked[name])
            for name, rows in inputs.items()
        }
        yield recipe, networks


def _saved(networks: Networks, spec: ModelSpec, device: str) -> tuple[Files, OpenVINOModel]:
    """The files, and the model that a user gets from them."""
    files = pack_openvino(networks, spec)
    model = open_files(files, "The quantized model", spec.template)
    assert isinstance(model, OpenVINOModel)
    model.use_device(device)
    return files, model


def _predict(model: OpenVINOModel, items: Sequence[Item], activity: str, report: Report) -> list[Prediction]:
    return model.scorable(items, lambda done: report(activity, done, len(items)))


def _latencies_ms(models: Sequence[ExportedModel], inputs: dict[str, list[Arrays]]) -> list[float]:
    """The median time of one call of each graph."""

    def run(graphs: Graphs, _: int) -> None:
        for name, graph in graphs.items():
            graph(inputs[name][0])

    calls = [partial(run, model.graphs()) for model in models]
    return list(map(statistics.median, time_in_turns(calls, _TIMING_SECONDS, _TIMED_CALLS)))
