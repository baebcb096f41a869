"""Post-training quantization: the first recipe that keeps the main metric within the allowed drop.

The recipes are few and fixed, since NNCF's own accuracy control costs an evaluation for each layer.
"""

import logging
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from otx.api.errors import InputError, OTXError
from otx.exporting.formats import format_of, open_files
from otx.exporting.formats.base import Files
from otx.exporting.options import OptimizationLimits
from otx.exporting.recipes import INT8, RECIPES, TRAINED, Recipe
from otx.runtime.engines import ExportedModel
from otx.runtime.items import Arrays, Item, Prediction
from otx.runtime.latency import time_in_turns
from otx.runtime.model import Model
from otx.runtime.model_metadata import ModelSpec
from otx.runtime.pipeline import Graphs, Pipeline

logger = logging.getLogger(__name__)

Report = Callable[[str, int, int], None]  # activity, done, total
Networks = Mapping[str, object]  # each graph, as the model's format holds it

_ROUNDING = 1e-9
_FEWEST_ITEMS, _PAIRED_ITEMS = 10, 12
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


def check_quantizable(model: Model, source: object) -> None:
    """Raise if an export is not in floating point. `source` is what to call it."""
    if model.spec.metadata.precision.startswith(INT8):
        raise InputError(f"{source}: is INT8 already. Give the FP32 or FP16 export that it was made from.")


def quantize(
    model: ExportedModel, train: Sequence[Item], val: Sequence[Item], report: Report, trained: Networks | None = None
) -> Quantized:
    """Try the recipes on an FP32 or FP16 export in turn, and keep the first that is accurate enough on `val`.

    They calibrate on `train`. The graphs that quantization-aware training has `trained` are tried first. Raises
    `OTXError` if not even FP16 stays within the drop that the parameters `nncf_optimization` allow.
    """
    spec, evaluator = model.spec, model.pipeline.evaluator()
    train, held_out = evaluator.split(train, val, spec.metadata.seed)
    val = held_out or train  # too few images to split: these show how far INT8 departs, but not how good it is
    sample = (train[index] for index in np.random.default_rng(spec.metadata.seed).permutation(len(train)))
    inputs = record_inputs(model.pipeline, model.graphs(), sample, spec.settings.pot_parameters.stat_subset_size)
    before = evaluator.score(val, model.scorable(val, lambda done: report("Scoring the original", done, len(val))))
    metric, max_drop = next(iter(before)), allowed_drop(spec.settings.nncf_optimization, len(val))
    refits = bool(held_out) and not spec.metadata.calibrated_for
    if spec.metadata.calibrated_for:
        logger.warning("The calibrated thresholds are kept, but INT8 shifts scores. Run `otx calibrate` on the result.")

    attempts: list[dict[str, Any]] = []
    for recipe, networks in _apply_recipes(model, inputs, trained, report):
        metadata = replace(spec.metadata, precision=recipe.precision, recipe=recipe.name)
        _, candidate = _pack_and_open(networks, replace(spec, metadata=metadata), model)
        found = candidate.scorable(val, lambda done: report("Scoring the quantized model", done, len(val)))
        # Rounding shifts scores, and so the best thresholds.
        pipeline = evaluator.fit_thresholds(val, found) if refits else model.pipeline
        after = pipeline.evaluator().score(val, found)
        calls = [partial(_run_graphs, each.graphs(), inputs) for each in (model, candidate)]
        old_ms, new_ms = map(statistics.median, time_in_turns(calls, _TIMING_SECONDS, _TIMED_CALLS))
        cost = {"size_bytes": candidate.size_bytes, "latency_ms": new_ms}
        attempts.append({"recipe": recipe.name, metric: after[metric]} | cost)
        change = f"{metric} {after[metric]:.4f} from {before[metric]:.4f}"
        logger.info("Quantizing %s: %s, %.1f MB, %.1f ms.", recipe.name, change, candidate.size_bytes / 1e6, new_ms)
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
    pipeline = _follow_features(pipeline, model, candidate, val)
    metadata = replace(metadata.with_pipeline(pipeline), validation=after if held_out else {})
    if seen := metadata.seen_images:
        metadata = replace(metadata, images=seen.extended(train if trained else (), held_out).to_json())
    files, quantized = _pack_and_open(networks, replace(spec, metadata=metadata, pipeline=pipeline), model)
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


def quantize_unchecked(model: ExportedModel, items: Sequence[Item]) -> ExportedModel:
    """The first recipe, calibrated on the items. It shows how fast INT8 is, and nothing of how accurate."""
    inputs = record_inputs(model.pipeline, model.graphs(), items, len(items))
    recipe, networks = next(_apply_recipes(model, inputs, None, lambda *_: None))
    metadata = replace(model.spec.metadata, precision=recipe.precision)
    return _pack_and_open(networks, replace(model.spec, metadata=metadata), model)[1]


def allowed_drop(limits: OptimizationLimits, validation_images: int) -> float:
    """How far the main metric, from 0 to 1, may fall."""
    stated = round(limits.maximal_accuracy_degradation / 100, 12)
    return max(stated, 1 / validation_images) if limits.allow_one_image else stated


def record_inputs(pipeline: Pipeline, graphs: Graphs, items: Iterable[Item], most: int) -> dict[str, list[Arrays]]:
    """Predict on items until each graph has had `most` inputs, and return those, each as a batch of one.

    So no family has to describe its inputs.
    """
    rows: dict[str, list[Arrays]] = {name: [] for name in graphs}
    limits: dict[str, int] = {}
    outputs: dict[int, Arrays] = {}  # by batch size

    def record(name: str, inputs: Arrays) -> Arrays:
        count = len(next(iter(inputs.values())))
        for row in range(min(count, limits[name] - len(rows[name]))):
            rows[name].append(inputs if count == 1 else {key: array[[row]] for key, array in inputs.items()})
        # One graph's output may be the next one's input. Otherwise any will do, since the prediction is discarded.
        if len(graphs) > 1 or count not in outputs:
            outputs[count] = graphs[name](inputs)
        return outputs[count]

    recorders = {name: partial(record, name) for name in graphs}
    for item in items:
        if all(len(recorded) >= most for recorded in rows.values()):
            break
        # An image's many tiles or prompts must leave room for other images.
        limits |= {name: min(most, len(recorded) + max(1, most // _FEWEST_ITEMS)) for name, recorded in rows.items()}
        pipeline.predict([item], recorders)
    return rows


def _apply_recipes(
    model: ExportedModel, inputs: dict[str, list[Arrays]], trained: Networks | None, report: Report
) -> Iterator[tuple[Recipe, Networks]]:
    if trained:
        yield TRAINED, trained
    export_format, settings = format_of(model), model.spec.settings.pot_parameters
    copy = partial(export_format.copy_network, model)
    rank = cache(lambda name: export_format.rank_layers(copy(name), inputs[name]))
    for recipe in RECIPES:
        report(f"Quantizing {recipe.name}", 0, 1)
        networks = {
            name: export_format.quantize(copy(name), rows, recipe, settings, rank(name) if recipe.float_share else ())
            for name, rows in inputs.items()
        }
        yield recipe, networks


def _follow_features(pipeline: Pipeline, old: ExportedModel, new: ExportedModel, items: Sequence[Item]) -> Pipeline:
    """Rounding moves the feature vectors, and so what is familiar has to move with them."""
    if pipeline.familiar is None:
        return pipeline
    sample = items[:: math.ceil(len(items) / _PAIRED_ITEMS)]
    before, after = (pipeline.embed(sample, model.graphs()) for model in (old, new))
    blanks = pipeline.embed(pipeline.blank_items()[: len(pipeline.familiar.blanks)], new.graphs())
    return replace(pipeline, familiar_features=pipeline.familiar.shift(before, after, blanks).to_json())


def _pack_and_open(networks: Networks, spec: ModelSpec, original: ExportedModel) -> tuple[Files, ExportedModel]:
    """The files, and the model that a user gets from them."""
    files = format_of(original).pack(networks, spec)
    model = open_files(files, "The quantized model", spec.template)
    model.use_device(original.device)
    return files, model


def _run_graphs(graphs: Graphs, inputs: dict[str, list[Arrays]], turn: int) -> None:
    for name, graph in graphs.items():
        graph(inputs[name][0])
